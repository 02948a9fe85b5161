#include "main_wakeup.h"

#include "basics.h"
#include "cpython_signals.h"
#include "disposition.h"
#include "native_time.h"
#include "signal_stacks.h"

/* How long the thread that took the program's signal may take to run its handler. */
#define LONGEST_DELIVERY (250 * MILLISECOND)

static pid_t main_tid;
static _Atomic int64_t signalled_elsewhere_ns;
static _Atomic int64_t worked_at_cpu_ns; /* the main thread's clock when last it ran with no GIL */

/* The observer's */
static int64_t nothing_waited_ns; /* when no signal last waited for its Python handler */
static int64_t waited_at_cpu_ns;  /* the main thread's clock when one last did */
static int64_t first_waited_at_cpu_ns;

void main_wakeup_reset(void)
{
    main_tid = getpid();
    STORE(signalled_elsewhere_ns, 0);
    STORE(worked_at_cpu_ns, 0);
    nothing_waited_ns = now_ns();
    waited_at_cpu_ns = -1;
}

void main_wakeup_note_signal(const Thread *thread, int64_t wall_ns)
{
    if (thread->tid != main_tid)
        STORE(signalled_elsewhere_ns, wall_ns);
}

void main_wakeup_note_work_without_gil(const Thread *thread, int64_t cpu_ns)
{
    if (thread->tid == main_tid)
        STORE(worked_at_cpu_ns, cpu_ns);
}

/* Python does not show which signal waits, so any of its own may be the one. */
static bool blocks_a_signal_of_pythons(const Thread *thread)
{
    KernelMask mask = signal_status_of(thread->tid, false).mask;
    struct sigaction action;
    for (int number = 1; mask; number++, mask >>= 1)
        if (mask & 1 && sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL &&
            action.sa_handler != SIG_IGN && is_runtime_code((uintptr_t)action.sa_handler))
            return true;
    return false;
}

static bool can_be_interrupted(const Thread *thread)
{
    bool lacks_room = signal_stacks_are_required() && !signal_stack_holds_a_frame(thread);
    return handler_holds_signal() && !thread->blocks_signal && !lacks_room &&
           sleeps_with_signal_open(thread->tid);
}

void main_wakeup_visit(Thread *thread)
{
    if (thread->tid != main_tid || interpreter_is_finalizing())
        return;
    PyThreadState *state = (PyThreadState *)LOAD(thread->state);
    if (!python_signal_waits(state, thread->pthread)) {
        nothing_waited_ns = thread->observed_wall_ns;
        waited_at_cpu_ns = -1;
        return;
    }
    if (waited_at_cpu_ns < 0)
        first_waited_at_cpu_ns = thread->observed_cpu_ns;
    /* Compiled code has worked on since the signal, which would not have ended its next wait. */
    if (LOAD(worked_at_cpu_ns) > first_waited_at_cpu_ns + MILLISECOND) {
        python_signal_mark_told(state);
        waited_at_cpu_ns = -1;
        return;
    }
    bool has_slept_on = thread->observed_cpu_ns == waited_at_cpu_ns;
    waited_at_cpu_ns = thread->observed_cpu_ns;
    /* The kernel did wake it, to no purpose. It does not for a signal that was meant for another
     * thread, or for _thread.interrupt_main. */
    int64_t since_ns = nothing_waited_ns - LONGEST_DELIVERY;
    bool may_be_our_doing =
        thread->ran_wall_ns > since_ns && LOAD(signalled_elsewhere_ns) > since_ns;
    if (!has_slept_on || !may_be_our_doing || !can_be_interrupted(thread))
        return;
    /* Only once for each signal: compiled code may go back to its wait without telling Python. */
    python_signal_mark_told(state);
    waited_at_cpu_ns = -1;
    if (thread->ran_wall_ns > nothing_waited_ns || !blocks_a_signal_of_pythons(thread))
        disposition_interrupt(thread);
}
