#include "threads.h"

#include <pthread.h>

#include "basics.h"
#include "fine_timers.h"
#include "settings.h"
#include "spool.h"

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

enum { MAX_THREADS = 16384, LARGEST_TRUSTED_STACK = 8 << 20, SLOT_HINTS = 4096 };

#define OWN_PREFIX "scaleprof-"

/* Timers are checked on scheduler ticks. Taking the very first lets short threads be seen. */
#define FIRST_SAMPLE_AFTER (10 * MICROSECOND)

/* More CPU time than this with no signal suggests a mask. The slowest kernels tick at 10 ms. */
#define LONGEST_SIGNAL_SILENCE (12 * MILLISECOND)

/* Never freed: a handler may be running at any time. Untouched slots cost no memory. */
static Thread slots[MAX_THREADS];
static _Atomic int slot_count;
static uint32_t threads_ever;
static int64_t observed_cpu_ns;
static bool signal_is_ours, hosts_own_threads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void threads_lock(void) { pthread_mutex_lock(&lock); }
void threads_unlock(void) { pthread_mutex_unlock(&lock); }

void threads_forget_all(void)
{
    memset(slots, 0, (size_t)slot_count * sizeof *slots);
    slot_count = 0;
    observed_cpu_ns = 0;
    signal_is_ours = hosts_own_threads = false;
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

void threads_drop_all(void)
{
    for (int slot = 0; slot < slot_count; slot++) {
        slots[slot].pthread = 0;
        slots[slot].tid = 0;
    }
    observed_cpu_ns = 0;
    hosts_own_threads = false;
}

void threads_expect_own(void) { hosts_own_threads = true; }

Thread *thread_of_signal(const siginfo_t *signal)
{
    if (signal->si_code == POLL_IN) /* from a fine timer */
        return (Thread *)thread_own();
    uintptr_t offset = (uintptr_t)signal->si_value.sival_ptr - (uintptr_t)slots;
    if (signal->si_code != SI_TIMER || offset >= sizeof slots || offset % sizeof *slots != 0)
        return NULL;
    Thread *thread = &slots[offset / sizeof *slots];
    return thread->pthread == (unsigned long)pthread_self() ? thread : NULL;
}

const Thread *thread_own(void)
{
    unsigned long own = (unsigned long)pthread_self();
    static _Atomic uint16_t hints[SLOT_HINTS];
    _Atomic uint16_t *hint = &hints[hash_with(0, own) % SLOT_HINTS];
    const Thread *likely = &slots[LOAD(*hint)];
    if (LOAD(likely->pthread) == own)
        return likely;
    for (int slot = 0, count = LOAD(slot_count); slot < count; slot++) {
        if (LOAD(slots[slot].pthread) == own) {
            STORE(*hint, (uint16_t)slot);
            return &slots[slot];
        }
    }
    return NULL;
}

int threads_slot_count(void) { return slot_count; }
Thread *thread_in_slot(int slot) { return slots[slot].tid ? &slots[slot] : NULL; }
int64_t threads_observed_cpu(void) { return observed_cpu_ns; }

Thread *thread_with_tid(pid_t tid)
{
    for (int slot = 0; slot < slot_count; slot++)
        if (slots[slot].tid == tid)
            return &slots[slot];
    return NULL;
}

/* ---- Time ---- */

Mark thread_read_clocks(const Thread *thread)
{
    return (Mark){
        .wall_ns = now_ns(),
        .cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT)),
        .all_ticks_ns = read_clock(thread_clock(thread->tid, CPU_ALL_TICKS)),
        .user_ticks_ns = read_clock(thread_clock(thread->tid, CPU_USER_TICKS)),
        .voluntary_switches = -1,
    };
}

int64_t thread_owed_wait(Thread *thread, int64_t wall_ns, int64_t cpu_ns)
{
    return wall_ns - cpu_ns - LOAD(thread->charged_off_cpu_ns);
}

int64_t thread_claim_wait(Thread *thread, int64_t wall_ns, int64_t cpu_ns, int64_t most)
{
    int64_t charged = LOAD(thread->charged_off_cpu_ns), claim;
    do {
        claim = smaller(wall_ns - cpu_ns - charged, most);
        if (claim <= 0)
            return 0;
    } while (!atomic_compare_exchange_weak(&thread->charged_off_cpu_ns, &charged, charged + claim));
    return claim;
}

