/* The signal handler, which takes the CPU samples, and who owns its signal. */
#ifndef SCALEPROF_HANDLER_H
#define SCALEPROF_HANDLER_H

#include "threads.h"

/* With the threads' lock. Installs the handler unless the program has one of its own, and starts
 * or stops the timers to match. */
void handler_claim_signal(void);

/* With the threads' lock. While the signal is lent, nothing of ours is installed or pending. */
void handler_lend_signal(bool is_lent);

/* Whether the program has set the signal to be ignored, which lending it brings back. */
bool handler_stands_in_for_ignoring(void);

/* Before finalization frees the states of threads that may still be running. From here on the
 * handler reads nothing directly. */
void handler_distrust_states(void);

/* In a forked child, where the parent's other handlers will never finish. */
void handler_forget_others(void);

/* Once no thread is listed. Handlers that start later touch nothing. */
void handler_await_others(void);

/* Begins the accounts of a new spool. */
void handler_reset(void);

/* CPU that listed threads have used with no Python frames. */
int64_t handler_frameless_cpu(void);

/* For the benchmarks. The time is that of all signals, whether or not they became samples. */
typedef struct {
    long long samples, ns;
} HandlerTotals;
HandlerTotals handler_totals(void);

#endif
