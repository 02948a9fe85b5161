/* A library that installs a handler keeps the one that it found, to call it or to put it back. So
 * each action that we displace gets an entry point of its own, which stands for it for good. */
#include "disposition.h"

#include <pthread.h>
#include <ucontext.h>

#include "basics.h"
#include "go_runtime.h"
#include "handler.h"
#include "native_time.h"
#include "signal_stacks.h"
#include "timers.h"

typedef void Handler(int, siginfo_t *, void *);

enum { MAX_ENTRIES = 32, NO_ENTRY = -1, DEFAULT_ENTRY = 0, IGNORING_ENTRY = 1 };
enum { OUR_FLAGS = SA_SIGINFO | SA_RESTART | SA_ONSTACK };

/* Never changed once it is ready, so the handler reads it with no lock. */
static struct {
    _Atomic bool is_ready;
    struct sigaction action;
} displaced[MAX_ENTRIES] = {
    [DEFAULT_ENTRY] = {true, {.sa_handler = SIG_DFL}},
    [IGNORING_ENTRY] = {true, {.sa_handler = SIG_IGN}},
};
static _Atomic int entry_count = 2;

static _Atomic bool is_claimed, program_ignores_signal;
static _Atomic(Handler *) go_handler;
static _Atomic unsigned long thread_to_interrupt;

/* Under the threads' lock */
static int loans; /* ctypes lets go of the GIL, so several threads can borrow the signal at once */
static bool python_handles_signal;
static int64_t interrupts_until_ns;

static struct sigaction action_of_entry(int entry);

static bool is_function(const struct sigaction *action)
{
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

/* ---- Passing signals on ---- */

/* The program's handlers that are running now, so that a chain cannot go round in a circle. */
static struct {
    _Atomic unsigned long pthread;
    uint32_t entries; /* as bits; for that thread alone */
} chains[128];

static int own_chain(void)
{
    unsigned long own = (unsigned long)pthread_self();
    for (size_t i = 0; i < Py_ARRAY_LENGTH(chains); i++)
        if (LOAD(chains[i].pthread) == own)
            return (int)i;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(chains); i++)
        if (atomic_compare_exchange_strong(&chains[i].pthread, &(unsigned long){0}, own))
            return (int)i;
    return -1;
}

/* Does what the kernel would have done before it called the program's handler. */
static void deliver_as(const struct sigaction *action, const ucontext_t *context)
{
    if (action->sa_flags & SA_RESETHAND) {
        struct sigaction reset = action_of_entry(DEFAULT_ENTRY);
        sigaction(SAMPLE_SIGNAL, &reset, NULL);
    }
    KernelMask mask = kernel_mask_of(&context->uc_sigmask) | kernel_mask_of(&action->sa_mask);
    if (!(action->sa_flags & SA_NODEFER))
        mask |= (KernelMask)1 << (SAMPLE_SIGNAL - 1);
    own_mask_exchange(mask);
}

/* Go's signals need no such care: see tell_go. */
static void count_for_thread(const struct sigaction *action, const siginfo_t *signal)
{
    bool counts = signal->si_code == SI_TKILL && action->sa_sigaction != LOAD(go_handler);
    Thread *own = counts ? (Thread *)thread_own() : NULL;
    if (own)
        ADD(own->programs_signals, 1);
}

static __attribute__((noinline)) bool is_installed(const struct sigaction *action)
{
    struct sigaction current;
    return sigaction(SAMPLE_SIGNAL, NULL, &current) == 0 &&
           current.sa_handler == action->sa_handler;
}

