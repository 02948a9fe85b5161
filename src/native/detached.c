/* The new process's parent is a "keeper": a clone that shares the program's memory, so no page
 * table is copied, and that has no exit signal, so neither SIGCHLD nor wait() tells of it. It could
 * not exec itself, as that would give it SIGCHLD again. The keeper is killed at once, and init
 * adopts its child. Only where the program is init does the keeper stay, to reap in its place. */
#include "detached.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "basics.h"

#ifdef __SANITIZE_THREAD__ /* it takes every call of clone() for a fork */
int __clone(int (*run)(void *), void *stack, int flags, void *argument, ...);
#define clone __clone
#endif

/* Such code has the calling thread's TLS, so it makes raw system calls and nothing else. */
#define IN_CLONE __attribute__((no_sanitize("address", "thread")))

enum { STACK_SIZE = 64 << 10, GIVEN_DESCRIPTOR = 3 };

typedef struct Keeper {
    _Alignas(16) char stack[STACK_SIZE], childs_stack[STACK_SIZE];
    char **command, **environment;
    int descriptor, error;
    pid_t pid, child_pid;
    _Atomic pid_t is_spawning; /* a futex, which the kernel clears if the keeper dies */
    struct Keeper *next;
} Keeper;

static _Atomic(Keeper *) staying_keepers;

/* Not close_range, for which a seccomp filter may kill. */
IN_CLONE static bool close_other_descriptors(void)
{
    long folder = syscall(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY);
    _Alignas(struct dirent64) char entries[4096];
    long size;
    while ((size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0) {
        for (long at = 0; at < size; at += ((struct dirent64 *)&entries[at])->d_reclen) {
            long number = 0;
            const char *digit = &entries[at + (long)offsetof(struct dirent64, d_name)];
            for (; *digit >= '0'; digit++)
                number = 10 * number + *digit - '0';
            if (number > GIVEN_DESCRIPTOR && number != folder)
                syscall(SYS_close, number);
        }
    }
    return size == 0 && syscall(SYS_close, folder) == 0;
}

IN_CLONE static bool arrange_descriptors(int given)
{
    struct rlimit limit;
    if (syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, NULL, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, &limit, NULL);
    }
    if (given != GIVEN_DESCRIPTOR && syscall(SYS_dup3, given, GIVEN_DESCRIPTOR, 0) < 0)
        return false;
    syscall(SYS_fcntl, GIVEN_DESCRIPTOR, F_SETFD, 0);
    for (int number = 0; number < GIVEN_DESCRIPTOR; number++)
        syscall(SYS_close, number);
    if (!close_other_descriptors())
        return false;
    for (int number = 0; number < GIVEN_DESCRIPTOR; number++)
        if (syscall(SYS_openat, AT_FDCWD, "/dev/null", O_RDWR) < 0)
            return false;
    return true;
}

IN_CLONE static int execute(void *argument)
{
    Keeper *keeper = argument;
    syscall(SYS_execve, keeper->command[0], keeper->command, keeper->environment);
    keeper->error = errno;
    return 127;
}

IN_CLONE static int keep(void *argument)
{
    Keeper *keeper = argument;
    static const uint64_t default_action[4];
    syscall(SYS_rt_sigaction, SIGCHLD, default_action, NULL, sizeof(uint64_t));
    syscall(SYS_setsid);
    syscall(SYS_prctl, PR_SET_CHILD_SUBREAPER, 1UL, 0UL, 0UL, 0UL);
    if (arrange_descriptors(keeper->descriptor))
        keeper->child_pid = clone(execute, keeper->childs_stack + STACK_SIZE,
                                  CLONE_VM | CLONE_VFORK | SIGCHLD, keeper);
    if (keeper->child_pid <= 0)
        keeper->error = errno;
    syscall(SYS_close, GIVEN_DESCRIPTOR);
    bool has_child = keeper->child_pid > 0;
    keeper->is_spawning = 0;
    syscall(SYS_futex, &keeper->is_spawning, FUTEX_WAKE, 1, NULL, NULL, 0);
    /* The program's thread runs again, so no call may fail and set its errno. */
    while (has_child && syscall(SYS_wait4, -1, NULL, __WALL, NULL) != keeper->child_pid) {
    }
    return 0;
}

