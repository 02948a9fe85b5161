/* The thread that watches the others by the wall clock. It never takes the GIL, takes none of
 * the program's descriptors and receives no signal.
 * These functions are for any thread that runs Python. */
#ifndef SCALEPROF_OBSERVER_H
#define SCALEPROF_OBSERVER_H

#include <stdbool.h>

/* Begins the accounts of a new spool. */
void observer_init(void);

void observer_start(void);

/* Returns once the kernel no longer counts the thread. */
void observer_stop(void);

/* Around a call that must not find the thread. Such calls may overlap. */
void observer_pause(void);
void observer_resume(bool starts_anew);

/* Once it has stopped: reports the waits that still last. */
void observer_last_round(void);

/* In a forked child, where the thread does not exist. */
void observer_forget(void);

/* Brings the spool's CPU and memory totals up to date. */
void observer_write_totals(void);

#endif
