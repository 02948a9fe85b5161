/* Part of cpython.h: suspended coroutines, dictionaries and attributes, for sampling tasks. */
#ifndef SCALEPROF_CPYTHON_OBJECTS_H
#define SCALEPROF_CPYTHON_OBJECTS_H

#include "cpython.h"

#if AT_LEAST_3(11)
#include <internal/pycore_dict.h>
typedef PyDictKeysObject DictKeys;
#else
typedef struct { /* from Objects/dict-common.h, which is not installed */
    Py_ssize_t dk_refcnt, dk_size;
    void *dk_lookup;
    Py_ssize_t dk_usable, dk_nentries;
    char dk_indices[];
} DictKeys;
#endif

/* Generators, coroutines and asynchronous generators all start as a PyGenObject does. */
#if AT_LEAST_3(11)
#define GENERATOR_HEADER_SIZE offsetof(PyGenObject, gi_iframe)
#else
#define GENERATOR_HEADER_SIZE sizeof(PyGenObject)
#endif

static inline const RawFrame *generator_frame(const void *generator, const PyGenObject *copy)
{
    (void)generator, (void)copy;
#if AT_LEAST_3(11)
    return (const RawFrame *)((const char *)generator + GENERATOR_HEADER_SIZE);
#else
    return copy->gi_frame; /* NULL once it has finished */
#endif
}

#if AT_LEAST_3(13)
#define FRAME_POSITION_OFFSET offsetof(RawFrame, instr_ptr)
#elif AT_LEAST_3(11)
#define FRAME_POSITION_OFFSET offsetof(RawFrame, prev_instr)
#else
#define FRAME_POSITION_OFFSET offsetof(RawFrame, f_lasti)
#endif

typedef enum { NOT_STARTED, SUSPENDED, RUNNING, FINISHED } Progress;

static inline Progress generator_progress(const PyGenObject *copy, const RawFrame *frame_copy)
{
    (void)copy, (void)frame_copy;
#if AT_LEAST_3(11)
    int state = copy->gi_frame_state;
#else
    int state = frame_copy->f_state;
#endif
    return state == FRAME_CREATED     ? NOT_STARTED
           : state < FRAME_EXECUTING  ? SUSPENDED
           : state == FRAME_EXECUTING ? RUNNING
                                      : FINISHED;
}

/* Where a suspended frame keeps what it awaits, if it does: at the top of its stack, `untagged`. */
static inline const void *awaited_address(const RawFrame *frame, const RawFrame *copy)
{
    (void)frame;
#if AT_LEAST_3(14)
    size_t depth = AT_LEAST_3(15) ? 2 : 1;
    return (const void *)((uintptr_t)copy->stackpointer - depth * sizeof(void *));
#elif AT_LEAST_3(11)
    uintptr_t bottom = (uintptr_t)frame + offsetof(RawFrame, localsplus);
    return (const void *)(bottom + (uintptr_t)((ptrdiff_t)copy->stacktop - 1) * sizeof(void *));
#else
    uintptr_t bottom = (uintptr_t)copy->f_valuestack;
    return (const void *)(bottom + (uintptr_t)((ptrdiff_t)copy->f_stackdepth - 1) * sizeof(void *));
#endif
}

/* Whether a suspended generator stands at `yield from`, not `yield`, given the instruction after
 * its position. RESUME keeps its argument however it is specialized or instrumented. */
static inline bool generator_delegates(const PyGenObject *copy, uint8_t opcode, uint8_t argument)
{
    (void)copy, (void)opcode, (void)argument;
#if AT_LEAST_3(13)
    return copy->gi_frame_state != FRAME_SUSPENDED;
#elif AT_LEAST_3(11)
    return (argument & 3) >= 2;
#else
    return opcode == 72; /* YIELD_FROM */
#endif
}

/* Each entry ends with its key and its value. */
typedef struct {
    const char *first;
    ptrdiff_t count;
    size_t size;
} DictEntries;

static inline DictEntries dict_entries(const DictKeys *keys, const DictKeys *copy)
{
#if AT_LEAST_3(11)
    size_t index_bytes = (size_t)1 << (copy->dk_log2_index_bytes & 63);
    size_t words = copy->dk_kind == DICT_KEYS_GENERAL ? 3 : 2;
#else
    size_t slots = (size_t)copy->dk_size, words = 3;
    size_t index_bytes = slots * (slots <= 0xFF ? 1 : slots <= 0xFFFF ? 2 : 4);
#endif
    const char *indices = (const char *)keys + offsetof(DictKeys, dk_indices);
    return (DictEntries){indices + index_bytes, copy->dk_nentries, words * sizeof(void *)};
}

/* Where the values lie apart from keys that a class's instances share, they start here. */
#if AT_LEAST_3(11)
#define SPLIT_VALUES_OFFSET offsetof(PyDictValues, values)
#else
#define SPLIT_VALUES_OFFSET 0
#endif

/* An instance has a dictionary, or only values that go with its class's `ht_cached_keys`. */
typedef struct {
    const void *dict, *values;
} Attributes;

/* From its class's `tp_flags`, `tp_dictoffset` and `tp_basicsize`. */
typedef struct {
    unsigned long flags;
    ptrdiff_t dict_offset, size;
} Layout;

/* `read_word` gives 0 for an address that cannot be read. */
static inline Attributes instance_attributes(const void *instance, Layout layout,
                                             uintptr_t (*read_word)(const void *))
{
    const char *base = instance;
#if AT_LEAST_3(11)
    if (layout.flags & Py_TPFLAGS_MANAGED_DICT) {
        uintptr_t dict = read_word(base - (IS_FREE_THREADED ? 1 : 3) * sizeof(void *));
#if AT_LEAST_3(13)
        bool is_inline = !dict && layout.flags & Py_TPFLAGS_INLINE_VALUES;
        return (Attributes){(const void *)dict, is_inline ? base + layout.size : NULL};
#elif AT_LEAST_3(12)
        return dict & 1 ? (Attributes){NULL, (const void *)(dict + 1)}
                        : (Attributes){(const void *)dict, NULL};
#else
        return (Attributes){(const void *)dict, (const void *)read_word(base - 4 * sizeof(void *))};
#endif
    }
#endif
    uintptr_t dict = layout.dict_offset > 0 ? read_word(base + layout.dict_offset) : 0;
    return (Attributes){(const void *)dict, NULL};
}

/* A WeakSet of all tasks, but for an eager one's first step. From 3.14 it has only those that are
 * written in Python, and the thread's state has the current task just after the running loop. */
#define TASK_SET_NAME (AT_LEAST_3(12) ? "_scheduled_tasks" : "_all_tasks")
#define TASKS_BELONG_TO_THREADS AT_LEAST_3(14)

/* A thread's running loop is in its dictionary, or from 3.13 just behind its PyThreadState. */
#define RUNNING_LOOP_IS_IN_DICT (!AT_LEAST_3(13))

/* Calls `visit` on every object that the collector tracks, for as long as it returns 1. */
static inline void visit_all_objects(int (*visit)(PyObject *, void *), void *argument)
{
#if TASKS_BELONG_TO_THREADS
    PyUnstable_GC_VisitObjects(visit, argument);
#else
    (void)visit, (void)argument;
#endif
}

/* The default hash, and the way back from it. */
static inline Py_hash_t hash_of_object(const void *object)
{
    return (Py_hash_t)((uintptr_t)object >> 4 | (uintptr_t)object << 60);
}

static inline const void *object_of_hash(Py_hash_t hash)
{
    return (const void *)((uintptr_t)hash << 4 | (uintptr_t)hash >> 60);
}

#endif
