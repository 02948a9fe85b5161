#include "elf_image.h"

#include <string.h>
#include <sys/mman.h>

#include "basics.h"

#ifdef __x86_64__
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, GOT_SLOT = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
#else
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, GOT_SLOT = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
#endif

static const ElfW(Phdr) *segment_at(const Image *image, uint32_t type, uintptr_t address)
{
    const struct dl_phdr_info *loaded = image->loaded;
    for (int i = 0; i < loaded->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &loaded->dlpi_phdr[i];
        if (segment->p_type == type &&
            address - loaded->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return segment;
    }
    return NULL;
}

bool image_holds(const Image *image, uintptr_t address)
{
    return segment_at(image, PT_LOAD, address) != NULL;
}

/* glibc adds the base to these in place where the section is writable, and musl never does. */
static const void *table_at(const Image *image, uintptr_t address)
{
    if (address && !image_holds(image, address))
        address += image->loaded->dlpi_addr;
    return (const void *)address;
}

bool image_read(Image *image, const struct dl_phdr_info *loaded)
{
    *image = (Image){.loaded = loaded};
    const ElfW(Dyn) *entry = NULL;
    for (int i = 0; i < loaded->dlpi_phnum; i++)
        if (loaded->dlpi_phdr[i].p_type == PT_DYNAMIC)
            entry = (const ElfW(Dyn) *)(loaded->dlpi_addr + loaded->dlpi_phdr[i].p_vaddr);

    uintptr_t values[DT_JMPREL + 1] = {0};
    size_t nameless = 0; /* these come first, and are most of a large library's */
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL)
            values[entry->d_tag] = entry->d_un.d_val;
        else if (entry->d_tag == DT_GNU_HASH)
            image->gnu_hash = table_at(image, entry->d_un.d_ptr);
        else if (entry->d_tag == DT_RELACOUNT)
            nameless = entry->d_un.d_val;
    }
    image->symbols = table_at(image, values[DT_SYMTAB]);
    image->names = table_at(image, values[DT_STRTAB]);
    image->old_hash = table_at(image, values[DT_HASH]);
    const ElfW(Rela) *of_data = table_at(image, values[DT_RELA]);
    size_t data_count = values[DT_RELASZ] / sizeof *of_data;
    if (of_data && nameless < data_count)
        image->of_data = (Relocations){of_data + nameless, data_count - nameless};
    if (values[DT_JMPREL] && values[DT_PLTREL] == DT_RELA)
        image->of_calls = (Relocations){table_at(image, values[DT_JMPREL]),
                                        values[DT_PLTRELSZ] / sizeof *of_data};
    return image->symbols && image->names;
}

static bool defines(const Image *image, uint32_t index, const char *name)
{
    const ElfW(Sym) *symbol = &image->symbols[index];
    return symbol->st_shndx != SHN_UNDEF && strcmp(image->names + symbol->st_name, name) == 0;
}

const ElfW(Sym) *image_definition(const Image *image, const char *name)
{
    if (!image->gnu_hash) {
        for (uint32_t index = 0; image->old_hash && index < image->old_hash[1]; index++)
            if (defines(image, index, name))
                return &image->symbols[index];
        return NULL;
    }
    /* Four counts, a Bloom filter of 64-bit words, the buckets, then a hash for each symbol. */
    uint32_t bucket_count = image->gnu_hash[0], first_hashed = image->gnu_hash[1], hash = 5381;
    const uint32_t *buckets = image->gnu_hash + 4 + 2 * image->gnu_hash[2];
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    for (uint32_t index = bucket_count ? buckets[hash % bucket_count] : 0; index; index++) {
        uint32_t listed = buckets[bucket_count + index - first_hashed];
        if (listed >> 1 == hash >> 1 && defines(image, index, name))
            return &image->symbols[index];
        if (listed & 1)
            break;
    }
    return NULL;
}

static void rewrite(const Image *image, Slot slot, uintptr_t old, uintptr_t new)
{
    uintptr_t address = (uintptr_t)slot.place, page_size = (uintptr_t)getpagesize();
    uintptr_t page = address & -page_size;
    /* The dynamic linker protects the pages whose last byte is in this segment. */
    bool is_protected = segment_at(image, PT_GNU_RELRO, page + page_size - 1) != NULL;
    if (is_protected && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0)
        return;
    atomic_compare_exchange_strong(slot.place, &old, new);
    if (is_protected)
        mprotect((void *)page, page_size, PROT_READ);
}

static void rewrite_some(const Image *image, Relocations relocations,
                         uintptr_t (*choose)(Slot, void *), void *data)
{
    for (size_t i = 0; i < relocations.count; i++) {
        const ElfW(Rela) *entry = &relocations.entries[i];
        uint64_t type = ELF64_R_TYPE(entry->r_info);
        uintptr_t address = image->loaded->dlpi_addr + entry->r_offset;
        if ((type != CALL_SLOT && type != GOT_SLOT && type != POINTER) || entry->r_addend != 0 ||
            address % sizeof address != 0)
            continue;
        Slot slot = {(_Atomic uintptr_t *)address, NULL};
        uintptr_t old = LOAD(*slot.place);
        if (type == CALL_SLOT && image_holds(image, old)) {
            const ElfW(Sym) *symbol = &image->symbols[ELF64_R_SYM(entry->r_info)];
            if (old != image->loaded->dlpi_addr + symbol->st_value || symbol->st_shndx == SHN_UNDEF)
                slot.unbound_name = image->names + symbol->st_name;
        }
        uintptr_t new = choose(slot, data);
        const ElfW(Phdr) *segment = new ? segment_at(image, PT_LOAD, address) : NULL;
        if (segment && segment->p_flags & PF_W)
            rewrite(image, slot, old, new);
    }
}

void image_rewrite_slots(const Image *image, uintptr_t (*choose)(Slot, void *), void *data)
{
    rewrite_some(image, image->of_data, choose, data);
    rewrite_some(image, image->of_calls, choose, data);
}