void thread_report_wait(Thread *thread, int64_t wall_ns, int64_t most, int64_t end_ns,
                        uint32_t flags)
{
    SampleRecord record = {
        .time_ns = end_ns,
        .stack = thread->standing_at,
        .thread = thread->number,
        .flags = flags | (thread->stands_with_gil ? SAMPLE_HOLDS_GIL : 0),
        .wait_ns = thread_claim_wait(thread, wall_ns, thread->observed_cpu_ns, most),
    };
    if (!spool_write(RECORD_SAMPLE, &record, sizeof record) && flags & SAMPLE_STANDING)
        ADD(thread->charged_off_cpu_ns, -record.wait_ns); /* the next report can still carry it */
    thread->reported_wall_ns = wall_ns;
}

int64_t thread_observe(Thread *thread, int64_t cpu_ns)
{
    int64_t ran = larger(cpu_ns - thread->observed_cpu_ns, 0);
    thread->observed_cpu_ns = cpu_ns;
    observed_cpu_ns += ran;
    if (!thread->is_armed && ran > 0) {
        Loss cause = thread->is_own          ? LOSS_OBSERVER
                     : thread->blocks_signal ? LOSS_SIGNAL_BLOCKED
                     : signal_is_ours        ? LOSS_NO_TIMER
                                             : LOSS_SIGNAL_TAKEN;
        ADD(spool->lost_cpu_ns[cause], ran);
    }
    return ran;
}

/* ---- Timers ---- */

static void set_timer(Thread *thread, bool running)
{
    /* Beside a fine timer it must see every tick, to tell which of them came in the kernel. */
    int64_t period_ns = smaller(larger(settings.period_ns, MILLISECOND), CPU_TIMER_PERIOD);
    if (thread->fine_timer)
        period_ns = FIRST_SAMPLE_AFTER;
    struct itimerspec schedule = {0};
    if (!running)
        fine_timer_remove(thread);
    else
        schedule = (struct itimerspec){.it_interval = as_timespec(period_ns),
                                       .it_value = as_timespec(FIRST_SAMPLE_AFTER)};
    if (thread->has_timer)
        timer_settime(thread->timer, 0, &schedule, NULL);
}

static void create_timer(Thread *thread)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
    event.sigev_value.sival_ptr = thread;
    event.sigev_notify_thread_id = thread->tid;
    clockid_t clock = thread_clock(thread->tid, CPU_EXACT);
    thread->has_timer = !thread->is_own && timer_create(clock, &event, &thread->timer) == 0;
}

static void delete_timer(Thread *thread)
{
    fine_timer_remove(thread);
    if (thread->has_timer)
        timer_delete(thread->timer);
    thread->has_timer = false;
}

static void update_timer(Thread *thread)
{
    bool wanted = thread->has_timer && signal_is_ours && !thread->blocks_signal;
    if (wanted == thread->is_armed)
        return;
    Mark now = thread_read_clocks(thread), *sampled = &thread->sampled;
    if (wanted) { /* what ran unsampled must not land on the next line that is sampled */
        sampled->wall_ns += now.wall_ns - thread->disarmed.wall_ns;
        sampled->cpu_ns += now.cpu_ns - thread->disarmed.cpu_ns;
        sampled->all_ticks_ns += now.all_ticks_ns - thread->disarmed.all_ticks_ns;
        sampled->user_ticks_ns += now.user_ticks_ns - thread->disarmed.user_ticks_ns;
        sampled->voluntary_switches = -1;
    } else {
        thread->disarmed = now;
    }
    thread->is_armed = wanted;
    set_timer(thread, wanted && !thread->is_held); /* else thread_follow_mask starts it */
}

bool thread_lacks_timer(const Thread *thread)
{
    return !thread->has_timer && signal_is_ours && !thread->blocks_signal && !thread->is_own;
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
    for (int slot = 0; slot < slot_count; slot++) {
        if (!slots[slot].tid)
            continue;
        /* Stopping it is not enough. From Linux 6.13 a timer's discarded signal is queued again
         * when a handler comes back, and its thread may have blocked it by then. */
        (is_ours ? create_timer : delete_timer)(&slots[slot]);
        update_timer(&slots[slot]);
    }
}

/* The timer ran on behind a mask, so nothing since the last sample has a line. */
static void give_way_late(Thread *thread)
{
    thread->blocks_signal = true;
    update_timer(thread);
    thread->disarmed = thread->sampled;
    ADD(spool->lost_cpu_ns[LOSS_SIGNAL_BLOCKED],
        larger(thread->observed_cpu_ns - thread->sampled.cpu_ns, 0));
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
    update_timer(own);
    if (was_armed && own->is_armed)
        set_timer(own, true);
}

