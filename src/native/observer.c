#include "handler.h"

#include <linux/futex.h>
#include <sys/resource.h>

#include "basics.h"
#include "discovery.h"
#include "errands.h"
#include "fine_timers.h"
#include "main_wakeup.h"
#include "memory_file.h"
#include "observer.h"
#include "own_threads.h"
#include "pools.h"
#include "run_delays.h"
#include "spool.h"
#include "tasks.h"
#include "timers.h"
#include "waits.h"

#define ROUND_PERIOD (10 * MILLISECOND)
/* While every thread either runs without a pause or stays parked, there is little to see. */
#define CALM_ROUND_PERIOD (30 * MILLISECOND)
#define CALM_AFTER (1500 * MILLISECOND)
#define CLOSE_ROUND_PERIOD (3 * MILLISECOND)
#define CLOSE_ROUNDS_LAST SECOND
#define LONGEST_ROUND_PERIOD (500 * MILLISECOND)
#define LONGEST_PASSING_PERIOD (50 * MILLISECOND)
#define MEMORY_PERIOD (50 * MILLISECOND)

/* With thousands of threads, rounds are spaced out to use at most 1/50 of a core. */
enum { REST_PER_WORK = 50 };

static pthread_t observer;
static pthread_mutex_t control = PTHREAD_MUTEX_INITIALIZER; /* guards the next three */
static bool is_wanted, is_running;
static int pauses;
static pid_t observer_tid;
static _Atomic uint32_t should_stop;

/* These outlive the thread, which is restarted around each fork. */
static int64_t last_round_ns, next_round_ns, next_memory_ns, close_rounds_until_ns, calm_from_ns;
static int64_t explained_cpu_ns; /* from before we started, our own, and helpers' as reported */
static long inherited_peak_kib;

static long peak_rss_kib(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_maxrss : 0;
}

static void write_peak_memory(void)
{
    long peak = peak_rss_kib();
    if (peak > inherited_peak_kib) /* until then it may be the peak of what exec replaced */
        STORE(spool->peak_rss_bytes, (int64_t)peak * 1024);
}

static int64_t write_heartbeat(void)
{
    int64_t cpu_ns = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    STORE(spool->cpu_ns, cpu_ns);
    STORE(spool->heartbeat_ns, now_ns());
    return cpu_ns;
}

void observer_write_totals(void)
{
    write_heartbeat();
    write_peak_memory();
}

void observer_init(void)
{
    inherited_peak_kib = peak_rss_kib();
    explained_cpu_ns = write_heartbeat();
    last_round_ns = now_ns();
    next_round_ns = last_round_ns + ROUND_PERIOD / 2;
    calm_from_ns = last_round_ns + CALM_AFTER;
}

/* The CPU of threads with no Python frames is what is left of the process's. The clocks are not
 * read at one instant, but the errors cancel in later rounds. */
static void report_helper_cpu(int64_t process_cpu_ns, bool may_run_errands)
{
    threads_lock();
    int64_t python_cpu_ns = threads_observed_cpu() - handler_frameless_cpu();
    threads_unlock();
    int64_t left_ns = process_cpu_ns - python_cpu_ns - explained_cpu_ns;
    int64_t reported_ns = pools_report(last_round_ns, left_ns, may_run_errands);
    explained_cpu_ns += reported_ns;
    if (reported_ns > 5 * MILLISECOND) /* less may be a running thread's clock catching up */
        calm_from_ns = last_round_ns + CALM_AFTER;
}

static void visit_threads(void)
{
    bool reports_open_waits = LOAD(spool->wants_open_waits);
    threads_lock();
    handler_claim_signal();
    discovery_scan();
    int count = threads_slot_count();
    threads_unlock();
    for (int slot = 0; slot < count; slot++) {
        threads_lock(); /* for each, so that a starting thread never waits for a whole round */
        Thread *thread = thread_in_slot(slot);
        bool was_standing = thread && thread->standing_at;
        Sighting sighting = thread ? waits_visit(thread, reports_open_waits) : AS_BEFORE;
        if (was_standing && sighting != AS_BEFORE)
            run_delays_note(thread, slot);
        if (sighting != AS_BEFORE || (thread && thread_lacks_timer(thread)))
            calm_from_ns = last_round_ns + CALM_AFTER;
        if (sighting == FROM_WAIT_TO_WAIT && LOAD(spool->times_waits_closely))
            close_rounds_until_ns = last_round_ns + CLOSE_ROUNDS_LAST;
        if (thread_in_slot(slot))
            main_wakeup_visit(thread);
        if (thread_in_slot(slot) && thread_follow_native_mask(thread)) {
            handler_lend_signal(true); /* to be rid of the stuck signal */
            handler_lend_signal(false);
        }
        bool wants_fine_timer = thread_in_slot(slot) && fine_timer_review(thread);
        threads_unlock();
        if (wants_fine_timer && !atomic_load(&should_stop))
            fine_timer_renew(slot);
    }
    if (reports_open_waits)
        atomic_store(&spool->wants_open_waits, 0);
}

