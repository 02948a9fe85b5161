#include "disposition.h"

#include <stdarg.h>

#include "basics.h"
#include "elf_image.h"
#include "linker_list.h"
#include "sampler.h"
#include "signal_calls.h"
#include "signal_stacks.h"
#include "timers.h"

/* The process whose calls are followed. A child of vfork shares our memory, but not its id. */
static _Atomic pid_t followed_pid;

static bool lock_if_followed(void) { return LOAD(followed_pid) == getpid() && threads_try_lock(); }

/* With the threads' lock. */
static void count_stack_change(int step)
{
    Thread *own = thread_with_tid(own_tid());
    if (own) {
        own->stack_changes = (int)larger(own->stack_changes + step, 0);
        signal_stack_look_up(own);
        timer_update(own);
    } else if (step < 0) {
        signal_stack_remember();
    }
}

void signal_calls_before_stack_change(void)
{
    threads_lock();
    count_stack_change(1);
    threads_unlock();
}

void signal_calls_after_stack_change(void)
{
    threads_lock();
    count_stack_change(-1);
    if (handler_holds_signal() && LOAD(followed_pid) == getpid())
        handler_claim_signal(); /* the new stack may call for SA_ONSTACK */
    threads_unlock();
}

void signal_calls_before_stack_handler(void)
{
    if (!signal_stacks_expect_handler() || !lock_if_followed())
        return;
    for (int slot = 0; slot < threads_slot_count(); slot++)
        if (thread_in_slot(slot))
            timer_update(thread_in_slot(slot));
    threads_unlock();
}

/* ---- The hooks. They may be called in a signal handler, so the usual call takes no lock. ---- */

static int hooked_sigaltstack(const stack_t *stack, stack_t *old)
{
    int saved_errno = errno;
    stack_t copy;
    bool matters = stack && LOAD(followed_pid) == getpid() &&
                   safe_read(&copy, stack, sizeof copy) &&
                   ((!(copy.ss_flags & SS_DISABLE) && signal_stack_is_modest(copy.ss_size)) ||
                    signal_stack_is_modest(own_signal_stack_size()));
    bool is_locked = matters && threads_try_lock();
    if (is_locked)
        count_stack_change(1);
    int result = sigaltstack(stack, old);
    saved_errno = result == 0 ? saved_errno : errno;
    if (is_locked) {
        count_stack_change(-1);
        threads_unlock();
    }
    errno = saved_errno;
    return result;
}

static int hooked_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    if (action && action->sa_flags & SA_ONSTACK && action->sa_handler != SIG_DFL &&
        action->sa_handler != SIG_IGN) {
        int saved_errno = errno;
        signal_calls_before_stack_handler();
        errno = saved_errno;
    }
    return number == SAMPLE_SIGNAL ? disposition_exchange(action, old)
                                   : sigaction(number, action, old);
}

static sighandler_t hooked_signal(int number, sighandler_t handler)
{
    if (number != SAMPLE_SIGNAL || handler == SIG_ERR)
        return signal(number, handler);
    struct sigaction action = {.sa_mask = sample_signal_alone(), .sa_flags = SA_RESTART}, old;
    action.sa_handler = handler;
    return disposition_exchange(&action, &old) == 0 ? old.sa_handler : SIG_ERR;
}

#ifdef __GLIBC__
#define FOUR_FROM(words, first) words[first], words[first + 1], words[first + 2], words[first + 3]

/* The first signal on a small fiber may already find no room. */
static void hooked_makecontext(ucontext_t *fiber, void (*function)(void), int count, ...)
{
    enum { SMALL_FIBER = 32 << 10 };
    int saved_errno = errno;
    if (fiber->uc_stack.ss_size <= SMALL_FIBER && LOAD(followed_pid) && thread_own()) {
        signal_stack_provide();
        if (!signal_stacks_are_required() && lock_if_followed()) {
            signal_stacks_require();
            handler_claim_signal();
            threads_unlock();
        }
    }
    errno = saved_errno;

    long words[24] = {0}; /* as glibc reads them */
    va_list arguments;
    va_start(arguments, count);
    for (int i = 0; i < count && i < (int)Py_ARRAY_LENGTH(words); i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);
    makecontext(fiber, function, count, FOUR_FROM(words, 0), FOUR_FROM(words, 4),
                FOUR_FROM(words, 8), FOUR_FROM(words, 12), FOUR_FROM(words, 16),
                FOUR_FROM(words, 20));
}
#endif

/* ---- Pointing libraries at them ---- */

