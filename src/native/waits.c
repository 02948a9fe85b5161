/* The clocks say exactly how long a thread was off the CPU; sightings say where. */
#include "waits.h"

#include "basics.h"
#include "errands.h"
#include "spool.h"
#include "task_files.h"
#include "timers.h"
#include "weights.h"

#define LONGEST_UNREPORTED_WAIT SECOND
#define LONGEST_UNSAMPLED_RUN (50 * MILLISECOND)

/* A thread that holds the GIL and has just run was most likely pushed aside by the observer
 * itself. It counts as waiting only once this much waiting has found no other home. */
#define UNEXPLAINED_WAIT (50 * MILLISECOND)

static Walk walk;

static bool has_not_run_since(const Thread *thread, int64_t cpu_ns)
{
    return read_clock(thread_clock(thread->tid, CPU_EXACT)) == cpu_ns;
}

static bool finds_frames(const Thread *thread, const PyThreadState *state)
{
    return state && walk_any_thread(&walk, state, thread->pthread) == LOOKUP_OK && walk.depth > 0;
}

/* The stack on which the thread waits, or NO_STACK. */
static uint64_t find_wait(Thread *thread, int64_t wall_ns, int64_t cpu_ns, bool has_run)
{
    if (has_run && !has_not_run_since(thread, cpu_ns))
        return NO_STACK;
    const PyThreadState *state = LOAD(thread->state); /* may be a subinterpreter's, left since */
    bool has_frames = finds_frames(thread, state) ||
                      (state != thread->first_state && finds_frames(thread, thread->first_state));
    if (!has_not_run_since(thread, cpu_ns))
        return NO_STACK; /* the walk may be torn */
    if (!has_frames) {
        if (!thread->standing_at)
            thread_claim_wait(thread, wall_ns, cpu_ns, INT64_MAX); /* no line's time */
        return NO_STACK;
    }
    if (has_run && walk.holds_gil && thread_owed_wait(thread, wall_ns, cpu_ns) < UNEXPLAINED_WAIT)
        return NO_STACK;
    return walk_name_stack(&walk) == LOOKUP_OK ? walk.stack : NO_STACK;
}

typedef struct {
    pid_t tid;
    bool is_ready;
} Readiness;

static void read_readiness(void *pointer)
{
    Readiness *readiness = pointer;
    readiness->is_ready = sleeping_call(readiness->tid).number < 0;
}

static bool is_ready_to_run(pid_t tid)
{
    Readiness readiness = {.tid = tid};
    return errand_run(read_readiness, &readiness) && readiness.is_ready;
}

/* Charges the time since its last sample from outside to where it was last seen. */
static void report_from_outside(Thread *thread, Mark now)
{
    Mark *before = &thread->seen_from_outside;
    Weight weight = weight_by_ticks(now.cpu_ns - before->cpu_ns, *before, now);
    SampleRecord record = {
        .time_ns = now.wall_ns,
        .stack = thread->seen_running_at,
        .thread = thread->number,
        .flags = SAMPLE_FAULTED | (thread->was_seen_in_native_code ? SAMPLE_NATIVE : 0),
        .user_ns = weight.user_ns,
        .system_ns = weight.system_ns,
    };
    if (now.cpu_ns > before->cpu_ns && spool_write(RECORD_SAMPLE, &record, sizeof record))
        *before = now;
}

/* For a thread with no timer. It may be running, so the walk may be torn or a little late. */
static void sample_from_outside(Thread *thread, int64_t ran)
{
    Mark now = thread_read_clocks(thread), *before = &thread->seen_from_outside;
    if (!before->wall_ns) {
        *before = now;
        before->cpu_ns -= ran;
    }
    if (!finds_frames(thread, LOAD(thread->state)))
        return; /* the next sample carries this time */
    /* A thread loses its core mostly in system calls, which then seem to take a third of the time
     * on a crowded machine. So it is better caught while it runs. */
    bool is_running = !has_not_run_since(thread, now.cpu_ns);
    bool is_overdue = now.cpu_ns - before->cpu_ns > LONGEST_UNSAMPLED_RUN;
    if (!is_running && !is_overdue && thread->seen_running_at)
        return;
    if (!is_running && !walk.holds_gil && (ran < MILLISECOND || !is_ready_to_run(thread->tid)))
        return;
    if (walk_name_stack(&walk) != LOOKUP_OK)
        return;
    thread->seen_running_at = walk.stack;
    thread->was_seen_in_native_code = !walk.holds_gil || walk.sites[0].is_call;
    report_from_outside(thread, now);
}

bool waits_end_sampling(Thread *thread)
{
    if (thread->seen_running_at && thread->seen_from_outside.wall_ns)
        report_from_outside(thread, thread_read_clocks(thread));
    bool has_sampled = thread->seen_running_at != NO_STACK;
    thread->seen_running_at = NO_STACK;
    thread->seen_from_outside.wall_ns = 0;
    return has_sampled;
}

Sighting waits_visit(Thread *thread, bool reports_open_wait)
{
    int64_t cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT)), wall_ns = now_ns();
    if (cpu_ns < thread->observed_cpu_ns) {
        thread_remove(thread);
        return AS_BEFORE;
    }
    int64_t ran = thread_observe(thread, cpu_ns);
    int64_t off_cpu = wall_ns - thread->observed_wall_ns - ran;
    thread->observed_wall_ns = wall_ns;
    if (ran > 0)
        thread->ran_wall_ns = wall_ns;

    if (ran == 0 && thread->standing_at) {
        if (reports_open_wait || wall_ns - thread->reported_wall_ns >= LONGEST_UNREPORTED_WAIT)
            thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns, SAMPLE_STANDING);
        return AS_BEFORE;
    }

    if (!thread_lacks_timer(thread))
        waits_end_sampling(thread);
    else if (ran > 0)
        sample_from_outside(thread, ran);

    uint64_t stack = find_wait(thread, wall_ns, cpu_ns, ran > 0);
    bool has_moved_on = thread->standing_at && thread->standing_at != stack;
    if (has_moved_on) {
        /* It moved on at some moment in this round. If it waits again, the two waits share it. */
        int64_t for_next = stack ? larger(off_cpu, 0) / 2 : 0;
        int64_t owed = thread_owed_wait(thread, wall_ns, cpu_ns);
        thread_report_wait(thread, wall_ns, owed - for_next, wall_ns - ran - for_next, 0);
    }
    thread->standing_at = stack;
    thread->stands_with_gil = stack && walk.holds_gil;
    if (stack)
        thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns, SAMPLE_STANDING);
    if (has_moved_on && stack && ran < MILLISECOND)
        return FROM_WAIT_TO_WAIT;
    /* The handler takes waits for a core, so what is owed has been missed. */
    bool was_missed = off_cpu > MILLISECOND &&
                      thread_owed_wait(thread, wall_ns, cpu_ns) > off_cpu + MILLISECOND;
    return stack || has_moved_on || was_missed ? WAITS : AS_BEFORE;
}
