#include "asyncio_state.h"

#include "basics.h"
#include "safe_read.h"
#include "task_registry.h"

enum { MOST_TASK_WORDS = 64, WORDS_AROUND_STATE_END = 32 };

/* Borrowed, so that nothing lives longer for our sake. Each use checks what is there. */
static _Atomic(const void *) task_set, current_tasks, package_dict;
static _Atomic bool is_known;
static _Atomic ptrdiff_t coroutine_offset, loop_offset, running_loop_offset;
static PyObject *coroutine_name, *loop_name, *running_loop_name;
static PyObject *submodule_name, *task_set_name, *data_name;

/* ---- Learning ---- */

/* The C task is in no header. Its getter, shown a dummy whose every field holds its own number,
 * tells where a field is. Returns 0 if it does not. */
static ptrdiff_t find_task_field(PyTypeObject *task_type, PyObject *name)
{
    PyObject *descriptor = _PyType_Lookup(task_type, name);
    size_t words = (size_t)task_type->tp_basicsize / sizeof(void *);
    if (!descriptor || !Py_IS_TYPE(descriptor, &PyGetSetDescr_Type) || words > MOST_TASK_WORDS)
        return 0;
    const size_t first = sizeof(PyObject) / sizeof(void *);
    union {
        PyObject head;
        PyObject *fields[MOST_TASK_WORDS];
    } dummy = {.fields = {NULL}};
    Py_SET_TYPE(&dummy.head, task_type);
    Py_SET_REFCNT(&dummy.head, 1);
    for (size_t i = first; i < words; i++)
        dummy.fields[i] = PyLong_FromSize_t(i); /* small, so it cannot fail */

    PyGetSetDef *getter = ((PyGetSetDescrObject *)descriptor)->d_getset;
    PyObject *answer = getter->get(&dummy.head, getter->closure);
    ptrdiff_t offset = 0;
    for (size_t i = first; i < words; i++) {
        if (answer == dummy.fields[i])
            offset = (ptrdiff_t)(i * sizeof(void *));
        Py_DECREF(dummy.fields[i]);
    }
    Py_XDECREF(answer);
    return offset;
}

static bool set_running_loop(PyObject *module, PyObject *loop)
{
    PyObject *result = PyObject_CallMethod(module, "_set_running_loop", "(O)", loop);
    Py_XDECREF(result);
    return result != NULL;
}

/* The field moves between patch releases. No Python code runs while the marker stands in it. */
static ptrdiff_t find_running_loop_field(PyObject *module)
{
    PyObject *marker = running_loop_name;
    PyObject *loop = PyObject_CallMethod(module, "_get_running_loop", NULL);
    ptrdiff_t found = 0;
    if (loop && set_running_loop(module, marker)) {
        for (ptrdiff_t i = -WORDS_AROUND_STATE_END; i < WORDS_AROUND_STATE_END && !found; i++) {
            ptrdiff_t offset = (ptrdiff_t)sizeof(PyThreadState) + i * (ptrdiff_t)sizeof(void *);
            const PyObject *word;
            if (safe_read(&word, (char *)PyThreadState_Get() + offset, sizeof word) &&
                word == marker)
                found = offset;
        }
        set_running_loop(module, loop);
    }
    Py_XDECREF(loop);
    return found;
}

static bool has_names(void)
{
    if (!running_loop_name && (coroutine_name = PyUnicode_InternFromString("_coro")) &&
        (loop_name = PyUnicode_InternFromString("_loop")) &&
        (submodule_name = PyUnicode_InternFromString("tasks")) &&
        (task_set_name = PyUnicode_InternFromString(TASK_SET_NAME)) &&
        (data_name = PyUnicode_InternFromString("data")))
        running_loop_name = PyUnicode_InternFromString("__asyncio_running_event_loop__");
    return running_loop_name != NULL;
}

static bool learn_offsets(PyObject *module, PyObject *task_type)
{
    if (!task_type || !PyType_Check(task_type) || !has_names() ||
        strcmp(((PyTypeObject *)task_type)->tp_name, "_asyncio.Task") != 0)
        return false;
    coroutine_offset = find_task_field((PyTypeObject *)task_type, coroutine_name);
    loop_offset = find_task_field((PyTypeObject *)task_type, loop_name);
    if (!RUNNING_LOOP_IS_IN_DICT)
        running_loop_offset = find_running_loop_field(module);
    return coroutine_offset && loop_offset && (RUNNING_LOOP_IS_IN_DICT || running_loop_offset);
}

static bool learn_task_set(PyObject *module)
{
    PyObject *weak_set = dict_item(PyModule_GetDict(module), TASK_SET_NAME);
    PyObject *set = weak_set ? PyObject_GetAttrString(weak_set, "data") : NULL;
    task_set = set && Py_IS_TYPE(set, &PySet_Type) ? set : NULL;
    Py_XDECREF(set);
    Py_XDECREF(weak_set);
    return task_set != NULL;
}

static bool learn_tables(PyObject *module, PyTypeObject *task_type)
{
    if (!TASKS_BELONG_TO_THREADS) {
        current_tasks = PyDict_GetItemString(PyModule_GetDict(module), "_current_tasks");
        return learn_task_set(module);
    }
    task_set = NULL;
    PyObject *package = dict_item(PyImport_GetModuleDict(), "asyncio");
    PyObject *tasks_module = dict_item(PyImport_GetModuleDict(), "asyncio.tasks");
    bool may_have_tasks = tasks_module != NULL;
    package_dict = package && PyModule_Check(package) ? PyModule_GetDict(package) : NULL;
    Py_XDECREF(tasks_module);
    Py_XDECREF(package);
    return task_registry_open(task_type, may_have_tasks);
}

