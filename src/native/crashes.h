/* For the launcher: keeps a crash, an abort() or a library's exit() from ending the process.
 *
 * The launcher then gives up: every thread but the supervisor's stands still for good. None of
 * them ends, since the program is killed when the thread that started it does. */
#ifndef SCALEPROF_CRASHES_H
#define SCALEPROF_CRASHES_H

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

enum { CRASH_STACK_BYTES = 64 << 10 };

/* For the main thread. `supervisor` gets SIGCHLD once the launcher has given up. A SIGABRT or
 * SIGTRAP from outside is queued for it, with the sender's pid as the value. */
void crashes_catch(pthread_t supervisor, bool (*may_exit)(void));

/* Lets the calling thread's crashes be caught, an overflow of its stack too. `stack` has
 * CRASH_STACK_BYTES, or is NULL once that memory is about to go. */
void crashes_catch_here(void *stack);

/* Any thread, and safe in a signal handler. Only the first cause counts, and it is copied. */
void give_up(const char *cause);

/* The same for any thread but the supervisor's, which it stops too. */
_Noreturn void give_up_and_stand_still(const char *cause);

/* NULL until the launcher has given up. */
const char *why_given_up(void);

#endif
