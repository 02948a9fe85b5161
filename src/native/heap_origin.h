/* Finds the Python stack that an allocation is charged to. */
#ifndef SCALEPROF_HEAP_ORIGIN_H
#define SCALEPROF_HEAP_ORIGIN_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t stack; /* NO_STACK if there is none */
    uint32_t thread;
    uint32_t is_borrowed; /* the allocating thread has no frames, and this is the main thread's */
} Origin;

/* GIL holder. The calling thread counts as the main one. */
void origin_init(void);

/* Under the ledger's lock, inside an allocator's call. */
Origin origin_of_caller(void);

#endif
