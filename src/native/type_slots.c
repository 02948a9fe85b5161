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

typedef struct {
    PyWrapperDescrObject *descriptor; /* NULL for an unused entry */
    size_t offset;
    void *original, *replacement;
} Redirection;

/* There are two slots, and a module that is imported anew brings its type again. */
enum { MAX_REDIRECTIONS = 16 };
static Redirection redirections[MAX_REDIRECTIONS];

static void replace(PyObject *family, const Redirection *where, void *old, void *new)
{
    if (where->descriptor->d_wrapped == old) /* new subclasses take their slot from there */
        where->descriptor->d_wrapped = new;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(family); i++)
        if (*slot_of(PyList_GET_ITEM(family, i), where->offset) == old)
            *slot_of(PyList_GET_ITEM(family, i), where->offset) = new;
}

static Redirection *unused_redirection(void)
{
    for (Redirection *each = redirections; each < redirections + MAX_REDIRECTIONS; each++)
        if (!each->descriptor)
            return each;
    return NULL;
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
        void *wrapped = ((PyWrapperDescrObject *)descriptor)->d_wrapped;
        if (!*original)
            *original = wrapped;
        Redirection *entry = wrapped == *original ? unused_redirection() : NULL;
        if (entry) {
            *entry = (Redirection){(void *)Py_NewRef(descriptor), offset, wrapped, replacement};
            replace(family, entry, wrapped, replacement);
        }
        others_resume();
    }
    Py_XDECREF(family);
    Py_XDECREF(descriptor);
}

void slots_restore(void)
{
    for (Redirection *each = redirections; each < redirections + MAX_REDIRECTIONS; each++) {
        PyObject *family = each->descriptor ? family_of(PyDescr_TYPE(each->descriptor)) : NULL;
        if (!family)
            continue;
        others_stop();
        replace(family, each, each->replacement, each->original);
        others_resume();
        Py_CLEAR(each->descriptor);
        Py_DECREF(family);
    }
}
