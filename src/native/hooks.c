/* Each function object is redirected in place. It keeps its identity, name and docstring, copies
 * that were imported earlier follow, and no frame of ours can show in a traceback. */
#include "wrappers.h"

#include "allocations.h"
#include "foreign_calls.h"
#include "hooks.h"
#include "loads.h"
#include "tasks.h"
#include "thread_entry.h"
#include "type_slots.h"

static Wrapper with_new_module_hooked, with_loop_noticed;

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
    HOOK(_ctypes, dlopen, with_library_searched)              \
    HOOK(_asyncio, _set_running_loop, with_loop_noticed)      \
    HOOK(builtins, compile, with_compilation_reported)        \
    HOOK(_imp, _fix_co_filename, with_cached_module_reported) \
    HOOK(_imp, exec_builtin, with_new_module_hooked)          \
    HOOK(_imp, exec_dynamic, with_new_module_hooked)

typedef struct {
    PyMethodDef definition;
    PyObject *original;
} Hook;

#define NUMBER_HOOK(module, name, wrapper) name##_hook,
enum { HOOKS(NUMBER_HOOK) HOOK_COUNT };
static Hook hooks[HOOK_COUNT];

/* A built-in's hash depends on its C function, and it may be in a set, as in os.supports_fd. */
static hashfunc original_hash;

static Py_hash_t hash_as_before(PyObject *function)
{
    uintptr_t offset = (uintptr_t)((PyCFunctionObject *)function)->m_ml - (uintptr_t)hooks;
    return original_hash(offset < sizeof hooks ? hooks[offset / sizeof *hooks].original : function);
}

#define DEFINE_HOOK(module, name, wrapper)                                                      \
    static PyObject *call_##name(PyObject *Py_UNUSED(self), PyObject *args, PyObject *keywords) \
    {                                                                                           \
        return perform_within(wrapper, PyObject_Call, hooks[name##_hook].original, args,       \
                              keywords);                                                        \
    }
HOOKS(DEFINE_HOOK)

/* A caller reads the flags and then the function, so none may be in between. */
static void redirect(PyCFunctionObject *function, Hook *hook, PyCFunctionWithKeywords replacement)
{
    PyObject *original = PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
    others_stop();
    if (original && !hook->original) {
        hook->original = Py_NewRef(original);
        hook->definition = *function->m_ml;
        hook->definition.ml_meth = (PyCFunction)(void (*)(void))replacement;
        hook->definition.ml_flags = METH_VARARGS | METH_KEYWORDS;
        function->m_ml = &hook->definition;
        function->vectorcall = NULL; /* as for every METH_VARARGS function */
    }
    others_resume();
    Py_XDECREF(original);
}

static void install(PyObject *module, const char *name, Hook *hook,
                    PyCFunctionWithKeywords replacement)
{
    PyObject *object = hook->original ? NULL : dict_item(PyModule_GetDict(module), name);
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
    allocations_follow_libraries();
    PyObject *result = perform(call);
    if (result && PyTuple_GET_SIZE(call.args) == 1)
        hook_module(PyTuple_GET_ITEM(call.args, 0));
    return result;
}

static PyObject *with_loop_noticed(Call call)
{
    tasks_notice_loop();
    return perform(call);
}

void hooks_install(void)
{
    slot_redirect(&PyCFunction_Type, "__hash__", offsetof(PyTypeObject, tp_hash), hash_as_before,
                  (void **)&original_hash);
    PyErr_Clear();
    PyObject *modules = thread_entry_init() ? PyDict_Values(PyImport_GetModuleDict()) : NULL;
    for (Py_ssize_t i = 0; modules && i < PyList_GET_SIZE(modules); i++)
        hook_module(PyList_GET_ITEM(modules, i));
    Py_XDECREF(modules);
    PyErr_Clear();
}
