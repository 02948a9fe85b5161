#include "handler.h"

#include <sys/resource.h>

#include "basics.h"
#include "main_wakeup.h"
#include "native_time.h"
#include "own_state.h"
#include "pools.h"
#include "settings.h"
#include "signal_calls.h"
#include "signal_stacks.h"
#include "spool.h"
#include "task_files.h"
#include "weights.h"

/* More user time than this between two samples means that native code had the signal blocked. */
#define LONGEST_CREDIBLE_GAP (250 * MILLISECOND)

#define SLOW_SAMPLE (200 * MICROSECOND)
enum { REST_PER_WORK = 20 };

/* No sample takes this long, unless its thread is kept from running. */
#define LONGEST_SAMPLE SECOND

/* One for each handler that is running now. The stack that a signal arrives on may have little
 * room beyond the kernel's frame, so the work is done on this one. */
typedef struct {
    _Alignas(16) char stack[32 << 10];
    _Atomic pid_t tid; /* of its user; 0 for a moment at first */
    const siginfo_t *signal;
    ucontext_t *context;
    Walk walk;
} Workspace;

static Workspace workspaces[64];
static _Atomic uint64_t workspaces_in_use;

static _Atomic bool states_may_be_freed;
static _Atomic int64_t frameless_cpu_ns, samples_taken, time_taken_ns;

static Workspace *borrow_workspace(void)
{
    uint64_t used = atomic_load(&workspaces_in_use);
    while (used != UINT64_MAX) {
        int index = __builtin_ctzll(~used);
        if (atomic_compare_exchange_weak(&workspaces_in_use, &used, used | UINT64_C(1) << index))
            return &workspaces[index];
    }
    return NULL;
}

static void return_workspace(Workspace *workspace)
{
    STORE(workspace->tid, 0);
    atomic_fetch_and(&workspaces_in_use, ~(UINT64_C(1) << (workspace - workspaces)));
}

static Lookup find_stack(Walk *walk, Thread *thread, const ucontext_t *context)
{
    /* A thread clears it before it frees its own state, but native code may free the states of its
     * threads from outside. */
    const PyThreadState *state = own_state(LOAD(thread->state));
    STORE(thread->state, state);
    if (!state) {
        walk->stack = NO_STACK;
        return LOOKUP_OK;
    }
    Lookup result;
    if (thread->is_foreign || atomic_load(&states_may_be_freed) || interpreter_is_finalizing()) {
        result = walk_any_thread(walk, state, thread->pthread);
    } else {
        uintptr_t sp = INTERRUPTED_SP(context);
        bool is_on_own_stack = range_holds(thread->machine_stack, sp, 1);
        Range live = {sp, is_on_own_stack ? thread->machine_stack.end : sp};
        result = walk_own_thread(walk, state, live);
    }
    return result == LOOKUP_OK ? walk_name_stack(walk) : result;
}

