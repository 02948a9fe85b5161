#include "threads.h"

#include <pthread.h>

#include "basics.h"
#include "discovery.h"
#include "own_state.h"

enum { PTHREAD_WORDS = 256 };

static PyInterpreterState *interpreter;

/* A state is listed just before its thread's id is filled in, so each is looked at twice. */
static uint64_t newest_seen_once, newest_seen_twice;

/* Where the C library keeps the kernel's id in its thread struct, or -1. Asking the library
 * instead would crash on a thread that has just gone. */
static ptrdiff_t tid_offset = -1;

static void find_tid_offset(void)
{
    pid_t tid = own_tid(), word;
    const char *own = (const char *)pthread_self();
    for (ptrdiff_t offset = 0; offset < PTHREAD_WORDS * 4 && tid_offset < 0; offset += 4)
        if (safe_read(&word, own + offset, sizeof word) && word == tid)
            tid_offset = offset;
}

void discovery_init(void)
{
    if (!interpreter) /* what it learns holds in a forked child too */
        own_state_init();
    interpreter = PyInterpreterState_Main();
    newest_seen_once = newest_seen_twice = 0;
    if (!THREAD_STATE_HAS_KERNEL_ID && tid_offset < 0)
        find_tid_offset();
}

static pid_t kernel_id(const PyThreadState *copy)
{
    pid_t tid = thread_state_kernel_id(copy);
    if (tid_offset >= 0 && !safe_read(&tid, (const char *)copy->thread_id + tid_offset, sizeof tid))
        return 0;
    return tid;
}

void discovery_scan(void)
{
    if (interpreter_is_finalizing())
        return;
    uint64_t newest = newest_seen_once;
    const PyThreadState *state = PyInterpreterState_ThreadHead(interpreter); /* newest first */
    PyThreadState copy;
    for (int i = 0; state && i < MAX_THREADS; i++, state = copy.next) {
        if (!safe_read(&copy, state, sizeof copy) || copy.interp != interpreter ||
            copy.id <= newest_seen_twice)
            break;
        if (i == 0)
            newest = copy.id;
        pid_t tid = kernel_id(&copy);
        if (tid <= 0)
            continue;
        Thread *thread = thread_with_tid(tid);
        if (!thread)
            thread_add_foreign(tid, copy.thread_id, state, "native thread", false);
        else if (thread->is_foreign)
            STORE(thread->state, state); /* each call into Python can have a new one */
    }
    newest_seen_twice = newest_seen_once;
    newest_seen_once = newest;
}
