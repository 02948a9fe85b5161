/* CPU timers fire only on the scheduler's tick, so they cannot go faster, and work that repeats
 * in step with the tick always shows them the same line. A thread that uses much CPU therefore
 * also gets a perf event, whose period is free and changes often. */
#ifndef SCALEPROF_FINE_TIMERS_H
#define SCALEPROF_FINE_TIMERS_H

#include "threads.h"

/* Whether the calling process may try. It is for a child that can be spared, since a seccomp
 * filter may kill it. */
bool fine_timers_probe(void);

void fine_timers_init(void);

/* Observer, with the lock. */
bool fine_timer_is_due(const Thread *thread);

/* Observer, without the lock: the first in a while takes the kernel milliseconds. */
void fine_timer_renew(int slot);

/* With the lock. No signal of it is sent once this has returned. */
void fine_timer_remove(Thread *thread);

#endif