static void write_sample(const Walk *walk, Lookup result, Thread *thread, Mark now,
                         SampleKind kind, const ucontext_t *context)
{
    Weight weight = weights_take(thread, now, kind);
    Mark before = thread->sampled;
    thread->sampled = now;
    int64_t cpu_ns = weight.user_ns + weight.system_ns, ran_ns = now.cpu_ns - before.cpu_ns;
    int64_t user_ticks = now.user_ticks_ns - before.user_ticks_ns;
    if (cpu_ns <= 0)
        return;
    if (result == LOOKUP_OK && walk->stack == NO_STACK) {
        if (thread->is_foreign) {
            ADD(thread->frameless_cpu_ns, cpu_ns);
            ADD(frameless_cpu_ns, cpu_ns);
        }
        return;
    }
    if (result != LOOKUP_OK || smaller(user_ticks, ran_ns) > LONGEST_CREDIBLE_GAP) {
        cpu_ns += larger(thread->tally.balance_ns, 0);
        thread->tally.balance_ns = 0;
        ADD(spool->lost_cpu_ns[result == LOOKUP_OK ? LOSS_SIGNAL_BLOCKED : LOSS_RING_FULL], cpu_ns);
        return;
    }

    if (!walk->holds_gil)
        main_wakeup_note_work_without_gil(thread, now.cpu_ns);
    SampleRecord record = {
        .time_ns = now.wall_ns,
        .stack = walk->stack,
        .thread = thread->number,
        .flags = is_native_time(walk, INTERRUPTED_PC(context)) ? SAMPLE_NATIVE : 0,
        .user_ns = weight.user_ns,
        .system_ns = weight.system_ns,
    };
    if (now.page_faults != before.page_faults)
        record.flags |= SAMPLE_FAULTED;
    /* If it never blocked, its time off the CPU was a wait for a core, here. Left to the
     * observer, that would be charged to the next line that does block. */
    if (now.voluntary_switches == before.voluntary_switches) {
        record.flags |= SAMPLE_NEVER_BLOCKED;
        record.wait_ns = thread_claim_wait(thread, now.wall_ns, now.cpu_ns,
                                           now.wall_ns - before.wall_ns - ran_ns);
    }
    if (record.flags & SAMPLE_NATIVE && !is_runtime_code(INTERRUPTED_PC(context)))
        pools_note_running(walk->stack, INTERRUPTED_PC(context));
    if (!spool_write(RECORD_SAMPLE, &record, sizeof record))
        ADD(spool->lost_cpu_ns[LOSS_RING_FULL], cpu_ns);
}

static bool take_sample(Walk *walk, Thread *thread, Mark now, SampleKind kind,
                        const ucontext_t *context)
{
    Lookup result = find_stack(walk, thread, context);
    if (result == LOOKUP_UNREADABLE)
        return false; /* caught while relinking frames: the next sample carries this time */
    if (!weights_note_stack(thread, now, kind, result == LOOKUP_OK ? walk->stack : NO_STACK))
        return false;
    write_sample(walk, result, thread, now, kind, context);
    return true;
}

/* With cold caches, system calls are most of a sample's cost, so the usual one makes only two. */
static Mark read_own_clocks(const Thread *thread, bool follows_tick)
{
    struct rusage usage = {.ru_nvcsw = -2};
    bool has_usage = getrusage(RUSAGE_THREAD, &usage) == 0;
    Mark now = {
        .wall_ns = now_ns(),
        .user_ticks_ns = read_clock(thread_clock(0, CPU_USER_TICKS)),
        .voluntary_switches = usage.ru_nvcsw,
        .page_faults = usage.ru_minflt + usage.ru_majflt,
    };
    /* The tick has just brought the sum up to date. Its two parts are only estimates. */
    now.cpu_ns = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * SECOND +
                 (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * MICROSECOND;
    const Mark *before = &thread->sampled;
    int64_t user_ns = now.user_ticks_ns - before->user_ticks_ns, slack_ns = settings.tick_ns / 8;
    bool ran_in_user_mode = has_usage && follows_tick &&
                            now.voluntary_switches == before->voluntary_switches &&
                            labs(now.wall_ns - before->wall_ns - user_ns) < slack_ns &&
                            labs(now.cpu_ns - before->cpu_ns - user_ns) < slack_ns;
    if (ran_in_user_mode && !LOAD(thread->fine_period_ns)) {
        now.all_ticks_ns = before->all_ticks_ns + user_ns;
    } else {
        now.all_ticks_ns = read_clock(thread_clock(0, CPU_ALL_TICKS));
        now.cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
    }
    return now;
}

static bool sample_unless_resting(Walk *walk, Thread *thread, const siginfo_t *signal,
                                  const ucontext_t *context)
{
    Mark now = read_own_clocks(thread, signal->si_code == SI_TIMER);
    STORE(thread->signalled_cpu_ns, now.cpu_ns);
    SampleKind kind = weights_note_signal(thread, now, signal->si_code != SI_TIMER);
    if (kind == NO_SAMPLE || now.cpu_ns < thread->rests_until_cpu_ns)
        return false;
    bool is_taken = take_sample(walk, thread, now, kind, context);

    /* The timer counts our time too, so slow samples could leave the program none. */
    if (now_ns() - now.wall_ns > smaller(SLOW_SAMPLE, settings.period_ns / 2)) {
        int64_t cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT));
        int64_t rest = smaller((cpu_ns - now.cpu_ns) * REST_PER_WORK, LONGEST_CREDIBLE_GAP / 2);
        thread->rests_until_cpu_ns = cpu_ns + rest;
    }
    return is_taken;
}

