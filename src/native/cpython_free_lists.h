/* Part of cpython.h: where the free lists of floats, tuples, lists and dicts are. */
#ifndef SCALEPROF_CPYTHON_FREE_LISTS_H
#define SCALEPROF_CPYTHON_FREE_LISTS_H

#include "cpython.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_interp.h>
#include <internal/pycore_pymem.h>
#include <internal/pycore_runtime.h>
#if IS_FREE_THREADED
#include <internal/pycore_tstate.h>
#endif
#pragma GCC diagnostic pop

static inline PyThreadState *attached_state(void)
{
#if AT_LEAST_3(13)
    return PyThreadState_GetUnchecked();
#else
    return _PyThreadState_UncheckedGet();
#endif
}

/* The public ways to ask take a lock, which is not safe inside an allocator. */
static inline bool tracemalloc_is_tracing(void)
{
#if AT_LEAST_3(12)
    return _PyRuntime.tracemalloc.config.tracing;
#else
    return _Py_tracemalloc_config.tracing;
#endif
}

#if AT_LEAST_3(14)

/* All are linked lists, one after the other, and a size of -1 turns one off. */
static inline struct _Py_freelists *free_lists_of(PyThreadState *state)
{
#if IS_FREE_THREADED
    return &((_PyThreadStateImpl *)state)->freelists;
#else
    return &state->interp->object_state.freelists;
#endif
}

#else

/* Floats and tuples are in linked lists, whose lengths only limit them. The rest are in arrays. */
typedef struct {
    int *length;
    void **items;
} FreeArray;

typedef struct {
    void **first_float, **first_tuples; /* the first is for tuples of one item */
    int *float_count, *tuple_counts, tuple_sizes;
    FreeArray lists, dicts, keys;
} FreeLists;

static inline FreeLists free_lists_of(PyThreadState *state)
{
#if AT_LEAST_3(13)
    struct _Py_object_freelists *all = &state->interp->object_state.freelists;
    return (FreeLists){
        (void **)&all->floats.items, (void **)all->tuples.items,
        &all->floats.numfree, all->tuples.numfree, PyTuple_NFREELISTS,
        {&all->lists.numfree, (void **)all->lists.items},
        {&all->dicts.numfree, (void **)all->dicts.items},
        {&all->dictkeys.numfree, (void **)all->dictkeys.items},
    };
#else
    PyInterpreterState *all = state->interp;
    enum { EMPTY_TUPLES = !AT_LEAST_3(11) }; /* 3.10 keeps the one empty tuple there too */
    return (FreeLists){
        (void **)&all->float_state.free_list, (void **)all->tuple.free_list + EMPTY_TUPLES,
        &all->float_state.numfree, all->tuple.numfree + EMPTY_TUPLES,
        PyTuple_MAXSAVESIZE - EMPTY_TUPLES,
        {&all->list.numfree, (void **)all->list.free_list},
        {&all->dict_state.numfree, (void **)all->dict_state.free_list},
        {&all->dict_state.keys_numfree, (void **)all->dict_state.keys_free_list},
    };
#endif
}

#endif
#endif
