/* The process's executable mappings, and which of them a machine stack points into.
 * For the observer, or an errand that it waits for. */
#ifndef SCALEPROF_LIBRARIES_H
#define SCALEPROF_LIBRARIES_H

#include <stddef.h>
#include <stdint.h>

/* Errand. Reads the mappings again if they have changed, and tells the launcher of new ones. */
void libraries_refresh(void);

/* For a new spool. */
void libraries_forget(void);

/* Each library by the start of its code, in the order found. Runtimes, such as the interpreter
 * and libc, are left out: every thread passes through them. */
typedef struct {
    uintptr_t starts[8];
    size_t count;
} Libraries;

/* These add the libraries that words of memory point into. Frames are not unwound, so a word may
 * be left over from an earlier call. Not for an errand: a read may need the process's descriptor. */
void libraries_below(Libraries *found, uintptr_t top, size_t size);

/* From a stack pointer up to the interpreter's innermost frame. */
void libraries_called_by_python(Libraries *found, uintptr_t stack_pointer);

#endif
