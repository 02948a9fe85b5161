#include "resident.h"

#include <errno.h>
#include <poll.h>

#include "basics.h"
#include "proc_text.h"
#include "settings.h"
#include "spool.h"

#define SHORTEST_PERIOD (10 * MILLISECOND)

/* With many processes, readings are spaced out to use at most 1/400 of a core. */
enum { REST_PER_WORK = 400, MOST_READINGS = 1024 };

typedef struct {
    long long time_ns, resident_pages, shared_pages;
    int pid; /* 0 for this process */
} Reading;

static bool read_pages(Reading *reading)
{
    char path[32] = "/proc/self/statm", text[128];
    if (reading->pid)
        snprintf(path, sizeof path, "/proc/%d/statm", reading->pid);
    read_proc_text(path, text, sizeof text);
    reading->time_ns = now_ns();
    return sscanf(text, "%*s %lld %lld", &reading->resident_pages, &reading->shared_pages) == 2;
}

void resident_write_last(void)
{
    int saved_errno = errno;
    Reading own = {0};
    /* The program may have installed a seccomp filter that kills for opening a file. */
    if (may_try(settings.filter_allows_own_table) && read_pages(&own)) {
        long long page = sysconf(_SC_PAGESIZE);
        LastResidentRecord record = {own.resident_pages * page, own.shared_pages * page};
        spool_write(RECORD_LAST_RESIDENT, &record, sizeof record);
    }
    errno = saved_errno;
}

/* False if the descriptor became readable first. */
static bool sleep_for(int64_t ns, int descriptor)
{
    struct timespec timeout = as_timespec(larger(ns, 0));
    return ppoll(&(struct pollfd){descriptor, POLLIN, 0}, 1, &timeout, NULL) == 0;
}

static int take_readings(const int *pids, int pid_count, int descriptor, int64_t deadline_ns,
                         Reading *readings)
{
    static _Thread_local int64_t work_per_pid_ns;
    for (int count = 0;;) {
        int64_t left = deadline_ns - now_ns();
        int64_t period = larger(SHORTEST_PERIOD, work_per_pid_ns * pid_count * REST_PER_WORK);
        if (period >= left || count + pid_count > MOST_READINGS) {
            work_per_pid_ns -= count ? 0 : work_per_pid_ns / 16; /* or one slow pass would last */
            sleep_for(left, descriptor);
            return count;
        }
        if (!sleep_for(period, descriptor))
            return count;
        int64_t cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < pid_count; i++) {
            readings[count].pid = pids[i];
            count += read_pages(&readings[count]);
        }
        int64_t work_ns = (read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_ns) / pid_count;
        work_per_pid_ns += (work_ns - work_per_pid_ns) / 8;
    }
}

static PyObject *as_list(const Reading *readings, int count)
{
    long long page = sysconf(_SC_PAGESIZE);
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const Reading *each = &readings[i];
        PyObject *item = Py_BuildValue("iLLL", each->pid, each->time_ns,
                                       each->resident_pages * page, each->shared_pages * page);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *follow_resident(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *given;
    int descriptor, pids[MOST_READINGS], count;
    long long deadline_ns;
    if (!PyArg_ParseTuple(args, "O!iL", &PyList_Type, &given, &descriptor, &deadline_ns))
        return NULL;
    int pid_count = (int)smaller(PyList_GET_SIZE(given), MOST_READINGS);
    for (int i = 0; i < pid_count; i++)
        if (!PyArg_Parse(PyList_GET_ITEM(given, i), "i", &pids[i]))
            return NULL;
    Reading *readings = PyMem_New(Reading, MOST_READINGS);
    if (!readings)
        return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    count = 0;
    if (pid_count > 0)
        count = take_readings(pids, pid_count, descriptor, deadline_ns, readings);
    else
        sleep_for(deadline_ns - now_ns(), descriptor);
    Py_END_ALLOW_THREADS
    PyObject *list = as_list(readings, count);
    PyMem_Free(readings);
    return list;
}
