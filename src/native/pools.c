#include "threads.h"

#include <dirent.h>

#include "basics.h"
#include "errands.h"
#include "libraries.h"
#include "pool_records.h"
#include "pools.h"
#include "spool.h"
#include "task_files.h"

enum { MOST_HELPERS = 4096, MOST_POOLS = 32, CALLERS_AT_ONCE = 8, TID_LIMIT = 1 << 22 };
enum { REST_PER_WORK = 100 };

/* glibc keeps a thread's start routine less than this far after its robust list. */
enum { START_ROUTINE_WITHIN = 1024, OUTERMOST_FRAMES = 2048, SCANNED_STACK = 32768 };

#define LEAST_CPU (200 * MICROSECOND)
#define LEAST_CPU_OF_STRANGERS MILLISECOND
#define SCAN_PERIOD (30 * MILLISECOND)
#define REFRESH_PERIOD (100 * MILLISECOND)
#define LONGEST_REST (500 * MILLISECOND)

typedef struct {
    pid_t tid;
    bool is_listed; /* it has called into Python, so the handler counts its frameless time */
    uintptr_t pool, robust_list, stack_top;
    int64_t cpu_ns, frameless_ns, unreported_ns;
} Helper;

static Helper helpers[MOST_HELPERS];
static size_t helper_count;
static uint8_t is_helper[TID_LIMIT / 8], is_python[TID_LIMIT / 8]; /* mostly never touched */

/* Threads that live for one call mostly end unseen, so the last that was seen stands for them. */
static uintptr_t pool_of_last_ended;
static int64_t next_search_ns, next_refresh_ns, next_scan_ns;

static _Atomic uint64_t told[4096];

static bool has_bit(const uint8_t *bits, pid_t tid) { return bits[tid / 8] >> tid % 8 & 1; }

static void set_bit(uint8_t *bits, pid_t tid, bool value)
{
    bits[tid / 8] = (uint8_t)((bits[tid / 8] & ~(1 << tid % 8)) | value << tid % 8);
}

void pools_forget(void)
{
    while (helper_count > 0)
        set_bit(is_helper, helpers[--helper_count].tid, false);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(told); i++)
        if (LOAD(told[i]))
            STORE(told[i], 0);
    pool_of_last_ended = 0;
    next_search_ns = next_refresh_ns = next_scan_ns = 0;
    libraries_forget();
}

/* It may say so again, since only so many keys are remembered. */
static bool is_news(uint64_t key)
{
    _Atomic uint64_t *place = &told[key % Py_ARRAY_LENGTH(told)];
    if (LOAD(*place) == key)
        return false;
    STORE(*place, key);
    return true;
}

static void tell_once(PoolFactKind kind, uint64_t subject, uintptr_t address)
{
    PoolFact fact = {kind, subject, address, 0, 0};
    uint64_t key = hash_with(hash_with(kind, subject), address >> 14);
    if (is_news(key) && !spool_write(RECORD_POOLS, &fact, sizeof fact))
        STORE(told[key % Py_ARRAY_LENGTH(told)], 0);
}

void pools_note_running(uint64_t stack, uintptr_t pc) { tell_once(POOLS_RUNS_IN, stack, pc); }

/* ---- Finding helpers ---- */

/* glibc registers each thread's list with the kernel, and keeps it in the thread's own struct at
 * the top of its stack. So this is a way from a thread's id to its stack, even while it runs. */
static uintptr_t robust_list_of(pid_t tid)
{
    uintptr_t head = 0;
    size_t size;
    syscall(SYS_get_robust_list, tid, &head, &size);
    return head;
}

void pools_probe(void)
{
    robust_list_of(0);
    syscall(SYS_getdents64, -1, NULL, 0);
}

/* Errand, whose own frames are few. The same thread-local storage lies between every thread's
 * struct and its frames, so our own stack tells how much. */
static void find_stack(void *pointer)
{
    enum { OWN_OUTER_FRAMES = 768 };
    Helper *helper = pointer;
    uintptr_t own = robust_list_of(0), above = own - (uintptr_t)__builtin_frame_address(0);
    helper->robust_list = own ? robust_list_of(helper->tid) : 0;
    helper->stack_top = helper->robust_list - above + OWN_OUTER_FRAMES;
}

/* Its pool is the outermost library on its stack. */
static void identify(Helper *helper)
{
    if (!helper->robust_list)
        return;
    Libraries found = {0};
    libraries_below(&found, helper->robust_list + START_ROUTINE_WITHIN, START_ROUTINE_WITHIN);
    libraries_below(&found, helper->stack_top, OUTERMOST_FRAMES);
    helper->pool = found.starts[0];
}

