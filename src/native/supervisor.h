/* The launcher's thread that sees the job to its end. It passes signals on, reaps children, and
 * ends the process with the program's status if the rest of the launcher cannot. It needs neither
 * the GIL nor any memory, so that no fault in Python or in a library can stop it. */
#ifndef SCALEPROF_SUPERVISOR_H
#define SCALEPROF_SUPERVISOR_H

#include "relay.h"
#include "program_start.h"

typedef struct {
    int exit_code; /* negative for a signal */
    double cpu_s;  /* with that of the children that it waited for */
    int64_t ended_ns;
} Ending;

typedef struct {
    Witness witness;
    bool has_stderr;
    bool reaps_all; /* or else only the program */
} Duties;

/* For the main thread, once, with relayed_signals() and SIGCHLD blocked in every thread. Returns
 * the program's pid, or -1 with errno set and nothing left running. */
pid_t supervisor_start(const Spawning *spawning, const Duties *duties);

bool supervisor_has_started(void);

/* It is killed once the program ends, and its pipe is held open until then. */
void supervisor_keep_warden(pid_t pid, int pipe);

/* From now on a launcher that stands idle after the program's end is taken to hang. */
void supervisor_note_fault(void);

/* Whether no more memory can be mapped. */
bool is_starved(void);

/* Blocks until the program has ended. */
Ending supervisor_await_end(void);

/* Returns whether it has lately reaped this child. */
bool supervisor_has_reaped(pid_t pid, int *exit_code);

#endif
