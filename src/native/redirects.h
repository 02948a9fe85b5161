/* Points the calls that loaded libraries make to some functions at hooks of ours. Unlike
 * LD_PRELOAD, this can begin and end at any time, and leaves other programs alone. */
#ifndef SCALEPROF_REDIRECTS_H
#define SCALEPROF_REDIRECTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    OF_THE_SYSTEM,    /* the C library's, or whatever was preloaded in its place */
    OF_THE_ALLOCATOR, /* only where the library that has malloc has this too */
    OF_A_LIBRARY,     /* which may be loaded later */
} Provider;

typedef struct {
    const char *name;
    Provider provider;
    void *hook;
    void **real; /* set before the hook can be called, and kept while its library is loaded */
} Redirect;

enum { MAX_REDIRECTS = 64 };

/* Finds the real functions, and redirects nothing yet. The first of them must be malloc, and each
 * call must give the same. This and the next are false if forks or loads never let up for it. */
bool redirects_prepare(const Redirect *redirects, size_t count);

bool redirects_install(void);

/* Any thread. Sees to the libraries that were loaded since the last call. */
void redirects_follow(void);

/* The hooks must go on working: a library may have kept a copy of a pointer. */
void redirects_remove(void);

/* The hook that stands for a real function, or NULL. */
void *redirect_of(const void *function);

#endif
