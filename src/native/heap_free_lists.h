/* Turns Python's free lists off while small blocks pile up. For the GIL's holder.
 *
 * An object that comes from a free list passes no allocator. So a line that keeps floats, tuples,
 * lists or dicts takes those that another line has just dropped, and it is the other line that
 * is seen to allocate. While nothing piles up that hardly matters, and the lists save time. */
#ifndef SCALEPROF_HEAP_FREE_LISTS_H
#define SCALEPROF_HEAP_FREE_LISTS_H

#include "basics.h"

/* Before the hooks are installed. */
void free_lists_init(void);

/* Inside Python's object allocator, at each sample. */
void free_lists_review(void);

/* Up to 3.13 a full collection empties the lists and turns them on. So an allocation is the first
 * thing that follows, and the allocator looks at the gauge for each. That is the length of the list
 * of floats, which has SEEMS_FULL added while it is off, or a constant while it should be on. */
enum { SEEMS_FULL = 1 << 24 };
extern __attribute__((visibility("hidden"))) const int *_Atomic free_lists_gauge;
void free_lists_turn_off_again(void);

static inline void free_lists_keep_off(void)
{
    if (__builtin_expect(*LOAD(free_lists_gauge) < SEEMS_FULL / 2, 0))
        free_lists_turn_off_again();
}

/* Turns them on again: without the GIL, those of the calling thread. */
void free_lists_restore(void);

#endif
