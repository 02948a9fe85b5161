#include "fine_timers.h"

#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "basics.h"
#include "errands.h"
#include "settings.h"
#include "spool.h"
#include "timers.h"

/* In CPU time. Brief bursts in step with the tick may never meet it. */
#define LONGEST_WITHOUT_SIGNAL (30 * MILLISECOND)
#define RENEWED_AFTER (400 * MILLISECOND)

/* Each takes a page of the memory that a user may lock, which the program may need. */
enum { MOST_TIMERS = 128 };

/* In percent. A period close to the round one would again keep step with the tick for a while. */
enum { LEAST_DETUNING = 3, MOST_DETUNING = 12 };

static bool is_refused;
static int timer_count;

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* It never fires in the kernel, where its signal would interrupt a call that is about to block. */
static long open_event(pid_t tid, int64_t period_ns)
{
    struct perf_event_attr event = {
        .type = PERF_TYPE_SOFTWARE,
        .size = PERF_ATTR_SIZE_VER0,
        .config = PERF_COUNT_SW_TASK_CLOCK,
        .sample_period = (uint64_t)period_ns,
        .disabled = 1,
        .exclude_kernel = 1,
        .exclude_hv = 1,
    };
    return syscall(SYS_perf_event_open, &event, tid, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

bool fine_timers_probe(void) { return open_event(0, SECOND) >= 0; }

void fine_timers_init(void)
{
    is_refused = false;
    timer_count = 0;
}

bool fine_timers_are_on_trial(void) { return settings.period_ns >= settings.tick_ns; }

/* A long system call is silent too, but meets ticks. */
static bool has_met_no_tick(const Thread *thread)
{
    int64_t ticks_ns = read_clock(thread_clock(thread->tid, CPU_ALL_TICKS));
    return ticks_ns - thread_last_sampled(thread).all_ticks_ns < LONGEST_WITHOUT_SIGNAL / 2;
}

static bool is_wanted(const Thread *thread)
{
    const StepTest *test = &thread->step_test;
    if (!fine_timers_are_on_trial() || LOAD(test->wants_trial) || LOAD(test->is_in_step))
        return true;
    if (thread->fine_timer)
        return LOAD(test->trial_ended_cpu_ns) <= thread->fine_since_cpu_ns;
    int64_t seen_ns = larger(LOAD(thread->signalled_cpu_ns), thread->fine_since_cpu_ns);
    return thread->observed_cpu_ns - seen_ns > LONGEST_WITHOUT_SIGNAL + timer_slowness_ns() &&
           has_met_no_tick(thread);
}

static bool is_due(const Thread *thread)
{
    if (is_refused || !thread->is_armed || thread->is_held || !is_wanted(thread))
        return false;
    int64_t used_ns = thread->observed_cpu_ns - thread->fine_since_cpu_ns;
    return thread->fine_timer ? used_ns >= RENEWED_AFTER
                              : timer_count < MOST_TIMERS && used_ns >= MILLISECOND;
}

bool fine_timer_review(Thread *thread)
{
    bool is_parked = thread->observed_wall_ns - thread->ran_wall_ns > SECOND / 2;
    if (thread->fine_timer && (is_parked || !is_wanted(thread))) {
        fine_timer_remove(thread);
        thread_set_fine_timer(thread, NULL, 0);
    }
    return is_due(thread);
}

static int64_t next_period(int64_t last_ns)
{
    /* On trial it must come as often as the ticks that it is compared with. */
    int64_t round_ns = smaller(settings.period_ns, larger(CPU_TIMER_PERIOD, settings.tick_ns));
    int64_t off_ns =
        random_between(round_ns * LEAST_DETUNING / 100, round_ns * MOST_DETUNING / 100, now_ns());
    return round_ns + (last_ns && last_ns < round_ns ? off_ns : -off_ns);
}

/* The mapping keeps the event alive with no descriptor. A fork does not copy it. */
static void *map_event(long descriptor, pid_t tid)
{
    struct f_owner_ex owner = {F_OWNER_TID, tid};
    if (syscall(SYS_fcntl, descriptor, F_SETOWN_EX, &owner) != 0 ||
        syscall(SYS_fcntl, descriptor, F_SETSIG, SAMPLE_SIGNAL) != 0 ||
        syscall(SYS_fcntl, descriptor, F_SETFL, O_ASYNC) != 0)
        return NULL;
    long page = syscall(SYS_mmap, NULL, page_size(), PROT_READ, MAP_SHARED, descriptor, 0L);
    return page == -1 ? NULL : (void *)page;
}

static void renew(void *slot_pointer)
{
    int slot = *(int *)slot_pointer;
    threads_lock();
    Thread *thread = thread_in_slot(slot);
    pid_t tid = thread ? thread->tid : 0;
    int64_t period_ns = next_period(thread ? LOAD(thread->fine_period_ns) : 0);
    threads_unlock();
    if (!tid)
        return;
    is_refused = !may_try(settings.filter_allows_perf);
    long descriptor = is_refused ? -1 : open_event(tid, period_ns);
    if (descriptor < 0) {
        is_refused = is_refused || errno != ESRCH;
        return;
    }
    void *page = map_event(descriptor, tid);
    bool is_out_of_room = !page && errno != ESRCH;

    threads_lock();
    if (thread->tid == tid && is_due(thread)) {
        fine_timer_remove(thread);
        thread_set_fine_timer(thread, page, page ? period_ns : 0);
        timer_count += page != NULL;
        if (page)
            syscall(SYS_ioctl, descriptor, PERF_EVENT_IOC_ENABLE, 0);
    } else if (page) {
        syscall(SYS_munmap, page, page_size());
    }
    syscall(SYS_close, descriptor); /* under the lock, or it would outlast a removal */
    is_refused = is_out_of_room;
    threads_unlock();
}

void fine_timer_renew(int slot)
{
    if (!errand_run(renew, &slot))
        is_refused = true;
    if (is_refused)
        spool->refusals |= REFUSED_FINE_TIMERS;
}

void fine_timer_remove(Thread *thread)
{
    if (thread->fine_timer) {
        syscall(SYS_munmap, thread->fine_timer, page_size());
        timer_count--;
    }
    thread->fine_timer = NULL;
    thread->fine_since_cpu_ns = thread->observed_cpu_ns;
    STORE(thread->fine_period_ns, 0);
}
