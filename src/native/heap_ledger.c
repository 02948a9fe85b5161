#include "cpython.h"

#include <errno.h>

#include "heap_ledger.h"
#include "held_signals.h"
#include "spool.h"

#define REPORT_PERIOD (20 * MILLISECOND)

enum { PEAK_PRECISION = 512, SPINS = 2000, NAPS = 20000 };

static _Atomic bool is_open;
static _Atomic uintptr_t lock_holder;
static _Atomic bool lock_is_stuck;
static pid_t own_pid;

/* Under the lock */
static size_t reported_peak_bytes;
static int64_t next_report_ns;
static int holders_errno;
static KernelMask holders_mask;

static bool try_lock(uintptr_t own)
{
    uintptr_t none = 0;
    return !LOAD(lock_holder) && atomic_compare_exchange_strong(&lock_holder, &none, own);
}

/* The program must never hang here. The holder may be starved of a core, or be this very thread if
 * it has faulted, and a forked child may free memory before it has run our fork handler. */
static bool wait_for_lock(uintptr_t own)
{
    if (LOAD(lock_holder) == own)
        return false;
    for (int spin = 0; spin < SPINS; spin++)
        if (try_lock(own))
            return true;
    const struct timespec nap = as_timespec(50 * MICROSECOND);
    for (int naps = 0; naps < NAPS && !LOAD(lock_is_stuck) && getpid() == own_pid; naps++) {
        syscall(SYS_nanosleep, &nap, NULL); /* libc's would let the thread be cancelled */
        if (try_lock(own))
            return true;
    }
    STORE(lock_is_stuck, true);
    return false;
}

static bool take_lock(void)
{
    int saved_errno = errno;
    KernelMask mask = signals_hold();
    if (!try_lock(thread_pointer()) && !wait_for_lock(thread_pointer())) {
        signals_release(mask);
        errno = saved_errno;
        return false;
    }
    holders_errno = saved_errno;
    holders_mask = mask;
    return true;
}

static void unlock(void)
{
    int saved_errno = holders_errno;
    KernelMask mask = holders_mask;
    if (atomic_exchange(&lock_is_stuck, false) && LOAD(is_open))
        spool_note_trouble(TROUBLE_HEAP_LOCK);
    atomic_store_explicit(&lock_holder, 0, memory_order_release);
    signals_release(mask);
    errno = saved_errno;
}

static bool lock(void)
{
    if (!LOAD(is_open) || !take_lock())
        return false;
    if (LOAD(is_open) && !interpreter_is_finalizing())
        return true;
    if (atomic_exchange(&is_open, false) && getpid() == own_pid)
        blocks_report(now_ns(), true);
    unlock();
    return false;
}

/* A new peak goes out at once, so that it outlasts a SIGKILL. The rest only shows the trend. */
static void report_and_unlock(void)
{
    size_t bytes = blocks_live_bytes();
    int64_t time_ns = now_ns();
    bool is_peak = bytes > reported_peak_bytes + reported_peak_bytes / PEAK_PRECISION;
    if (is_peak || time_ns >= next_report_ns) {
        next_report_ns = time_ns + REPORT_PERIOD;
        /* A raw clone runs no fork handlers, and still has its parent's spool. */
        if (getpid() != own_pid || LOAD(spool->reader_has_left))
            STORE(is_open, false);
        else if (blocks_report(time_ns, false) && bytes > reported_peak_bytes)
            reported_peak_bytes = bytes;
    }
    unlock();
}

void ledger_open(void)
{
    own_pid = getpid();
    STORE(lock_is_stuck, false);
    if (!take_lock()) {
        spool_note_trouble(TROUBLE_HEAP_LOCK);
        return;
    }
    blocks_clear();
    reported_peak_bytes = 0;
    STORE(is_open, true);
    next_report_ns = 0;
    report_and_unlock(); /* tells the launcher when this began */
}

void ledger_close(void)
{
    if (lock()) {
        if (getpid() == own_pid)
            blocks_report(now_ns(), true);
        STORE(is_open, false);
        blocks_clear();
        unlock();
    }
    if (atomic_exchange(&is_open, false) && getpid() == own_pid)
        spool_note_trouble(TROUBLE_HEAP_LOCK);
}

void ledger_forget(void)
{
    STORE(is_open, false);
    if (atomic_exchange(&lock_holder, 0))
        blocks_abandon();
}

void ledger_set(const void *address, size_t bytes)
{
    if (!lock())
        return;
    size_t bytes_before = blocks_live_bytes();
    block_remove((uintptr_t)address);
    if (bytes)
        block_add((uintptr_t)address, bytes, origin_of_caller());
    if (blocks_live_bytes() == bytes_before)
        unlock();
    else
        report_and_unlock();
}

void ledger_drop_older(const void *address, uint64_t last_serial)
{
    if (!lock())
        return;
    const Block *block = block_at((uintptr_t)address);
    if (block && block->serial <= last_serial)
        block_remove((uintptr_t)address);
    unlock(); /* no report: the block is likely to be back at once */
}

static uintptr_t end_of_pages(const void *address, size_t size)
{
    uintptr_t page_size = (uintptr_t)getpagesize();
    return ((uintptr_t)address + size + page_size - 1) & -page_size;
}

void ledger_map(const void *address, size_t size)
{
    if (!lock())
        return;
    uintptr_t start = (uintptr_t)address, end = end_of_pages(address, size);
    mappings_cut(start, end);
    mapping_add(start, end - start, origin_of_caller());
    report_and_unlock();
}

bool ledger_unmap(const void *address, size_t size)
{
    if (!lock())
        return false;
    bool was_counted = mappings_cut((uintptr_t)address, end_of_pages(address, size));
    if (was_counted)
        report_and_unlock();
    else
        unlock();
    return was_counted;
}
