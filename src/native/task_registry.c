#include "task_registry.h"

#include <pthread.h>

#include "basics.h"
#include "cpython_objects.h"
#include "safe_read.h"
#include "type_slots.h"

enum { FEWEST_SLOTS = 16, NEIGHBOURHOOD = 16 << 10 };

typedef struct {
    size_t slot_count, task_count; /* a power of two, and at most half of it */
    setentry slots[];
} Table;

static _Atomic(Table *) table;

/* Its holder never lets the world be stopped, so os.fork cannot find it held. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static initproc original_init;
static destructor original_dealloc;

/* Neighbours in memory stay near each other, so that the census reads each page about once. */
static size_t home_of(const Table *in, const PyObject *task)
{
    uintptr_t address = (uintptr_t)task;
    return (hash_with(0, address / NEIGHBOURHOOD) + address / 16) & (in->slot_count - 1);
}

/* The task's slot, or the empty one where it belongs. */
static size_t find(const Table *in, const PyObject *task)
{
    size_t slot = home_of(in, task);
    while (in->slots[slot].key && in->slots[slot].key != task)
        slot = (slot + 1) & (in->slot_count - 1);
    return slot;
}

static void put(Table *in, PyObject *task)
{
    setentry *slot = &in->slots[find(in, task)];
    in->task_count += !slot->key;
    *slot = (setentry){task, hash_of_object(task)};
}

/* Later entries move up into the gap, so that `find` still reaches them. */
static void take(Table *in, const PyObject *task)
{
    size_t mask = in->slot_count - 1, gap = find(in, task);
    if (!in->slots[gap].key)
        return;
    for (size_t next = (gap + 1) & mask; in->slots[next].key; next = (next + 1) & mask) {
        if (((next - home_of(in, in->slots[next].key)) & mask) >= ((next - gap) & mask)) {
            in->slots[gap] = in->slots[next];
            gap = next;
        }
    }
    in->slots[gap].key = NULL;
    in->task_count--;
}

static bool resize(size_t slot_count)
{
    Table *old = table, *new = calloc(1, sizeof *new + slot_count * sizeof *new->slots);
    if (!new)
        return false;
    new->slot_count = slot_count;
    for (size_t i = 0; old && i < old->slot_count; i++)
        if (old->slots[i].key)
            put(new, old->slots[i].key);
    table = new;
    free(old);
    return true;
}

static void add(PyObject *task)
{
    pthread_mutex_lock(&lock);
    size_t slot_count = table ? table->slot_count : 0;
    if ((table && table->task_count < slot_count / 2) ||
        resize(slot_count ? 2 * slot_count : FEWEST_SLOTS))
        put(table, task);
    pthread_mutex_unlock(&lock);
}

/* Beforehand, since an eager task takes its first step in there. */
static int init_task(PyObject *task, PyObject *args, PyObject *keywords)
{
    add(task);
    return original_init(task, args, keywords);
}

static void dealloc_task(PyObject *task)
{
    pthread_mutex_lock(&lock);
    if (table) {
        take(table, task);
        if (table->slot_count > FEWEST_SLOTS && table->task_count < table->slot_count / 16)
            resize(table->slot_count / 2);
    }
    pthread_mutex_unlock(&lock);
    original_dealloc(task);
}

static int add_if_task(PyObject *object, void *task_type)
{
    if (PyObject_TypeCheck(object, task_type))
        add(object);
    return 1;
}

bool task_registry_open(PyTypeObject *task_type, bool may_have_instances)
{
    if (task_type->tp_init == init_task)
        return true;
    others_stop();
    if (!original_dealloc)
        original_dealloc = task_type->tp_dealloc;
    if (task_type->tp_dealloc == original_dealloc)
        task_type->tp_dealloc = dealloc_task; /* a subclass's destructor looks it up each time */
    others_resume();
    if (task_type->tp_dealloc == dealloc_task)
        slot_redirect(task_type, "__init__", offsetof(PyTypeObject, tp_init), init_task,
                      (void **)&original_init);
    if (task_type->tp_init != init_task)
        return false;
    if (may_have_instances)
        visit_all_objects(add_if_task, task_type);
    return true;
}

TaskSlots task_registry_slots(void)
{
    const Table *now = table;
    Table copy;
    if (!now || !safe_read(&copy, now, sizeof copy) || now != table)
        return (TaskSlots){NULL, 0, 0};
    return (TaskSlots){now->slots, copy.slot_count, copy.task_count};
}
