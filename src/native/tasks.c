/* Each round looks at a few tasks, and weights each by the chance that it had of being chosen. The
 * groups share the visits, and the tasks in no group are drawn from asyncio's own table. */
#include "asyncio_state.h"

#include "await_chain.h"
#include "basics.h"
#include "loops.h"
#include "spool.h"
#include "stacks.h"
#include "task_census.h"
#include "task_groups.h"
#include "task_records.h"
#include "tasks.h"

/* The visits may use 1/350 of a core. What they leave is saved up, and each round may spend a part
 * of that, so that a crowd of tasks that lasts only seconds still gets enough of them. */
enum { REST_PER_WORK = 350, ROUNDS_TO_SPEND = 200, FEWEST_VISITS = 2, MOST_VISITS = 64 };
#define MOST_SAVED (15 * MILLISECOND)

/* A draw from a large table costs as much as several visits, so those come in fewer rounds. */
#define SHORTEST_LARGE_ROUND (20 * MILLISECOND)

/* For loops that run only callbacks, and for classes that have been replaced. */
#define FRESH_LOOK_PERIOD (250 * MILLISECOND)

static int64_t last_visit_ns, next_fresh_look_ns, saved_ns, left_out_ns;
static size_t loop_count;
static double recent_cost_ns, recent_visits; /* of a round, on average */
static uint64_t draws, window_turn;

/* Tasks that were suspended, and cannot have moved while their loop is at the same step. */
enum { MEMOS = 256 };
typedef struct {
    const void *task;
    Loop loop;
    AwaitChain chain;
    uint64_t era; /* in which the chain was named */
} Memo;
static Memo memos[MEMOS];

/* What one round has found. */
static struct {
    TaskFact facts[MOST_VISITS + TASK_GROUPS];
    size_t fact_count, visits;
    struct {
        const void *task, *code;
    } newcomers[MOST_VISITS + TASK_GROUPS];
    size_t newcomer_count;
} found;

void tasks_notice_module(PyObject *module, const char *name)
{
    if (strcmp(name, "_asyncio") == 0)
        asyncio_learn(module);
}

void tasks_init(void)
{
    last_visit_ns = next_fresh_look_ns = now_ns();
    draws = window_turn = hash_with(0, (uint64_t)last_visit_ns);
    loop_count = 0;
    saved_ns = MOST_SAVED;
    left_out_ns = 0;
    recent_cost_ns = 10 * MICROSECOND;
    recent_visits = 1;
    for (int i = 0; i < MEMOS; i++)
        if (memos[i].task)
            memos[i].task = NULL;
    loops_forget();
    census_init();
    peek_in_bulk(false);
    for (int i = 0; i < TASK_GROUPS; i++)
        task_group_dissolve(&task_groups[i]);
}

static size_t random_below(size_t limit) { return hash_with(0, draws++) % limit; }

/* Each number is as likely as any other, and steps of the golden ratio spread them evenly. */
static size_t next_below(size_t limit, uint64_t *turn)
{
    *turn += UINT64_C(0x9E3779B97F4A7C15);
    return (size_t)((unsigned __int128)*turn * limit >> 64);
}

static void charge(uint32_t thread, uint64_t stack, double weight_ns)
{
    TaskFact *fact = found.facts, *end = fact + found.fact_count;
    while (fact < end && (fact->first != stack || fact->thread != thread))
        fact++;
    if (fact == end)
        found.facts[found.fact_count++] = (TaskFact){TASKS_AWAIT, thread, stack, 0};
    fact->second += (uint64_t)weight_ns;
}

static Memo *memo_for(const void *task) { return &memos[hash_with(0, (uintptr_t)task) % MEMOS]; }

/* Returns the code of its coroutine, or NULL if it has finished or its loop does not run. */
static const void *visit(const Task *task, double weight_ns)
{
    const Loop *loop = running_loop_at(task->loop);
    AwaitChain chain = loop ? await_chain_of(task->coroutine) : (AwaitChain){NULL, NO_STACK};
    if (chain.stack) {
        charge(loop->thread, chain.stack, weight_ns);
        *memo_for(task->address) = (Memo){task->address, *loop, chain, stacks_era()};
    }
    return chain.code;
}

static const void *visit_member(const void *address, double weight_ns)
{
    const Memo *memo = memo_for(address);
    bool is_current = memo->task == address && memo->era == stacks_era();
    const Loop *loop = is_current ? running_loop_at(memo->loop.address) : NULL;
    if (loop && loop->thread == memo->loop.thread && loop->step == memo->loop.step) {
        charge(loop->thread, memo->chain.stack, weight_ns);
        return memo->chain.code;
    }
    Task task;
    return asyncio_read_task(address, &task) ? visit(&task, weight_ns) : NULL;
}

/* Only once the round is over, or the task would have two chances in it. */
static void admit_later(const void *task, const void *code)
{
    found.newcomers[found.newcomer_count].task = task;
    found.newcomers[found.newcomer_count++].code = code;
}

static bool is_large(const TaskTable *table) { return table->slot_count > MOST_SLOTS_AT_ONCE; }

