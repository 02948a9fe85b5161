/* CPU timers fire only on the scheduler's tick, so they cannot go faster, and work that repeats
 * in step with the tick always shows them the same line. For either case a thread also gets a
 * fine timer: a perf event, whose period is free and changes often. */
#ifndef SCALEPROF_FINE_TIMERS_H
#define SCALEPROF_FINE_TIMERS_H

#include "threads.h"

/* Whether the calling process may try. It is for a child that can be spared, since a seccomp
 * filter may kill it. */
bool fine_timers_probe(void);

void fine_timers_init(void);

/* False at rates above the tick, which need them all the time. See in_step.h. */
bool fine_timers_are_on_trial(void);

/* Observer, with the lock. Removes one that is no longer needed, and tells whether one is due. */
bool fine_timer_review(Thread *thread);

/* Observer, without the lock: the first in a while takes the kernel milliseconds. */
void fine_timer_renew(int slot);

/* With the lock. No signal of it is sent once this has returned. */
void fine_timer_remove(Thread *thread);

#endif
