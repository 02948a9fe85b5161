/* A hash of a code object, by which the launcher finds the source text that it was compiled from.
 * It covers the line table, names and plain constants. Instructions are left out, since the
 * interpreter rewrites them as it runs. */
#ifndef SCALEPROF_FINGERPRINT_H
#define SCALEPROF_FINGERPRINT_H

#include "cpython.h"

#include "safe_read.h"

/* Handler or observer. `copy` holds a code object's header, whose pointers may be stale. Its cost
 * is bounded, since only the start of a long table or tuple counts. False if it is unreadable. */
bool fingerprint_safely(const PyCodeObject *copy, Window *window, uint64_t *fingerprint);

/* GIL holder. Of the code object alone, or together with all the code that it defines. */
uint64_t fingerprint_code(const PyCodeObject *code, bool with_nested);

#endif
