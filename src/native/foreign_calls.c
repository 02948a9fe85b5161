#include "foreign_calls.h"

#include <dlfcn.h>

#include "type_slots.h"
#include "wrappers.h"

static struct {
    const char *name;
    Wrapper *wrapper;
    void *address;
} watched[] = {
    {"sigaction", with_signal_lent, NULL},       {"signal", with_signal_lent, NULL},
    {"sysv_signal", with_signal_lent, NULL},     {"sigset", with_signal_lent, NULL},
    {"sigprocmask", with_mask_followed, NULL},   {"pthread_sigmask", with_mask_followed, NULL},
    {"sigblock", with_mask_followed, NULL},      {"sigsetmask", with_mask_followed, NULL},
    {"sighold", with_mask_followed, NULL},       {"sigrelse", with_mask_followed, NULL},
    {"unshare", without_observer, NULL},         {"setns", without_observer, NULL},
};

static ternaryfunc original_call;
static getbufferproc get_buffer; /* the base type's, since a subclass may have a `__buffer__` */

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
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        watched[i].address = dlsym(RTLD_DEFAULT, watched[i].name);
    dlerror();
    slot_redirect(type, "__call__", offsetof(PyTypeObject, tp_call), call_foreign,
                  (void **)&original_call);
}

void foreign_calls_watch(PyObject *ctypes_module)
{
    PyObject *type = original_call ? NULL : PyObject_GetAttrString(ctypes_module, "CFuncPtr");
    if (type && PyType_Check(type))
        redirect_calls((PyTypeObject *)type);
    Py_XDECREF(type);
}
