/* The payloads of RECORD_TASKS. scaleprof/_record/event_loops.py parses them. */
#ifndef SCALEPROF_TASK_RECORDS_H
#define SCALEPROF_TASK_RECORDS_H

#include <stdint.h>

typedef enum {
    TASKS_AWAIT = 1, /* stack, and the time that tasks stood suspended on it */
    TASKS_LOOP,      /* the thread has begun to run a loop */
    TASKS_WAIT,      /* stack, and for how long at least it has been off the CPU there in one step */
    TASKS_LONG_STEP, /* since when, and until when at least, one callback has kept the loop */
    TASKS_CALLBACK_WAITS, /* stack: that wait is in another system call than the idle loop's */
} TaskFactKind;

/* A record is one or more of these. */
typedef struct {
    uint32_t kind, thread;
    uint64_t first, second;
} TaskFact;

#endif
