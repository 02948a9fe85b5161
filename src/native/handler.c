#include "handler.h"

#include <errno.h>
#include <sys/resource.h>
#include <ucontext.h>

#include "basics.h"
#include "native_time.h"
#include "own_state.h"
#include "pools.h"
#include "settings.h"
#include "spool.h"
#include "timers.h"
#include "weights.h"

#if defined(__x86_64__)
#define INTERRUPTED_PC(context) ((uintptr_t)(context)->uc_mcontext.gregs[REG_RIP])
#define INTERRUPTED_SP(context) ((uintptr_t)(context)->uc_mcontext.gregs[REG_RSP])
#elif defined(__aarch64__)
#define INTERRUPTED_PC(context) ((uintptr_t)(context)->uc_mcontext.pc)
#define INTERRUPTED_SP(context) ((uintptr_t)(context)->uc_mcontext.sp)
#else
#error "The sampler runs on x86-64 and aarch64"
#endif

/* More user time than this between two samples means that native code had the signal blocked. */
#define LONGEST_CREDIBLE_GAP (250 * MILLISECOND)

#define SLOW_SAMPLE (200 * MICROSECOND)
enum { REST_PER_WORK = 20 };

/* One for each handler that is running now. A thread's stack may be as small as 32 KiB. */
static Walk walks[64];
static _Atomic uint64_t walks_in_use;

static _Atomic int handlers_running;
static _Atomic bool states_may_be_freed;
static _Atomic int64_t frameless_cpu_ns, samples_taken, time_taken_ns;
static _Atomic bool program_ignores_signal;
static int loans; /* ctypes lets go of the GIL, so several threads can borrow the signal at once */

static Walk *borrow_walk(void)
{
    uint64_t used = atomic_load(&walks_in_use);
    while (used != UINT64_MAX) {
        int index = __builtin_ctzll(~used);
        if (atomic_compare_exchange_weak(&walks_in_use, &used, used | UINT64_C(1) << index))
            return &walks[index];
    }
    return NULL;
}

static void return_walk(Walk *walk)
{
    atomic_fetch_and(&walks_in_use, ~(UINT64_C(1) << (walk - walks)));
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

static bool sample_unless_resting(Thread *thread, const siginfo_t *signal,
                                  const ucontext_t *context)
{
    Mark now = read_own_clocks(thread, signal->si_code == SI_TIMER);
    STORE(thread->signalled_cpu_ns, now.cpu_ns);
    SampleKind kind = weights_note_signal(thread, now, signal->si_code != SI_TIMER);
    bool is_wanted = kind != NO_SAMPLE && now.cpu_ns >= thread->rests_until_cpu_ns;
    Walk *walk = is_wanted ? borrow_walk() : NULL;
    if (!walk)
        return false;
    bool is_taken = take_sample(walk, thread, now, kind, context);
    return_walk(walk);

    /* The timer counts our time too, so slow samples could leave the program none. */
    if (now_ns() - now.wall_ns > smaller(SLOW_SAMPLE, settings.period_ns / 2)) {
        int64_t cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT));
        int64_t rest = smaller((cpu_ns - now.cpu_ns) * REST_PER_WORK, LONGEST_CREDIBLE_GAP / 2);
        thread->rests_until_cpu_ns = cpu_ns + rest;
    }
    return is_taken;
}

/* Code that restores our handler with signal() drops SA_SIGINFO. x86-64 passes the pointers even
 * then; elsewhere they are garbage until the observer has mended the flags. */
static bool has_valid_arguments(void)
{
#ifdef __x86_64__
    return true;
#else
    struct sigaction current;
    return sigaction(SAMPLE_SIGNAL, NULL, &current) == 0 && current.sa_flags & SA_SIGINFO;
#endif
}

static void on_signal(int Py_UNUSED(number), siginfo_t *signal, void *context)
{
    int saved_errno = errno;
    int64_t began_ns = now_ns();
    atomic_fetch_add(&handlers_running, 1);
    Thread *thread = has_valid_arguments() ? thread_of_signal(signal) : NULL;
    if (thread) {
        thread_begin_signal(thread);
        ADD(samples_taken, sample_unless_resting(thread, signal, context));
        thread_end_signal(thread);
    }
    ADD(time_taken_ns, now_ns() - began_ns);
    atomic_fetch_sub(&handlers_running, 1);
    errno = saved_errno;
}

static bool is_installed(const struct sigaction *action)
{
    return action->sa_sigaction == on_signal;
}

void handler_claim_signal(void)
{
    struct sigaction current;
    if (loans > 0 || sigaction(SAMPLE_SIGNAL, NULL, &current) != 0)
        return;
    bool is_free = current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN;
    if (!is_installed(&current))
        program_ignores_signal = current.sa_handler == SIG_IGN;
    if (is_free || (is_installed(&current) && !(current.sa_flags & SA_SIGINFO))) {
        threads_set_signal_is_ours(false); /* a timer whose signal was ignored needs a new start */
        struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
        ours.sa_sigaction = on_signal;
        sigfillset(&ours.sa_mask); /* another handler could longjmp out of ours */
        if (sigaction(SAMPLE_SIGNAL, &ours, NULL) == 0)
            current = ours;
    }
    threads_set_signal_is_ours(is_installed(&current));
}

void handler_lend_signal(bool is_lent)
{
    loans = is_lent ? loans + 1 : (int)larger(loans - 1, 0); /* a fork in between resets it */
    if (!is_lent) {
        handler_claim_signal();
        return;
    }
    Thread *own = thread_with_tid(own_tid());
    if (own)
        thread_check_mask(own);
    threads_set_signal_is_ours(false);
    struct sigaction current;
    if (sigaction(SAMPLE_SIGNAL, NULL, &current) != 0 || !is_installed(&current))
        return;
    bool program_has_one_waiting = signal_waits_here();
    /* Either also discards it where it is pending. */
    signal(SAMPLE_SIGNAL, program_ignores_signal ? SIG_IGN : SIG_DFL);
    if (program_has_one_waiting)
        kill(getpid(), SAMPLE_SIGNAL);
}

bool handler_stands_in_for_ignoring(void) { return program_ignores_signal; }

void handler_distrust_states(void)
{
    atomic_store(&states_may_be_freed, true);
    uint64_t running = atomic_load(&walks_in_use);
    const struct timespec pause = as_timespec(100 * MICROSECOND);
    for (int64_t deadline = now_ns() + SECOND; running && now_ns() < deadline;) {
        nanosleep(&pause, NULL);
        running &= atomic_load(&walks_in_use);
    }
}

void handler_await_others(void)
{
    const struct timespec pause = as_timespec(100 * MICROSECOND);
    for (int64_t deadline = now_ns() + 5 * SECOND; handlers_running > 0 && now_ns() < deadline;)
        nanosleep(&pause, NULL);
}

void handler_forget_others(void)
{
    atomic_store(&handlers_running, 0);
    atomic_store(&walks_in_use, 0);
}

void handler_reset(void)
{
    STORE(frameless_cpu_ns, 0);
    loans = 0;
    pools_forget();
}

int64_t handler_frameless_cpu(void) { return LOAD(frameless_cpu_ns); }

HandlerTotals handler_totals(void)
{
    return (HandlerTotals){LOAD(samples_taken), LOAD(time_taken_ns)};
}
