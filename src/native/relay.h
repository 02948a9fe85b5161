/* For the launcher: passes signals on, so that each reaches the program exactly once.
 *
 * The program shares the launcher's process group, and so gets a signal for the group, or from the
 * terminal, by itself. One for the launcher alone must be passed on. Nothing in a signal tells the
 * two apart, so a witness process stands in the group: what it did not get, the program did not.
 * These functions are for the supervisor's thread, and none of them allocates. */
#ifndef SCALEPROF_RELAY_H
#define SCALEPROF_RELAY_H

#include <signal.h>
#include <stdint.h>

/* See scaleprof/_record/witness.py. With none, all three are -1. */
typedef struct {
    pid_t pid;
    int asks, answers;
} Witness;

/* All but those that are about the launcher's own faults, limits and use of the terminal. */
sigset_t relayed_signals(void);

/* `earlier` has the signals that were pending as the program was started. */
void relay_begin(pid_t program, Witness witness, const sigset_t *earlier);
void relay_receive(const siginfo_t *signal);

/* Passes on those whose time has come. Returns when to call it again, or INT64_MAX. */
int64_t relay_decide(void);

/* The program has been stopped by this signal. */
void relay_follow_stop(int number);

/* The program has ended. */
void relay_end(void);

#endif
