/* Charges the time that threads spend off the CPU, without signalling them. */
#ifndef SCALEPROF_WAITS_H
#define SCALEPROF_WAITS_H

#include "threads.h"

/* Observer, with the threads' lock. Removes the thread if it has gone. */
void waits_visit(Thread *thread);

#endif
