/* Walks a thread's frames and names the stack. For the handler and the observer. */
#ifndef SCALEPROF_STACKS_H
#define SCALEPROF_STACKS_H

#include "safe_read.h"
#include "sites.h"

/* Deeper stacks keep their innermost frames, so that a sample's cost is bounded. */
enum { MAX_DEPTH = 1024 };

typedef struct {
    uintptr_t start, end;
} Range;

static inline bool range_holds(Range range, uintptr_t address, size_t size)
{
    return address >= range.start && address < range.end && size <= range.end - address;
}

/* Of one line in a stack that is being abridged. */
typedef struct {
    uint16_t outermost; /* an index into the walk's sites */
    bool is_used, is_listed;
} Occurrence;

typedef struct {
    /* Results */
    uint64_t stack; /* NO_STACK if the thread has no Python frames */
    bool holds_gil;
    const void *trace; /* of the JIT compiler, if one is running */
    Frame innermost[2]; /* the running frame and its caller; `code` is NULL where there is none */
    /* Working space */
    int depth;
    bool is_truncated;
    bool trusts_state;
    Range machine_stack, state_range;
    FrameBlock block;
    Site sites[MAX_DEPTH]; /* innermost first; here, to share a page with the above */
    PyThreadState state;
    Window window;
    SiteScratch site_scratch;
    struct {
        StackRecord record;
        StackFrame frames[MAX_DEPTH + 1];
    } definition;
    Occurrence occurrences[2 * MAX_DEPTH]; /* a hash table, by line */
} Walk;

/* For a thread's own handler, while the interpreter cannot be freeing `state`. Reads directly
 * what is sure to be mapped; `machine_stack` is the live part of the C stack, or empty. */
Lookup walk_own_thread(Walk *walk, const PyThreadState *state, Range machine_stack);

/* For any thread at any time. `state` must still belong to the pthread `owner`. */
Lookup walk_any_thread(Walk *walk, const PyThreadState *state, unsigned long owner);

/* Sets `stack` after a walk that succeeded, and tells the launcher about it if it is new. */
Lookup walk_name_stack(Walk *walk);

/* The launcher keeps only the ids of this era and the last, and those of waits that still last
 * and of blocks that are yet to be reported. Any other id must be named anew in each era. */
uint64_t stacks_era(void);

#endif
