#include "cpython.h"

#include <poll.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "basics.h"
#include "crashes.h"
#include "own_threads.h"
#include "supervisor.h"

#define ROUND_PERIOD SECOND
#define SHORTEST_ROUND_PERIOD (10 * MILLISECOND)
/* Python can hang on a fault: a thread that dies as it starts is waited for without end. The
 * longest wait of a sound launcher, for a driver, is 10 s. */
#define LONGEST_IDLING (12 * SECOND)
#define LONGEST_STARVED_IDLING (2 * SECOND)
#define LONGEST_STARVATION (15 * SECOND)
#define LONGEST_TELLING_MS 2000
/* What the kernel holds against RLIMIT_CPU. On a crowded machine it drifts from the exact time. */
#define PROCESS_TICKS ((clockid_t)(~0u << 3 | CPU_ALL_TICKS))

enum { REMEMBERED_CHILDREN = 4096, MOST_DESCRIPTORS = 1 << 16, IDLE_BELOW_ONE_IN = 50 };

static pthread_t thread;
static sem_t spawned, ended;
static Duties duties;
static pid_t program;
static Ending ending;
static _Atomic bool has_started, has_ended, has_faulted;
static _Atomic int warden = -1, warden_pipe = -1;

static _Atomic uint64_t reaped[REMEMBERED_CHILDREN]; /* a pid, and its exit code below */
static _Atomic unsigned reaped_count;

/* ---- Children ---- */

static void dismiss(pid_t helper)
{
    siginfo_t end = {0}; /* the pid of one that has been reaped may be another's by now */
    if (helper > 0 && !waitid(P_PID, (id_t)helper, &end, WEXITED | WNOHANG | WNOWAIT))
        kill(helper, SIGKILL);
}

static void check_program(void)
{
    int status;
    struct rusage usage;
    if (has_ended || wait4(program, &status, WNOHANG | WUNTRACED, &usage) != program)
        return;
    if (WIFSTOPPED(status)) {
        relay_follow_stop(WSTOPSIG(status));
        return;
    }
    struct timeval user = usage.ru_utime, system = usage.ru_stime;
    ending = (Ending){
        .exit_code = WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status),
        .cpu_s = (double)(user.tv_sec + system.tv_sec) + (user.tv_usec + system.tv_usec) / 1e6,
        .ended_ns = now_ns(),
    };
    dismiss(warden); /* what the program has left behind is left alone */
    dismiss(duties.witness.pid);
    relay_end();
    has_ended = true;
    sem_post(&ended);
}

static void reap(void)
{
    check_program();
    while (duties.reaps_all) {
        siginfo_t child = {0};
        if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) || !child.si_pid)
            return;
        if (child.si_pid == program && !has_ended) {
            check_program();
            continue;
        }
        /* It is noted first, since whoever waits for it asks as soon as it has gone. */
        int code = child.si_code == CLD_EXITED ? child.si_status : -child.si_status;
        reaped[reaped_count % REMEMBERED_CHILDREN] = (uint64_t)child.si_pid << 32 | (uint32_t)code;
        reaped_count++;
        waitpid(child.si_pid, NULL, WNOHANG);
    }
}

bool supervisor_has_reaped(pid_t pid, int *exit_code)
{
    unsigned count = reaped_count;
    for (unsigned age = 1; age <= REMEMBERED_CHILDREN; age++) {
        uint64_t child = reaped[(count - age) % REMEMBERED_CHILDREN];
        *exit_code = (int32_t)child;
        if (child >> 32 == (uint64_t)pid)
            return true;
    }
    return false;
}

/* ---- Reasons to give up ---- */

/* At its hard limit the kernel kills the launcher, and so the job. Returns when to look again. */
static int64_t check_cpu_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_CPU, &limit) || limit.rlim_max > INT32_MAX)
        return ROUND_PERIOD;
    int64_t all_ns = (int64_t)limit.rlim_max * SECOND, kept_ns = all_ns / 50 + SECOND / 5;
    int64_t left_ns = all_ns - kept_ns - read_clock(PROCESS_TICKS);
    if (left_ns <= 0)
        give_up("its limit on CPU time, `ulimit -t`");
    return larger(SHORTEST_ROUND_PERIOD, smaller(left_ns / 4, ROUND_PERIOD));
}

bool is_starved(void)
{
    enum { BYTES = 1 << 20 }; /* what Python asks for at a time */
    void *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED || munmap(memory, BYTES);
}

static bool is_asked_to_end(void)
{
    sigset_t pending;
    sigpending(&pending);
    return sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT);
}

/* Once the program has ended. Rounds are counted, so that time spent stopped is not. */
static void check_progress(void)
{
    static int64_t next_ns, known_cpu_ns, idle_ns, starved_ns;
    if (now_ns() < larger(next_ns, ending.ended_ns + ROUND_PERIOD))
        return;
    next_ns = now_ns() + ROUND_PERIOD;
    int64_t cpu_ns = read_clock(CLOCK_PROCESS_CPUTIME_ID);
    idle_ns = cpu_ns - known_cpu_ns < ROUND_PERIOD / IDLE_BELOW_ONE_IN ? idle_ns + ROUND_PERIOD : 0;
    known_cpu_ns = cpu_ns;
    starved_ns = is_starved() ? starved_ns + ROUND_PERIOD : 0;
    if (starved_ns >= LONGEST_STARVATION || (starved_ns && idle_ns >= LONGEST_STARVED_IDLING))
        give_up("a lack of memory");
    else if (idle_ns >= LONGEST_IDLING && (has_faulted || is_asked_to_end()))
        give_up("a hang");
}

