/* Who handles the sampler's signal. Our handler takes the place of the program's action, and
 * passes on every signal that is not from our timers. A handler that Python code has set is left
 * in place, and sampling pauses. */
#ifndef SCALEPROF_DISPOSITION_H
#define SCALEPROF_DISPOSITION_H

#include "threads.h"

/* With the threads' lock. Installs the handler if it may, and starts or stops the timers to match.
 */
void handler_claim_signal(void);

/* With the threads' lock. While the signal is lent, the program's own action is installed. */
void handler_lend_signal(bool is_lent);

bool handler_holds_signal(void);

/* Whether the program has set the signal to be ignored, which lending it brings back. */
bool handler_stands_in_for_ignoring(void);

/* For a new spool. */
void disposition_reset(void);

/* sigaction for the sampler's signal, as the program would find it alone. It takes no lock. */
int disposition_exchange(const struct sigaction *action, struct sigaction *old);

/* With the threads' lock. Ends the system call that the thread sleeps in with EINTR. */
void disposition_interrupt(const Thread *thread);

#endif