void asyncio_learn(PyObject *module)
{
    PyObject *task_type = dict_item(PyModule_GetDict(module), "Task");
    is_known = learn_offsets(module, task_type) && learn_tables(module, (PyTypeObject *)task_type);
    Py_XDECREF(task_type);
}

bool asyncio_is_known(void) { return is_known; }

/* ---- Tasks ---- */

/* From 3.14 the set is in `asyncio.tasks`, which is imported only after `_asyncio`. */
static void find_task_set(void)
{
    if (!TASKS_BELONG_TO_THREADS || task_set)
        return;
    const char *module = dict_value(package_dict, submodule_name);
    const void *names = module ? peek_pointer(module + PyModule_Type.tp_dictoffset) : NULL;
    const void *weak_set = dict_value(names, task_set_name);
    if (object_kind(weak_set) == OBJECT_INSTANCE)
        task_set = instance_attribute(weak_set, data_name);
}

static TaskSlots slots_of(const void *address)
{
    PySetObject set;
    if (!address || !safe_read(&set, address, offsetof(PySetObject, hash)) ||
        set.ob_base.ob_type != &PySet_Type || !object_is_alive(&set.ob_base) || set.mask <= 0 ||
        set.used < 0 || set.used > set.mask)
        return (TaskSlots){NULL, 0, 0};
    return (TaskSlots){set.table, (size_t)set.mask + 1, (size_t)set.used};
}

bool asyncio_task_table(TaskTable *table)
{
    find_task_set();
    TaskSlots set = slots_of(task_set), own = slots_of(task_registry_set());
    size_t slot_count = set.slot_count + own.slot_count;
    *table = (TaskTable){{set, own}, slot_count, set.task_count + own.task_count};
    return slot_count > 0;
}

/* As many of them as lie in a row from `first`, and how many that is. 0 if they have gone. */
static size_t copy_slots(const TaskTable *table, size_t first, size_t slots, setentry *into)
{
    const TaskSlots *part = table->parts;
    if (first >= part->slot_count)
        first -= part++->slot_count;
    slots = (size_t)smaller((int64_t)slots, (int64_t)(part->slot_count - first));
    return safe_read(into, part->slots + first, slots * sizeof *into) ? slots : 0;
}

/* The set holds weak references, each under the hash of its task. */
size_t asyncio_tasks_in(const TaskTable *table, size_t first, size_t slots, TaskEntry *into)
{
    static setentry copy[MOST_SLOTS_AT_ONCE];
    size_t count = 0;
    for (size_t done = 0, more; done < slots; done += more) {
        more = copy_slots(table, (first + done) % table->slot_count, slots - done, copy + done);
        if (!more)
            return 0;
    }
    for (size_t i = 0; i < slots; i++)
        if (copy[i].key && copy[i].hash != -1) /* neither empty nor emptied */
            into[count++] = (TaskEntry){object_of_hash(copy[i].hash), copy[i].key};
    return count;
}

bool asyncio_read_task(const void *address, Task *task)
{
    *task = (Task){.address = address};
    ObjectKind kind = object_kind(address);
    if (kind == OBJECT_C_TASK) {
        task->loop = peek_pointer((const char *)address + loop_offset);
        task->coroutine = peek_pointer((const char *)address + coroutine_offset);
    } else if (kind == OBJECT_INSTANCE && (task->loop = instance_attribute(address, loop_name))) {
        task->coroutine = instance_attribute(address, coroutine_name);
    }
    return task->loop && task->coroutine;
}

bool asyncio_read_entry(TaskEntry entry, Task *task)
{
    if (asyncio_read_task(entry.address, task))
        return true;
    PyWeakReference reference;
    return safe_read(&reference, entry.fallback, offsetof(PyWeakReference, wr_prev)) &&
           reference.ob_base.ob_type == &_PyWeakref_RefType &&
           object_of_hash(reference.hash) == entry.address &&
           asyncio_read_task(reference.wr_object, task);
}

/* ---- Loops ---- */

/* Up to 3.11 a holder stands between, so that a forked child knows that the loop is not its own. */
static const void *loop_in(const void *holder)
{
    struct {
        PyObject head;
        const void *loop;
        pid_t pid;
    } copy;
    return peek(&copy, holder, sizeof copy) && copy.pid == getpid() ? copy.loop : NULL;
}

const void *asyncio_running_loop(const PyThreadState *state, const PyThreadState *copy)
{
    peek_afresh();
    const void *loop = RUNNING_LOOP_IS_IN_DICT
                           ? dict_value(copy->dict, running_loop_name)
                           : peek_pointer((const char *)state + running_loop_offset);
    if (RUNNING_LOOP_IS_IN_DICT && object_kind(loop) == OBJECT_LOOP_HOLDER)
        loop = loop_in(loop);
    return loop == Py_None ? NULL : loop;
}

const void *asyncio_current_task(const void *loop, const PyThreadState *state)
{
    if (!TASKS_BELONG_TO_THREADS)
        return dict_value(current_tasks, loop);
    peek_afresh();
    return peek_pointer((const char *)state + running_loop_offset + sizeof(void *));
}
