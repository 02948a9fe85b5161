/* Charges the time that threads spend off the CPU, without signalling them. */
#ifndef SCALEPROF_WAITS_H
#define SCALEPROF_WAITS_H

#include "threads.h"

typedef enum { AS_BEFORE, WAITS, FROM_WAIT_TO_WAIT } Sighting;

/* Observer, with the lock. Charges the thread's waiting, or removes it if it has gone.
 * AS_BEFORE is for one that still runs without a pause, or still stands where it stood. */
Sighting waits_visit(Thread *thread, bool reports_open_wait);

/* Lock holder. Ends the thread's sampling from outside, and tells whether that has seen it run. */
bool waits_end_sampling(Thread *thread);

#endif
