#include "own_threads.h"

#include <sched.h>
#include <signal.h>

#include "basics.h"
#include "spool.h"

/* A tracer can keep an ended thread on the list for as long as it likes. To go on costs the program
 * at most fork's warning about threads, or a refused unshare. */
#define LONGEST_END (3 * SECOND)

enum { STACK_SIZE = 1 << 20 };

bool own_thread_start(pthread_t *thread, void *(*run)(void *))
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* the new thread inherits it */
    bool has_started = pthread_create(thread, &attributes, run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return has_started;
}

void own_thread_join(pthread_t thread, const pid_t *tid)
{
    pthread_join(thread, NULL);
    /* A join returns a moment before the kernel drops the thread from its count. */
    clockid_t clock = thread_clock(*tid, CPU_EXACT);
    for (int64_t began_ns = now_ns(), waited_ns; read_clock(clock) >= 0;) {
        if ((waited_ns = now_ns() - began_ns) > LONGEST_END) {
            spool_note_trouble(TROUBLE_LINGERING_THREAD);
            return;
        }
        if (waited_ns < MILLISECOND)
            sched_yield();
        else /* a yield gives nothing to a thread of lower priority, or on a busy core elsewhere */
            syscall(SYS_nanosleep, &(struct timespec){0, MILLISECOND}, NULL);
    }
}
