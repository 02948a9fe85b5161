/* From 3.14 asyncio keeps its compiled tasks in linked lists, from which none can be drawn at
 * random. So each is entered in a set of weak references as it is made, as asyncio did itself up
 * to 3.13. The set holds one entry for each live task. */
#ifndef SCALEPROF_TASK_REGISTRY_H
#define SCALEPROF_TASK_REGISTRY_H

#include "cpython.h"

/* GIL holder. Tells whether tasks are entered from now on. May leave an exception set. */
bool task_registry_open(PyTypeObject *task_type, bool may_have_instances);

/* GIL holder, after slots_restore. Drops the weak references. */
void task_registry_close(void);

/* Observer. NULL until it has been opened. */
const void *task_registry_set(void);

#endif
