#include "relay.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/wait.h>

#include "basics.h"

/* A scheduler signals a job's processes one after another, so the witness is given a moment. */
#define WITNESS_DELAY (50 * MILLISECOND)

enum { MOST_UNDECIDED = 1024, ANSWER_PERIOD_MS = 100, MOST_ANSWER_PERIODS = 100 };

static pid_t program;
static Witness witness;
static bool was_suspended;
static sigset_t missed; /* they came before there was a program, whoever else got them */

static struct {
    int64_t due_ns;
    int number;
} undecided[MOST_UNDECIDED];
static unsigned first_undecided, undecided_count;

sigset_t relayed_signals(void)
{
    static const int kept[] = {SIGKILL, SIGSTOP, SIGCHLD, SIGTTIN, SIGTTOU, SIGSEGV,
                               SIGBUS,  SIGILL,  SIGFPE,  SIGSYS,  SIGPIPE, SIGXFSZ};
    sigset_t relayed;
    sigfillset(&relayed);
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++)
        sigdelset(&relayed, kept[i]);
    return relayed;
}

void relay_begin(pid_t its_program, Witness its_witness, const sigset_t *earlier)
{
    missed = *earlier;
    program = its_program;
    witness = its_witness;
}

/* The group may have been stopped, and only the launcher continued. */
static bool continue_witness(void)
{
    siginfo_t stop = {0};
    waitid(P_PID, (id_t)witness.pid, &stop, WSTOPPED | WNOHANG);
    return stop.si_pid && kill(witness.pid, SIGCONT) == 0;
}

/* Whether it has been sent this signal since it was last asked. One that fails is given up. */
static bool witness_got(int number)
{
    char question = (char)number, answer = 0;
    if (witness.pid < 0)
        return false;
    bool was_continued = continue_witness();
    if (write(witness.asks, &question, 1) == 1) {
        struct pollfd answers = {.fd = witness.answers, .events = POLLIN};
        for (int i = 0; i < MOST_ANSWER_PERIODS && poll(&answers, 1, ANSWER_PERIOD_MS) <= 0; i++)
            was_continued |= continue_witness();
        if (answers.revents && read(witness.answers, &answer, 1) != 1)
            answer = 0;
    }
    if (!answer)
        witness.pid = -1;
    if (was_continued) /* that SIGCONT was ours */
        witness_got(SIGCONT);
    return answer == 'y' && !(was_continued && number == SIGCONT);
}

/* Whether the program's own group is what the job's group would have been without us. */
static bool leads_in_our_place(void)
{
    return getpgrp() == getpid() && getpgid(program) == program;
}

static void pass_on(int number, bool reached_group)
{
    if (reached_group && leads_in_our_place())
        kill(-program, number);
    else if (!reached_group || getpgid(program) != getpgrp())
        kill(program, number);
}

static void decide_first(void)
{
    int number = undecided[first_undecided].number;
    first_undecided = (first_undecided + 1) % MOST_UNDECIDED;
    undecided_count--;
    pass_on(number, witness_got(number));
}

/* The terminal always signals a whole group, which is all that is known without a witness. */
static bool is_from_terminal(const siginfo_t *signal)
{
    int number = signal->si_signo;
    return signal->si_code == SI_KERNEL &&
           (number == SIGINT || number == SIGQUIT || number == SIGTSTP || number == SIGWINCH);
}

void relay_receive(const siginfo_t *signal)
{
    int number = signal->si_signo;
    bool reached_group = witness_got(number) || is_from_terminal(signal);
    was_suspended = was_suspended || number == SIGTSTP;
    if (sigismember(&missed, number)) {
        sigdelset(&missed, number);
        kill(program, number);
        return;
    }
    if (signal->si_pid == program)
        return;
    if (reached_group) {
        pass_on(number, true);
        return;
    }
    if (undecided_count == MOST_UNDECIDED)
        decide_first();
    unsigned place = (first_undecided + undecided_count++) % MOST_UNDECIDED;
    undecided[place].due_ns = now_ns() + WITNESS_DELAY;
    undecided[place].number = number;
}

int64_t relay_decide(void)
{
    while (undecided_count > 0 && undecided[first_undecided].due_ns <= now_ns())
        decide_first();
    return undecided_count > 0 ? undecided[first_undecided].due_ns : INT64_MAX;
}

/* A shell's job already leads its group, so setpgrp() does nothing. Under the launcher the same
 * call leaves the foreground, and the next read from the terminal would stop the program.
 * Returns whether the group `holder` had the terminal and `receiver` has it now. */
static bool pass_foreground(pid_t holder, pid_t receiver)
{
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    if (terminal < 0)
        return false;
    bool is_passed = tcgetpgrp(terminal) == holder && tcsetpgrp(terminal, receiver) == 0;
    close(terminal);
    return is_passed;
}

/* The shell watches the launcher, and takes the terminal back only when that stops. */
static void suspend_too(void)
{
    sigset_t suspension;
    sigemptyset(&suspension);
    sigaddset(&suspension, SIGTSTP);
    raise(SIGTSTP);
    pthread_sigmask(SIG_UNBLOCK, &suspension, NULL);
    pthread_sigmask(SIG_BLOCK, &suspension, NULL);
}

/* Whoever stops only the program will continue only the program. Where no shell can do the same for
 * the launcher, that would stay stopped and never pass on the status. */
static bool is_job_suspended(int number)
{
    sigset_t pending;
    sigpending(&pending);
    if (was_suspended || sigismember(&pending, SIGTSTP))
        return true;
    int terminal = number == SIGTSTP ? open("/dev/tty", O_RDONLY | O_CLOEXEC) : -1;
    return terminal >= 0 && close(terminal) == 0;
}

void relay_follow_stop(int number)
{
    bool wants_terminal = (number == SIGTTIN || number == SIGTTOU) && leads_in_our_place();
    if (wants_terminal && pass_foreground(getpgrp(), program)) {
        kill(-program, SIGCONT);
    } else if (wants_terminal || is_job_suspended(number)) {
        was_suspended = false;
        suspend_too();
    }
}

void relay_end(void)
{
    undecided_count = 0;
    pass_foreground(program, getpgrp());
}
