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

/* The code of the group whose tasks have just ended. New ones are likely to take those addresses,
 * and in a large table they would seldom be found otherwise. */
#define VACANT NULL

typedef struct {
    const void *code;
    const void **members;
    size_t size;         /* 0 in a free place */
    double credit;       /* the part of a visit that it is owed */
    double unsampled_ns; /* since its last visit; negative in a new group */
    uint64_t turn;       /* where its next visits start, as a fraction of 2^64 */
    int doubt;
} TaskGroup;

extern TaskGroup task_groups[TASK_GROUPS];

bool task_is_grouped(const void *task);

/* Does nothing if there is no room, or if the task is in a group already. */
void task_group_admit(const void *task, const void *code);

/* Notes the code that a visit found, and tells when most of the group is no longer worth one. */
void task_group_note(TaskGroup *group, const void *code);
bool task_group_is_stale(const TaskGroup *group);

/* The last member takes its place. */
void task_group_remove(TaskGroup *group, size_t index);
void task_group_dissolve(TaskGroup *group);

#endif
