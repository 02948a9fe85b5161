#include "threads.h"

#include <pthread.h>

#include "basics.h"
#include "spool.h"
#include "timers.h"

enum { LARGEST_TRUSTED_STACK = 8 << 20, SLOT_HINTS = 4096 };

/* Never freed: a handler may be running at any time. Untouched slots cost no memory. */
static Thread slots[MAX_THREADS];
static _Atomic int slot_count;
static uint32_t threads_ever;
static int64_t observed_cpu_ns;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uintptr_t lock_holder;

void threads_lock(void)
{
    pthread_mutex_lock(&lock);
    STORE(lock_holder, thread_pointer());
}

void threads_unlock(void)
{
    STORE(lock_holder, 0);
    pthread_mutex_unlock(&lock);
}

bool threads_try_lock(void)
{
    struct timespec deadline = as_timespec(read_clock(CLOCK_REALTIME) + SECOND);
    if (LOAD(lock_holder) == thread_pointer() || pthread_mutex_timedlock(&lock, &deadline) != 0)
        return false;
    STORE(lock_holder, thread_pointer());
    return true;
}

void threads_forget_all(void)
{
    memset(slots, 0, (size_t)slot_count * sizeof *slots);
    slot_count = 0;
    observed_cpu_ns = 0;
    timers_forget();
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    STORE(lock_holder, 0);
}

void threads_drop_all(void)
{
    for (int slot = 0; slot < slot_count; slot++) {
        slots[slot].pthread = 0;
        slots[slot].tid = 0;
    }
    observed_cpu_ns = 0;
}

static Thread *slot_of_own_pthread(void)
{
    unsigned long own = (unsigned long)pthread_self();
    static _Atomic uint16_t hints[SLOT_HINTS];
    _Atomic uint16_t *hint = &hints[hash_with(0, own) % SLOT_HINTS];
    Thread *likely = &slots[LOAD(*hint)];
    if (atomic_load(&likely->pthread) == own)
        return likely;
    for (int slot = 0, count = LOAD(slot_count); slot < count; slot++) {
        if (atomic_load(&slots[slot].pthread) == own) {
            STORE(*hint, (uint16_t)slot);
            return &slots[slot];
        }
    }
    return NULL;
}

Thread *thread_of_signal(const siginfo_t *signal)
{
    if (signal->si_code == POLL_IN) /* from a fine timer */
        return slot_of_own_pthread();
    uintptr_t offset = (uintptr_t)signal->si_value.sival_ptr - (uintptr_t)slots;
    if (signal->si_code != SI_TIMER || offset >= sizeof slots || offset % sizeof *slots != 0)
        return NULL;
    Thread *thread = &slots[offset / sizeof *slots];
    return thread->pthread == (unsigned long)pthread_self() ? thread : NULL;
}

