/* The sampled blocks that are live, and what the launcher has yet to hear of them.
 * All of it is for the holder of the ledger's lock, but where it says otherwise. */
#ifndef SCALEPROF_HEAP_BLOCKS_H
#define SCALEPROF_HEAP_BLOCKS_H

#include <stdbool.h>
#include <stddef.h>

#include "basics.h"
#include "heap_origin.h"

typedef uint32_t BlockId; /* 0 for none */

typedef struct {
    uintptr_t address;
    size_t bytes, reported_bytes; /* that it stands for; a mapping's are its length */
    Origin origin;
    uint64_t serial; /* tells it from a later block at the same address */
    BlockId next_in_bucket;
    BlockId earlier_change, later_change;
} Block;

enum { FILTER_BITS = 1 << 20 };
extern __attribute__((visibility("hidden"))) _Atomic uint64_t block_filter[FILTER_BITS / 64];

/* Neighbours share a word, so that the filter takes little of the cache. */
static inline size_t filter_bit(uintptr_t address)
{
    return ((address >> 4) + (address >> 24) * 0x9E375) % FILTER_BITS;
}

/* With no lock. True of every block in the table, and of few other addresses. */
static inline bool block_may_be_at(const void *address)
{
    size_t bit = filter_bit((uintptr_t)address);
    return __builtin_expect(LOAD(block_filter[bit / 64]) >> bit % 64 & 1, false);
}

/* These may be read with no lock. The second counts the blocks that stand for smaller ones. */
extern __attribute__((visibility("hidden"))) _Atomic uint64_t last_block_serial;
extern __attribute__((visibility("hidden"))) _Atomic size_t live_sample_count;

void blocks_clear(void);

/* In a child that was forked while another thread was changing the tables. */
void blocks_abandon(void);

/* If the tables are full or cannot grow, these only tell the launcher so. */
void block_add(uintptr_t address, size_t bytes, Origin origin);
void mapping_add(uintptr_t address, size_t bytes, Origin origin);

const Block *block_at(uintptr_t address); /* NULL, or valid until the next change */
void block_remove(uintptr_t address);

/* Takes the range out of the mappings that overlap it, and tells whether there were any. */
bool mappings_cut(uintptr_t start, uintptr_t end);

size_t blocks_live_bytes(void);

/* Writes what has changed to the spool. What does not fit is kept for the next time. */
bool blocks_report(int64_t time_ns, bool is_last);

#endif
