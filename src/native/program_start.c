/* This is not left to `subprocess`, where an exception can come after the fork. The launcher
 * could then not tell whether the program runs. */
#include "program_start.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void restore_signals(const Spawning *spawning)
{
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        bool is_pythons = number == SIGPIPE || number == SIGXFSZ; /* it ignores them as it starts */
        if (sigaction(number, NULL, &action) == 0 && (action.sa_handler != SIG_IGN || is_pythons))
            sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    }
    if (spawning->ignores_children)
        sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
    sigprocmask(SIG_SETMASK, &spawning->mask, NULL);
}

static void redirect_stdout(StdoutChoice choice)
{
    if (choice == STDOUT_KEPT)
        return;
    close(STDOUT_FILENO);
    int target = choice == STDOUT_TO_STDERR ? STDERR_FILENO : open("/dev/null", O_WRONLY);
    dup2(target, STDOUT_FILENO);
    if (choice == STDOUT_TO_NOTHING && target != STDOUT_FILENO)
        close(target);
}

/* Returns only if it fails, with the most telling error. */
static int become_program(const Spawning *spawning, pid_t launcher)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher)
        return ESRCH;
    redirect_stdout(spawning->stdout_choice);
    for (int kind = 0; kind < RLIM_NLIMITS; kind++)
        if (spawning->has_limit[kind])
            setrlimit(kind, &spawning->limits[kind]);
    restore_signals(spawning);
    int error = ENOENT;
    for (char **path = spawning->paths; *path; path++) {
        execve(*path, spawning->arguments, spawning->environment);
        if (error == ENOENT || error == ENOTDIR)
            error = errno;
    }
    return error;
}

pid_t spawn_program(const Spawning *spawning)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* no handler of ours may run in the child */
    static volatile int error;                   /* the child shares our memory */
    error = 0;
    pid_t launcher = getpid(), pid = vfork();
    if (pid == 0) {
        error = become_program(spawning, launcher);
        _exit(127);
    }
    if (pid < 0)
        error = errno;
    else if (error)
        waitpid(pid, NULL, 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return error ? -1 : pid;
}