static void add_helpers(pid_t observer)
{
    static _Alignas(8) char entries[8192];
    long folder = syscall(SYS_openat, AT_FDCWD, "/proc/self/task", O_RDONLY | O_CLOEXEC);
    if (folder < 0)
        return;
    pid_t own = own_tid();
    for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < size; at += ((struct dirent64 *)&entries[at])->d_reclen) {
            pid_t tid = atoi(&entries[at] + offsetof(struct dirent64, d_name));
            if (tid <= 0 || tid >= TID_LIMIT || tid == own || tid == observer ||
                has_bit(is_helper, tid) || has_bit(is_python, tid))
                continue;
            if (helper_count == MOST_HELPERS) {
                spool_note_trouble(TROUBLE_MANY_HELPERS);
                break;
            }
            set_bit(is_helper, tid, true);
            helpers[helper_count++] = (Helper){.tid = tid};
        }
    }
    syscall(SYS_close, folder);
}

static void search(void *observer)
{
    size_t known_count = helper_count;
    add_helpers(*(pid_t *)observer);
    if (helper_count > known_count)
        libraries_refresh();
    for (size_t i = known_count; i < helper_count; i++)
        find_stack(&helpers[i]);
}

/* Runs it, and returns when the next of its kind may run. */
static int64_t run_and_rest(void (*errand)(void *), void *argument, int64_t least_rest_ns)
{
    int64_t before_ns = errands_cpu();
    errand_run(errand, argument);
    int64_t rest_ns = smaller((errands_cpu() - before_ns) * REST_PER_WORK, LONGEST_REST);
    return now_ns() + larger(rest_ns, least_rest_ns);
}

static void search_for_helpers(void)
{
    static pid_t python_tids[MAX_THREADS];
    size_t count = 0;
    threads_lock();
    for (int slot = 0; slot < threads_slot_count(); slot++) {
        const Thread *thread = thread_in_slot(slot);
        if (thread && !thread->is_foreign && thread->tid < TID_LIMIT)
            set_bit(is_python, python_tids[count++] = thread->tid, true);
    }
    threads_unlock();
    size_t known_count = helper_count;
    next_search_ns = run_and_rest(search, &(pid_t){own_tid()}, 0);
    for (size_t i = known_count; i < helper_count; i++)
        identify(&helpers[i]);
    while (count > 0)
        set_bit(is_python, python_tids[--count], false);
}

/* ---- Where helpers and their callers are ---- */

static void refresh(void *Py_UNUSED(nothing)) { libraries_refresh(); }

/* One that was found before it reached its library's code has no pool yet. */
static void scan_helper(Helper *helper)
{
    if (!helper->robust_list)
        errand_run(find_stack, helper);
    if (!helper->pool)
        identify(helper);
    Libraries found = {0};
    if (helper->pool)
        libraries_below(&found, helper->stack_top, SCANNED_STACK);
    for (size_t i = 0; i < found.count; i++)
        tell_once(POOLS_HELPER_IN, helper->pool, found.starts[i]);
}

typedef struct {
    struct {
        pid_t tid;
        uint64_t stack;
        int64_t cpu_ns;
        SleepingCall call;
    } each[CALLERS_AT_ONCE];
    size_t count;
} Callers;

static void read_calls(void *pointer)
{
    Callers *callers = pointer;
    for (size_t i = 0; i < callers->count; i++)
        callers->each[i].call = sleeping_call(callers->each[i].tid);
}

/* A library waits for its own threads in a futex, or polls them between sleeps. */
static void scan_callers(const Callers *callers)
{
    for (size_t i = 0; i < callers->count; i++) {
        SleepingCall call = callers->each[i].call;
        Libraries found = {0};
        if (call.number == SYS_futex || call.number == SYS_nanosleep ||
            call.number == SYS_clock_nanosleep)
            libraries_called_by_python(&found, call.stack_pointer);
        if (read_clock(thread_clock(callers->each[i].tid, CPU_EXACT)) != callers->each[i].cpu_ns)
            continue; /* it may have moved on to another stack */
        for (size_t k = 0; k < found.count; k++)
            tell_once(POOLS_BLOCKED_IN, callers->each[i].stack, found.starts[k]);
    }
}

/* Each wait gets one look at most, and each stack one in a period. */
static void note_caller(Callers *callers, Thread *thread, int64_t time_ns)
{
    if (!thread->standing_at || thread->scanned_cpu_ns == thread->observed_cpu_ns ||
        callers->count == CALLERS_AT_ONCE ||
        !is_news(hash_with(thread->standing_at, (uint64_t)(time_ns / SCAN_PERIOD))))
        return;
    thread->scanned_cpu_ns = thread->observed_cpu_ns;
    callers->each[callers->count].tid = thread->tid;
    callers->each[callers->count].stack = thread->standing_at;
    callers->each[callers->count++].cpu_ns = thread->observed_cpu_ns;
}

