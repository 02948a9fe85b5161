/* From 3.14 asyncio keeps its compiled tasks in linked lists, from which none can be drawn at
 * random. So they are entered in a table of ours as they are made. */
#ifndef SCALEPROF_TASK_REGISTRY_H
#define SCALEPROF_TASK_REGISTRY_H

#include "cpython.h"

/* Laid out like the table of a WeakSet of tasks. Most slots are empty. */
typedef struct {
    const setentry *slots;
    size_t slot_count, task_count;
} TaskSlots;

/* GIL holder. Tells whether tasks are entered from now on. May leave an exception set. */
bool task_registry_open(PyTypeObject *task_type, bool may_have_instances);

/* Observer. The slots may be freed at any time. */
TaskSlots task_registry_slots(void);

#endif
