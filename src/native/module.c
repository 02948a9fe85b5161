/* scaleprof._native: the sampler for the program, and a few system calls for the launcher. */
#include "handler.h"

#include <sys/prctl.h>

#include "hooks.h"
#include "sampler.h"
#include "spool_reader.h"

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *address, *greeting;
    Py_ssize_t size;
    int with_allocations;
    if (!PyArg_ParseTuple(args, "sy#p", &address, &greeting, &size, &with_allocations))
        return NULL;
    if (PyInterpreterState_Get() != PyInterpreterState_Main() || sampler_is_running())
        Py_RETURN_FALSE;
    sampler_start(address, greeting, (size_t)size, with_allocations);
    if (!sampler_is_running())
        Py_RETURN_FALSE;
    hooks_install();
    Py_RETURN_TRUE;
}

static PyObject *after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    sampler_restart();
    Py_RETURN_NONE;
}

static PyObject *before_finalization(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    handler_distrust_states();
    Py_RETURN_NONE;
}

static PyObject *die_with_parent(PyObject *Py_UNUSED(module), PyObject *args)
{
    int parent;
    if (!PyArg_ParseTuple(args, "i", &parent))
        return NULL;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        raise(SIGKILL);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS,
     "start(address, greeting, with_allocations): sample this process; whether that began."},
    {"after_fork", after_fork, METH_NOARGS, "Sample this forked child too."},
    {"before_finalization", before_finalization, METH_NOARGS,
     "Prepare for the interpreter to free the states of running threads."},
    {"die_with_parent", die_with_parent, METH_VARARGS,
     "die_with_parent(pid): be killed when the parent, which should be `pid`, ends."},
    {NULL, NULL, 0, NULL},
};

static int fill_module(PyObject *module)
{
    PyObject *reader = PyType_FromSpec(&spool_reader_spec);
    int failed = PyModule_AddObjectRef(module, "SpoolReader", reader);
    Py_XDECREF(reader);
    return failed ? -1 : PyModule_AddIntConstant(module, "SPOOL_VERSION", SPOOL_VERSION);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "scaleprof._native",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
