#include "errands.h"

#include <semaphore.h>
#include <sys/resource.h>

#include "basics.h"
#include "own_threads.h"
#include "settings.h"

/* From Linux 5.9, and the same on every architecture. Older headers lack them. */
enum { CALL_CLOSE_RANGE = 436, CLOSE_RANGE_IN_NEW_TABLE = 2 };

static struct {
    bool is_running, has_own_table;
    pthread_t thread;
    pid_t tid;
    sem_t asked, answered;
    void (*errand)(void *); /* NULL tells it to end */
    void *argument;
    int64_t cpu_ns, taken_cpu_ns;
} runner;

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) {
    }
}

bool errands_take_own_table(void)
{
    return syscall(CALL_CLOSE_RANGE, 0u, ~0u, CLOSE_RANGE_IN_NEW_TABLE) == 0;
}

static void *run_errands(void *unused)
{
    runner.tid = own_tid();
    runner.has_own_table = may_try(settings.filter_allows_own_table) && errands_take_own_table();
    for (await(&runner.asked); runner.errand; await(&runner.asked)) {
        if (runner.has_own_table)
            runner.errand(runner.argument);
        runner.cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
        sem_post(&runner.answered);
    }
    return unused;
}

static bool start_runner(void)
{
    if (!may_try(settings.filter_allows_own_table))
        return false;
    if (!runner.is_running) {
        runner.cpu_ns = runner.taken_cpu_ns = 0;
        sem_init(&runner.asked, 0, 0);
        sem_init(&runner.answered, 0, 0);
        runner.is_running = own_thread_start(&runner.thread, run_errands);
    }
    return runner.is_running;
}

void errands_prepare(void)
{
    struct rlimit space;
    if (!may_try(settings.filter_allows_own_table))
        return;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
        start_runner();
}

bool errand_run(void (*errand)(void *), void *argument)
{
    if (!start_runner())
        return false;
    runner.errand = errand;
    runner.argument = argument;
    sem_post(&runner.asked);
    await(&runner.answered);
    return runner.has_own_table;
}

int64_t errands_cpu(void) { return runner.cpu_ns; }

int64_t errands_take_cpu(void)
{
    int64_t cpu_ns = runner.cpu_ns - runner.taken_cpu_ns;
    runner.taken_cpu_ns = runner.cpu_ns;
    return runner.is_running ? cpu_ns : 0;
}

void errands_stop(void)
{
    if (!runner.is_running)
        return;
    runner.is_running = false;
    runner.errand = NULL;
    sem_post(&runner.asked);
    own_thread_join(runner.thread, &runner.tid);
}

void errands_forget(void) { runner.is_running = false; }
