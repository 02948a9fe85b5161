#include "masks.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "basics.h"
#include "errands.h"

sigset_t sample_signal_alone(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SAMPLE_SIGNAL);
    return set;
}

bool own_mask_blocks_signal(void)
{
    sigset_t mask;
    return pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && sigismember(&mask, SAMPLE_SIGNAL) == 1;
}

bool signal_waits_here(void)
{
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SAMPLE_SIGNAL) == 1;
}

static bool set_has_signal(const char *field)
{
    return strtoull(strchr(field, ':') + 1, NULL, 16) >> (SAMPLE_SIGNAL - 1) & 1;
}

static SignalStatus read_status(pid_t tid)
{
    char path[64], text[8192];
    snprintf(path, sizeof path, "/proc/self/task/%d/status", (int)tid);
    long descriptor = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return (SignalStatus){0};
    long size = syscall(SYS_read, descriptor, text, sizeof text - 1);
    syscall(SYS_close, descriptor);
    text[size > 0 ? size : 0] = '\0';
    const char *blocked = strstr(text, "\nSigBlk:"), *pending = strstr(text, "\nShdPnd:");
    if (!blocked || !pending)
        return (SignalStatus){0};
    return (SignalStatus){true, set_has_signal(blocked), set_has_signal(pending)};
}

typedef struct {
    pid_t tid;
    SignalStatus answer;
} Question;

static void answer(void *pointer)
{
    Question *question = pointer;
    question->answer = read_status(question->tid);
}

SignalStatus signal_status_of(pid_t tid)
{
    Question question = {.tid = tid};
    errand_run(answer, &question);
    return question.answer;
}
