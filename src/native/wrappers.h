/* What the sampler does around the few calls that it must hear about. For the GIL's holder. */
#ifndef SCALEPROF_WRAPPERS_H
#define SCALEPROF_WRAPPERS_H

#include "cpython.h"

/* A call that the program made, not yet carried out. */
typedef struct {
    ternaryfunc perform;
    PyObject *callee, *args, *keywords;
    int *programs_errno; /* through ctypes it can read errno, so ours must not show */
} Call;

static inline PyObject *perform(Call call)
{
    errno = *call.programs_errno;
    PyObject *result = call.perform(call.callee, call.args, call.keywords);
    *call.programs_errno = errno;
    return result;
}

/* NULL if it has no positional one. */
static inline PyObject *first_argument(Call call)
{
    return PyTuple_GET_SIZE(call.args) > 0 ? PyTuple_GET_ITEM(call.args, 0) : NULL;
}

/* Each performs the call once and returns its result. */
typedef PyObject *Wrapper(Call call);

/* Leaves the wrapper out while the sampler is not running. */
PyObject *perform_within(Wrapper *wrapper, ternaryfunc how, PyObject *callee, PyObject *args,
                         PyObject *keywords);

Wrapper with_thread_entry, without_observer, with_signal_lent, with_mask_followed;
Wrapper with_mask_checked, with_last_words, with_exec_prepared, with_filter_expected;
Wrapper with_stack_followed, with_constructors_followed;

#endif
