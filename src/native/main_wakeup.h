/* Linux hands a signal for the process to the main thread, but leaves it in the process's queue
 * until that has woken. A thread that is served one of our signals meanwhile takes it instead, or
 * has the kernel pass it to a third. No sa_mask prevents both. Python's handler then only sets a
 * flag, and the main thread sleeps on. So the observer looks for that flag, and interrupts it. */
#ifndef SCALEPROF_MAIN_WAKEUP_H
#define SCALEPROF_MAIN_WAKEUP_H

#include "threads.h"

/* Handler. */
void main_wakeup_note_signal(const Thread *thread, int64_t wall_ns);
void main_wakeup_note_work_without_gil(const Thread *thread, int64_t cpu_ns);

/* For a new spool. */
void main_wakeup_reset(void);

/* Observer, with the lock, just after it has read the thread's clock. */
void main_wakeup_visit(Thread *thread);

#endif
