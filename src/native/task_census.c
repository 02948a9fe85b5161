#include "task_census.h"

#include "await_chain.h"
#include "basics.h"
#include "loops.h"
#include "task_groups.h"

/* It may use 1/2000 of a core, and save that up to sort a crowd of new tasks at once. On a busy host
 * 15 ms was too little for 10,000, and a rare task among them was then missed. */
enum { REST_PER_WORK = 2000 };
#define MOST_SAVED (45 * MILLISECOND)
#define PERIOD_AFTER_CHANGE (50 * MILLISECOND)
#define LONGEST_PERIOD SECOND

/* More new tasks than this in a round are a crowd that is still being made. */
enum { CROWD = 16, MOST_MAKERS = 8 };

/* Finished tasks stay in the table while the program keeps them. A mark saves reading one again. It
 * can hide a later task at that address from the census, though not from the draws. */
enum { MARKS = 1 << 20 };
#define MARKS_LAST (30 * SECOND)
static uint8_t marks[MARKS / 8];
static size_t mark_count;
static int64_t first_mark_ns;

static int64_t saved_ns, last_census_ns;
static size_t next_slot, last_task_count;
static bool has_changed, crowd_was_growing;

static void clear_marks(void)
{
    if (mark_count)
        memset(marks, 0, sizeof marks);
    mark_count = 0;
}

void census_init(void)
{
    saved_ns = MOST_SAVED;
    last_census_ns = now_ns();
    next_slot = last_task_count = 0;
    has_changed = crowd_was_growing = false;
    clear_marks();
}

/* False if it has finished, or its loop does not run. */
static bool admit(const void *address)
{
    Task task;
    if (task_is_grouped(address) || !asyncio_read_task(address, &task))
        return true;
    const void *code = running_loop_at(task.loop) ? coroutine_code(task.coroutine) : NULL;
    if (code)
        task_group_admit(address, code);
    return code != NULL;
}

static void admit_unless_marked(TaskEntry entry)
{
    uint64_t mark = hash_with((uintptr_t)entry.address, (uintptr_t)entry.fallback) % MARKS;
    if ((mark_count && marks[mark / 8] >> mark % 8 & 1) || admit(entry.address))
        return;
    marks[mark / 8] |= (uint8_t)(1 << mark % 8);
    if (mark_count++ == 0)
        first_mark_ns = last_census_ns;
}

static void sweep(const TaskTable *table)
{
    static TaskEntry entries[MOST_SLOTS_AT_ONCE];
    int64_t deadline_ns = read_clock(CLOCK_THREAD_CPUTIME_ID) + saved_ns;
    if (mark_count > 2 * table->task_count || last_census_ns - first_mark_ns > MARKS_LAST)
        clear_marks();
    size_t at_once = (size_t)smaller((int64_t)table->slot_count, MOST_SLOTS_AT_ONCE);
    peek_in_bulk(true);
    for (size_t done = 0; done < table->slot_count && saved_ns > 0; done += at_once) {
        size_t count = asyncio_tasks_in(table, next_slot, at_once, entries);
        for (size_t i = 0; i < count; i++)
            admit_unless_marked(entries[i]);
        next_slot += at_once;
        saved_ns = deadline_ns - read_clock(CLOCK_THREAD_CPUTIME_ID);
    }
    peek_in_bulk(false);
}

void census_visit(const TaskTable *table, size_t loop_count)
{
    bool crowd_grows = table->task_count > last_task_count + CROWD;
    bool crowd_is_complete = crowd_was_growing && !crowd_grows;
    has_changed |= table->task_count != last_task_count;
    last_task_count = table->task_count;
    crowd_was_growing = crowd_grows;
    /* The task that makes a crowd will stand waiting for it, and matters most. */
    for (size_t i = 0; crowd_grows && i < loop_count && i < MOST_MAKERS; i++)
        admit(asyncio_current_task(running_loops()[i].address, running_loops()[i].state));

    int64_t rested_ns = now_ns() - last_census_ns;
    bool is_due = rested_ns >= (has_changed && !crowd_grows ? PERIOD_AFTER_CHANGE : LONGEST_PERIOD);
    bool is_needed = table->task_count > CROWD || table->slot_count > MOST_SLOTS_AT_ONCE;
    if (is_needed && (is_due || crowd_is_complete)) {
        last_census_ns += rested_ns;
        saved_ns = smaller(saved_ns + rested_ns / REST_PER_WORK, MOST_SAVED);
        has_changed = false;
        sweep(table);
    }
}
