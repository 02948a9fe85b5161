#include "wrappers.h"

#include "basics.h"
#include "handler.h"
#include "memory_file.h"
#include "observer.h"
#include "sampler.h"
#include "settings.h"
#include "signal_calls.h"
#include "signal_stacks.h"
#include "thread_entry.h"
#include "timers.h"

PyObject *perform_within(Wrapper *wrapper, ternaryfunc how, PyObject *callee, PyObject *args,
                         PyObject *keywords)
{
    int programs_errno = errno;
    Call call = {how, callee, args, keywords, &programs_errno};
    PyObject *result = sampler_is_running() ? wrapper(call) : perform(call);
    errno = programs_errno;
    return result;
}

/* The observer would miss threads that live for less than one of its rounds. */
PyObject *with_thread_entry(Call call)
{
    PyObject *function = first_argument(call);
    if (!function || !PyCallable_Check(function))
        return perform(call);
    PyObject *entry = thread_entry_new(function);
    PyObject *new_args = entry ? PyTuple_New(PyTuple_GET_SIZE(call.args)) : NULL;
    if (!new_args) {
        Py_XDECREF(entry);
        return NULL;
    }
    PyTuple_SET_ITEM(new_args, 0, entry);
    for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(call.args); i++)
        PyTuple_SET_ITEM(new_args, i, Py_NewRef(PyTuple_GET_ITEM(call.args, i)));
    call.args = new_args;
    PyObject *result = perform(call);
    Py_DECREF(new_args);
    return result;
}

/* With our thread alive, fork would warn about threads, and unshare and setns would fail. */
PyObject *without_observer(Call call)
{
    pid_t pid = getpid();
    observer_pause();
    PyObject *result = perform(call);
    observer_resume(sampler_is_running() && getpid() != pid);
    return result;
}

/* The new seccomp filter may kill for the sampler's rarer calls, so it gives them up first. */
PyObject *with_filter_expected(Call call)
{
    observer_pause();
    settings.program_adds_filter = true;
    if (memory_file_keep_open())
        settings.filter_forbids_reads = true;
    handler_await_others();
    observer_resume(false); /* now, since the filter may also kill for starting a thread */
    return perform(call);
}

static void lend_signal(bool is_lent)
{
    if (!sampler_is_running())
        return;
    threads_lock();
    handler_lend_signal(is_lent);
    threads_unlock();
}

static PyObject *perform_with_signal_lent(Call call)
{
    lend_signal(true);
    PyObject *result = perform(call);
    lend_signal(false);
    return result;
}

/* A handler of the program's must never get a signal from our timers. */
PyObject *with_signal_lent(Call call)
{
    PyObject *number = first_argument(call);
    int overflow;
    if (number && PyLong_Check(number) &&
        PyLong_AsLongAndOverflow(number, &overflow) != SAMPLE_SIGNAL)
        return perform(call);
    return perform_with_signal_lent(call);
}

PyObject *with_stack_followed(Call call)
{
    signal_calls_before_stack_change();
    PyObject *result = perform(call);
    signal_calls_after_stack_change();
    return result;
}

/* A constructor's calls are not heard of, and with SA_ONSTACK a tiny stack is fatal at once. */
PyObject *with_constructors_followed(Call call)
{
    return signal_stacks_are_required() ? with_stack_followed(call) : perform(call);
}

static void with_own_thread(void (*action)(Thread *))
{
    threads_lock();
    Thread *own = thread_with_tid(own_tid());
    if (own)
        action(own);
    threads_unlock();
}

/* A blocked signal of ours would show in sigpending and end a sigwait. */
PyObject *with_mask_followed(Call call)
{
    with_own_thread(thread_hold_timer);
    PyObject *result = perform(call);
    with_own_thread(thread_follow_mask);
    return result;
}

/* Native code may have blocked it so lately that the observer has not noticed. */
PyObject *with_mask_checked(Call call)
{
    with_own_thread(thread_check_mask);
    return perform(call);
}

/* A worker may live for less than a round of the observer. */
PyObject *with_last_words(Call call)
{
    PyObject *status = first_argument(call);
    int overflow;
    bool is_number = PyTuple_GET_SIZE(call.args) == 1 && !call.keywords && PyLong_Check(status);
    long number = is_number ? PyLong_AsLongAndOverflow(status, &overflow) : 0;
    if (is_number && !overflow && number == (int)number) /* else the call may raise */
        with_own_thread(thread_remove);
    observer_write_totals();
    return perform(call);
}

/* A new program inherits an ignored signal, but not a handled one. */
PyObject *with_exec_prepared(Call call)
{
    observer_write_totals();
    return handler_stands_in_for_ignoring() ? perform_with_signal_lent(call) : perform(call);
}
