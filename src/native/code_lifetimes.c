/* From 3.12 a code watcher tells. But a watcher serves one interpreter, and nothing announces
 * another. So a process that has a subinterpreter gets the destructor wrapped, as before 3.12. */
#include "code_lifetimes.h"

#include "basics.h"

static void (*forget)(const void *);
static _Atomic(destructor) original_dealloc;

static void dealloc_code(PyObject *code)
{
    forget(code); /* without the GIL, another thread can reuse it before we return */
    original_dealloc(code);
    forget(code);
}

static _Atomic bool is_wrapped;

static bool replace_destructor(destructor old, destructor new)
{
    return __atomic_compare_exchange_n(&PyCode_Type.tp_dealloc, &old, new, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

/* It takes no lock, so a handler may do it, and several at once. */
static void wrap_destructor(void)
{
    destructor present = __atomic_load_n(&PyCode_Type.tp_dealloc, __ATOMIC_SEQ_CST);
    if (!is_wrapped && present != dealloc_code) {
        original_dealloc = present;
        replace_destructor(present, dealloc_code);
    }
    is_wrapped = true;
}

#if AT_LEAST_3(12)

static int watcher = -1;

static int notice_code(PyCodeEvent Py_UNUSED(event), PyCodeObject *code)
{
    forget(code);
    return 0;
}

/* It fails if other tools have taken all the watchers. */
static bool add_watcher(void)
{
    if (watcher < 0 && (watcher = PyCode_AddWatcher(notice_code)) < 0)
        PyErr_Clear();
    return watcher >= 0;
}

static void clear_watcher(void)
{
    if (watcher >= 0)
        PyCode_ClearWatcher(watcher);
    watcher = -1;
}

#else

static bool add_watcher(void) { return false; }
static void clear_watcher(void) {}

#endif

void code_lifetimes_watch(void (*given)(const void *))
{
    if (!forget) /* a subinterpreter's thread may be reading it */
        forget = given;
    if (!add_watcher())
        wrap_destructor();
}

void code_lifetimes_cover_subinterpreters(void)
{
    if (!is_wrapped && PyInterpreterState_Head() != PyInterpreterState_Main())
        wrap_destructor();
}

/* Beneath another tool's destructor ours has to stay, and still counts as wrapped. */
void code_lifetimes_unwatch(void)
{
    clear_watcher();
    if (replace_destructor(dealloc_code, original_dealloc))
        is_wrapped = false;
}
