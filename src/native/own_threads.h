/* The sampler's own threads. They take none of the program's signals. */
#ifndef SCALEPROF_OWN_THREADS_H
#define SCALEPROF_OWN_THREADS_H

#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>

bool own_thread_start(pthread_t *thread, void *(*run)(void *));

/* For a process with a spool. Returns once the kernel no longer counts the thread, or notes in the
 * spool that it gave up. `tid` is where the thread stores its id. */
void own_thread_join(pthread_t thread, const pid_t *tid);

#endif