static bool sleep_until(int64_t deadline_ns)
{
    for (int64_t left; !atomic_load(&should_stop) && (left = deadline_ns - now_ns()) > 0;) {
        struct timespec timeout = as_timespec(left);
        syscall(SYS_futex, &should_stop, FUTEX_WAIT_PRIVATE, 0, &timeout, NULL, 0);
    }
    return !atomic_load(&should_stop);
}

/* A child that a thread forked ends when its last thread does, with no call of exit. */
static bool is_left_alone(void)
{
    PyInterpreterState *interpreter = PyInterpreterState_Main(); /* NULL late in finalization */
    return interpreter && !interpreter_is_finalizing() &&
           !PyInterpreterState_ThreadHead(interpreter);
}

/* A long rest loses that much if the process is killed, so one costly round does not earn it. */
static int64_t rest_after(int64_t work_ns, int64_t earlier_work_ns)
{
    int64_t longest = larger(earlier_work_ns * REST_PER_WORK, LONGEST_PASSING_PERIOD);
    return smaller(work_ns * REST_PER_WORK, smaller(longest, LONGEST_ROUND_PERIOD));
}

static void *observe(void *Py_UNUSED(argument))
{
    observer_tid = own_tid();
    int64_t own_cpu_ns = 0, earlier_work_ns = 0;
    while (sleep_until(next_round_ns)) {
        if (is_left_alone())
            break;
        if (LOAD(spool->reader_has_left)) { /* this process has outlived the launcher */
            threads_lock();
            handler_lend_signal(true);
            threads_unlock();
            break;
        }
        visit_threads();
        tasks_visit();
        int64_t errands_ns = errands_take_cpu();
        explained_cpu_ns += errands_ns;
        ADD(spool->lost_cpu_ns[LOSS_OBSERVER], errands_ns);
        int64_t work_ns = read_clock(CLOCK_THREAD_CPUTIME_ID) - own_cpu_ns;
        own_cpu_ns += work_ns;
        explained_cpu_ns += work_ns;
        ADD(spool->lost_cpu_ns[LOSS_OBSERVER], work_ns);
        int64_t round_ns = now_ns();
        report_helper_cpu(write_heartbeat(), true);
        run_delays_report();

        last_round_ns = round_ns;
        if (last_round_ns >= next_memory_ns) {
            if (!safe_read_check())
                break; /* or else we would keep the process alive for ever */
            if (memory_file_is_used())
                spool->refusals |= REFUSED_READS;
            write_peak_memory();
            next_memory_ns = last_round_ns + MEMORY_PERIOD;
        }
        int64_t period = last_round_ns < close_rounds_until_ns ? CLOSE_ROUND_PERIOD
                         : last_round_ns < calm_from_ns        ? ROUND_PERIOD
                                                               : CALM_ROUND_PERIOD;
        period = larger(rest_after(work_ns, earlier_work_ns), period);
        earlier_work_ns = work_ns;
        /* Jitter, so that rounds cannot fall in step with the program. */
        next_round_ns = now_ns() + random_between(period / 2, 3 * period / 2, last_round_ns);
    }
    errands_stop();
    explained_cpu_ns += read_clock(CLOCK_THREAD_CPUTIME_ID) - own_cpu_ns;
    return NULL;
}

static void start(void)
{
    if (is_running || pauses > 0 || !is_wanted)
        return;
    atomic_store(&should_stop, 0);
    errands_prepare();
    is_running = own_thread_start(&observer, observe);
    if (!is_running) {
        errands_stop();
        spool->refusals |= REFUSED_OBSERVER;
    }
}

static void stop(void)
{
    if (!is_running)
        return;
    is_running = false;
    atomic_store(&should_stop, 1);
    syscall(SYS_futex, &should_stop, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
    own_thread_join(observer, &observer_tid);
}

static void set_wanted(bool wanted)
{
    pthread_mutex_lock(&control);
    is_wanted = wanted;
    (wanted ? start : stop)();
    pthread_mutex_unlock(&control);
}

void observer_start(void) { set_wanted(true); }
void observer_stop(void) { set_wanted(false); }

void observer_pause(void)
{
    pthread_mutex_lock(&control);
    pauses++;
    stop();
    pthread_mutex_unlock(&control);
}

void observer_resume(bool starts_anew)
{
    pthread_mutex_lock(&control);
    pauses -= pauses > 0; /* a fork in between resets it */
    is_wanted = is_wanted || starts_anew;
    start();
    pthread_mutex_unlock(&control);
}

void observer_last_round(void)
{
    STORE(spool->wants_open_waits, 1);
    visit_threads();
    errands_stop();
    report_helper_cpu(write_heartbeat(), false);
}

void observer_forget(void)
{
    control = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_wanted = is_running = false;
    pauses = 0;
    errands_forget();
}
