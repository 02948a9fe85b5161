/* Picks the allocations that are sampled. Safe anywhere.
 *
 * Marks lie at random distances along the bytes that a thread allocates, and a block stands for
 * SAMPLE_BYTES for each mark that falls in it. A block of that size or more stands for itself. */
#ifndef SCALEPROF_HEAP_COUNTDOWN_H
#define SCALEPROF_HEAP_COUNTDOWN_H

#include <stdbool.h>
#include <stddef.h>

#include "basics.h"

/* scaleprof/_record/heap_trend.py reckons with this. */
enum { SAMPLE_BYTES = 512 << 10 };

/* Threads that share one can lose a few bytes of its count, and no more. */
typedef struct {
    _Alignas(64) _Atomic int64_t bytes_left;
    _Atomic uintptr_t exempt_thread; /* its mappings are counted in another way just now */
} Countdown;

enum { COUNTDOWN_BITS = 10 };
extern __attribute__((visibility("hidden"))) Countdown countdowns[1 << COUNTDOWN_BITS];

void countdowns_init(void);

/* An index of so many bits, from an address. */
static inline size_t spread(uintptr_t address, int bits)
{
    return address * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
}

/* A module's thread-local variables cost a call each, or else use up static room that the
 * program's own libraries may need in order to load. */
static inline Countdown *own_countdown(void)
{
    return &countdowns[spread(thread_pointer(), COUNTDOWN_BITS)];
}

/* For a size below SAMPLE_BYTES. If true, countdown_restart must follow. */
static inline bool countdown_passes_mark(Countdown *countdown, size_t size)
{
    int64_t left = LOAD(countdown->bytes_left) - (int64_t)size;
    STORE(countdown->bytes_left, left);
    return __builtin_expect(left < 0, false);
}

/* The bytes that the block stands for. */
size_t countdown_restart(Countdown *countdown);

/* Puts the first mark at a random place. */
void countdown_init(Countdown *countdown);

#endif
