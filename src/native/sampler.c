#include "handler.h"

#include <pthread.h>
#include <sys/resource.h>

#include "allocations.h"
#include "basics.h"
#include "discovery.h"
#include "fine_timers.h"
#include "memory_file.h"
#include "native_time.h"
#include "loads.h"
#include "observer.h"
#include "proc_text.h"
#include "sampler.h"
#include "settings.h"
#include "spool.h"
#include "tasks.h"

/* scaleprof/_record/greeting.py reads the message. */
enum { STARTED = 'S', READS_REFUSED = 'R', NO_MEMORY = 'M' };

enum { MAX_GREETING = 32768 };

static char launcher_address[108];
static struct {
    int32_t outcome, parent_pid;
    long long time_ns, resident_pages, shared_pages; /* for a collector that is still starting */
    char greeting[MAX_GREETING];
} message;
static size_t message_size;
static _Atomic bool is_running;
static bool has_outlived_python;
static pid_t sampled_pid;

static void note_beginning(void)
{
    char text[128] = "";
    if (may_try(settings.filter_allows_own_table)) /* a filter may kill for opening a file */
        read_proc_text("/proc/self/statm", text, sizeof text);
    if (sscanf(text, "%*s %lld %lld", &message.resident_pages, &message.shared_pages) != 2)
        message.resident_pages = message.shared_pages = 0;
    message.time_ns = now_ns();
}

static bool hand_over_spool(void)
{
    note_beginning();
    bool can_read = safe_read_init();
    int descriptor = can_read ? spool_create() : -1;
    message.outcome = !can_read ? READS_REFUSED : descriptor < 0 ? NO_MEMORY : STARTED;
    message.parent_pid = getppid();
    if (descriptor >= 0)
        observer_init();
    bool is_heard = spool_announce(launcher_address, &message, message_size, descriptor);
    if (descriptor < 0)
        return false;
    close(descriptor); /* the program finds every descriptor as it would have */
    return is_heard;
}

/* The spool counts as a file and needs two descriptors for a moment. No code of the program's
 * runs meanwhile, so none can see its soft limits lifted. */
static bool hand_over_spool_past_limits(void)
{
    enum { COUNT = 2 };
    const int kinds[COUNT] = {RLIMIT_NOFILE, RLIMIT_FSIZE};
    struct rlimit given[COUNT];
    bool is_lifted[COUNT];
    for (int i = 0; i < COUNT; i++)
        is_lifted[i] = getrlimit(kinds[i], &given[i]) == 0 &&
                       given[i].rlim_cur < given[i].rlim_max &&
                       !setrlimit(kinds[i], &(struct rlimit){given[i].rlim_max, given[i].rlim_max});
    bool is_done = hand_over_spool();
    for (int i = 0; i < COUNT; i++)
        if (is_lifted[i])
            setrlimit(kinds[i], &given[i]);
    return is_done;
}

static void begin(const char *thread_name)
{
    if (!hand_over_spool_past_limits())
        return;
    sites_init(message.greeting, message_size - offsetof(__typeof__(message), greeting));
    loads_init();
    discovery_init();
    tasks_init();
    fine_timers_init();
    threads_lock();
    handler_reset();
    thread_add_self(thread_name, THREAD_IS_MAIN);
    handler_claim_signal();
    threads_unlock();
    sampled_pid = getpid();
    is_running = true;
    if (settings.samples_allocations)
        allocations_start();
}

/* Runs in every forked child, also one that native code made and that never runs Python. */
static void forget_parent(void)
{
    is_running = false;
    allocations_forget();
    observer_forget();
    threads_forget_all();
    handler_forget_others();
    memory_file_close();
}

bool sampler_is_running(void)
{
    if (is_running && getpid() != sampled_pid) /* a raw clone runs no fork handlers */
        forget_parent();
    return is_running;
}

static void finish(void)
{
    if (!sampler_is_running())
        return;
    is_running = false;
    allocations_stop();
    observer_stop();
    threads_lock();
    handler_lend_signal(true);
    threads_unlock();
    observer_write_totals();
}

/* A host may start Python anew, but our hooks and what we have learnt belong to the old one. */
static void finish_for_good(void)
{
    has_outlived_python = true;
    finish();
}

static bool follow_forks_and_exit(void)
{
    static bool is_done;
    if (!is_done) {
        native_time_init();
        is_done = pthread_atfork(NULL, NULL, forget_parent) == 0 && Py_AtExit(finish_for_good) == 0;
    }
    return is_done;
}

bool sampler_start(const Destination *destination, const char *thread_name)
{
    if (has_outlived_python || strlen(destination->address) >= sizeof launcher_address ||
        !follow_forks_and_exit())
        return false;
    strcpy(launcher_address, destination->address);
    settings_read(destination->settings);
    /* The command comes last, and is cut short. */
    size_t size = (size_t)smaller(destination->greeting_size, MAX_GREETING);
    memcpy(message.greeting, destination->greeting, size);
    message_size = sizeof message - MAX_GREETING + size;
    begin(thread_name);
    return is_running;
}

void sampler_stop(void)
{
    message_size = 0;
    if (!sampler_is_running())
        return;
    allocations_stop();
    observer_stop();
    observer_last_round();
    finish();
    threads_lock();
    threads_drop_all();
    threads_unlock();
    handler_await_others();
    memory_file_close();
}

bool sampler_is_heard(void) { return sampler_is_running() && !LOAD(spool->reader_has_left); }

void sampler_restart(void)
{
    if (message_size > 0 && !has_outlived_python && !sampler_is_running())
        begin("MainThread");
}
