#include "masks.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "basics.h"
#include "errands.h"
#include "task_files.h"

sigset_t sample_signal_alone(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SAMPLE_SIGNAL);
    return set;
}

bool own_mask_blocks_signal(void)
{
    sigset_t mask;
    return pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && sigismember(&mask, SAMPLE_SIGNAL) == 1;
}

KernelMask kernel_mask_of(const sigset_t *set)
{
    KernelMask mask;
    memcpy(&mask, set, sizeof mask);
    return mask;
}

KernelMask own_mask_exchange(KernelMask mask)
{
    KernelMask before = 0;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, &before, sizeof mask);
    return before;
}

bool signal_waits_here(void)
{
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SAMPLE_SIGNAL) == 1;
}

static KernelMask set_in(const char *field) { return strtoull(strchr(field, ':') + 1, NULL, 16); }
static bool set_has_signal(const char *field) { return set_in(field) >> (SAMPLE_SIGNAL - 1) & 1; }

static SignalStatus read_status(pid_t tid, long *voluntary_switches)
{
    char text[8192];
    read_task_file(tid, "status", text, sizeof text);
    const char *blocked = strstr(text, "\nSigBlk:"), *pending = strstr(text, "\nShdPnd:");
    const char *switches = strstr(text, "\nvoluntary_ctxt_switches:");
    *voluntary_switches = switches ? atol(strchr(switches, ':') + 1) : 0;
    if (!blocked || !pending)
        return (SignalStatus){0};
    return (SignalStatus){true, set_has_signal(blocked), set_has_signal(pending), set_in(blocked)};
}

static bool awaits_signals(long call)
{
    return call == SYS_rt_sigtimedwait || call == SYS_rt_sigsuspend;
}

static bool can_swap_mask(long call)
{
    return awaits_signals(call) || call == SYS_ppoll || call == SYS_pselect6 ||
           call == SYS_epoll_pwait || call == EPOLL_PWAIT2 || call == IO_URING_ENTER;
}

/* Some calls open the mask while they last. So it counts as open only if it still is after the
 * thread has run on for a moment, or has slept on in another call. */
static bool stays_open(pid_t tid, long switches_before)
{
    int64_t cpu_ns = read_clock(thread_clock(tid, CPU_EXACT));
    long call = sleeping_call(tid).number, switches;
    if (call < 0)
        nanosleep(&(struct timespec){.tv_nsec = 200 * MICROSECOND}, NULL);
    bool has_run = read_clock(thread_clock(tid, CPU_EXACT)) - cpu_ns > 100 * MICROSECOND;
    SignalStatus status = read_status(tid, &switches);
    return status.is_known && !status.is_blocked && switches == switches_before &&
           (call < 0 ? has_run : !can_swap_mask(call));
}

typedef struct {
    pid_t tid;
    bool was_blocked;
    SignalStatus answer;
} Question;

static void answer(void *pointer)
{
    Question *question = pointer;
    long switches;
    question->answer = read_status(question->tid, &switches);
    if (question->was_blocked && question->answer.is_known && !question->answer.is_blocked)
        question->answer.is_known = stays_open(question->tid, switches);
}

SignalStatus signal_status_of(pid_t tid, bool was_blocked)
{
    Question question = {.tid = tid, .was_blocked = was_blocked};
    errand_run(answer, &question);
    return question.answer;
}

bool seems_to_block_signal(pid_t tid)
{
    long switches;
    return awaits_signals(sleeping_call(tid).number) || read_status(tid, &switches).is_blocked ||
           awaits_signals(sleeping_call(tid).number);
}

static void look_at_sleeper(void *pointer)
{
    Question *question = pointer;
    question->answer.is_blocked = seems_to_block_signal(question->tid);
}

bool sleeps_with_signal_open(pid_t tid)
{
    Question question = {.tid = tid};
    errand_run(look_at_sleeper, &question);
    return !question.answer.is_blocked;
}
