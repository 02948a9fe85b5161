/* How CPython notes that a signal waits for the main thread to run its Python handler. There is no
 * public way to ask. For the observer, while the interpreter is not being finalized. */
#ifndef SCALEPROF_CPYTHON_SIGNALS_H
#define SCALEPROF_CPYTHON_SIGNALS_H

#include "cpython.h"

#include "basics.h"
#include "safe_read.h"

#if AT_LEAST_3(13)

/* As in internal/pycore_ceval.h. With no calls to make, the main thread just clears the second. */
enum { SIGNALS_PENDING_BIT = 1 << 1, CALLS_TO_DO_BIT = 1 << 2 };

/* False from python_signal_mark_told on, until another signal has come. */
static inline bool python_signal_waits(const PyThreadState *main_state, unsigned long pthread)
{
    PyThreadState copy;
    return main_state && safe_read(&copy, main_state, sizeof copy) && copy.thread_id == pthread &&
           (copy.eval_breaker & (SIGNALS_PENDING_BIT | CALLS_TO_DO_BIT)) == SIGNALS_PENDING_BIT;
}

static inline void python_signal_mark_told(PyThreadState *main_state)
{
    atomic_fetch_or((_Atomic uintptr_t *)&main_state->eval_breaker, CALLS_TO_DO_BIT);
}

#else

#include <internal/pycore_runtime.h>

/* A patch release could move the flag, so a neighbour with a known value is checked. */
static inline _Atomic int *python_signal_flag(void)
{
#if AT_LEAST_3(12)
    bool is_in_place = _PyRuntime.signals.default_handler == PyLong_FromLong(0); /* immortal */
    return is_in_place ? (_Atomic int *)&_PyRuntime.signals.is_tripped : NULL;
#else
    bool is_in_place = _PyRuntime.ceval.gil.interval == _PyEval_GetSwitchInterval();
    return is_in_place ? (_Atomic int *)&_PyRuntime.ceval.signals_pending : NULL;
#endif
}

/* Each signal stores 1 in the flag, and CPython takes any value but 0 for set. */
enum { SIGNAL_IS_NEW = 1, SIGNAL_IS_TOLD = 2 };

static inline bool python_signal_waits(const PyThreadState *Py_UNUSED(main_state),
                                       unsigned long Py_UNUSED(pthread))
{
    _Atomic int *flag = python_signal_flag();
    return flag && LOAD(*flag) == SIGNAL_IS_NEW;
}

static inline void python_signal_mark_told(PyThreadState *Py_UNUSED(main_state))
{
    _Atomic int *flag = python_signal_flag();
    if (flag)
        atomic_compare_exchange_strong(flag, &(int){SIGNAL_IS_NEW}, SIGNAL_IS_TOLD);
}

#endif

#endif
