/* Each function object is redirected in place, through its vectorcall field. It keeps its identity,
 * name, docstring and C function, from which its hash comes. Copies that were imported earlier
 * follow, and no frame of ours can show in a traceback. */
#include "wrappers.h"

#include "allocations.h"
#include "code_lifetimes.h"
#include "foreign_calls.h"
#include "hooks.h"
#include "loads.h"
#include "signal_calls.h"
#include "task_registry.h"
#include "tasks.h"
#include "thread_entry.h"
#include "type_slots.h"

static Wrapper with_new_module_hooked, with_library_followed;

/* Those that this interpreter lacks are skipped. */
#define HOOKS(HOOK)                                           \
    HOOK(_thread, start_new_thread, with_thread_entry)        \
    HOOK(_thread, start_new, with_thread_entry)               \
    HOOK(_thread, start_joinable_thread, with_thread_entry)   \
    HOOK(posix, fork, without_observer)                       \
    HOOK(posix, forkpty, without_observer)                    \
    HOOK(posix, unshare, without_observer)                    \
    HOOK(posix, setns, without_observer)                      \
    HOOK(posix, _exit, with_last_words)                       \
    HOOK(posix, execv, with_exec_prepared)                    \
    HOOK(posix, execve, with_exec_prepared)                   \
    HOOK(posix, posix_spawn, with_exec_prepared)              \
    HOOK(posix, posix_spawnp, with_exec_prepared)             \
    HOOK(_posixsubprocess, fork_exec, with_exec_prepared)     \
    HOOK(_signal, signal, with_signal_lent)                   \
    HOOK(_signal, pthread_sigmask, with_mask_followed)        \
    HOOK(_signal, sigpending, with_mask_checked)              \
    HOOK(_signal, sigwait, with_mask_checked)                 \
    HOOK(_signal, sigwaitinfo, with_mask_checked)             \
    HOOK(_signal, sigtimedwait, with_mask_checked)            \
    HOOK(faulthandler, register, with_signal_lent)            \
    HOOK(faulthandler, enable, with_stack_followed)           \
    HOOK(_ctypes, dlopen, with_library_searched)              \
    HOOK(builtins, compile, with_compilation_reported)        \
    HOOK(_imp, _fix_co_filename, with_cached_module_reported) \
    HOOK(_imp, exec_builtin, with_new_module_hooked)          \
    HOOK(_imp, create_dynamic, with_constructors_followed)    \
    HOOK(_imp, exec_dynamic, with_library_followed)

typedef struct {
    PyCFunctionObject *function; /* NULL while it is not redirected */
    PyCFunctionObject *original; /* a copy of it as it was */
    PyMethodDef definition;
} Hook;

#define NUMBER_HOOK(module, name, wrapper) name##_hook,
enum { HOOKS(NUMBER_HOOK) HOOK_COUNT };
static Hook hooks[HOOK_COUNT];

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

static PyObject *dict_of(PyObject *names, PyObject *const *values)
{
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < PyTuple_GET_SIZE(names); i++)
        if (PyDict_SetItem(dict, PyTuple_GET_ITEM(names, i), values[i]) != 0)
            Py_CLEAR(dict);
    return dict;
}

static PyObject *call_wrapped(const Hook *hook, Wrapper *wrapper, PyObject *const *values,
                              size_t flagged_count, PyObject *names)
{
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    bool has_keywords = names && PyTuple_GET_SIZE(names) > 0;
    PyObject *args = tuple_of(values, count), *result = NULL;
    PyObject *keywords = args && has_keywords ? dict_of(names, values + count) : NULL;
    if (args && (keywords || !has_keywords))
        result = perform_within(wrapper, PyObject_Call, (PyObject *)hook->original, args, keywords);
    Py_XDECREF(keywords);
    Py_XDECREF(args);
    return result;
}

