#include "task_registry.h"

#include "basics.h"
#include "cpython_objects.h"
#include "type_slots.h"

static _Atomic(PyObject *) references;
static PyObject *discard; /* the set's method, which each reference has as its callback */
static initproc original_init;

/* The hash is given, since a subclass's own would run the program's code. */
static void add(PyObject *task)
{
    PyObject *reference = PyWeakref_NewRef(task, discard);
    if (reference)
        ((PyWeakReference *)reference)->hash = hash_of_object(task);
    if (!reference || PySet_Add(references, reference) != 0)
        PyErr_Clear();
    Py_XDECREF(reference);
}

/* Beforehand, since an eager task takes its first step in there. */
static int init_task(PyObject *task, PyObject *args, PyObject *keywords)
{
    add(task);
    return original_init(task, args, keywords);
}

typedef struct {
    PyTypeObject *type;
    PyObject **tasks;
    size_t count, capacity;
} Search;

/* Without the GIL the world is stopped meanwhile, so this takes no lock of Python's. */
static int keep_if_task(PyObject *object, void *data)
{
    Search *search = data;
    if (!PyObject_TypeCheck(object, search->type))
        return 1;
    if (search->count == search->capacity) {
        size_t capacity = 2 * search->capacity + 1;
        PyObject **tasks = realloc(search->tasks, capacity * sizeof *tasks);
        if (!tasks)
            return 0;
        search->tasks = tasks;
        search->capacity = capacity;
    }
    search->tasks[search->count++] = Py_NewRef(object);
    return 1;
}

static void add_existing(PyTypeObject *task_type)
{
    Search search = {.type = task_type};
    visit_all_objects(keep_if_task, &search);
    for (size_t i = 0; i < search.count; i++) {
        add(search.tasks[i]);
        Py_DECREF(search.tasks[i]);
    }
    free(search.tasks);
}

bool task_registry_open(PyTypeObject *task_type, bool may_have_instances)
{
    if (task_type->tp_init == init_task)
        return true;
    if (!references && !(references = PySet_New(NULL)))
        return false;
    if (!discard && !(discard = PyObject_GetAttrString(references, "discard")))
        return false;
    slot_redirect(task_type, "__init__", offsetof(PyTypeObject, tp_init), init_task,
                  (void **)&original_init);
    if (task_type->tp_init != init_task)
        return false;
    if (may_have_instances)
        add_existing(task_type);
    return true;
}

void task_registry_close(void)
{
    if (references)
        PySet_Clear(references);
}

const void *task_registry_set(void) { return references; }