/* A subreaper would adopt the keeper's child, so for this moment it is none. */
static void dismiss(Keeper *keeper)
{
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    if (is_subreaper)
        prctl(PR_SET_CHILD_SUBREAPER, 0UL);
    kill(keeper->pid, SIGKILL);
    while (waitpid(keeper->pid, NULL, __WALL) < 0 && errno == EINTR) {
    }
    if (is_subreaper)
        prctl(PR_SET_CHILD_SUBREAPER, 1UL);
}

static void remember(Keeper *keeper)
{
    keeper->next = atomic_load(&staying_keepers);
    while (!atomic_compare_exchange_weak(&staying_keepers, &keeper->next, keeper)) {
    }
}

/* Returns the pid, or -1 with errno set. */
static pid_t spawn(char **command, char **environment, int descriptor)
{
    Keeper *keeper =
        mmap(NULL, sizeof *keeper, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (keeper == MAP_FAILED)
        return -1;
    keeper->command = command;
    keeper->environment = environment;
    keeper->descriptor = descriptor;
    keeper->is_spawning = 1;

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* no handler may run in a clone */
    keeper->pid = clone(keep, keeper->stack + STACK_SIZE, CLONE_VM | CLONE_CHILD_CLEARTID, keeper,
                        NULL, NULL, &keeper->is_spawning);
    int error = keeper->pid < 0 ? errno : 0;
    while (!error && keeper->is_spawning)
        syscall(SYS_futex, &keeper->is_spawning, FUTEX_WAIT, 1, NULL, NULL, 0);
    if (!error)
        error = keeper->error ? keeper->error : keeper->child_pid > 0 ? 0 : ECHILD;
    pid_t pid = error ? -1 : keeper->child_pid;

    if (keeper->pid > 0 && getpid() == 1) {
        remember(keeper);
    } else {
        if (keeper->pid > 0)
            dismiss(keeper);
        munmap(keeper, sizeof *keeper);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return pid;
}

/* The texts stay the list's. */
static char **as_vector(PyObject *list)
{
    char **vector = PyMem_Calloc((size_t)PyList_GET_SIZE(list) + 1, sizeof *vector);
    if (!vector)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; vector && i < PyList_GET_SIZE(list); i++) {
        if (PyBytes_AsStringAndSize(PyList_GET_ITEM(list, i), &vector[i], NULL) < 0) {
            PyMem_Free(vector);
            return NULL;
        }
    }
    return vector;
}

PyObject *spawn_detached(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *words, *variables, *result = NULL;
    int descriptor;
    if (!PyArg_ParseTuple(args, "O!O!i", &PyList_Type, &words, &PyList_Type, &variables,
                          &descriptor))
        return NULL;
    char **command = as_vector(words), **environment = command ? as_vector(variables) : NULL;
    if (environment) {
        pid_t pid = spawn(command, environment, descriptor);
        result = pid < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(pid);
    }
    PyMem_Free(command);
    PyMem_Free(environment);
    return result;
}

PyObject *reap_keepers(PyObject *Py_UNUSED(module), PyObject *args)
{
    int patience_ms;
    if (!PyArg_ParseTuple(args, "i", &patience_ms))
        return NULL;
    const struct timespec nap = as_timespec(MILLISECOND);
    for (Keeper *keeper = atomic_exchange(&staying_keepers, NULL), *next; keeper; keeper = next) {
        next = keeper->next;
        bool is_alive;
        while ((is_alive = waitpid(keeper->pid, NULL, __WCLONE | WNOHANG) == 0) && patience_ms-- > 0)
            nanosleep(&nap, NULL);
        if (is_alive)
            remember(keeper);
        else
            munmap(keeper, sizeof *keeper);
    }
    Py_RETURN_NONE;
}
