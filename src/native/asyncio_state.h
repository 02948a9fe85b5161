/* What `_asyncio` keeps: the tasks, and each thread's running loop. The observer reads them. */
#ifndef SCALEPROF_ASYNCIO_STATE_H
#define SCALEPROF_ASYNCIO_STATE_H

#include "objects.h"

/* GIL holder. Learns the module's layout by trying it out. If that fails, none is known. */
void asyncio_learn(PyObject *module);
bool asyncio_is_known(void);

/* The table of a set of weak references to tasks. */
typedef struct {
    const setentry *slots;
    size_t slot_count, task_count;
} TaskSlots;

/* All tasks, also finished ones, in a row of slots of which most are empty. */
typedef struct {
    TaskSlots parts[2]; /* asyncio's set, then our registry */
    size_t slot_count, task_count;
} TaskTable;

enum { MOST_SLOTS_AT_ONCE = 1024 };

bool asyncio_task_table(TaskTable *table);

typedef struct {
    const void *address;  /* of the task, unless its class has a hash of its own */
    const void *fallback; /* for that case */
} TaskEntry;

/* The tasks in the slots from `first` on, which wrap around. Returns their number. */
size_t asyncio_tasks_in(const TaskTable *table, size_t first, size_t slots, TaskEntry *into);

typedef struct {
    const void *address, *loop, *coroutine;
} Task;

/* False if there is no task at that address, or not any more. */
bool asyncio_read_task(const void *address, Task *task);
bool asyncio_read_entry(TaskEntry entry, Task *task);

/* NULL if there is none. `copy` holds the bytes of `*state`. */
const void *asyncio_running_loop(const PyThreadState *state, const PyThreadState *copy);
const void *asyncio_current_task(const void *loop, const PyThreadState *state);

#endif
