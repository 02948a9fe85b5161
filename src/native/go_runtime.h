/* Finds Go's runtime among the loaded libraries. It takes no lock. */
#ifndef SCALEPROF_GO_RUNTIME_H
#define SCALEPROF_GO_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

bool go_is_loaded(void);

/* Whether the signal handler at this address is Go's, and Go uses it to preempt goroutines. */
bool go_preempts_with(uintptr_t handler);

#endif
