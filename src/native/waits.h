/* Charges the time that threads spend off the CPU, without signalling them. */
#ifndef SCALEPROF_WAITS_H
#define SCALEPROF_WAITS_H

#include "threads.h"

/* Observer, with the threads' lock. Removes the thread if it has gone.
 * Tells whether it went straight from one wait to another, at a moment that no clock shows. */
bool waits_visit(Thread *thread, bool reports_open_wait);

#endif
