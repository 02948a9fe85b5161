/* Reads of memory that may have been unmapped. Safe in the signal handler. */
#ifndef SCALEPROF_SAFE_READ_H
#define SCALEPROF_SAFE_READ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Call once in each process, a forked one too. False where the kernel refuses such reads. */
bool safe_read_init(void);

/* Observer, now and then. Finds another way if the program has shut the present one. False once
 * the process's first thread has called pthread_exit, after which nothing can be read. */
bool safe_read_check(void);

bool safe_read(void *into, const void *address, size_t size);

/* The words at up to MOST_WORDS_AT_ONCE addresses, in one system call. */
enum { MOST_WORDS_AT_ONCE = 64 };
bool safe_read_words(uintptr_t *into, const void *const *addresses, size_t count);

/* A copy of one page, so that neighbouring frames cost one system call between them. */
enum { WINDOW_PAGE = 4096, WINDOW_LONGEST_READ = 256 };
typedef struct {
    uintptr_t start, end;
    _Alignas(16) char bytes[WINDOW_PAGE + WINDOW_LONGEST_READ];
} Window;

static inline void window_clear(Window *window) { window->start = window->end = 0; }

/* The copied bytes, valid until the next call, or NULL. */
const void *window_read(Window *window, const void *address, size_t size);

#endif
