#include "thread_entry.h"

#include "basics.h"
#include "sampler.h"
#include "threads.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall; /* unlike tp_call, it uses up no level of the recursion limit */
    PyObject *function;
    char name[sizeof((ThreadStartRecord *)NULL)->name];
} ThreadEntry;

static PyObject *entry_call(PyObject *object, PyObject *const *args, size_t count,
                            PyObject *keywords)
{
    ThreadEntry *self = (ThreadEntry *)object;
    if (sampler_is_running()) {
        threads_lock();
        thread_add_self(self->name, false);
        threads_unlock();
    }
    PyObject *result = PyObject_Vectorcall(self->function, args, count, keywords);
    threads_lock();
    Thread *own = thread_with_tid(own_tid()); /* looked up anew, since it may have forked */
    if (own)
        thread_remove(own);
    threads_unlock();
    return result;
}

/* The interpreter prints this when the function raises. */
static PyObject *entry_repr(PyObject *object)
{
    return PyObject_Repr(((ThreadEntry *)object)->function);
}

static void entry_dealloc(PyObject *object)
{
    Py_DECREF(((ThreadEntry *)object)->function);
    PyObject_Free(object);
}

static PyTypeObject entry_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "scaleprof._native.ThreadEntry",
    .tp_basicsize = sizeof(ThreadEntry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(ThreadEntry, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_repr = entry_repr,
    .tp_dealloc = entry_dealloc,
};

/* threading starts a thread on a bound method of its Thread object. */
static void copy_thread_name(PyObject *function, char *into, size_t size)
{
    PyObject *key = PyMethod_Check(function) ? PyUnicode_FromString("_name") : NULL;
    PyObject *name = key ? PyObject_GenericGetAttr(PyMethod_GET_SELF(function), key) : NULL;
    const char *text = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : NULL;
    snprintf(into, size, "%s", text ? text : "unnamed thread");
    Py_XDECREF(name);
    Py_XDECREF(key);
    PyErr_Clear();
}

PyObject *thread_entry_new(PyObject *function)
{
    ThreadEntry *self = PyType_Ready(&entry_type) == 0 ? PyObject_New(ThreadEntry, &entry_type) : NULL;
    if (!self)
        return NULL;
    self->vectorcall = entry_call;
    self->function = Py_NewRef(function);
    copy_thread_name(function, self->name, sizeof self->name);
    return (PyObject *)self;
}