/* A long system call is silent too, but earns no user time. */
static bool has_missed_signals(const Thread *thread)
{
    int64_t user_ns = read_clock(thread_clock(thread->tid, CPU_USER_TICKS));
    return user_ns - thread->sampled.user_ticks_ns > LONGEST_SIGNAL_SILENCE;
}

bool thread_follow_native_mask(Thread *thread)
{
    int64_t known_at_ns = larger(thread->mask_read_cpu_ns, LOAD(thread->signalled_cpu_ns));
    if (thread->is_held || thread->is_own ||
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
        update_timer(thread);
    }
    return false;
}

/* ---- Coming and going ---- */

static Thread *add_thread(pid_t tid, unsigned long pthread, const PyThreadState *state,
                          const char *name, bool is_main)
{
    int64_t cpu_ns = read_clock(thread_clock(tid, CPU_EXACT)), wall_ns = now_ns();
    Thread *thread = thread_with_tid(0);
    if (cpu_ns < 0 || (!thread && slot_count == MAX_THREADS))
        return NULL;
    for (int slot = 0; slot < slot_count; slot++)
        if (slots[slot].pthread == pthread &&
            read_clock(thread_clock(slots[slot].tid, CPU_EXACT)) < 0)
            slots[slot].pthread = 0; /* a native thread that has gone; a signal must not find it */
    if (!thread)
        thread = &slots[slot_count++];
    *thread = (Thread){
        .tid = tid,
        .number = ++threads_ever,
        .pthread = pthread,
        .is_own = hosts_own_threads && strncmp(name, OWN_PREFIX, strlen(OWN_PREFIX)) == 0,
        .first_state = state,
        .state = state,
        .observed_wall_ns = wall_ns,
        .observed_cpu_ns = cpu_ns,
        .mask_read_cpu_ns = cpu_ns,
        .fine_since_cpu_ns = cpu_ns,
        .charged_off_cpu_ns = wall_ns - cpu_ns,
    };

    ThreadStartRecord record = {.thread = thread->number, .is_main = is_main};
    memcpy(record.name, name, strnlen(name, sizeof record.name));
    if (!thread->is_own)
        spool_write(RECORD_THREAD_START, &record, sizeof record);

    if (signal_is_ours)
        create_timer(thread);
    return thread;
}

static Range own_machine_stack(void)
{
    pthread_attr_t attributes;
    void *start = NULL;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &start, &size);
        pthread_attr_destroy(&attributes);
    }
    /* With no stack limit, the main thread's range reaches down to where the heap will grow. */
    uintptr_t end = (uintptr_t)start + size;
    return (Range){size > LARGEST_TRUSTED_STACK ? end - LARGEST_TRUSTED_STACK : end - size, end};
}

Thread *thread_add_self(const char *name, bool is_main)
{
    pid_t tid = own_tid();
    Thread *thread = thread_with_tid(tid);
    if (thread) /* the observer got here first, or a thread that has gone had this id */
        thread_remove(thread);
    thread = add_thread(tid, (unsigned long)pthread_self(), PyThreadState_Get(), name, is_main);
    if (!thread)
        return NULL;
    if (!is_main)
        observed_cpu_ns += thread->observed_cpu_ns; /* its start-up was no helper's work */
    thread->machine_stack = own_machine_stack();
    thread_follow_mask(thread);
    return thread;
}

void thread_add_foreign(pid_t tid, unsigned long pthread, const PyThreadState *state,
                        const char *name, bool blocks_signal)
{
    Thread *thread = add_thread(tid, pthread, state, name, false);
    if (!thread)
        return;
    thread->is_foreign = true;
    thread->blocks_signal = blocks_signal;
    update_timer(thread);
}

void thread_remove(Thread *thread)
{
    delete_timer(thread);

    ThreadEndRecord record = {.thread = thread->number};
    int64_t cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT)), wall_ns = now_ns();
    if (cpu_ns >= thread->observed_cpu_ns) {
        int64_t ran = thread_observe(thread, cpu_ns);
        if (thread->standing_at)
            thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns - ran, 0);
        if (!thread->is_foreign) {
            int64_t owed_ns = cpu_ns - thread->sampled.cpu_ns + thread->tally.balance_ns;
            record.cpu_ns = thread->is_armed ? larger(owed_ns, 0) : 0;
            record.wait_ns = thread_claim_wait(thread, wall_ns, cpu_ns, INT64_MAX);
        }
    } else if (thread->standing_at) {
        wall_ns = thread->observed_wall_ns;
        thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns, 0);
    }
    spool_write(RECORD_THREAD_END, &record, sizeof record);
    thread->pthread = 0;
    thread->tid = 0;
}
