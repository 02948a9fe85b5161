/* Each function object is redirected in place. It keeps its identity, name and docstring, copies
 * that were imported earlier follow, and no frame of ours can show in a traceback. */
#include "handler.h"

#include "basics.h"
#include "hooks.h"
#include "observer.h"
#include "sampler.h"
#include "thread_entry.h"

typedef PyObject *Wrapper(PyObject *original, PyObject *args, PyObject *keywords);

static PyObject *first_of(PyObject *args)
{
    return PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0) : NULL;
}

/* The observer would miss threads that live for less than one of its rounds. */
static PyObject *with_thread_entry(PyObject *original, PyObject *args, PyObject *keywords)
{
    PyObject *function = first_of(args);
    if (!function || !PyCallable_Check(function))
        return PyObject_Call(original, args, keywords);
    PyObject *entry = thread_entry_new(function);
    PyObject *new_args = entry ? PyTuple_New(PyTuple_GET_SIZE(args)) : NULL;
    if (!new_args) {
        Py_XDECREF(entry);
        return NULL;
    }
    PyTuple_SET_ITEM(new_args, 0, entry);
    for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(args); i++)
        PyTuple_SET_ITEM(new_args, i, Py_NewRef(PyTuple_GET_ITEM(args, i)));
    PyObject *result = PyObject_Call(original, new_args, keywords);
    Py_DECREF(new_args);
    return result;
}

/* With our thread alive, fork would warn about threads, and unshare and setns would fail. */
static PyObject *without_observer(PyObject *original, PyObject *args, PyObject *keywords)
{
    observer_stop();
    PyObject *result = PyObject_Call(original, args, keywords);
    if (sampler_is_running())
        observer_start();
    return result;
}

static void lend_signal(bool is_lent)
{
    if (!sampler_is_running())
        return;
    threads_lock();
    handler_lend_signal(is_lent);
    threads_unlock();
}

/* A handler of the program's must never get a signal from our timers. */
static PyObject *with_signal_lent(PyObject *original, PyObject *args, PyObject *keywords)
{
    PyObject *number = first_of(args);
    int overflow;
    if (number && PyLong_Check(number) &&
        PyLong_AsLongAndOverflow(number, &overflow) != SAMPLE_SIGNAL)
        return PyObject_Call(original, args, keywords);
    lend_signal(true);
    PyObject *result = PyObject_Call(original, args, keywords);
    lend_signal(false);
    return result;
}

static void with_own_thread(void (*action)(Thread *))
{
    threads_lock();
    Thread *own = thread_with_tid(own_tid());
    if (own)
        action(own);
    threads_unlock();
}

/* A blocked signal of ours would show in sigpending and end a sigwait. */
static PyObject *with_timer_held(PyObject *original, PyObject *args, PyObject *keywords)
{
    with_own_thread(thread_hold_timer);
    PyObject *result = PyObject_Call(original, args, keywords);
    with_own_thread(thread_follow_mask);
    return result;
}

/* Those that this interpreter lacks are skipped. */
#define HOOKS(HOOK)                                         \
    HOOK(_thread, start_new_thread, with_thread_entry)      \
    HOOK(_thread, start_new, with_thread_entry)             \
    HOOK(_thread, start_joinable_thread, with_thread_entry) \
    HOOK(posix, fork, without_observer)                     \
    HOOK(posix, forkpty, without_observer)                  \
    HOOK(posix, unshare, without_observer)                  \
    HOOK(posix, setns, without_observer)                    \
    HOOK(_signal, signal, with_signal_lent)                 \
    HOOK(_signal, pthread_sigmask, with_timer_held)

typedef struct {
    PyMethodDef definition;
    PyObject *original;
} Hook;

static PyObject *call(Wrapper *wrapper, PyObject *original, PyObject *args, PyObject *keywords)
{
    if (!sampler_is_running())
        return PyObject_Call(original, args, keywords);
    return wrapper(original, args, keywords);
}

#define DEFINE_HOOK(module, name, wrapper)                                                      \
    static Hook name##_hook;                                                                    \
    static PyObject *call_##name(PyObject *Py_UNUSED(self), PyObject *args, PyObject *keywords) \
    {                                                                                           \
        return call(wrapper, name##_hook.original, args, keywords);                             \
    }
HOOKS(DEFINE_HOOK)

static void install(const char *module_name, const char *name, Hook *hook,
                    PyCFunctionWithKeywords replacement)
{
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
    PyObject *object = module ? PyObject_GetAttrString(module, name) : NULL;
    if (object && PyCFunction_CheckExact(object) && !hook->original) {
        PyCFunctionObject *function = (PyCFunctionObject *)object;
        hook->original = PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
        if (hook->original) {
            hook->definition = *function->m_ml;
            hook->definition.ml_meth = (PyCFunction)(void (*)(void))replacement;
            hook->definition.ml_flags = METH_VARARGS | METH_KEYWORDS;
            function->m_ml = &hook->definition;
            function->vectorcall = NULL; /* as for every METH_VARARGS function */
        }
    }
    Py_XDECREF(object);
    PyErr_Clear();
}

void hooks_install(void)
{
#define INSTALL_HOOK(module, name, wrapper) install(#module, #name, &name##_hook, call_##name);
    HOOKS(INSTALL_HOOK)
}
