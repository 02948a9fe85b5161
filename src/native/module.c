/* scaleprof._native: the sampler for the program, and a few system calls for the launcher. */
#include "handler.h"

#include "allocations.h"
#include "basics.h"
#include "detached.h"
#include "filter_probe.h"
#include "fingerprint.h"
#include "hooks.h"
#include "observer.h"
#include "resident.h"
#include "sampler.h"
#include "spool_reader.h"

static bool can_start(void)
{
    return PyInterpreterState_Get() == PyInterpreterState_Main() && !sampler_is_heard();
}

static PyObject *started(void)
{
    hooks_install();
    observer_start();
    Py_RETURN_TRUE;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    Destination to;
    if (!PyArg_ParseTuple(args, "sy#s", &to.address, &to.greeting, &to.greeting_size,
                          &to.settings))
        return NULL;
    if (!can_start() || sampler_is_running() || !sampler_start(&to, "MainThread"))
        Py_RETURN_FALSE;
    return started();
}

typedef struct {
    pid_t tid;
    unsigned long pthread;
    const char *name;
} KnownThread;

static bool read_thread(PyObject *threads, Py_ssize_t index, KnownThread *thread)
{
    PyObject *item = PyList_GET_ITEM(threads, index);
    return PyArg_Parse(item, "(iky)", &thread->tid, &thread->pthread, &thread->name);
}

static PyObject *start_here(PyObject *Py_UNUSED(module), PyObject *args)
{
    Destination to;
    PyObject *threads;
    if (!PyArg_ParseTuple(args, "sy#sO!", &to.address, &to.greeting, &to.greeting_size,
                          &to.settings, &PyList_Type, &threads))
        return NULL;
    KnownThread thread;
    const char *own_name = "MainThread";
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(threads); i++) {
        if (!read_thread(threads, i, &thread))
            return NULL;
        if (thread.tid == own_tid())
            own_name = thread.name;
    }
    if (!can_start())
        Py_RETURN_FALSE;
    sampler_stop(); /* it may have outlived a launcher */
    if (!sampler_start(&to, own_name))
        Py_RETURN_FALSE;
    threads_lock();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(threads); i++)
        if (read_thread(threads, i, &thread) && !thread_with_tid(thread.tid))
            thread_add_foreign(thread.tid, thread.pthread, NULL, thread.name,
                               seems_to_block_signal(thread.tid));
    threads_unlock();
    return started();
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    if (sampler_is_running())
        resident_write_last();
    sampler_stop();
    hooks_remove();
    Py_RETURN_NONE;
}

static PyObject *is_sampling(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(sampler_is_heard());
}

static PyObject *totals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    HandlerTotals so_far = handler_totals();
    return Py_BuildValue("LL", so_far.samples, so_far.ns);
}

static PyObject *after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    sampler_restart();
    Py_RETURN_NONE;
}

static PyObject *before_finalization(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    if (sampler_is_running())
        resident_write_last();
    allocations_end();
    handler_distrust_states();
    Py_RETURN_NONE;
}

static PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyCodeObject *code;
    int with_nested;
    if (!PyArg_ParseTuple(args, "O!p", &PyCode_Type, &code, &with_nested))
        return NULL;
    return PyLong_FromUnsignedLongLong(fingerprint_code(code, with_nested));
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(address, greeting, settings): sample this process; whether that began."},
    {"start_here", start_here, METH_VARARGS,
     "start_here(address, greeting, settings, threads): the same in a running program."},
    {"stop", stop, METH_NOARGS, "Stop sampling, and leave nothing running."},
    {"is_sampling", is_sampling, METH_NOARGS, "Whether this process is being profiled."},
    {"handler_totals", totals, METH_NOARGS, "The samples taken, and the handler's nanoseconds."},
    {"after_fork", after_fork, METH_NOARGS, "Sample this forked child too."},
    {"before_finalization", before_finalization, METH_NOARGS,
     "Prepare for the interpreter to free the states of running threads."},
    {"spawn_detached", spawn_detached, METH_VARARGS,
     "spawn_detached(command, environment, descriptor): the pid of a process that is no child."},
    {"reap_keepers", reap_keepers, METH_VARARGS,
     "reap_keepers(patience_ms): clear up after spawn_detached, in a process that is PID 1."},
    {"fingerprint", fingerprint, METH_VARARGS,
     "fingerprint(code, with_nested): the hash by which the sampler knows this code."},
    {"probe_filter", probe_filter, METH_NOARGS, "The settings that a seccomp filter calls for."},
    {"follow_resident", follow_resident, METH_VARARGS,
     "follow_resident(pids, descriptor, until_ns): (pid, time_ns, resident, shared) readings."},
    {NULL, NULL, 0, NULL},
};

static int fill_module(PyObject *module)
{
    PyObject *reader = PyType_FromSpec(&spool_reader_spec);
    int failed = PyModule_AddObjectRef(module, "SpoolReader", reader);
    Py_XDECREF(reader);
    return failed;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, fill_module},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* or else loading us would turn the GIL on */
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "scaleprof._native",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