static void pass_on(int entry, siginfo_t *signal, ucontext_t *context, bool is_from_kernel)
{
    const struct sigaction *action = &displaced[entry].action;
    if (!atomic_load(&displaced[entry].is_ready) || !is_function(action))
        return;
    if (!is_from_kernel && is_installed(action)) /* it found its own entry, and is our caller */
        return;
    int chain = own_chain();
    uint32_t bit = UINT32_C(1) << entry, running = 0;
    if (chain >= 0) {
        running = is_from_kernel ? 0 : chains[chain].entries; /* a handler may have jumped out */
        if (running & bit)
            return;
        chains[chain].entries = running | bit;
    }
    if (is_from_kernel) {
        count_for_thread(action, signal);
        deliver_as(action, context);
    }
    action->sa_sigaction(SAMPLE_SIGNAL, signal, context);
    if (chain >= 0 && LOAD(chains[chain].pthread) == (unsigned long)pthread_self()) {
        chains[chain].entries = running;
        if (!running)
            atomic_store(&chains[chain].pthread, 0);
    }
}

/* The kernel drops a signal while another of its number is pending. Go would then wait for ever
 * for that thread to be preempted (preemptM in its runtime), so it hears of all of ours too. */
static void tell_go(siginfo_t *signal, ucontext_t *context)
{
    Handler *handler = LOAD(go_handler);
    if (handler && signal_stack_suits_go(context))
        handler(SAMPLE_SIGNAL, signal, context);
}

static bool is_interruption(const siginfo_t *signal)
{
    unsigned long own = (unsigned long)pthread_self();
    return signal->si_code == SI_TKILL &&
           atomic_compare_exchange_strong(&thread_to_interrupt, &own, 0);
}

/* The kernel's frame, which holds both arguments, begins just where the handler's own ends. */
static bool is_kernels_call(const siginfo_t *signal, const ucontext_t *context,
                            const void *frame_end)
{
#ifdef __x86_64__
    return context == frame_end && (uintptr_t)signal - (uintptr_t)context < sizeof *context;
#else
    return signal == frame_end && (const void *)context == signal + 1;
#endif
}

/* A handler that chains to ours may pass the number alone, and garbage for the rest. */
static bool are_arguments_sound(const siginfo_t *signal, const ucontext_t *context)
{
    int number;
    return safe_read(&number, &signal->si_signo, sizeof number) && number == SAMPLE_SIGNAL &&
           safe_read(&(int){0}, &context->uc_mcontext, sizeof number);
}

static bool sample_for_caller(const siginfo_t *signal, ucontext_t *context)
{
    if (!are_arguments_sound(signal, context))
        return false;
    KernelMask before = own_mask_exchange(EVERY_SIGNAL);
    bool is_ours = handler_take_sample(signal, context) || is_interruption(signal);
    own_mask_exchange(before);
    return is_ours;
}

static __attribute__((noinline)) void on_signal(int entry, siginfo_t *signal, ucontext_t *context,
                                                bool is_from_kernel)
{
    int saved_errno = errno;
    bool is_ours = is_from_kernel ? handler_take_sample(signal, context) || is_interruption(signal)
                                  : sample_for_caller(signal, context);
    if (is_ours && is_from_kernel)
        tell_go(signal, context);
    errno = saved_errno;
    if (!is_ours)
        pass_on(entry, signal, context, is_from_kernel);
}

