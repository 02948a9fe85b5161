#include "cpython_free_lists.h"

#include "heap_blocks.h"
#include "heap_free_lists.h"

/* The lists go off when so many more sampled blocks are live, and stay off for a few times as
 * long as that took. So they stay off throughout a leak, however slow it is. */
enum { PILED_SAMPLES = 4, OFF_PER_RISE = 4 };
/* A smaller fall is a loop's temporaries, whose return is no new rise. */
enum { RELEASED_SAMPLES = 16 };
#define SHORTEST_OFF (250 * MILLISECOND)
#define LONGEST_OFF (600 * SECOND)

static bool are_found;
static _Atomic size_t settled_samples;
static _Atomic int64_t rose_ns, off_until_ns;

static const int steady_gauge = SEEMS_FULL;
const int *_Atomic free_lists_gauge = &steady_gauge;

#if AT_LEAST_3(14)

static void *latest_float(PyThreadState *state) { return free_lists_of(state)->floats.freelist; }
static void *latest_tuple(PyThreadState *state) { return free_lists_of(state)->tuples[0].freelist; }
static void *latest_list(PyThreadState *state) { return free_lists_of(state)->lists.freelist; }
static void *latest_dict(PyThreadState *state) { return free_lists_of(state)->dicts.freelist; }
static void *latest_keys(PyThreadState *state) { return free_lists_of(state)->dictkeys.freelist; }

/* Only an empty list can be turned off, but one that is not empty causes no allocation. */
static void set_off(PyThreadState *state, bool is_off)
{
    struct _Py_freelists *all = free_lists_of(state);
    size_t count = offsetof(struct _Py_freelists, dictkeys) / sizeof(struct _Py_freelist) + 1;
    for (struct _Py_freelist *list = (void *)all; count-- > 0 && !state->_status.finalizing; list++)
        if (list->size == (is_off ? 0 : -1))
            list->size = is_off ? -1 : 0;
}

#else

static FreeLists lists; /* the main interpreter's */
static _Atomic bool are_off;

static void *latest_in(FreeArray array)
{
    int length = *array.length;
    return length > 0 && length <= PyList_MAXFREELIST ? array.items[length - 1] : NULL;
}

static void *latest_float(PyThreadState *state) { return *free_lists_of(state).first_float; }
static void *latest_tuple(PyThreadState *state) { return *free_lists_of(state).first_tuples; }
static void *latest_list(PyThreadState *state) { return latest_in(free_lists_of(state).lists); }
static void *latest_dict(PyThreadState *state) { return latest_in(free_lists_of(state).dicts); }
static void *latest_keys(PyThreadState *state) { return latest_in(free_lists_of(state).keys); }

static void set_seems_full(int *length, bool is_full)
{
    if (*length >= 0 && (*length > SEEMS_FULL / 2) != is_full)
        *length += is_full ? SEEMS_FULL : -SEEMS_FULL;
}

static void set_linked_lists_off(bool is_off)
{
    set_seems_full(lists.float_count, is_off);
    for (int i = 0; i < lists.tuple_sizes; i++)
        set_seems_full(&lists.tuple_counts[i], is_off);
}

#if AT_LEAST_3(13)

/* A length of -1 turns an empty array off, and one that is not empty causes no allocation. */
static void set_arrays_off(bool is_off)
{
    int *lengths[] = {lists.lists.length, lists.dicts.length, lists.keys.length};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++)
        if (*lengths[i] == (is_off ? 0 : -1))
            *lengths[i] = is_off ? -1 : 0;
}

#else

static int unused_lists, unused_dicts, unused_keys; /* in the arrays since before they went off */

static inline void lower_to_length(int *unused, FreeArray array)
{
    *unused = *array.length < *unused ? *array.length : *unused;
}

static inline void cut_back(FreeArray array, int unused, void (*release)(void *))
{
    while (*array.length > unused)
        release(array.items[--*array.length]);
}

/* Another interpreter may have a GIL of its own. */
static inline bool are_off_here(void)
{
    return LOAD(are_off) &&
           (!AT_LEAST_3(12) || PyInterpreterState_Get() == PyInterpreterState_Main());
}