#define DEFINE_HOOK(module, name, wrapper)                                                       \
    static PyObject *call_##name(PyObject *Py_UNUSED(function), PyObject *const *values,         \
                                 size_t count, PyObject *names)                                  \
    {                                                                                            \
        return call_wrapped(&hooks[name##_hook], wrapper, values, count, names);                 \
    }
HOOKS(DEFINE_HOOK)

/* The interpreter and Cython call the C function directly if its flags name a calling convention
 * that they know. With no flags they go through vectorcall. */
static void redirect(PyCFunctionObject *function, Hook *hook, vectorcallfunc replacement)
{
    PyObject *copy = PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
    others_stop();
    if (copy && !hook->function) {
        /* A module that was imported anew has new functions. A call may still use the old copy. */
        if (!hook->original || hook->original->m_self != function->m_self ||
            hook->original->m_ml != function->m_ml)
            hook->original = (PyCFunctionObject *)Py_NewRef(copy);
        hook->function = (PyCFunctionObject *)Py_NewRef(function);
        hook->definition = *function->m_ml;
        hook->definition.ml_flags = 0;
        function->m_ml = &hook->definition;
        function->vectorcall = replacement;
    }
    others_resume();
    Py_XDECREF(copy);
}

static void install(PyObject *module, const char *name, Hook *hook, vectorcallfunc replacement)
{
    PyObject *object = hook->function ? NULL : dict_item(PyModule_GetDict(module), name);
    if (object && PyCFunction_CheckExact(object))
        redirect((PyCFunctionObject *)object, hook, replacement);
    Py_XDECREF(object);
    PyErr_Clear();
}

static void hook_module(PyObject *module)
{
    PyModuleDef *definition = PyModule_Check(module) ? PyModule_GetDef(module) : NULL;
    if (!definition || !definition->m_name || PyInterpreterState_Get() != PyInterpreterState_Main())
        return;
#define INSTALL_HOOK(module_name, name, wrapper)       \
    if (strcmp(definition->m_name, #module_name) == 0) \
        install(module, #name, &hooks[name##_hook], call_##name);
    HOOKS(INSTALL_HOOK)
    if (strcmp(definition->m_name, "_ctypes") == 0)
        foreign_calls_watch(module);
    tasks_notice_module(module, definition->m_name);
    PyErr_Clear();
}

static PyObject *with_new_module_hooked(Call call)
{
    PyObject *result = perform(call);
    if (result && PyTuple_GET_SIZE(call.args) == 1)
        hook_module(PyTuple_GET_ITEM(call.args, 0));
    return result;
}

/* Not for a built-in module, whose import must not wait for another thread's dlopen. */
static PyObject *with_library_followed(Call call)
{
    allocations_follow_libraries();
    signal_calls_follow_libraries();
    return with_new_module_hooked(call);
}

void hooks_install(void)
{
    PyObject *modules = thread_entry_init() ? PyDict_Values(PyImport_GetModuleDict()) : NULL;
    for (Py_ssize_t i = 0; modules && i < PyList_GET_SIZE(modules); i++)
        hook_module(PyList_GET_ITEM(modules, i));
    Py_XDECREF(modules);
    PyErr_Clear();
    signal_calls_follow_libraries();
}

void hooks_remove(void)
{
    PyCFunctionObject *restored[HOOK_COUNT];
    others_stop();
    for (Hook *hook = hooks; hook < hooks + HOOK_COUNT; hook++) {
        if (hook->function && hook->function->m_ml == &hook->definition) {
            hook->function->m_ml = hook->original->m_ml;
            hook->function->vectorcall = hook->original->vectorcall;
        }
        restored[hook - hooks] = hook->function;
        hook->function = NULL;
    }
    others_resume();
    for (size_t i = 0; i < HOOK_COUNT; i++)
        Py_XDECREF(restored[i]);
    slots_restore();
    task_registry_close();
    code_lifetimes_unwatch();
    PyErr_Clear();
    signal_calls_release();
}
