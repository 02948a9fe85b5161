#include "task_census.h"

#include "await_chain.h"
#include "basics.h"
#include "loops.h"
#include "task_groups.h"

/* It may use 1/2000 of a core, and save that up to sort a crowd of new tasks at once. */
enum { REST_PER_WORK = 2000 };
#define MOST_SAVED (15 * MILLISECOND)
#define CENSUS_PERIOD (250 * MILLISECOND)

/* More new tasks than this in a round are a crowd that is still being made. */
enum { CROWD = 16, MOST_MAKERS = 8 };

static int64_t saved_ns, last_census_ns;
static size_t next_slot, last_task_count;

void census_init(void)
{
    saved_ns = MOST_SAVED;
    last_census_ns = now_ns();
    next_slot = last_task_count = 0;
}

static void admit(const void *address)
{
    Task task;
    if (task_is_grouped(address) || !asyncio_read_task(address, &task) ||
        !running_loop_at(task.loop))
        return;
    const void *code = coroutine_code(task.coroutine);
    if (code)
        task_group_admit(address, code);
}

static void sweep(const TaskTable *table)
{
    static TaskEntry entries[MOST_SLOTS_AT_ONCE];
    size_t at_once = (size_t)smaller((int64_t)table->slot_count, MOST_SLOTS_AT_ONCE);
    int64_t deadline_ns = read_clock(CLOCK_THREAD_CPUTIME_ID) + saved_ns;
    peek_in_bulk(true);
    for (size_t done = 0; done < table->slot_count && saved_ns > 0; done += at_once) {
        size_t count = asyncio_tasks_in(table, next_slot, at_once, entries);
        for (size_t i = 0; i < count; i++)
            admit(entries[i].address);
        next_slot += at_once;
        saved_ns = deadline_ns - read_clock(CLOCK_THREAD_CPUTIME_ID);
    }
    peek_in_bulk(false);
}

void census_visit(const TaskTable *table, size_t loop_count)
{
    static bool crowd_is_new;
    bool crowd_grows = table->task_count > last_task_count + CROWD;
    last_task_count = table->task_count;
    /* The task that makes a crowd will stand waiting for it, and matters most. */
    for (size_t i = 0; crowd_grows && i < loop_count && i < MOST_MAKERS; i++)
        admit(asyncio_current_task(running_loops()[i].address));

    int64_t rested_ns = now_ns() - last_census_ns;
    if (rested_ns >= CENSUS_PERIOD || (crowd_is_new && !crowd_grows)) {
        last_census_ns += rested_ns;
        saved_ns = smaller(saved_ns + rested_ns / REST_PER_WORK, MOST_SAVED);
        objects_forget_types();
        sweep(table);
    }
    crowd_is_new = crowd_grows;
}
