/* The payloads of RECORD_POOLS. scaleprof/_record/helper_callers.py parses them.
 *
 * A helper is a thread with no Python frames. A pool is the helpers that one library started, and
 * is named by an address in that library's code. */
#ifndef SCALEPROF_POOL_RECORDS_H
#define SCALEPROF_POOL_RECORDS_H

#include <stdint.h>

typedef enum {
    POOLS_CPU = 1,    /* pool (0 if it is not known), CPU time, and since and until when */
    POOLS_LIBRARY,    /* the start and end of its code, and whether it is a runtime; then its path */
    POOLS_HELPER_IN,  /* pool, and an address that was on a helper's machine stack */
    POOLS_RUNS_IN,    /* stack, and the address at which a thread was running there */
    POOLS_BLOCKED_IN, /* stack, and an address on the machine stack of a thread blocked there */
} PoolFactKind;

typedef struct {
    uint64_t kind, first, second, third, fourth;
} PoolFact;

#endif
