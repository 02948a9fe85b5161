/* The threads that run an event loop, and what keeps each from it. For the observer. */
#ifndef SCALEPROF_LOOPS_H
#define SCALEPROF_LOOPS_H

#include "cpython.h"

typedef struct {
    const void *address;
    uint32_t thread;
    uint64_t step; /* while this stays the same, none of its tasks is resumed */
    const PyThreadState *state;
} Loop;

/* For a new spool. */
void loops_forget(void);

/* Looks at each thread. Returns the number of running loops. */
size_t loops_visit(void);

/* As of the last visit. */
const Loop *running_loops(void);
const Loop *running_loop_at(const void *address); /* NULL if it is stopped or closed */

#endif
