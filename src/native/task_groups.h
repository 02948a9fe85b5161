/* Sorts tasks by their coroutine function, so that a rare kind is sampled as often as a common one.
 *
 * A member is only an address, where another task may live by now. That makes the sampling less
 * efficient but never biased, since each address is in at most one group. For the observer. */
#ifndef SCALEPROF_TASK_GROUPS_H
#define SCALEPROF_TASK_GROUPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TASK_GROUPS = 64, LARGEST_GROUP = 16384 };

typedef struct {
    const void *code;
    size_t size;   /* 0 in a free place */
    double credit; /* the part of a visit that it is owed */
    double unsampled_ns; /* since its last visit; negative in a new group */
    uint64_t turn;       /* where its next visits start, as a fraction of 2^64 */
    int doubt;     /* rises with each member that has left, and falls with each that has not */
    const void **members;
} TaskGroup;

extern TaskGroup task_groups[TASK_GROUPS];

bool task_is_grouped(const void *task);

/* Does nothing if there is no room, or if the task is in a group already. */
void task_group_admit(const void *task, const void *code);

/* The last member takes its place. */
void task_group_remove(TaskGroup *group, size_t index);
void task_group_dissolve(TaskGroup *group);

#endif
