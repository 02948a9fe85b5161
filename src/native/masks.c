#include "masks.h"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "basics.h"
#include "own_threads.h"

/* From Linux 5.9, and the same on every architecture. Older headers lack them. */
enum { CALL_CLOSE_RANGE = 436, CLOSE_RANGE_IN_NEW_TABLE = 2 };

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

/* By bare system calls: a preloaded I/O library would take our descriptor 0 for the program's. */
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

/* An open file of ours would change the numbers that the program gets, so a thread with a table
 * of its own reads it. That cannot be the observer: as a process's last thread it runs exit(),
 * which must flush the program's streams to the program's descriptors. */
static struct {
    bool is_running;
    pthread_t thread;
    pid_t tid;
    sem_t asked, answered;
    pid_t question; /* 0 tells it to end */
    SignalStatus answer;
} reader;

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) {
    }
}

static void *answer_questions(void *unused)
{
    reader.tid = own_tid();
    bool has_own_table = syscall(CALL_CLOSE_RANGE, 0u, ~0u, CLOSE_RANGE_IN_NEW_TABLE) == 0;
    for (await(&reader.asked); reader.question; await(&reader.asked)) {
        reader.answer = has_own_table ? read_status(reader.question) : (SignalStatus){0};
        sem_post(&reader.answered);
    }
    return unused;
}

SignalStatus signal_status_of(pid_t tid)
{
    if (!reader.is_running) {
        sem_init(&reader.asked, 0, 0);
        sem_init(&reader.answered, 0, 0);
        reader.is_running = own_thread_start(&reader.thread, answer_questions);
    }
    if (!reader.is_running)
        return (SignalStatus){0};
    reader.question = tid;
    sem_post(&reader.asked);
    await(&reader.answered);
    return reader.answer;
}

void signal_status_stop(void)
{
    if (!reader.is_running)
        return;
    reader.is_running = false;
    reader.question = 0;
    sem_post(&reader.asked);
    own_thread_join(reader.thread, &reader.tid);
}

void signal_status_forget(void) { reader.is_running = false; }