/* An array cannot be made to seem full, so what an object's end adds to it is freed here. */
static inline __attribute__((always_inline)) void deallocate(PyObject *object, PyTypeObject *type,
                                                             destructor own, destructor real)
{
    bool is_off = are_off_here();
    if (is_off && type == &PyList_Type)
        lower_to_length(&unused_lists, lists.lists);
    if (is_off && type == &PyDict_Type) {
        lower_to_length(&unused_dicts, lists.dicts);
        lower_to_length(&unused_keys, lists.keys);
    }
    /* It guards against deep recursion only if it finds itself in the object's type, which may be
     * one that has inherited ours. */
    bool is_ours = Py_TYPE(object)->tp_dealloc == own, is_exact = Py_IS_TYPE(object, type);
    if (is_ours)
        Py_TYPE(object)->tp_dealloc = real;
    real(object);
    if (!is_off || !LOAD(are_off))
        return;
    if (is_ours && is_exact)
        type->tp_dealloc = own;
    if (type == &PyList_Type)
        cut_back(lists.lists, unused_lists, PyObject_GC_Del);
    if (type == &PyDict_Type) {
        cut_back(lists.dicts, unused_dicts, PyObject_GC_Del);
        cut_back(lists.keys, unused_keys, PyObject_Free);
    }
}

#define TYPES(X) X(PyList_Type) X(PyDict_Type)

#define DEFINE_DESTRUCTOR(type)                                    \
    static destructor real_##type;                                 \
    static void deallocate_##type(PyObject *object)                \
    {                                                              \
        deallocate(object, &type, deallocate_##type, real_##type); \
    }
TYPES(DEFINE_DESTRUCTOR)

/* Another tool's destructor in the slot is left there. */
static void set_destructor(PyTypeObject *type, destructor *real, destructor own, bool is_own)
{
    *real = *real ? *real : type->tp_dealloc;
    if (type->tp_dealloc == (is_own ? *real : own))
        type->tp_dealloc = is_own ? own : *real;
}

static void set_arrays_off(bool is_off)
{
    if (!LOAD(are_off))
        unused_lists = unused_dicts = unused_keys = PyList_MAXFREELIST;
#define SET_DESTRUCTOR(type) set_destructor(&type, &real_##type, deallocate_##type, is_off);
    TYPES(SET_DESTRUCTOR)
}

#endif

static void set_off(PyThreadState *state, bool is_off)
{
    if (!is_off && !LOAD(are_off))
        return;
    lists = free_lists_of(state);
    set_linked_lists_off(is_off);
    set_arrays_off(is_off);
    STORE(are_off, is_off);
    STORE(free_lists_gauge, is_off ? lists.float_count : &steady_gauge);
}

#endif

static bool goes_to(void *(*latest)(PyThreadState *), PyObject *object)
{
    Py_XDECREF(object);
    return object && latest(PyThreadState_Get()) == object;
}

static bool keys_go_to_their_list(void)
{
    PyObject *dict = Py_BuildValue("{sO}", "", Py_None);
    void *keys = dict ? ((PyDictObject *)dict)->ma_keys : NULL;
    return goes_to(latest_dict, dict) && latest_keys(PyThreadState_Get()) == keys;
}

/* The interpreter's struct can differ between the patch release that we were built for and this
 * one, so nothing is written to it unless each kind of object is seen to arrive there. */
void free_lists_init(void)
{
    are_found = are_found || (goes_to(latest_float, PyFloat_FromDouble(0.5)) &&
                              goes_to(latest_tuple, PyTuple_Pack(1, Py_None)) &&
                              goes_to(latest_list, PyList_New(0)) && keys_go_to_their_list());
    PyErr_Clear();
    STORE(settled_samples, 0);
    STORE(rose_ns, now_ns());
    STORE(off_until_ns, 0);
}

static void set_off_here(bool is_off)
{
    PyThreadState *state = attached_state();
    if (are_found && state && state->interp == PyInterpreterState_Main())
        set_off(state, is_off);
}

void free_lists_turn_off_again(void)
{
    if (!interpreter_is_finalizing())
        set_off_here(true);
}

void free_lists_review(void)
{
    size_t samples = LOAD(live_sample_count);
    int64_t time_ns = now_ns();
    if (samples >= LOAD(settled_samples) + PILED_SAMPLES) {
        int64_t off_ns = larger(OFF_PER_RISE * (time_ns - LOAD(rose_ns)), SHORTEST_OFF);
        STORE(off_until_ns, larger(LOAD(off_until_ns), time_ns + smaller(off_ns, LONGEST_OFF)));
        STORE(rose_ns, time_ns);
        STORE(settled_samples, samples);
    } else if (samples + RELEASED_SAMPLES <= LOAD(settled_samples)) {
        STORE(settled_samples, samples);
    }
    /* tracemalloc counts what is in the lists, so the program would see them go. */
    if (!interpreter_is_finalizing())
        set_off_here(time_ns < LOAD(off_until_ns) && !tracemalloc_is_tracing());
}

void free_lists_restore(void)
{
    STORE(off_until_ns, 0);
    STORE(settled_samples, LOAD(live_sample_count));
    set_off_here(false);
}
