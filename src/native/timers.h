/* Each thread's CPU timer, and how it follows its mask. For holders of the threads' lock. */
#ifndef SCALEPROF_TIMERS_H
#define SCALEPROF_TIMERS_H

#include "threads.h"

void timer_add(Thread *thread);
void timer_update(Thread *thread); /* starts or stops it, as is due */
void timer_remove(Thread *thread);
void timers_forget(void); /* in a forked child */
int64_t timer_slowness_ns(void); /* how much later than by default a signal can come */

/* Timers run only while our handler is installed and their thread lets the signal through. */
void threads_set_signal_is_ours(bool is_ours);

/* Whether the observer samples it from outside: the kernel has refused it a timer, or it is
 * spared signals. */
bool thread_lacks_timer(const Thread *thread);

/* Our signal could do it harm, or it blocks the signal and is not the main thread. */
bool thread_is_spared_signals(const Thread *thread);

void thread_set_fine_timer(Thread *thread, void *timer, int64_t period_ns);
void thread_hold_timer(Thread *own);  /* before a change of mask */
void thread_follow_mask(Thread *own); /* after it */
void thread_check_mask(Thread *own);  /* in case native code has changed it */

/* Observer. Follows a mask that native code has changed. Tells whether a signal of ours may be
 * stuck behind it, and none of the program's is. */
bool thread_follow_native_mask(Thread *thread);

#endif
