#include "asyncio_state.h"

#include "basics.h"
#include "errands.h"
#include "loops.h"
#include "spool.h"
#include "task_files.h"
#include "task_records.h"
#include "threads.h"

/* By the thread's CPU clock, so that a short step that waits for a core or the GIL is not one. */
#define LONG_STEP (15 * MILLISECOND)

/* Both are measured from the first sighting to the last, which is a round or so too short. */
#define LONG_WAIT (10 * MILLISECOND)
#define WAIT_WORTH_AN_ERRAND (30 * MILLISECOND)

/* One that stands still with the GIL has most likely lost its core, unless it lasts this long. */
#define LONG_WAIT_WITH_GIL (250 * MILLISECOND)

typedef struct {
    bool is_known, holds_gil, has_context;
    uint32_t thread;
    const void *loop;
    int64_t cpu_ns, last_ran_ns;
    uint64_t reported_wait;
    uint64_t wait, wait_step; /* the stack on which it stands, and in which step */
    int64_t wait_seen_ns, told_wait_ns;
    /* A loop enters a context for each callback, and the thread counts entries and exits. */
    uint64_t step;
    int64_t step_seen_ns, step_seen_cpu_ns;
} Watch;

static Watch watches[MAX_THREADS]; /* by the thread's slot */
static int watch_count;
static Loop loops[MAX_THREADS]; /* a thread runs one at most */
static size_t loop_count;

void loops_forget(void)
{
    memset(watches, 0, (size_t)watch_count * sizeof *watches);
    watch_count = 0;
    loop_count = 0;
}

static bool tell(TaskFactKind kind, uint32_t thread, uint64_t first, uint64_t second)
{
    TaskFact fact = {kind, thread, first, second};
    return spool_write(RECORD_TASKS, &fact, sizeof fact);
}

/* What is needed of a thread, so that its lock is not held during the reads. */
typedef struct {
    pid_t tid; /* 0 for a free slot */
    uint32_t number;
    unsigned long pthread;
    const PyThreadState *state;
    int64_t cpu_ns;
    uint64_t standing_at;
} Sighting;

static Sighting sight(int slot)
{
    threads_lock();
    const Thread *thread = thread_in_slot(slot);
    Sighting seen = {0};
    if (thread)
        seen = (Sighting){thread->tid,         thread->number,          thread->pthread,
                          LOAD(thread->state), thread->observed_cpu_ns, thread->standing_at};
    threads_unlock();
    return seen;
}

static void follow_steps(Watch *watch, const Sighting *seen)
{
    PyThreadState copy;
    if (!safe_read(&copy, seen->state, sizeof copy) || copy.thread_id != seen->pthread) {
        watch->loop = NULL;
        return;
    }
    watch->holds_gil = thread_state_holds_gil(seen->state, &copy);
    watch->has_context = copy.context != NULL;
    watch->last_ran_ns = now_ns();
    bool is_same_step = watch->is_known && copy.context_ver == watch->step;
    if (is_same_step && !watch->loop)
        return; /* no loop has run a callback here */
    const void *earlier_loop = watch->loop;
    watch->loop = asyncio_running_loop(seen->state, &copy);
    if (watch->loop && !earlier_loop)
        tell(TASKS_LOOP, seen->number, 0, 0);
    if (!is_same_step) {
        watch->step = copy.context_ver;
        watch->step_seen_ns = watch->last_ran_ns;
        watch->step_seen_cpu_ns = seen->cpu_ns;
    } else if (watch->loop && seen->cpu_ns - watch->step_seen_cpu_ns >= LONG_STEP) {
        tell(TASKS_LONG_STEP, seen->number, (uint64_t)watch->step_seen_ns, (uint64_t)now_ns());
    }
}

/* A compiled loop has no frames, so a built-in that it calls back waits on the idle loop's stack. */
static void tell_if_callback_waits(void *pointer)
{
    const Sighting *seen = pointer;
    long call = sleeping_call(seen->tid).number;
    bool may_be_idle = call < 0 || call == SYS_futex || call == SYS_epoll_pwait ||
                       call == EPOLL_PWAIT2 || call == IO_URING_ENTER;
#ifdef SYS_epoll_wait
    may_be_idle = may_be_idle || call == SYS_epoll_wait;
#endif
    if (!may_be_idle && read_clock(thread_clock(seen->tid, CPU_EXACT)) == seen->cpu_ns)
        tell(TASKS_CALLBACK_WAITS, seen->number, seen->standing_at, 0);
}

/* Its stack and its loop were read at different moments, so it must not have run in between. */
static void report_wait(Watch *watch, Sighting *seen)
{
    int64_t time_ns = now_ns();
    if (seen->standing_at != watch->wait || watch->step != watch->wait_step) {
        if (watch->told_wait_ns)
            watch->reported_wait = NO_STACK; /* the launcher must hear that the long one is over */
        watch->wait = seen->standing_at;
        watch->wait_step = watch->step;
        watch->wait_seen_ns = time_ns;
        watch->told_wait_ns = 0;
    }
    if (!watch->wait || (watch->holds_gil && time_ns - watch->last_ran_ns < LONG_WAIT_WITH_GIL))
        return;
    int64_t wait_ns = time_ns - watch->wait_seen_ns, told_ns = watch->told_wait_ns;
    bool has_grown = wait_ns >= larger(LONG_WAIT, told_ns + told_ns / 32);
    if ((!has_grown && watch->wait == watch->reported_wait) ||
        read_clock(thread_clock(seen->tid, CPU_EXACT)) != seen->cpu_ns ||
        !tell(TASKS_WAIT, seen->number, watch->wait, has_grown ? (uint64_t)wait_ns : 0))
        return;
    watch->reported_wait = watch->wait;
    if (!has_grown)
        return;
    watch->told_wait_ns = wait_ns;
    if (watch->has_context && told_ns < WAIT_WORTH_AN_ERRAND && wait_ns >= WAIT_WORTH_AN_ERRAND)
        errand_run(tell_if_callback_waits, seen);
}

size_t loops_visit(void)
{
    threads_lock();
    int count = threads_slot_count();
    threads_unlock();
    watch_count = (int)larger(watch_count, count);
    loop_count = 0;
    for (int slot = 0; slot < count; slot++) {
        Sighting seen = sight(slot);
        Watch *watch = &watches[slot];
        if (!seen.tid)
            continue;
        if (watch->thread != seen.number)
            *watch = (Watch){.thread = seen.number};
        if (!watch->is_known || watch->cpu_ns != seen.cpu_ns)
            follow_steps(watch, &seen);
        watch->is_known = true;
        watch->cpu_ns = seen.cpu_ns;
        if (watch->loop) {
            loops[loop_count++] = (Loop){watch->loop, seen.number, watch->step, seen.state};
            report_wait(watch, &seen);
        }
    }
    return loop_count;
}

const Loop *running_loops(void) { return loops; }

const Loop *running_loop_at(const void *address)
{
    for (size_t i = 0; i < loop_count; i++)
        if (loops[i].address == address)
            return &loops[i];
    return NULL;
}
