#include "type_slots.h"

static void **slot_of(PyObject *type, size_t offset) { return (void **)((char *)type + offset); }

/* The type and all its descendants, or NULL. A metaclass's own `__subclasses__` is not run. */
static PyObject *family_of(PyTypeObject *type)
{
    PyObject *family = Py_BuildValue("[O]", type);
    for (Py_ssize_t i = 0; family && i < PyList_GET_SIZE(family); i++) {
        PyObject *children = PyObject_CallMethod((PyObject *)&PyType_Type, "__subclasses__", "(O)",
                                                 PyList_GET_ITEM(family, i));
        if (!children || PyList_SetSlice(family, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, children) != 0)
            Py_CLEAR(family);
        Py_XDECREF(children);
    }
    return family;
}

void slot_redirect(PyTypeObject *type, const char *method, size_t offset, void *replacement,
                   void **original)
{
    PyObject *descriptor = PyObject_GetAttrString((PyObject *)type, method);
    bool is_compiled = descriptor && Py_IS_TYPE(descriptor, &PyWrapperDescr_Type) &&
                       PyDescr_TYPE(descriptor) == type;
    PyObject *family = is_compiled ? family_of(type) : NULL;
    if (family) {
        others_stop();
        void **wrapped = &((PyWrapperDescrObject *)descriptor)->d_wrapped; /* for new subclasses */
        if (!*original)
            *original = *wrapped;
        if (*wrapped == *original)
            *wrapped = replacement;
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(family); i++)
            if (*slot_of(PyList_GET_ITEM(family, i), offset) == *original)
                *slot_of(PyList_GET_ITEM(family, i), offset) = replacement;
        others_resume();
    }
    Py_XDECREF(family);
    Py_XDECREF(descriptor);
}
