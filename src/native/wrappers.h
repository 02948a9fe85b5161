/* What the sampler does around the few calls that it must hear about. For the GIL's holder. */
#ifndef SCALEPROF_WRAPPERS_H
#define SCALEPROF_WRAPPERS_H

#include "cpython.h"

/* A call that the program made, not yet carried out. */
typedef struct {
    ternaryfunc perform;
    PyObject *callee, *args, *keywords;
} Call;

static inline PyObject *perform(Call call)
{
    return call.perform(call.callee, call.args, call.keywords);
}

/* Each performs the call once and returns its result. */
typedef PyObject *Wrapper(Call call);

Wrapper with_thread_entry, without_observer, with_signal_lent, with_mask_followed;
Wrapper with_mask_checked, with_last_words, with_exec_prepared;

#endif
