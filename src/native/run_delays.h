/* How long threads have stood in line for a core, by the kernel's count. For the observer.
 *
 * The handler can tell such a wait only in a stretch in which the thread never blocked. */
#ifndef SCALEPROF_RUN_DELAYS_H
#define SCALEPROF_RUN_DELAYS_H

#include "threads.h"

/* Lock holder. A wait of this thread has just ended. */
void run_delays_note(Thread *thread, int slot);

/* After a round, without the lock. Reports those of a few of the threads that were noted. */
void run_delays_report(void);

#endif
