/* Keeps account of the sampled allocations, and tells the launcher. Any thread may call these
 * from inside any allocator. They keep errno, and do nothing while the ledger is closed. */
#ifndef SCALEPROF_HEAP_LEDGER_H
#define SCALEPROF_HEAP_LEDGER_H

#include "heap_blocks.h"

void ledger_open(void);

/* Once this returns, no thread is reading frames or writing to the spool for the ledger. */
void ledger_close(void);

/* In a forked child, where what the parent allocated does not count. */
void ledger_forget(void);

/* The block at `address` now stands for `bytes`, which may be 0, whatever was there before. */
void ledger_set(const void *address, size_t bytes);

/* For a block that has been freed already. Another thread may have been given its address since,
 * and that block's serial is then above `last_serial`. */
void ledger_drop_older(const void *address, uint64_t last_serial);

void ledger_map(const void *address, size_t size);

/* Whether any of the range was counted. */
bool ledger_unmap(const void *address, size_t size);

#endif
