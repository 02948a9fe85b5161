#include "crashes.h"

#include <stdlib.h>

#include "basics.h"

#define STAND_STILL SIGSYS

static const struct {
    int number;
    const char *cause;
} crashes[] = {
    {SIGSEGV, "a crash with SIGSEGV"}, {SIGBUS, "a crash with SIGBUS"},
    {SIGILL, "a crash with SIGILL"},   {SIGFPE, "a crash with SIGFPE"},
    {SIGSYS, "a crash with SIGSYS"},   {SIGABRT, "a crash with SIGABRT"},
    {SIGTRAP, "a crash with SIGTRAP"},
};
enum { CRASH_KINDS = sizeof crashes / sizeof *crashes };

static pid_t launcher;
static pthread_t supervisor;
static bool (*may_exit)(void);
static atomic_flag has_cause = ATOMIC_FLAG_INIT;
static char first_cause[300];
static _Atomic bool has_given_up;

const char *why_given_up(void) { return has_given_up ? first_cause : NULL; }

void give_up(const char *cause)
{
    if (!atomic_flag_test_and_set(&has_cause)) {
        memcpy(first_cause, cause, strnlen(cause, sizeof first_cause - 1));
        has_given_up = true;
        pthread_kill(supervisor, SIGCHLD);
    }
    /* The thread that takes this comes here too, and so on until none is left to take it. */
    kill(launcher, STAND_STILL);
}

void give_up_and_stand_still(const char *cause)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    give_up(cause);
    for (;;)
        pause();
}

static void on_crash(int number, siginfo_t *info, void *context)
{
    (void)context;
    bool is_from_outside = info->si_code <= 0 && info->si_pid != launcher;
    if (getpid() != launcher) { /* a library has forked */
        signal(number, SIG_DFL);
        raise(number);
    } else if (is_from_outside && (number == SIGABRT || number == SIGTRAP)) {
        pthread_sigqueue(supervisor, number, (union sigval){.sival_int = info->si_pid});
    } else {
        for (int i = 0; i < CRASH_KINDS; i++)
            if (crashes[i].number == number)
                give_up_and_stand_still(crashes[i].cause);
    }
}

static void on_exit_called(void)
{
    if (getpid() == launcher && !may_exit())
        give_up_and_stand_still("a library's call of exit");
}

void crashes_catch_here(void *stack)
{
    stack_t own = {.ss_sp = stack, .ss_size = CRASH_STACK_BYTES, .ss_flags = stack ? 0 : SS_DISABLE};
    sigaltstack(&own, NULL);
    sigset_t caught; /* a fault that is blocked kills the process at once */
    sigemptyset(&caught);
    for (int i = 0; i < CRASH_KINDS; i++)
        sigaddset(&caught, crashes[i].number);
    pthread_sigmask(SIG_UNBLOCK, &caught, NULL);
}

void crashes_catch(pthread_t its_supervisor, bool (*its_may_exit)(void))
{
    static char main_stack[CRASH_STACK_BYTES];
    launcher = getpid();
    supervisor = its_supervisor;
    may_exit = its_may_exit;
    struct sigaction action = {.sa_sigaction = on_crash,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigfillset(&action.sa_mask);
    for (int i = 0; i < CRASH_KINDS; i++)
        sigaction(crashes[i].number, &action, NULL);
    crashes_catch_here(main_stack);
    atexit(on_exit_called);
}
