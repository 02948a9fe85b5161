/* What /proc says about a thread of this process. Each takes a descriptor, so see errands.h. */
#ifndef SCALEPROF_TASK_FILES_H
#define SCALEPROF_TASK_FILES_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proc_text.h"

static inline void read_task_file(pid_t tid, const char *name, char *text, size_t room)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", (int)tid, name);
    read_proc_text(path, text, room);
}

enum { IO_URING_ENTER = 426, EPOLL_PWAIT2 = 441 }; /* older headers lack them */

typedef struct {
    long number; /* -1 if the thread is in no system call, or is ready to run */
    uintptr_t stack_pointer;
} SleepingCall;

/* The file holds the call's number, its six arguments, the stack pointer and the PC. */
static inline SleepingCall sleeping_call(pid_t tid)
{
    char text[256], *next;
    read_task_file(tid, "syscall", text, sizeof text);
    if (text[0] < '0' || text[0] > '9')
        return (SleepingCall){.number = -1};
    SleepingCall call = {.number = strtol(text, &next, 10)};
    for (int field = 0; field < 7; field++)
        call.stack_pointer = strtoull(next, &next, 16);
    return call;
}

/* How long it has been ready to run and had no core, or -1. A wait counts once it has ended. */
static inline int64_t run_delay_ns(pid_t tid)
{
    char text[96];
    read_task_file(tid, "schedstat", text, sizeof text);
    const char *second_field = strchr(text, ' ');
    return second_field ? strtoll(second_field, NULL, 10) : -1;
}

#endif
