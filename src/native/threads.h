/* The threads that run Python code, and their clocks. */
#ifndef SCALEPROF_THREADS_H
#define SCALEPROF_THREADS_H

#include "stacks.h"

#include "in_step.h"
#include "masks.h"

/* A thread's clocks at one moment. */
typedef struct {
    int64_t wall_ns, cpu_ns, all_ticks_ns, user_ticks_ns;
    long voluntary_switches; /* negative if not known */
    long page_faults;
} Mark;

/* The same for another thread to read. Each clock is sound alone; two may be a sample apart. */
typedef struct {
    _Atomic int64_t wall_ns, cpu_ns, all_ticks_ns, user_ticks_ns;
} SharedMark;

/* For weights.c. */
typedef struct {
    int64_t balance_ns; /* CPU time up to the last sample that no sample has stood for */
    int64_t due_user_ns, due_system_ns, spread_system_ns, unlooked_ns;
    int64_t cpu_ns, all_ticks_ns, user_ticks_ns; /* at the CPU timer's last signal */
    int64_t fine_user_ticks_ns;                  /* at the fine timer's */
    int64_t recent_cpu_ns, recent_ticks_ns;
} Tally;

enum { MAX_THREADS = 16384 };

#define CPU_TIMER_PERIOD (4 * MILLISECOND)

typedef struct {
    /* Read in any slot, with no lock. Storing `pthread` publishes the rest to the thread itself. */
    _Atomic unsigned long pthread;
    _Atomic pid_t tid; /* 0 in a free slot */
    /* Fixed while the thread is listed */
    uint32_t number;
    bool is_foreign;     /* started by native code, or before the sampler was */
    Range machine_stack; /* empty if unknown */
    const PyThreadState *first_state;
    /* Under the lock */
    bool has_timer, is_armed, blocks_signal;
    bool is_held; /* while it changes its own mask */
    bool is_harmed_by_signal; /* see timers.c */
    int stack_changes;        /* calls under way that may install such a stack */
    timer_t timer;
    void *fine_timer;
    int64_t fine_since_cpu_ns;
    Mark disarmed, seen_from_outside;
    int64_t observed_wall_ns, observed_cpu_ns, reported_wall_ns, ran_wall_ns;
    int64_t mask_read_cpu_ns; /* its CPU clock when its mask was last read */
    int64_t run_delay_ns, delay_read_ns, crowded_until_ns; /* for run_delays.c */
    int64_t scanned_cpu_ns; /* its CPU clock when pools.c last read its machine stack */
    uint64_t seen_running_at; /* the stack of its last sample from outside, or NO_STACK */
    bool was_seen_in_native_code;
    bool stands_with_gil;
    uint64_t standing_at; /* the stack on which the observer last saw it wait, or NO_STACK */
    /* The thread's own handler's, even with no timer armed: a signal may still be on its way */
    Mark sampled;
    Mark skipped_seen; /* the part of `skipped` by which `sampled` has been moved on */
    Tally tally;
    StepTest step_test;
    int64_t rests_until_cpu_ns;
    /* Shared */
    SharedMark skipped;                   /* all that has passed with the timer disarmed */
    SharedMark sampled_less_skipped;      /* from the handler, for thread_last_sampled */
    _Atomic int64_t programs_signals;     /* the SIGURGs that were sent to it and passed on */
    _Atomic size_t signal_stack_size;     /* as last seen; 0 with no alternate stack */
    _Atomic int64_t fine_period_ns;       /* 0 with no fine timer */
    _Atomic int64_t signalled_cpu_ns;     /* its CPU clock when the handler last ran */
    _Atomic int64_t frameless_cpu_ns;     /* of a foreign thread, between its calls of Python */
    _Atomic(const PyThreadState *) state; /* the last seen; it may have been freed since */
    _Atomic int64_t charged_off_cpu_ns; /* wall clock less CPU clock, as far as it is charged */
} Thread;

/* Never taken by the handler. Its holder never waits for the GIL. */
void threads_lock(void);
void threads_unlock(void);

/* For what a signal handler of the program's may call. That may have interrupted the lock's holder,
 * or a malloc that the holder waits for, so this gives up. */
bool threads_try_lock(void);

/* In a forked child: the parent's threads, timers and lock holder do not exist here. */
void threads_forget_all(void);

/* Handler. The calling thread, if `signal` came from one of its timers. */
Thread *thread_of_signal(const siginfo_t *signal);

/* Handler. Around all use of the fields that are its own. */
void thread_begin_signal(Thread *thread);
void thread_end_signal(Thread *thread);

/* Any thread, with no lock. NULL if the calling thread is not listed. */
const Thread *thread_own(void);

/* Handler or lock holder. */
Mark thread_read_clocks(const Thread *thread);

/* Handler or lock holder. Off-CPU time that no line has been charged with yet. */
int64_t thread_owed_wait(Thread *thread, int64_t wall_ns, int64_t cpu_ns);

/* Handler or lock holder. Takes up to `most` of that time for the caller to report. */
int64_t thread_claim_wait(Thread *thread, int64_t wall_ns, int64_t cpu_ns, int64_t most);

/* ---- Lock holders only ---- */

/* Once the signal is lent. The launcher takes them for threads that never ended. */
void threads_drop_all(void);

int threads_slot_count(void);
Thread *thread_in_slot(int slot); /* NULL if it is free */
Thread *thread_with_tid(pid_t tid);

/* `flags` are those of a ThreadStartRecord. NULL if there is no room. */
Thread *thread_add_self(const char *name, uint32_t flags);
void thread_add_foreign(pid_t tid, unsigned long pthread, const PyThreadState *state,
                        const char *name, bool blocks_signal);
void thread_remove(Thread *thread);

/* The clocks from which its next sample will count. */
Mark thread_last_sampled(const Thread *thread);

/* Leaves the time between the two marks out of its next sample. */
void thread_skip(Thread *thread, Mark from, Mark until);

/* Notes the thread's CPU clock and returns how far it moved since the last call. */
int64_t thread_observe(Thread *thread, int64_t cpu_ns);

/* The sum of what thread_observe has returned. */
int64_t threads_observed_cpu(void);

/* Charges up to `most` of the thread's waiting to `standing_at`. */
void thread_report_wait(Thread *thread, int64_t wall_ns, int64_t most, int64_t end_ns,
                        uint32_t flags);

#endif
