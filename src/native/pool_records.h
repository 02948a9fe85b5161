/* The payloads of RECORD_POOLS. scaleprof/_record/helper_callers.py parses them. */
#ifndef SCALEPROF_POOL_RECORDS_H
#define SCALEPROF_POOL_RECORDS_H

#include <stdint.h>

/* CPU used by threads with no Python frames, such as those of BLAS or OpenMP. */
typedef struct {
    int64_t since_ns, cpu_ns;
} HelperCpuRecord;

#endif
