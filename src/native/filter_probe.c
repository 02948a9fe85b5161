#include "filter_probe.h"

#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "basics.h"
#include "errands.h"
#include "fine_timers.h"
#include "pools.h"
#include "settings.h"

static bool reads_own_memory(void)
{
    char bytes[2] = {0};
    struct iovec into = {&bytes[0], 1}, from = {&bytes[1], 1};
    return syscall(SYS_process_vm_readv, syscall(SYS_getpid), &into, 1UL, &from, 1UL, 0UL) == 1;
}

static bool runs_errands(void)
{
    pools_probe();
    return errands_take_own_table();
}

static bool succeeds_in_child(bool (*attempt)(void))
{
    /* With no exit signal, it can be waited for even where SIGCHLD is ignored. */
    pid_t child = (pid_t)syscall(SYS_clone, 0L, NULL, NULL, NULL, NULL);
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);
        _exit(attempt() ? 0 : 1);
    }
    int status = -1;
    while (child > 0 && waitpid(child, &status, __WALL) < 0 && errno == EINTR) {
    }
    return status == 0;
}

PyObject *probe_filter(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    int count = filter_count();
    if (count == 0)
        return PyUnicode_FromString("");
    return PyUnicode_FromFormat("%s%s%s#%d", succeeds_in_child(fine_timers_probe) ? "p" : "",
                                succeeds_in_child(runs_errands) ? "t" : "",
                                succeeds_in_child(reads_own_memory) ? "" : "r", count);
}
