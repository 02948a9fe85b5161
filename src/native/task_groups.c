#include "task_groups.h"

#include <sys/mman.h>

#include "basics.h"

enum { BUCKETS = 1 << 13, WAYS = 8, MOST_VACANCIES = 16 };
enum { STALE_DOUBT = 8, STALE_VACANCIES_DOUBT = 1024 };

TaskGroup task_groups[TASK_GROUPS];

/* Mapped as they are needed, since even untouched pages count against `ulimit -v`. */
static const void **members[TASK_GROUPS];
static _Alignas(64) const void *grouped[BUCKETS][WAYS];

/* The place in the task's bucket that holds `wanted`, or NULL. */
static const void **place_of(const void *task, const void *wanted)
{
    const void **bucket = grouped[hash_with(0, (uintptr_t)task) % BUCKETS];
    for (int way = 0; way < WAYS; way++)
        if (bucket[way] == wanted)
            return &bucket[way];
    return NULL;
}

bool task_is_grouped(const void *task) { return task && place_of(task, task); }

static bool has_room_for_members(ptrdiff_t group)
{
    if (members[group])
        return true;
    /* A bare call, since --memory redirects mmap. */
    long pages = syscall(SYS_mmap, NULL, LARGEST_GROUP * sizeof **members, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
    members[group] = pages == -1 ? NULL : (const void **)pages;
    return members[group];
}

static TaskGroup *group_for(const void *code)
{
    TaskGroup *free_place = NULL;
    for (TaskGroup *group = task_groups; group < task_groups + TASK_GROUPS; group++) {
        if (group->size && group->code == code)
            return group;
        if (!group->size && !free_place)
            free_place = group;
    }
    if (free_place && !has_room_for_members(free_place - task_groups))
        return NULL;
    uint64_t random = hash_with((uintptr_t)code, (uint64_t)now_ns());
    if (free_place) /* a random credit makes even the first visit's chance right */
        *free_place = (TaskGroup){
            .code = code,
            .credit = (double)(random % 1024) / 1024,
            .unsampled_ns = -1,
            .turn = random,
            .members = members[free_place - task_groups],
        };
    return free_place;
}

void task_group_admit(const void *task, const void *code)
{
    const void **place = task_is_grouped(task) ? NULL : place_of(task, NULL);
    TaskGroup *group = place ? group_for(code) : NULL;
    if (group && code == VACANT && group->size == MOST_VACANCIES)
        task_group_remove(group, hash_with(group->turn, (uintptr_t)task) % MOST_VACANCIES);
    if (group && group->size < LARGEST_GROUP)
        *place = group->members[group->size++] = task;
}

void task_group_note(TaskGroup *group, const void *code)
{
    if (group->code == VACANT)
        group->doubt = code ? 0 : group->doubt + 1;
    else
        group->doubt = code == group->code ? (int)larger(group->doubt - 1, 0) : group->doubt + 1;
}

bool task_group_is_stale(const TaskGroup *group)
{
    return group->doubt >= (group->code == VACANT ? STALE_VACANCIES_DOUBT : STALE_DOUBT);
}

void task_group_remove(TaskGroup *group, size_t index)
{
    const void *task = group->members[index];
    const void **place = place_of(task, task);
    if (place) /* native code may have forked in the middle of a change */
        *place = NULL;
    group->members[index] = group->members[--group->size];
}

void task_group_dissolve(TaskGroup *group)
{
    while (group->size)
        task_group_remove(group, group->size - 1);
}