static void look_at_libraries(Helper *running, int64_t time_ns)
{
    if (time_ns >= next_refresh_ns)
        next_refresh_ns = run_and_rest(refresh, NULL, REFRESH_PERIOD);
    if (time_ns >= next_scan_ns) {
        scan_helper(running);
        next_scan_ns = time_ns + SCAN_PERIOD;
    }
    Callers callers = {0};
    threads_lock();
    for (int slot = 0; slot < threads_slot_count(); slot++)
        if (thread_in_slot(slot))
            note_caller(&callers, thread_in_slot(slot), time_ns);
    threads_unlock();
    if (callers.count > 0 && errand_run(read_calls, &callers))
        scan_callers(&callers);
}

/* ---- Their CPU time ---- */

static void read_listed_helpers(size_t first)
{
    threads_lock();
    for (int slot = 0; slot < threads_slot_count(); slot++) {
        const Thread *thread = thread_in_slot(slot);
        if (!thread || thread->tid >= TID_LIMIT || !has_bit(is_helper, thread->tid))
            continue;
        for (Helper *helper = &helpers[first]; helper < &helpers[helper_count]; helper++) {
            if (helper->tid == thread->tid) {
                int64_t frameless_ns = LOAD(thread->frameless_cpu_ns);
                helper->is_listed = true;
                helper->unreported_ns = larger(frameless_ns - helper->frameless_ns, 0);
                helper->frameless_ns = frameless_ns;
            }
        }
    }
    threads_unlock();
}

/* Those from `first` on. Returns what they have used since the last call, up to `most`. */
static int64_t read_helpers(size_t first, int64_t most)
{
    read_listed_helpers(first);
    int64_t sum_ns = 0;
    for (size_t i = first; i < helper_count;) {
        Helper *helper = &helpers[i];
        int64_t cpu_ns = read_clock(thread_clock(helper->tid, CPU_EXACT));
        if (cpu_ns < helper->cpu_ns) {
            pool_of_last_ended = helper->pool ? helper->pool : pool_of_last_ended;
            set_bit(is_helper, helper->tid, false);
            *helper = helpers[--helper_count];
            continue;
        }
        int64_t used_ns = helper->is_listed ? helper->unreported_ns : cpu_ns - helper->cpu_ns;
        helper->cpu_ns = cpu_ns;
        helper->is_listed = false;
        sum_ns += helper->unreported_ns = smaller(used_ns, most - sum_ns);
        i++;
    }
    return sum_ns;
}

typedef struct {
    PoolFact each[MOST_POOLS];
    size_t count;
} Report;

static void add_to_report(Report *report, uintptr_t pool, int64_t cpu_ns)
{
    size_t i = 0;
    while (i < report->count && report->each[i].first != pool)
        i++;
    if (i >= MOST_POOLS - 1 && pool) { /* the last place is kept for the unknown pool */
        add_to_report(report, 0, cpu_ns);
        return;
    }
    report->count += i == report->count;
    report->each[i].first = pool;
    report->each[i].second += (uint64_t)cpu_ns;
}

/* One of those that have just run, at random, or NULL. */
static Helper *choose_running(int64_t seed)
{
    Helper *chosen = NULL;
    int64_t count = 0;
    for (size_t i = 0; i < helper_count; i++)
        if (helpers[i].unreported_ns >= LEAST_CPU && !random_between(0, ++count, seed + (int64_t)i))
            chosen = &helpers[i];
    return chosen;
}

int64_t pools_report(int64_t since_ns, int64_t cpu_ns, bool may_run_errands)
{
    if (cpu_ns < LEAST_CPU)
        return 0;
    int64_t time_ns = now_ns(), known_ns = read_helpers(0, INT64_MAX);
    if (may_run_errands && cpu_ns - known_ns >= LEAST_CPU_OF_STRANGERS &&
        time_ns >= next_search_ns) {
        size_t known_count = helper_count;
        search_for_helpers();
        known_ns += read_helpers(known_count, cpu_ns - known_ns);
    }
    Helper *running = may_run_errands ? choose_running(time_ns) : NULL;
    if (running)
        look_at_libraries(running, time_ns);

    Report report = {0};
    for (size_t i = 0; i < helper_count; i++) {
        if (helpers[i].unreported_ns > 0)
            add_to_report(&report, helpers[i].pool, helpers[i].unreported_ns);
        helpers[i].unreported_ns = 0;
    }
    int64_t strangers_ns = cpu_ns - known_ns >= LEAST_CPU_OF_STRANGERS ? cpu_ns - known_ns : 0;
    if (strangers_ns) /* with a full table, they are the ones that it had no room for */
        add_to_report(&report, helper_count < MOST_HELPERS ? pool_of_last_ended : 0, strangers_ns);
    for (PoolFact *fact = report.each; fact < &report.each[report.count]; fact++) {
        fact->kind = POOLS_CPU;
        fact->third = (uint64_t)since_ns;
        fact->fourth = (uint64_t)time_ns;
        if (!spool_write(RECORD_POOLS, fact, sizeof *fact))
            ADD(spool->lost_cpu_ns[LOSS_RING_FULL], (int64_t)fact->second);
    }
    return known_ns + strangers_ns;
}
