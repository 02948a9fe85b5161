/* Follows a task's coroutine down to what it awaits. For the observer. */
#ifndef SCALEPROF_AWAIT_CHAIN_H
#define SCALEPROF_AWAIT_CHAIN_H

#include "objects.h"

typedef struct {
    const void *code; /* of the outermost coroutine; NULL if that has finished or has no frames */
    uint64_t stack;   /* NO_STACK unless it is suspended */
} AwaitChain;

AwaitChain await_chain_of(const void *coroutine);

/* Only `code`, at less cost. */
const void *coroutine_code(const void *coroutine);

#endif
