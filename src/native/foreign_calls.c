#include "foreign_calls.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "signal_calls.h"
#include "type_slots.h"

static Wrapper with_prctl_watched, with_syscall_watched, with_action_followed;

static struct {
    const char *name;
    Wrapper *wrapper;
    void *address;
} watched[] = {
    {"sigaction", with_action_followed, NULL},   {"signal", with_signal_lent, NULL},
    {"sysv_signal", with_signal_lent, NULL},     {"sigset", with_signal_lent, NULL},
    {"sigprocmask", with_mask_followed, NULL},   {"pthread_sigmask", with_mask_followed, NULL},
    {"sigblock", with_mask_followed, NULL},      {"sigsetmask", with_mask_followed, NULL},
    {"sighold", with_mask_followed, NULL},       {"sigrelse", with_mask_followed, NULL},
    {"unshare", without_observer, NULL},         {"setns", without_observer, NULL},
    {"prctl", with_prctl_watched, NULL},         {"syscall", with_syscall_watched, NULL},
    {"seccomp_load", with_filter_expected, NULL}, {"sigaltstack", with_stack_followed, NULL},
};

static ternaryfunc original_call;
static getbufferproc get_buffer; /* the base type's, since a subclass may have a `__buffer__` */
static PyTypeObject *data_type;  /* the base of all that ctypes makes */

static bool first_argument_is(Call call, int number)
{
    PyObject *first = first_argument(call);
    if (!first)
        return false;
    int overflow;
    if (PyLong_Check(first))
        return PyLong_AsLongAndOverflow(first, &overflow) == number;
    Py_buffer view;
    if (!PyObject_TypeCheck(first, data_type) || get_buffer(first, &view, PyBUF_SIMPLE) != 0) {
        PyErr_Clear();
        return false;
    }
    bool is_it = (size_t)view.len >= sizeof number && !memcmp(view.buf, &number, sizeof number);
    PyBuffer_Release(&view);
    return is_it;
}

/* Its flags are not looked at, so it counts as a handler that runs on the alternate stack. */
static PyObject *with_action_followed(Call call)
{
    signal_calls_before_stack_handler();
    return with_signal_lent(call);
}

static PyObject *with_prctl_watched(Call call)
{
    return first_argument_is(call, PR_SET_SECCOMP) ? with_filter_expected(call) : perform(call);
}

static PyObject *with_syscall_watched(Call call)
{
    if (first_argument_is(call, SYS_sigaltstack))
        return with_stack_followed(call);
    return first_argument_is(call, SYS_seccomp) ? with_filter_expected(call) : perform(call);
}

static void find_addresses(void *library)
{
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        if (!watched[i].address)
            watched[i].address = dlsym(library, watched[i].name);
    dlerror();
}

PyObject *with_library_searched(Call call)
{
    PyObject *handle = with_constructors_followed(call);
    signal_calls_follow_libraries();
    void *library = handle && PyLong_Check(handle) ? PyLong_AsVoidPtr(handle) : NULL;
    if (library)
        find_addresses(library);
    return handle;
}

static Wrapper *wrapper_for(PyObject *function)
{
    Py_buffer view; /* a function pointer's buffer holds its address */
    void *address = NULL;
    if (get_buffer(function, &view, PyBUF_SIMPLE) != 0) {
        PyErr_Clear();
        return NULL;
    }
    if (view.len == sizeof address)
        memcpy(&address, view.buf, sizeof address);
    PyBuffer_Release(&view);
    for (size_t i = 0; address && i < sizeof watched / sizeof *watched; i++)
        if (watched[i].address == address)
            return watched[i].wrapper;
    return NULL;
}

static PyObject *call_foreign(PyObject *function, PyObject *args, PyObject *keywords)
{
    Wrapper *wrapper = wrapper_for(function);
    if (!wrapper)
        return original_call(function, args, keywords);
    return perform_within(wrapper, original_call, function, args, keywords);
}

static void redirect_calls(PyTypeObject *type)
{
    if (!type->tp_call || !type->tp_as_buffer || !(get_buffer = type->tp_as_buffer->bf_getbuffer))
        return;
    Py_XSETREF(data_type, (PyTypeObject *)Py_NewRef(type->tp_base));
    find_addresses(RTLD_DEFAULT);
    slot_redirect(type, "__call__", offsetof(PyTypeObject, tp_call), call_foreign,
                  (void **)&original_call);
}

void foreign_calls_watch(PyObject *ctypes_module)
{
    PyObject *type = PyObject_GetAttrString(ctypes_module, "CFuncPtr");
    if (type && PyType_Check(type))
        redirect_calls((PyTypeObject *)type);
    Py_XDECREF(type);
}
