#include "masks.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "basics.h"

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

/* In the shared table, an open file of ours would change the numbers that the program gets. */
static bool has_own_descriptors(void)
{
    static pid_t asked_by;
    static bool has_them;
    if (asked_by != own_tid()) {
        asked_by = own_tid();
        has_them = syscall(CALL_CLOSE_RANGE, 0u, ~0u, CLOSE_RANGE_IN_NEW_TABLE) == 0;
    }
    return has_them;
}

static bool set_has_signal(const char *field)
{
    return strtoull(strchr(field, ':') + 1, NULL, 16) >> (SAMPLE_SIGNAL - 1) & 1;
}

SignalStatus signal_status_of(pid_t tid)
{
    char path[64], text[8192];
    snprintf(path, sizeof path, "/proc/self/task/%d/status", (int)tid);
    int descriptor = has_own_descriptors() ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return (SignalStatus){0};
    ssize_t size = read(descriptor, text, sizeof text - 1);
    close(descriptor);
    text[size > 0 ? size : 0] = '\0';
    const char *blocked = strstr(text, "\nSigBlk:"), *pending = strstr(text, "\nShdPnd:");
    if (!blocked || !pending)
        return (SignalStatus){0};
    return (SignalStatus){true, set_has_signal(blocked), set_has_signal(pending)};
}