static void sample_ungrouped(const TaskTable *table, size_t most_visits, double round_ns)
{
    static TaskEntry entries[MOST_SLOTS_AT_ONCE];
    size_t slots = (size_t)smaller((int64_t)table->slot_count, MOST_SLOTS_AT_ONCE);
    size_t first = is_large(table) ? next_below(table->slot_count, &window_turn) : 0;
    size_t all = asyncio_tasks_in(table, first, slots, entries), count = 0;
    for (size_t i = 0; i < all; i++)
        if (!task_is_grouped(entries[i].address))
            entries[count++] = entries[i];
    if (!count)
        return;

    size_t visits = (size_t)smaller((int64_t)count, (int64_t)most_visits);
    double weight_ns = round_ns * (double)(table->slot_count * count) / (double)(slots * visits);
    for (size_t i = 0, start = random_below(count); i < visits; i++) {
        TaskEntry entry = entries[(start + i * count / visits) % count];
        Task task;
        const void *code = asyncio_read_entry(entry, &task) ? visit(&task, weight_ns) : NULL;
        if (code && task.address == entry.address)
            admit_later(task.address, code);
    }
    found.visits += visits;
}

/* `rate` is the number of visits in a round, on average. */
static void sample_group(TaskGroup *group, double rate, double round_ns)
{
    size_t size = group->size;
    if (group->unsampled_ns < 0)
        group->unsampled_ns = rate < 1 ? group->credit * round_ns / rate : 0;
    group->unsampled_ns += round_ns;
    group->credit += rate;
    size_t visits = (size_t)smaller((int64_t)group->credit, (int64_t)size);
    group->credit -= (double)visits;
    if (!visits)
        return;
    double weight_ns = group->unsampled_ns * (double)size / (double)visits;
    group->unsampled_ns = 0;
    /* Evenly spaced and backwards, so that a removal moves none to come. */
    for (size_t i = visits, offset = next_below(size, &group->turn); i-- > 0;) {
        size_t index = (offset + i * size) / visits;
        const void *task = group->members[index], *code = visit_member(task, weight_ns);
        task_group_note(group, code);
        if (code != group->code) {
            task_group_remove(group, index);
            admit_later(task, code);
        }
    }
    found.visits += visits;
    if (task_group_is_stale(group))
        task_group_dissolve(group);
}

/* A larger group's tasks can stand on more lines, so it gets up to four shares. */
static double shares_of(const TaskGroup *group) { return (double)smaller((int64_t)group->size, 4); }

static double visits_for(const TaskGroup *group, double share)
{
    double visits = share * shares_of(group);
    return visits < (double)group->size ? visits : (double)group->size;
}

/* The visits in a share, if groups that are too small for theirs pass on the rest. */
static double fair_share(double visits)
{
    double share = 0;
    for (int pass = 0; pass < 3; pass++) {
        double left = visits, takers = 0;
        for (const TaskGroup *group = task_groups; group < task_groups + TASK_GROUPS; group++) {
            if (visits_for(group, share) < (double)group->size)
                takers += shares_of(group);
            else
                left -= (double)group->size;
        }
        if (takers > 0)
            share = left / takers;
    }
    return share;
}

static void account_for(int64_t spent_ns)
{
    recent_cost_ns += ((double)spent_ns - recent_cost_ns) / 16;
    recent_visits += ((double)found.visits - recent_visits) / 16;
    saved_ns = larger(saved_ns - spent_ns, 0);
}

static void sample_tasks(const TaskTable *table, int64_t round_ns)
{
    int64_t start_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
    int64_t allowed_ns = round_ns / REST_PER_WORK + saved_ns / ROUNDS_TO_SPEND;
    int64_t budget = (int64_t)((double)allowed_ns * recent_visits / (recent_cost_ns + 1) + 0.5);
    size_t visits = (size_t)larger(FEWEST_VISITS, smaller(budget, MOST_VISITS));
    /* With few tasks a round's cost is mostly its cold start, and a budget by the visit left 2 for
     * 14 tasks. That put waits of 2 s off by up to 25% on a busy machine. */
    if (!is_large(table) && table->task_count <= MOST_VISITS / 2 && saved_ns > MOST_SAVED / 2)
        visits = MOST_VISITS;
    found.fact_count = found.visits = found.newcomer_count = 0;

    sample_ungrouped(table, visits / 2, (double)round_ns);
    double share = fair_share((double)(visits - found.visits));
    for (TaskGroup *group = task_groups; group < task_groups + TASK_GROUPS; group++)
        if (group->size)
            sample_group(group, visits_for(group, share), (double)round_ns);
    for (size_t i = 0; i < found.newcomer_count; i++)
        if (found.newcomers[i].code != VACANT || is_large(table))
            task_group_admit(found.newcomers[i].task, found.newcomers[i].code);
    if (found.fact_count &&
        !spool_write(RECORD_TASKS, found.facts, found.fact_count * sizeof *found.facts))
        spool_note_trouble(TROUBLE_LOST_AWAITS);
    if (found.visits)
        account_for(read_clock(CLOCK_THREAD_CPUTIME_ID) - start_ns);
}

void tasks_visit(void)
{
    int64_t round_ns = now_ns() - last_visit_ns;
    last_visit_ns += round_ns;
    saved_ns = smaller(saved_ns + round_ns / REST_PER_WORK, MOST_SAVED);
    round_ns += left_out_ns;
    left_out_ns = 0;
    TaskTable table;
    if (!asyncio_is_known() || interpreter_is_finalizing() || !asyncio_task_table(&table))
        return;
    if (last_visit_ns >= next_fresh_look_ns) {
        next_fresh_look_ns = last_visit_ns + FRESH_LOOK_PERIOD;
        objects_forget_types();
    } else if (!table.task_count && !loop_count) {
        return;
    }
    loop_count = loops_visit();
    if (!loop_count || !table.task_count)
        return;
    if (is_large(&table) && round_ns < SHORTEST_LARGE_ROUND)
        left_out_ns = round_ns;
    else
        sample_tasks(&table, round_ns);
    census_visit(&table, loop_count);
}
