/* scaleprof._supervisor: supervisor.h for Python. Only the launcher loads it. */
#include "cpython.h"

#include <malloc.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "basics.h"
#include "crashes.h"
#include "supervisor.h"

static PyObject *_Atomic first_fault;

/* The texts stay the list's. */
static char **texts_in(PyObject *list)
{
    char **texts = PyMem_Calloc((size_t)PyList_GET_SIZE(list) + 1, sizeof *texts);
    if (!texts)
        return (char **)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        if (PyBytes_AsStringAndSize(PyList_GET_ITEM(list, i), &texts[i], NULL) < 0) {
            PyMem_Free(texts);
            return NULL;
        }
    }
    return texts;
}

static bool read_given(PyObject *mask, PyObject *limits, Spawning *spawning)
{
    sigemptyset(&spawning->mask);
    for (Py_ssize_t i = 0; i < PyBytes_GET_SIZE(mask); i++)
        sigaddset(&spawning->mask, PyBytes_AS_STRING(mask)[i]);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(limits); i++) {
        unsigned char kind;
        unsigned long long soft, hard;
        if (!PyArg_Parse(PyList_GET_ITEM(limits, i), "(b(KK))", &kind, &soft, &hard))
            return false;
        spawning->has_limit[kind % RLIM_NLIMITS] = true;
        spawning->limits[kind % RLIM_NLIMITS] = (struct rlimit){soft, hard};
    }
    return true;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *paths, *arguments, *environment, *mask, *limits;
    int stdout_to_stderr, ignores_children, has_stderr, reaps_all;
    Witness witness;
    Spawning spawning = {0};
    if (!PyArg_ParseTuple(args, "O!O!O!pSpO!(iii)pp", &PyList_Type, &paths, &PyList_Type,
                          &arguments, &PyList_Type, &environment, &stdout_to_stderr, &mask,
                          &ignores_children, &PyList_Type, &limits, &witness.pid, &witness.asks,
                          &witness.answers, &has_stderr, &reaps_all) ||
        !read_given(mask, limits, &spawning))
        return NULL;
    if (supervisor_has_started())
        return PyErr_Format(PyExc_RuntimeError, "a process can supervise only one program");
    spawning.ignores_children = ignores_children;
    if (stdout_to_stderr)
        spawning.stdout_choice = has_stderr ? STDOUT_TO_STDERR : STDOUT_TO_NOTHING;
    PyObject *result = NULL;
    if ((spawning.paths = texts_in(paths)) && (spawning.arguments = texts_in(arguments)) &&
        (spawning.environment = texts_in(environment))) {
        pid_t pid = supervisor_start(&spawning, &(Duties){witness, has_stderr, reaps_all});
        result = pid < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(pid);
    }
    PyMem_Free(spawning.paths);
    PyMem_Free(spawning.arguments);
    PyMem_Free(spawning.environment);
    return result;
}

static PyObject *has_started(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(supervisor_has_started());
}

static PyObject *lacks_memory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(is_starved());
}

static PyObject *awaited_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    sigset_t relayed = relayed_signals();
    char numbers[NSIG] = {SIGCHLD};
    Py_ssize_t count = 1;
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&relayed, number) > 0)
            numbers[count++] = (char)number;
    return PyBytes_FromStringAndSize(numbers, count);
}

static PyObject *gets_strangers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    bool has_children = !waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT);
    return PyBool_FromLong(getpid() == 1 || is_subreaper || has_children);
}

static PyObject *keep_warden(PyObject *Py_UNUSED(module), PyObject *args)
{
    int pid, pipe;
    if (!PyArg_ParseTuple(args, "ii", &pid, &pipe))
        return NULL;
    supervisor_keep_warden(pid, pipe);
    Py_RETURN_NONE;
}

static PyObject *await_end(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Ending ending;
    Py_BEGIN_ALLOW_THREADS
    ending = supervisor_await_end();
    Py_END_ALLOW_THREADS
    return Py_BuildValue("idd", ending.exit_code, ending.cpu_s, (double)ending.ended_ns / SECOND);
}

static PyObject *reaped_exit_code(PyObject *Py_UNUSED(module), PyObject *args)
{
    int pid, code;
    if (!PyArg_ParseTuple(args, "i", &pid))
        return NULL;
    return supervisor_has_reaped(pid, &code) ? PyLong_FromLong(code) : Py_NewRef(Py_None);
}

static PyObject *call_guarded(PyObject *Py_UNUSED(module), PyObject *function)
{
    char stack[CRASH_STACK_BYTES];
    crashes_catch_here(stack);
    PyObject *result = PyObject_CallNoArgs(function);
    crashes_catch_here(NULL);
    return result;
}

static PyObject *note_fault(PyObject *Py_UNUSED(module), PyObject *fault)
{
    supervisor_note_fault();
    if (!atomic_compare_exchange_strong(&first_fault, &(PyObject *){NULL}, Py_NewRef(fault)))
        Py_DECREF(fault);
    Py_RETURN_NONE;
}

static PyObject *get_first_fault(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *fault = first_fault;
    return Py_NewRef(fault ? fault : Py_None);
}

static PyObject *give_up_for(PyObject *Py_UNUSED(module), PyObject *cause)
{
    give_up_and_stand_still(PyBytes_Check(cause) ? PyBytes_AS_STRING(cause)
                                                 : Py_TYPE(cause)->tp_name);
}

static PyObject *share_one_arena(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
#ifdef M_ARENA_MAX
    mallopt(M_ARENA_MAX, 1);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(paths, arguments, environment, stdout_to_stderr, mask, ignores_children, limits, "
     "witness, has_stderr, reaps_all): start the program and supervise it; its pid."},
    {"has_started", has_started, METH_NOARGS, "Whether the program has been started."},
    {"lacks_memory", lacks_memory, METH_NOARGS, "Whether no more memory can be mapped."},
    {"awaited_signals", awaited_signals, METH_NOARGS, "Those to block before start(), as bytes."},
    {"gets_strangers", gets_strangers, METH_NOARGS,
     "Whether this process has children already, or will be given orphans."},
    {"keep_warden", keep_warden, METH_VARARGS, "keep_warden(pid, pipe): until the program ends."},
    {"await_end", await_end, METH_NOARGS, "The program's exit code, CPU seconds and time of end."},
    {"reaped_exit_code", reaped_exit_code, METH_VARARGS,
     "reaped_exit_code(pid): that of a child which the supervisor has reaped, or None."},
    {"call_guarded", call_guarded, METH_O,
     "call_guarded(function): call it so that a crash of this thread is caught."},
    {"note_fault", note_fault, METH_O, "A threading.excepthook that needs no memory."},
    {"first_fault", get_first_fault, METH_NOARGS, "What note_fault() was first given, or None."},
    {"give_up", give_up_for, METH_O,
     "give_up(cause): leave the job to the supervisor, for good. `cause` is bytes or an error."},
    {"share_one_arena", share_one_arena, METH_NOARGS,
     "Keep malloc from reserving 64 MiB of address space for each thread."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "scaleprof._supervisor",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__supervisor(void) { return PyModuleDef_Init(&definition); }
