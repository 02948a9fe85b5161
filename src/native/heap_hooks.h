/* Stands between the loaded libraries and the process's allocator, whichever that is. */
#ifndef SCALEPROF_HEAP_HOOKS_H
#define SCALEPROF_HEAP_HOOKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* False if the allocator cannot be found. redirects_remove takes the hooks out. */
bool heap_hooks_install(void);

/* Between these two, the first block of `size` bytes or a little more that this thread gets from
 * malloc or calloc stands for `bytes`. One thread at a time: the first is false for any other,
 * and the second tells whether such a block came. */
bool heap_hooks_expect(size_t size, size_t bytes);
bool heap_hooks_stop_expecting(void);

/* For an allocator that does not go through malloc. Each returns `block`. Read `last_serial` from
 * last_block_serial before the block is resized. */
void *heap_hooks_note_new(void *block, size_t size);
void *heap_hooks_note_object(void *block, size_t size); /* from Python's object allocator */
void *heap_hooks_note_resized(void *block, size_t size, void *old, uint64_t last_serial);

#endif
