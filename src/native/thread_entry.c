#include "thread_entry.h"

#include "basics.h"
#include "disposition.h"
#include "sampler.h"
#include "signal_stacks.h"

enum { SMALL_STACK = 256 << 10, SIGNAL_STACK = 64 << 10 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall; /* unlike tp_call, it uses up no level of the recursion limit */
    PyObject *function;
    uint32_t flags;
    char name[sizeof((ThreadStartRecord *)NULL)->name];
} ThreadEntry;

/* The kernel puts up to 11 KB on the stack for a signal, which a small stack may not have left. */
static void *add_signal_stack(void)
{
    stack_t stack = {.ss_sp = malloc(SIGNAL_STACK), .ss_size = SIGNAL_STACK};
    if (stack.ss_sp && sigaltstack(&stack, NULL) == 0 && !signal_stacks_are_required()) {
        signal_stacks_require();
        handler_claim_signal();
    }
    return stack.ss_sp;
}

/* If the program has put in its own, it may yet restore ours, which must then still exist. */
static void remove_signal_stack(void *memory)
{
    stack_t current, none = {.ss_flags = SS_DISABLE};
    bool is_ours = sigaltstack(NULL, &current) == 0 && current.ss_sp == memory;
    if (is_ours && sigaltstack(&none, NULL) == 0)
        free(memory);
}

/* As the interpreter would, but it would hand `sys.unraisablehook` the entry as the culprit. */
static PyObject *report_uncaught_exception(PyObject *function)
{
    if (PyErr_ExceptionMatches(PyExc_SystemExit))
        return NULL;
    return thread_report_exception(function) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *entry_call(PyObject *object, PyObject *const *args, size_t count,
                            PyObject *keywords)
{
    ThreadEntry *self = (ThreadEntry *)object;
    void *signal_stack = NULL;
    if (sampler_is_running()) {
        threads_lock();
        Thread *own = thread_add_self(self->name, self->flags);
        if (own && own->machine_stack.end - own->machine_stack.start <= SMALL_STACK)
            signal_stack = add_signal_stack();
        threads_unlock();
    }
    PyObject *result = PyObject_Vectorcall(self->function, args, count, keywords);
    if (!result)
        result = report_uncaught_exception(self->function);
    threads_lock();
    Thread *own = thread_with_tid(own_tid()); /* looked up anew, since it may have forked */
    if (own)
        thread_remove(own);
    threads_unlock();
    if (signal_stack)
        remove_signal_stack(signal_stack);
    return result;
}

/* Audit hooks are shown the entry, so it answers as the function would. */
static PyObject *entry_repr(PyObject *object)
{
    return PyObject_Repr(((ThreadEntry *)object)->function);
}

static PyObject *entry_attribute(PyObject *object, PyObject *name)
{
    return PyObject_GetAttr(((ThreadEntry *)object)->function, name);
}

static PyObject *entry_compare(PyObject *object, PyObject *other, int operation)
{
    return PyObject_RichCompare(((ThreadEntry *)object)->function, other, operation);
}

static Py_hash_t entry_hash(PyObject *object)
{
    return PyObject_Hash(((ThreadEntry *)object)->function);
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
    .tp_getattro = entry_attribute,
    .tp_richcompare = entry_compare,
    .tp_hash = entry_hash,
    .tp_dealloc = entry_dealloc,
};

/* threading starts a thread on a bound method of its Thread object. No property is run. */
static void describe_thread(ThreadEntry *self, PyObject *function)
{
    PyObject *owner = PyMethod_Check(function) ? PyMethod_GET_SELF(function) : NULL;
    PyObject *fields = owner && !PyType_Check(owner) ? PyObject_GenericGetDict(owner, NULL) : NULL;
    PyObject *name = fields ? dict_item(fields, "_name") : NULL;
    const char *text = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : NULL;
    snprintf(self->name, sizeof self->name, "%s", text ? text : "unnamed thread");
    PyErr_Clear();
    PyObject *is_daemon = fields ? dict_item(fields, "_daemonic") : NULL;
    self->flags = is_daemon == Py_False ? THREAD_IS_JOINED : 0;
    Py_XDECREF(is_daemon);
    Py_XDECREF(name);
    Py_XDECREF(fields);
    PyErr_Clear();
}

bool thread_entry_init(void) { return PyType_Ready(&entry_type) == 0; }

PyObject *thread_entry_new(PyObject *function)
{
    ThreadEntry *self = PyObject_New(ThreadEntry, &entry_type);
    if (!self)
        return NULL;
    self->vectorcall = entry_call;
    self->function = Py_NewRef(function);
    describe_thread(self, function);
    return (PyObject *)self;
}
