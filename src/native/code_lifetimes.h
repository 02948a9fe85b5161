/* Tells when the address of a code object stops meaning that code. */
#ifndef SCALEPROF_CODE_LIFETIMES_H
#define SCALEPROF_CODE_LIFETIMES_H

#include "cpython.h"

/* GIL holder. `forget` is called as a code object's end begins, and again before any other can
 * run at its address. */
void code_lifetimes_watch(void (*forget)(const void *code));

/* Handler or observer, before it reads a code object that it will remember. */
void code_lifetimes_cover_subinterpreters(void);

/* GIL holder, once neither of those runs. May leave an exception set. */
void code_lifetimes_unwatch(void);

#endif
