#include "timers.h"

#include <sys/resource.h>

#include "basics.h"
#include "fine_timers.h"
#include "settings.h"
#include "signal_stacks.h"
#include "spool.h"
#include "waits.h"

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

/* Timers are checked on scheduler ticks. Taking the very first lets short threads be seen. */
#define FIRST_SAMPLE_AFTER (10 * MICROSECOND)

/* More CPU time than this with no signal suggests a mask. The slowest kernels tick at 10 ms. */
#define LONGEST_SIGNAL_SILENCE (12 * MILLISECOND + timer_slowness_ns())

enum { DETUNED_BY_ONE_IN = 50 }; /* or up to twice that */

static bool signal_is_ours;

void timers_forget(void) { signal_is_ours = false; }

/* A period of several ticks is put off by chance, so that no work can keep step with it. */
static int64_t next_period(const Thread *thread)
{
    if (thread->fine_timer) /* it must see every tick, to tell which of them came in the kernel */
        return FIRST_SAMPLE_AFTER;
    if (settings.period_ns <= CPU_TIMER_PERIOD)
        return larger(settings.period_ns, MILLISECOND);
    int64_t least_ns = settings.period_ns / DETUNED_BY_ONE_IN;
    int64_t off_ns = random_between(-least_ns, least_ns, now_ns());
    return settings.period_ns + off_ns + (off_ns < 0 ? -least_ns : least_ns);
}

int64_t timer_slowness_ns(void) { return larger(settings.period_ns - CPU_TIMER_PERIOD, 0) * 9 / 8; }

static void set_timer(Thread *thread, bool running)
{
    struct itimerspec schedule = {0};
    if (!running)
        fine_timer_remove(thread);
    else
        schedule = (struct itimerspec){.it_interval = as_timespec(next_period(thread)),
                                       .it_value = as_timespec(FIRST_SAMPLE_AFTER)};
    if (thread->has_timer)
        timer_settime(thread->timer, 0, &schedule, NULL);
}

/* Each timer holds one of the user's queued signals. Where those are few, the program may need
 * them all, and the observer samples instead. */
static bool can_spare_signals(void)
{
    enum { FEW = 256 };
    static struct rlimit queued; /* asked for once: a later seccomp filter may forbid it */
    if (!queued.rlim_max && getrlimit(RLIMIT_SIGPENDING, &queued) != 0)
        queued = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return queued.rlim_cur >= FEW;
}

static void create_timer(Thread *thread)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
    event.sigev_value.sival_ptr = thread;
    event.sigev_notify_thread_id = thread->tid;
    clockid_t clock = thread_clock(thread->tid, CPU_EXACT);
    thread->has_timer = can_spare_signals() && timer_create(clock, &event, &thread->timer) == 0;
}

void timer_add(Thread *thread)
{
    signal_stack_look_up(thread);
    if (signal_is_ours)
        create_timer(thread);
}

void timer_remove(Thread *thread)
{
    Mark seen = thread->seen_from_outside;
    if (!waits_end_sampling(thread) && seen.wall_ns && thread->blocks_signal) {
        int64_t cpu_ns = larger(thread_read_clocks(thread).cpu_ns, thread->observed_cpu_ns);
        ADD(spool->lost_cpu_ns[LOSS_SIGNAL_BLOCKED], larger(cpu_ns - seen.cpu_ns, 0));
    }
    fine_timer_remove(thread);
    if (thread->has_timer)
        timer_delete(thread->timer);
    thread->has_timer = false;
}

/* The kernel drops a signal while another of its number is pending for the thread, so each of the
 * program's has a slight chance of being lost to ours. A thread that keeps getting them is
 * therefore sent none. */
static bool shares_signal(const Thread *thread) { return LOAD(thread->programs_signals) >= 16; }

void timer_update(Thread *thread)
{
    thread->is_harmed_by_signal = signal_stack_is_too_small(thread) || shares_signal(thread);
    bool wanted = thread->has_timer && signal_is_ours && !thread->blocks_signal &&
                  !thread->is_harmed_by_signal;
    bool needs_stand_in =
        signal_is_ours && thread_is_spared_signals(thread) && !thread->seen_from_outside.wall_ns;
    if (wanted == thread->is_armed && !needs_stand_in)
        return;
    Mark now = thread_read_clocks(thread);
    if (needs_stand_in)
        thread->seen_from_outside = now;
    if (wanted == thread->is_armed)
        return;
    if (wanted) {
        /* What ran unsampled must not land on the next line that is sampled, unless it was so brief
         * that the observer, which stood in, never saw it. */
        bool stood_in = thread->seen_from_outside.cpu_ns == thread->disarmed.cpu_ns &&
                        thread->seen_from_outside.wall_ns;
        if (waits_end_sampling(thread) || !stood_in)
            thread_skip(thread, thread->disarmed, now);
    } else {
        thread->disarmed = now;
    }
    thread->is_armed = wanted;
    set_timer(thread, wanted && !thread->is_held); /* else thread_follow_mask starts it */
}

