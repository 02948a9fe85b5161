/* Reads the tables of a library or program that the dynamic linker has loaded and relocated. */
#ifndef SCALEPROF_ELF_IMAGE_H
#define SCALEPROF_ELF_IMAGE_H

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const ElfW(Rela) *entries;
    size_t count;
} Relocations;

typedef struct {
    const struct dl_phdr_info *loaded;
    const ElfW(Sym) *symbols;
    const char *names;
    const uint32_t *gnu_hash, *old_hash;
    Relocations of_data, of_calls;
} Image;

/* A word in which the dynamic linker puts the address of a symbol. */
typedef struct {
    _Atomic uintptr_t *place;
    const char *unbound_name; /* set if it is a call that will be bound when it is first made */
} Slot;

/* False if it has no symbols. The image is valid for as long as `loaded` is. */
bool image_read(Image *image, const struct dl_phdr_info *loaded);

bool image_holds(const Image *image, uintptr_t address);

/* NULL unless the image exports a symbol of that name. */
const ElfW(Sym) *image_definition(const Image *image, const char *name);

/* `choose` returns the slot's new value, or 0 to leave it. */
void image_rewrite_slots(const Image *image, uintptr_t (*choose)(Slot, void *), void *data);

#endif
