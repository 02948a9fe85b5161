/* The signal handler's work, which is to take the CPU samples. */
#ifndef SCALEPROF_HANDLER_H
#define SCALEPROF_HANDLER_H

#include "disposition.h"

#include <ucontext.h>

/* In a signal handler, with every signal blocked. False if the signal is not from our timers. */
bool handler_take_sample(const siginfo_t *signal, ucontext_t *context);

/* Before finalization frees the states of threads that may still be running. From here on the
 * handler reads nothing directly. */
void handler_distrust_states(void);

/* In a forked child, where the parent's other handlers will never finish. */
void handler_forget_others(void);

/* Returns once the handlers that are running now have ended. */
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