/* Threads block every signal so that those for the process go to the main one, as does the thread
 * of multiprocessing that hands over a data loader's tensors. */
bool thread_is_spared_signals(const Thread *thread)
{
    return thread->blocks_signal ? thread->tid != getpid() : thread->is_harmed_by_signal;
}

bool thread_lacks_timer(const Thread *thread)
{
    bool is_refused = !thread->has_timer && !thread->blocks_signal;
    return signal_is_ours && (is_refused || thread_is_spared_signals(thread));
}

void thread_set_fine_timer(Thread *thread, void *timer, int64_t period_ns)
{
    thread->fine_timer = timer;
    STORE(thread->fine_period_ns, period_ns);
    set_timer(thread, thread->is_armed && !thread->is_held);
}

void threads_set_signal_is_ours(bool is_ours)
{
    if (is_ours == signal_is_ours)
        return;
    signal_is_ours = is_ours;
    for (int slot = 0; slot < threads_slot_count(); slot++) {
        Thread *thread = thread_in_slot(slot);
        if (!thread)
            continue;
        /* Stopping it is not enough. From Linux 6.13 a timer's discarded signal is queued again
         * when a handler comes back, and its thread may have blocked it by then. */
        (is_ours ? create_timer : timer_remove)(thread);
        timer_update(thread);
    }
}

/* The timer ran on behind a mask, so nothing since the last sample has a line. */
static void give_way_late(Thread *thread)
{
    thread->blocks_signal = true;
    timer_update(thread);
    thread->disarmed = thread_last_sampled(thread);
    ADD(spool->lost_cpu_ns[LOSS_SIGNAL_BLOCKED],
        larger(thread->observed_cpu_ns - thread->disarmed.cpu_ns, 0));
}

/* A thread's own queue is served before the process's, so ours comes first if it is there. */
static void take_back_own_signal(void)
{
    sigset_t ours = sample_signal_alone();
    siginfo_t taken;
    for (int timers = 2; timers > 0; timers--) {
        if (sigtimedwait(&ours, &taken, &(struct timespec){0}) <= 0)
            return;
        if (!thread_of_signal(&taken)) {
            kill(getpid(), SAMPLE_SIGNAL);
            return;
        }
    }
}

void thread_check_mask(Thread *own)
{
    if (!own->is_armed || !own_mask_blocks_signal())
        return;
    give_way_late(own);
    if (signal_waits_here())
        take_back_own_signal();
}

void thread_hold_timer(Thread *own)
{
    thread_check_mask(own);
    own->is_held = true;
    if (own->is_armed)
        set_timer(own, false);
}

void thread_follow_mask(Thread *own)
{
    own->is_held = false;
    own->blocks_signal = own_mask_blocks_signal();
    bool was_armed = own->is_armed;
    timer_update(own);
    if (was_armed && own->is_armed)
        set_timer(own, true);
}

/* A long system call is silent too, but earns no user time. */
static bool has_missed_signals(const Thread *thread)
{
    int64_t user_ns = read_clock(thread_clock(thread->tid, CPU_USER_TICKS));
    return user_ns - thread_last_sampled(thread).user_ticks_ns > LONGEST_SIGNAL_SILENCE;
}

bool thread_follow_native_mask(Thread *thread)
{
    if (signal_stack_is_modest(LOAD(thread->signal_stack_size)) || shares_signal(thread))
        timer_update(thread); /* the handler may have seen it first */
    int64_t known_at_ns = larger(thread->mask_read_cpu_ns, LOAD(thread->signalled_cpu_ns));
    if (thread->is_held ||
        thread->observed_cpu_ns - known_at_ns < LONGEST_SIGNAL_SILENCE ||
        !(thread->is_armed ? has_missed_signals(thread) : thread->blocks_signal))
        return false;
    thread->mask_read_cpu_ns = thread->observed_cpu_ns;
    SignalStatus status = signal_status_of(thread->tid, thread->blocks_signal);
    if (thread->is_armed && status.is_blocked) {
        give_way_late(thread);
        return !status.waits_for_process;
    }
    if (thread->is_armed) {
        /* From Linux 6.13 a timer stops for good if its signal is ignored for a moment. */
        set_timer(thread, true);
    } else if (status.is_known && !status.is_blocked) {
        thread->blocks_signal = false;
        timer_update(thread);
    }
    return false;
}
