/* An open file of ours would change the numbers that the program gets, so whatever needs one runs
 * on a thread with a descriptor table of its own. That cannot be the observer: as a process's last
 * thread it runs exit(), which must flush the program's streams to the program's descriptors.
 * These functions are for the observer. */
#ifndef SCALEPROF_ERRANDS_H
#define SCALEPROF_ERRANDS_H

#include <stdbool.h>
#include <stdint.h>

/* Returns once it is done, or false if it cannot be. The first call starts the thread.
 * An errand makes bare system calls: a preloaded I/O library would take our descriptor 0 for the
 * program's. */
bool errand_run(void (*errand)(void *), void *argument);

/* For the program's thread, before it starts the observer. To start a thread calls malloc, which
 * reserves 64 MiB of address space for a new caller. Where that is limited, this starts it now. */
void errands_prepare(void);

/* Leaves the calling thread with no descriptors. */
bool errands_take_own_table(void);

/* What the thread has used so far. */
int64_t errands_cpu(void);

/* What it has used since the last call. */
int64_t errands_take_cpu(void);

void errands_stop(void);
void errands_forget(void); /* in a forked child */

#endif
