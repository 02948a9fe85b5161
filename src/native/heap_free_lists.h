/* Turns Python's free lists off while small blocks pile up. For the GIL's holder.
 *
 * An object that comes from a free list passes no allocator. So a line that keeps floats, tuples,
 * lists or dicts takes those that another line has just dropped, and it is the other line that
 * is seen to allocate. While nothing piles up that hardly matters, and the lists save time. */
#ifndef SCALEPROF_HEAP_FREE_LISTS_H
#define SCALEPROF_HEAP_FREE_LISTS_H

/* Before the hooks are installed. */
void free_lists_init(void);

/* Inside Python's object allocator, at each sample. */
void free_lists_review(void);

/* Turns them on again: without the GIL, those of the calling thread. */
void free_lists_restore(void);

#endif