const Thread *thread_own(void)
{
    /* A new thread can have the pthread_t of one that has gone, whose slot is about to be reused. */
    const Thread *thread = slot_of_own_pthread();
    return thread && thread->tid == own_tid() ? thread : NULL;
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

/* `mark`, moved on by the time between the other two. */
static Mark moved_on(Mark mark, Mark from, Mark until)
{
    mark.wall_ns += until.wall_ns - from.wall_ns;
    mark.cpu_ns += until.cpu_ns - from.cpu_ns;
    mark.all_ticks_ns += until.all_ticks_ns - from.all_ticks_ns;
    mark.user_ticks_ns += until.user_ticks_ns - from.user_ticks_ns;
    return mark;
}

/* The wall clock is stored last and loaded first, so the other clocks are at least as new. */
static void store_mark(SharedMark *shared, Mark mark)
{
    STORE(shared->cpu_ns, mark.cpu_ns);
    STORE(shared->all_ticks_ns, mark.all_ticks_ns);
    STORE(shared->user_ticks_ns, mark.user_ticks_ns);
    atomic_store_explicit(&shared->wall_ns, mark.wall_ns, memory_order_release);
}

static Mark load_mark(const SharedMark *shared)
{
    Mark mark = {.wall_ns = atomic_load_explicit(&shared->wall_ns, memory_order_acquire)};
    mark.cpu_ns = LOAD(shared->cpu_ns);
    mark.all_ticks_ns = LOAD(shared->all_ticks_ns);
    mark.user_ticks_ns = LOAD(shared->user_ticks_ns);
    return mark;
}

void thread_skip(Thread *thread, Mark from, Mark until)
{
    store_mark(&thread->skipped, moved_on(load_mark(&thread->skipped), from, until));
}

void thread_begin_signal(Thread *thread)
{
    Mark skipped = load_mark(&thread->skipped);
    if (skipped.wall_ns == thread->skipped_seen.wall_ns)
        return;
    thread->sampled = moved_on(thread->sampled, thread->skipped_seen, skipped);
    thread->sampled.voluntary_switches = -1;
    thread->skipped_seen = skipped;
}

void thread_end_signal(Thread *thread)
{
    store_mark(&thread->sampled_less_skipped,
               moved_on(thread->sampled, thread->skipped_seen, (Mark){0}));
}

Mark thread_last_sampled(const Thread *thread)
{
    Mark skipped = load_mark(&thread->skipped);
    return moved_on(load_mark(&thread->sampled_less_skipped), (Mark){0}, skipped);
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
    if (!thread->is_armed && ran > 0 &&
        !(thread_lacks_timer(thread) && thread_is_spared_signals(thread))) {
        Loss cause = thread->blocks_signal        ? LOSS_SIGNAL_BLOCKED
                     : thread_lacks_timer(thread) ? LOSS_NO_TIMER
                                                  : LOSS_SIGNAL_TAKEN;
        ADD(spool->lost_cpu_ns[cause], ran);
    }
    return ran;
}

/* ---- Coming and going ---- */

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

static Thread *add_thread(pid_t tid, unsigned long pthread, const PyThreadState *state,
                          const char *name, uint32_t flags, bool is_foreign)
{
    int64_t cpu_ns = read_clock(thread_clock(tid, CPU_EXACT)), wall_ns = now_ns();
    Thread *thread = thread_with_tid(0);
    if (cpu_ns < 0)
        return NULL;
    if (!thread && slot_count == MAX_THREADS) {
        spool_note_trouble(TROUBLE_MANY_THREADS);
        return NULL;
    }
    for (int slot = 0; slot < slot_count; slot++)
        if (slots[slot].pthread == pthread &&
            read_clock(thread_clock(slots[slot].tid, CPU_EXACT)) < 0)
            slots[slot].pthread = 0; /* a native thread that has gone; a signal must not find it */
    if (!thread)
        thread = &slots[slot_count++];
    /* Not by assignment: handlers read the first two fields of every slot at any time. */
    memset(&thread->number, 0, sizeof *thread - offsetof(Thread, number));
    thread->number = ++threads_ever;
    thread->is_foreign = is_foreign;
    thread->machine_stack = is_foreign ? (Range){0} : own_machine_stack();
    thread->first_state = thread->state = state;
    thread->observed_wall_ns = wall_ns;
    thread->observed_cpu_ns = thread->mask_read_cpu_ns = thread->fine_since_cpu_ns = cpu_ns;
    thread->charged_off_cpu_ns = wall_ns - cpu_ns;
    thread->tid = tid;
    thread->pthread = pthread;

    ThreadStartRecord record = {.thread = thread->number, .flags = flags};
    memcpy(record.name, name, strnlen(name, sizeof record.name));
    spool_write(RECORD_THREAD_START, &record, sizeof record);

    timer_add(thread);
    return thread;
}

Thread *thread_add_self(const char *name, uint32_t flags)
{
    pid_t tid = own_tid();
    Thread *thread = thread_with_tid(tid);
    if (thread) /* the observer got here first, or a thread that has gone had this id */
        thread_remove(thread);
    thread = add_thread(tid, (unsigned long)pthread_self(), PyThreadState_Get(), name, flags, false);
    if (!thread)
        return NULL;
    if (!(flags & THREAD_IS_MAIN))
        observed_cpu_ns += thread->observed_cpu_ns; /* its start-up was no helper's work */
    thread_follow_mask(thread);
    return thread;
}

void thread_add_foreign(pid_t tid, unsigned long pthread, const PyThreadState *state,
                        const char *name, bool blocks_signal)
{
    Thread *thread = add_thread(tid, pthread, state, name, 0, true);
    if (!thread)
        return;
    thread->blocks_signal = blocks_signal;
    timer_update(thread);
}

void thread_remove(Thread *thread)
{
    timer_remove(thread);
    Mark sampled = thread_last_sampled(thread); /* also orders its last signal before any reuse */

    ThreadEndRecord record = {.thread = thread->number};
    int64_t cpu_ns = read_clock(thread_clock(thread->tid, CPU_EXACT)), wall_ns = now_ns();
    if (cpu_ns >= thread->observed_cpu_ns) {
        int64_t ran = thread_observe(thread, cpu_ns);
        if (thread->standing_at)
            thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns - ran, 0);
        if (!thread->is_foreign) {
            int64_t owed_ns = cpu_ns - sampled.cpu_ns + thread->tally.balance_ns;
            record.cpu_ns = thread->is_armed ? larger(owed_ns, 0) : 0;
            record.wait_ns = thread_claim_wait(thread, wall_ns, cpu_ns, INT64_MAX);
        }
    } else if (thread->standing_at) {
        wall_ns = thread->observed_wall_ns;
        thread_report_wait(thread, wall_ns, INT64_MAX, wall_ns, 0);
    }
    /* The interpreter kills a daemon thread that wakes at shutdown, which is no end of its own. */
    if (cpu_ns >= 0 || thread->is_foreign || !interpreter_is_finalizing())
        spool_write(RECORD_THREAD_END, &record, sizeof record);
    thread->pthread = 0;
    thread->tid = 0;
}