static void work(void *pointer)
{
    Workspace *workspace = pointer;
    /* Looked up again: a thread that was dropped before we had the workspace is not waited for. */
    Thread *thread = thread_of_signal(workspace->signal);
    if (!thread)
        return;
    int64_t began_ns = now_ns();
    STORE(workspace->tid, LOAD(thread->tid));
    signal_stack_note_signal(thread, workspace->context);
    main_wakeup_note_signal(thread, began_ns);
    thread_begin_signal(thread);
    ADD(samples_taken,
        sample_unless_resting(&workspace->walk, thread, workspace->signal, workspace->context));
    thread_end_signal(thread);
    ADD(time_taken_ns, now_ns() - began_ns);
}

bool handler_take_sample(const siginfo_t *signal, ucontext_t *context)
{
    if (!thread_of_signal(signal))
        return false;
    Workspace *workspace = borrow_workspace();
    if (workspace) { /* or else the next sample carries this time */
        workspace->signal = signal;
        workspace->context = context;
        call_on_stack(work, workspace, workspace->stack + sizeof workspace->stack);
        return_workspace(workspace);
    }
    return true;
}

/* A thread can be killed in the handler, or another handler can jump out of it if the program has
 * changed our sa_mask. Then it is gone, or runs on, or sleeps in a call that we never make. */
static bool has_left_handler(pid_t tid, int64_t first_cpu_ns)
{
    int64_t cpu_ns = read_clock(thread_clock(tid, CPU_EXACT));
    if (tid == own_tid() || cpu_ns < 0 || cpu_ns - first_cpu_ns > LONGEST_SAMPLE)
        return true;
    long call = sleeping_call(tid).number;
    return call >= 0 && call != SYS_process_vm_readv && call != SYS_pread64 &&
           call != SYS_getrusage && call != SYS_clock_gettime;
}

/* There is no time-out. The handler takes no lock, so it ends as soon as its thread has a core. */
static void await_workspace(int index)
{
    const struct timespec pause = as_timespec(100 * MICROSECOND);
    pid_t watched = 0;
    int64_t first_cpu_ns = 0, next_check_ns = now_ns() + LONGEST_SAMPLE;
    while (atomic_load(&workspaces_in_use) >> index & 1) {
        nanosleep(&pause, NULL);
        pid_t tid = LOAD(workspaces[index].tid);
        if (now_ns() < next_check_ns || !tid)
            continue;
        next_check_ns = now_ns() + LONGEST_SAMPLE / 10;
        if (tid != watched)
            first_cpu_ns = read_clock(thread_clock(watched = tid, CPU_EXACT));
        if (has_left_handler(tid, first_cpu_ns))
            return;
    }
}

void handler_await_others(void)
{
    for (uint64_t used = atomic_load(&workspaces_in_use); used; used &= used - 1)
        await_workspace(__builtin_ctzll(used));
}

void handler_distrust_states(void)
{
    atomic_store(&states_may_be_freed, true);
    handler_await_others();
}

void handler_forget_others(void)
{
    atomic_store(&workspaces_in_use, 0);
    signal_stacks_forget_others();
}

void handler_reset(void)
{
    STORE(frameless_cpu_ns, 0);
    disposition_reset();
    main_wakeup_reset();
    signal_calls_follow_process();
    pools_forget();
}

int64_t handler_frameless_cpu(void) { return LOAD(frameless_cpu_ns); }

HandlerTotals handler_totals(void)
{
    return (HandlerTotals){LOAD(samples_taken), LOAD(time_taken_ns)};
}
