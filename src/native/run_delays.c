#include "run_delays.h"

#include "basics.h"
#include "errands.h"
#include "spool.h"
#include "task_files.h"

/* A thread that is delayed for more than 1/20 of the time is asked after each wait. */
enum { THREADS_AT_ONCE = 4, CROWDED_FROM = 20 };

#define QUIET_PERIOD (250 * MILLISECOND)

static struct {
    int slot;
    pid_t tid;
    int64_t delay_ns;
} asked[THREADS_AT_ONCE];
static size_t asked_count;

void run_delays_note(Thread *thread, int slot)
{
    bool is_due = thread->observed_wall_ns >= thread->delay_read_ns + QUIET_PERIOD ||
                  thread->observed_wall_ns < thread->crowded_until_ns;
    if (is_due && asked_count < THREADS_AT_ONCE) {
        asked[asked_count].slot = slot;
        asked[asked_count++].tid = thread->tid;
    }
}

static void read_delays(void *Py_UNUSED(nothing))
{
    for (size_t i = 0; i < asked_count; i++)
        asked[i].delay_ns = run_delay_ns(asked[i].tid);
}

static void report(Thread *thread, int64_t delay_ns, int64_t time_ns)
{
    int64_t more_ns = delay_ns - thread->run_delay_ns;
    if (more_ns * CROWDED_FROM > time_ns - thread->delay_read_ns)
        thread->crowded_until_ns = time_ns + QUIET_PERIOD;
    thread->delay_read_ns = time_ns;
    thread->run_delay_ns = delay_ns;
    SampleRecord record = {
        .time_ns = time_ns,
        .thread = thread->number,
        .flags = SAMPLE_RUN_DELAY,
        .wait_ns = delay_ns,
    };
    if (delay_ns > 0)
        spool_write(RECORD_SAMPLE, &record, sizeof record);
}

void run_delays_report(void)
{
    if (asked_count > 0 && errand_run(read_delays, NULL)) {
        threads_lock();
        for (size_t i = 0; i < asked_count; i++) {
            Thread *thread = thread_in_slot(asked[i].slot);
            if (thread && thread->tid == asked[i].tid)
                report(thread, asked[i].delay_ns, now_ns());
        }
        threads_unlock();
    }
    asked_count = 0;
}
