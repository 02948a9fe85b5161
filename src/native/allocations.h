/* Samples allocations by bytes, for `--memory`. These functions are for the GIL's holder. */
#ifndef SCALEPROF_ALLOCATIONS_H
#define SCALEPROF_ALLOCATIONS_H

/* Once a new spool is in place: at the start, in a forked child, and after allocations_stop. */
void allocations_start(void);

/* Once this returns, nothing of these writes to the spool. */
void allocations_stop(void);

/* Before finalization: as allocations_stop, but it does not trouble to take the hooks out. */
void allocations_end(void);

/* After an extension module is loaded. Does nothing unless sampling has started. */
void allocations_follow_libraries(void);

/* In a forked child, before anything else and perhaps without the GIL. */
void allocations_forget(void);

#endif