#define EIGHT(DO, high) \
    DO(high##0) DO(high##1) DO(high##2) DO(high##3) DO(high##4) DO(high##5) DO(high##6) DO(high##7)
#define ENTRIES(DO) EIGHT(DO, 00) EIGHT(DO, 01) EIGHT(DO, 02) EIGHT(DO, 03) /* in octal */

#define DEFINE_ENTRY(entry)                                                                        \
    static void entry_##entry(int Py_UNUSED(number), siginfo_t *signal, void *context)             \
    {                                                                                              \
        on_signal(entry, signal, context,                                                          \
                  is_kernels_call(signal, context, __builtin_dwarf_cfa()));                        \
    }
ENTRIES(DEFINE_ENTRY)

#define LIST_ENTRY(entry) entry_##entry,
static Handler *const entry_points[MAX_ENTRIES] = {ENTRIES(LIST_ENTRY)};

/* ---- Entries ---- */

static int entry_of_handler(const struct sigaction *action)
{
    for (int entry = 0; entry < MAX_ENTRIES; entry++)
        if (action->sa_sigaction == entry_points[entry])
            return entry;
    return NO_ENTRY;
}

static bool are_alike(const struct sigaction *a, const struct sigaction *b)
{
    unsigned flags = OUR_FLAGS | SA_NODEFER | SA_RESETHAND;
    return a->sa_handler == b->sa_handler && !((a->sa_flags ^ b->sa_flags) & flags) &&
           kernel_mask_of(&a->sa_mask) == kernel_mask_of(&b->sa_mask);
}

/* The entry that it is, or that stands for it. */
static int known_entry(const struct sigaction *action)
{
    if (!is_function(action))
        return action->sa_handler == SIG_IGN ? IGNORING_ENTRY : DEFAULT_ENTRY;
    for (int entry = 0; entry < MAX_ENTRIES; entry++)
        if (atomic_load(&displaced[entry].is_ready) && are_alike(&displaced[entry].action, action))
            return entry;
    return entry_of_handler(action);
}

/* The handlers of `signal` and `faulthandler` are part of the interpreter. */
static bool is_pythons(const struct sigaction *action)
{
    return is_runtime_code((uintptr_t)action->sa_handler);
}

static int new_entry(const struct sigaction *action)
{
    if (is_pythons(action) || LOAD(entry_count) >= MAX_ENTRIES)
        return NO_ENTRY;
    int entry = atomic_fetch_add(&entry_count, 1);
    if (entry >= MAX_ENTRIES)
        return NO_ENTRY;
    if (action->sa_flags & SA_ONSTACK)
        signal_stacks_require();
    displaced[entry].action = *action;
    atomic_store(&displaced[entry].is_ready, true);
    return entry;
}

static struct sigaction action_of_entry(int entry)
{
    const struct sigaction *programs = &displaced[entry].action;
    struct sigaction ours = {.sa_sigaction = entry_points[entry], .sa_flags = SA_SIGINFO};
    if ((!is_function(programs) || programs->sa_flags & SA_RESTART) && !LOAD(thread_to_interrupt))
        ours.sa_flags |= SA_RESTART;
    if (signal_stacks_are_required())
        ours.sa_flags |= SA_ONSTACK;
    /* Another handler could longjmp out of ours, or overwrite its frame on the alternate stack
     * while it works on its own. sigfillset would leave out those of the C library. */
    memset(&ours.sa_mask, 0xFF, sizeof ours.sa_mask);
    return ours;
}

int disposition_exchange(const struct sigaction *action, struct sigaction *old)
{
    int entry = NO_ENTRY;
    /* A program that is started next must inherit an ignored signal, so that waits for a claim. */
    if (action && LOAD(is_claimed) && action->sa_handler != SIG_IGN) {
        entry = known_entry(action);
        entry = entry == NO_ENTRY ? new_entry(action) : entry;
    }
    struct sigaction ours;
    if (entry != NO_ENTRY)
        ours = action_of_entry(entry);
    if (sigaction(SAMPLE_SIGNAL, entry == NO_ENTRY ? action : &ours, old) != 0)
        return -1;
    int old_entry = old ? entry_of_handler(old) : NO_ENTRY;
    if (old_entry != NO_ENTRY)
        *old = displaced[old_entry].action;
    return 0;
}

/* ---- Claiming and lending ---- */

static int entry_to_claim_with(const struct sigaction *current)
{
    int entry = known_entry(current);
    /* A library that finds Python's handler may put it back, which would then get our signals. */
    python_handles_signal = entry == NO_ENTRY && (python_handles_signal || is_pythons(current));
    if (entry != NO_ENTRY || python_handles_signal)
        return entry;
    entry = new_entry(current);
    if (entry != NO_ENTRY && go_preempts_with((uintptr_t)current->sa_handler))
        STORE(go_handler, current->sa_sigaction);
    return entry;
}

static bool is_up_to_date(const struct sigaction *current, const struct sigaction *wanted)
{
    return current->sa_handler == wanted->sa_handler &&
           !((current->sa_flags ^ wanted->sa_flags) & OUR_FLAGS);
}

/* Another thread may install an action at any moment, so the one that was replaced is checked. */
static int claim(struct sigaction programs)
{
    struct sigaction installed = programs;
    for (;;) {
        if (entry_of_handler(&programs) != NO_ENTRY && programs.sa_flags & SA_ONSTACK)
            signal_stacks_require(); /* Go before 1.14 adds the flag to the handlers that it finds
                                      */
        int entry = entry_to_claim_with(&programs);
        struct sigaction wanted = entry == NO_ENTRY ? programs : action_of_entry(entry), replaced;
        if (is_up_to_date(&installed, &wanted))
            return entry;
        if (!is_function(&programs)) /* a timer whose signal was ignored needs a new start */
            threads_set_signal_is_ours(false);
        if (sigaction(SAMPLE_SIGNAL, &wanted, &replaced) != 0)
            return NO_ENTRY;
        if (replaced.sa_handler == installed.sa_handler)
            return entry;
        programs = replaced;
        installed = wanted;
    }
}

void handler_claim_signal(void)
{
    struct sigaction current;
    if (loans > 0 || sigaction(SAMPLE_SIGNAL, NULL, &current) != 0)
        return;
    if (LOAD(thread_to_interrupt) && now_ns() > interrupts_until_ns)
        STORE(thread_to_interrupt, 0);
    int entry = claim(current);
    STORE(program_ignores_signal, entry == IGNORING_ENTRY);
    STORE(is_claimed, entry != NO_ENTRY);
    threads_set_signal_is_ours(entry != NO_ENTRY);
}

void handler_lend_signal(bool is_lent)
{
    loans = is_lent ? loans + 1 : (int)larger(loans - 1, 0); /* a fork in between resets it */
    if (!is_lent) {
        handler_claim_signal();
        return;
    }
    Thread *own = thread_with_tid(own_tid());
    if (own)
        thread_check_mask(own);
    threads_set_signal_is_ours(false);
    STORE(is_claimed, false);
    struct sigaction current, replaced;
    int entry =
        sigaction(SAMPLE_SIGNAL, NULL, &current) == 0 ? entry_of_handler(&current) : NO_ENTRY;
    if (entry == NO_ENTRY)
        return;
    /* The default and ignoring also discard the signal where it is pending. */
    bool loses_one = !is_function(&displaced[entry].action) && signal_waits_here();
    if (sigaction(SAMPLE_SIGNAL, &displaced[entry].action, &replaced) == 0 &&
        replaced.sa_handler != current.sa_handler)
        sigaction(SAMPLE_SIGNAL, &replaced, NULL); /* another thread got in between */
    if (loses_one)
        kill(getpid(), SAMPLE_SIGNAL);
}

bool handler_holds_signal(void) { return LOAD(is_claimed); }
bool handler_stands_in_for_ignoring(void) { return LOAD(program_ignores_signal); }

void disposition_reset(void)
{
    /* A goroutine's stack cannot hold a signal's frame, even once Go's handler has been replaced.
     */
    if (!LOAD(is_claimed) && go_is_loaded())
        signal_stacks_require();
    loans = 0;
    STORE(thread_to_interrupt, 0);
}

/* The kernel looks at SA_RESTART as it delivers, so the flag stays off until the signal has come.
 */
void disposition_interrupt(const Thread *thread)
{
    interrupts_until_ns = now_ns() + 10 * SECOND;
    STORE(thread_to_interrupt, LOAD(thread->pthread));
    handler_claim_signal();
    if (LOAD(is_claimed))
        syscall(SYS_tgkill, getpid(), LOAD(thread->tid), SAMPLE_SIGNAL);
}