/* ---- Once the launcher has given up ---- */

/* New processes would go on queueing spools at our socket, and helpers wait for their pipes. */
static void close_descriptors(void)
{
    for (int each = 0; each < MOST_DESCRIPTORS; each++)
        if (!(each == STDERR_FILENO && duties.has_stderr) && each != warden_pipe &&
            each != duties.witness.asks && each != duties.witness.answers)
            close(each);
}

/* Returns false if stderr has no room yet. A full pipe must not hold up the signals. */
static bool tell(const char *cause, int patience_ms)
{
    if (!duties.has_stderr)
        return true;
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, patience_ms) <= 0)
        return false;
    char text[512];
    int size = snprintf(text, sizeof text,
                        "scaleprof: gave up after %s. The program is not affected, but the profile "
                        "ends at its last checkpoint. Without one, the output files are missing or "
                        "an earlier run's.\n",
                        cause);
    return write(STDERR_FILENO, text, (size_t)size) >= 0 || errno != EAGAIN;
}

static _Noreturn void end_as_program(void)
{
    dismiss(warden);
    if (ending.exit_code >= 0)
        _exit(ending.exit_code);
    int number = -ending.exit_code;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0}); /* ours would replace the program's */
    signal(number, SIG_DFL);
    raise(number);
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, number);
    pthread_sigmask(SIG_UNBLOCK, &fatal, NULL);
    _exit(128 + number); /* a container's first process cannot be killed that way */
}

/* Returns when to call it again. */
static int64_t carry_on_alone(const char *cause)
{
    static bool has_closed, has_told;
    if (!has_closed)
        close_descriptors();
    has_closed = true;
    has_told = has_told || tell(cause, has_ended ? LONGEST_TELLING_MS : 0);
    if (has_ended)
        end_as_program();
    return has_told ? 600 * SECOND : ROUND_PERIOD; /* little CPU time may be left */
}

/* ---- The thread ---- */

static void receive(siginfo_t *signal)
{
    bool is_sent_here = signal->si_code <= 0 && signal->si_pid == getpid();
    if (is_sent_here && signal->si_code == SI_QUEUE) { /* see crashes_catch */
        signal->si_pid = signal->si_value.sival_int;
        relay_receive(signal);
    } else if (signal->si_signo == SIGXCPU && signal->si_code == SI_KERNEL) {
        give_up("its limit on CPU time, `ulimit -t`");
    } else if (!is_sent_here) { /* OpenBLAS raises SIGINT when it cannot start a thread */
        relay_receive(signal);
    }
}

static void *supervise(void *unused)
{
    while (sem_wait(&spawned) != 0) {
    }
    if (!has_started)
        return unused;
    sigset_t while_running = relayed_signals(), afterwards;
    sigaddset(&while_running, SIGCHLD);
    sigemptyset(&afterwards); /* the others stay pending, for the delivery to look at */
    sigaddset(&afterwards, SIGCHLD);
    for (;;) {
        reap();
        if (has_ended)
            check_progress();
        const char *cause = why_given_up();
        int64_t rest_ns = cause ? carry_on_alone(cause) : check_cpu_limit();
        rest_ns = smaller(rest_ns, relay_decide() - now_ns());
        struct timespec rest = as_timespec(larger(rest_ns, 0));
        siginfo_t signal;
        if (sigtimedwait(has_ended ? &afterwards : &while_running, &signal, &rest) > 0 &&
            signal.si_signo != SIGCHLD)
            receive(&signal);
    }
}

static bool is_pythons_own_exit(void) { return has_ended && !Py_IsInitialized(); }

pid_t supervisor_start(const Spawning *spawning, const Duties *its_duties)
{
    sem_init(&spawned, 0, 0);
    sem_init(&ended, 0, 0);
    if (!own_thread_start(&thread, supervise)) {
        errno = EAGAIN;
        return -1;
    }
    duties = *its_duties;
    sigset_t earlier;
    sigpending(&earlier);
    program = spawn_program(spawning);
    int error = errno;
    has_started = program > 0;
    if (has_started) {
        relay_begin(program, duties.witness, &earlier);
        crashes_catch(thread, is_pythons_own_exit);
    }
    sem_post(&spawned);
    if (!has_started)
        pthread_join(thread, NULL);
    errno = error;
    return program;
}

bool supervisor_has_started(void) { return has_started; }

void supervisor_keep_warden(pid_t pid, int pipe)
{
    warden_pipe = pipe;
    warden = pid;
}

void supervisor_note_fault(void) { has_faulted = true; }

Ending supervisor_await_end(void)
{
    while (!has_ended)
        sem_wait(&ended);
    return ending;
}