static const struct {
    const char *name;
    void *real, *hook;
} calls[] = {
    {"sigaltstack", sigaltstack, hooked_sigaltstack},
    {"sigaction", sigaction, hooked_sigaction},
    {"signal", signal, hooked_signal},
#ifdef __GLIBC__
    {"makecontext", makecontext, hooked_makecontext},
#endif
};

/* One round over the loaded images. */
typedef struct {
    bool installs, is_outdated;
    Changes expected;
    size_t index;
} Round;

static _Atomic size_t images_followed;
static _Atomic unsigned long long unloads_seen;
static ListEnd list_end;

/* A forked child leaves its parent's hooks in place, as it may never get the linker's lock. */
static _Atomic pid_t rewriting_pid;

static uintptr_t choose(Slot slot, void *round)
{
    bool installs = ((const Round *)round)->installs;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(calls); i++) {
        uintptr_t present = LOAD(*slot.place);
        if (present == (uintptr_t)calls[i].real || present == (uintptr_t)calls[i].hook ||
            (installs && slot.unbound_name && strcmp(slot.unbound_name, calls[i].name) == 0)) {
            list_end.last_hooked_slot = (const void *)slot.place;
            uintptr_t wanted = (uintptr_t)(installs ? calls[i].hook : calls[i].real);
            return wanted == present ? 0 : wanted;
        }
    }
    return 0;
}

/* Most libraries make none of these calls, and a large one has 100,000 slots. */
static bool may_make_calls(const Image *image)
{
    /* The symbols that it imports are those before the first hashed one. */
    uint32_t imports = image->gnu_hash   ? image->gnu_hash[1]
                       : image->old_hash ? image->old_hash[1]
                                         : 0;
    bool imports_one = false;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(calls); i++) {
        if (image_definition(image, calls[i].name))
            return false; /* the C library, or what was preloaded in its place */
        for (uint32_t index = 1; index < imports && !imports_one; index++)
            imports_one = strcmp(image->names + image->symbols[index].st_name, calls[i].name) == 0;
    }
    return imports_one;
}

static int rewrite_image(struct dl_phdr_info *loaded, size_t Py_UNUSED(size), void *pointer)
{
    Round *round = pointer;
    round->is_outdated = loaded->dlpi_adds != round->expected.loads;
    if (round->is_outdated)
        return 1;
    if (atomic_exchange(&unloads_seen, loaded->dlpi_subs) != loaded->dlpi_subs || !round->installs)
        images_followed = 0;
    if (images_followed == 0)
        list_end.last_hooked_slot = NULL;
    if (round->index++ >= images_followed) {
        images_followed += round->installs;
        Image image;
        /* The interpreter's own calls are known through the built-ins that make them. */
        if (image_read(&image, loaded) && !image_holds(&image, (uintptr_t)calls) &&
            !image_holds(&image, (uintptr_t)PyEval_EvalCode) && may_make_calls(&image))
            image_rewrite_slots(&image, choose, round);
    }
    if (round->installs)
        list_end_note(&list_end, loaded);
    else
        atomic_store(&list_end.hash, 0);
    return 0;
}

static bool try_to_rewrite_images(bool installs)
{
    Round round = {.installs = installs};
    return linker_list_settle(&round.expected) && linker_list_visit(rewrite_image, &round) &&
           !round.is_outdated;
}

/* The dynamic linker's lock may be held by a Python callback, as of threadpoolctl, so the GIL is
 * let go. Whatever a round misses, the next one catches up with. */
static void rewrite_images(bool installs)
{
    enum { ATTEMPTS = 20 };
    Py_BEGIN_ALLOW_THREADS
    linker_list_init();
    for (int attempt = 0; attempt < ATTEMPTS && !try_to_rewrite_images(installs); attempt++) {
    }
    Py_END_ALLOW_THREADS
}

void signal_calls_follow_libraries(void)
{
    if (!sampler_is_running())
        return;
    threads_lock();
    count_stack_change(0);
    handler_claim_signal();
    threads_unlock();
    /* After a fork that lock may be held for good, and the program itself needs it only to load. */
    if (!list_end_has_moved(&list_end))
        return;
    STORE(rewriting_pid, getpid());
    rewrite_images(true);
}

void signal_calls_follow_process(void) { STORE(followed_pid, getpid()); }

void signal_calls_release(void)
{
    STORE(followed_pid, 0);
    if (atomic_exchange(&rewriting_pid, 0) == getpid())
        rewrite_images(false);
}
