/* Threads with no Python frames: whose they are, how much CPU they use, and which libraries the
 * Python threads are in meanwhile. They are never signalled, so all is read from outside. */
#ifndef SCALEPROF_POOLS_H
#define SCALEPROF_POOLS_H

#include <stdbool.h>
#include <stdint.h>

/* For a new spool. */
void pools_forget(void);

/* Handler. A thread on `stack` was running at `pc`, outside the interpreter. */
void pools_note_running(uint64_t stack, uintptr_t pc);

/* Observer. `cpu_ns` is what the process has used and no Python thread has. Reports it pool by
 * pool, and returns how much that came to. */
int64_t pools_report(int64_t since_ns, int64_t cpu_ns, bool may_run_errands);

/* Makes the system calls that only this file makes, to see whether a seccomp filter kills. */
void pools_probe(void);

#endif
