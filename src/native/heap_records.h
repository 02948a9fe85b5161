/* The payload of RECORD_HEAP. scaleprof/_record/heap.py reads it. */
#ifndef SCALEPROF_HEAP_RECORDS_H
#define SCALEPROF_HEAP_RECORDS_H

#include "heap_origin.h"

/* A report lists the changes since the last, in one record or more. Only a whole report is a true
 * state of the heap. */
enum { HEAP_IS_WHOLE = 1, HEAP_IS_LAST = 2 };
enum { MAX_HEAP_CHANGES = 128 };

typedef struct {
    Origin origin;
    int64_t bytes;
} HeapChange;

typedef struct {
    int64_t time_ns;
    uint64_t flags;
    HeapChange changes[MAX_HEAP_CHANGES]; /* only the used part is written */
} HeapRecord;

#endif
