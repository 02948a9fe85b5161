/* Puts a function of ours in a slot of a compiled type. */
#ifndef SCALEPROF_TYPE_SLOTS_H
#define SCALEPROF_TYPE_SLOTS_H

#include "cpython.h"

/* GIL holder. The slot at `offset` in the type is the one behind the special `method`. Subclasses
 * that inherit it follow, whenever they are made. Does nothing if `*original` is set to another
 * function than the slot has. May leave an exception set. */
void slot_redirect(PyTypeObject *type, const char *method, size_t offset, void *replacement,
                   void **original);

/* GIL holder. Undoes them all, but where another tool has taken the slot since. May leave an
 * exception set. */
void slots_restore(void);

#endif
