/* Visits the dynamic linker's list of loaded images, beside the program's loads and forks. */
#ifndef SCALEPROF_LINKER_LIST_H
#define SCALEPROF_LINKER_LIST_H

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

typedef int Visitor(struct dl_phdr_info *, size_t, void *);

typedef struct {
    unsigned long long loads, unloads;
} Changes;

/* Before the first visit. */
void linker_list_init(void);

/* dl_iterate_phdr. This and the next are false, and do nothing, while a thread is forking. */
bool linker_list_visit(Visitor *visit, void *data);

/* An image is listed before it is relocated. After this, all are whole unless the count of loads
 * has moved on from `changes`. */
bool linker_list_settle(Changes *changes);

/* What a load would change. It adds to the end of the list, and a library that is loaded again at
 * the same place has lost its hooks. */
typedef struct {
    const void *last_hooked_slot; /* for visitors to set */
    _Atomic(const void *) map, slot;
    _Atomic uint64_t hash;
} ListEnd;

/* For a visitor that is done with an image. */
void list_end_note(ListEnd *end, const struct dl_phdr_info *loaded);

/* Takes no lock. */
bool list_end_has_moved(ListEnd *end);

#endif
