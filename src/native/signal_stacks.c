#include "signal_stacks.h"

#include <pthread.h>
#include <sys/mman.h>

#include "basics.h"
#include "native_time.h"

enum {
    /* With AVX-512 on x86-64. AMX and SVE need more, but only in a thread that has used them. */
    USUAL_FRAME = sizeof(ucontext_t) > 4096 ? 4736 : 3456,
    LARGEST_FRAME = 64 << 10,
    /* What the handlers themselves use. Ours and Python's take a few hundred bytes between them. */
    BRIEF_HANDLERS = 1 << 10,
    COMPILED_HANDLER = 8 << 10,
    PROVIDED_SIZE = 64 << 10,
};

static _Atomic bool is_required, has_compiled_handler, has_modest_stack;
static _Atomic size_t frame_size = USUAL_FRAME;

/* Under the threads' lock. A native thread is listed only once it has called Python. */
static struct {
    pid_t tid;
    unsigned long pthread;
    size_t size;
} unlisted[256];
static size_t unlisted_ever;

/* Never unmapped, since only a thread itself can take its alternate stack down. */
static struct {
    _Atomic pid_t user;
    void *_Atomic memory;
} provided[1024];

void signal_stacks_require(void) { STORE(is_required, true); }
bool signal_stacks_are_required(void) { return LOAD(is_required); }

/* The frame pointer holds the old stack pointer, so that a debugger can unwind through it. */
__asm__(".pushsection .text\n"
        ".globl call_on_stack\n"
        ".hidden call_on_stack\n"
        ".type call_on_stack, %function\n"
        ".p2align 4\n"
        "call_on_stack:\n"
        ".cfi_startproc\n"
#ifdef __x86_64__
        "push %rbp\n"
        ".cfi_def_cfa_offset 16\n"
        ".cfi_offset %rbp, -16\n"
        "mov %rsp, %rbp\n"
        ".cfi_def_cfa_register %rbp\n"
        "mov %rdx, %rsp\n"
        "mov %rdi, %rax\n"
        "mov %rsi, %rdi\n"
        "call *%rax\n"
        "leave\n"
        ".cfi_def_cfa %rsp, 8\n"
#else
        "stp x29, x30, [sp, #-16]!\n"
        ".cfi_def_cfa_offset 16\n"
        ".cfi_offset x29, -16\n"
        ".cfi_offset x30, -8\n"
        "mov x29, sp\n"
        ".cfi_def_cfa_register x29\n"
        "mov sp, x2\n"
        "mov x2, x0\n"
        "mov x0, x1\n"
        "blr x2\n"
        "mov sp, x29\n"
        "ldp x29, x30, [sp], #16\n"
        ".cfi_def_cfa sp, 0\n"
        ".cfi_restore x29\n"
        ".cfi_restore x30\n"
#endif
        "ret\n"
        ".cfi_endproc\n"
        ".size call_on_stack, . - call_on_stack\n"
        ".popsection\n");

static size_t size_of(const stack_t *stack)
{
    return stack->ss_flags & SS_DISABLE ? 0 : stack->ss_size;
}

static Range alternate_stack(const ucontext_t *context)
{
    uintptr_t start = (uintptr_t)context->uc_stack.ss_sp;
    return (Range){start, start + size_of(&context->uc_stack)};
}

/* The calling thread's from before, or that of one that has gone, or a new one. */
static stack_t stack_to_provide(void)
{
    pid_t tid = own_tid();
    for (size_t i = 0; i < Py_ARRAY_LENGTH(provided); i++) {
        pid_t user = LOAD(provided[i].user);
        if ((user && user != tid && read_clock(thread_clock(user, CPU_EXACT)) >= 0) ||
            !atomic_compare_exchange_strong(&provided[i].user, &user, tid))
            continue;
        long memory = (long)LOAD(provided[i].memory);
        if (!memory)
            memory = syscall(SYS_mmap, NULL, (size_t)PROVIDED_SIZE, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
        if (memory == -1)
            break;
        STORE(provided[i].memory, (void *)memory);
        return (stack_t){.ss_sp = (void *)memory, .ss_size = PROVIDED_SIZE};
    }
    return (stack_t){.ss_flags = SS_DISABLE};
}

void signal_stack_provide(void)
{
    if (own_signal_stack_size() == 0) {
        stack_t stack = stack_to_provide();
        sigaltstack(&stack, NULL);
    }
}

/* The thread that forked keeps its stack under a new id, so none of them is handed out again. */
void signal_stacks_forget_others(void)
{
    for (size_t i = 0; i < Py_ARRAY_LENGTH(provided) && LOAD(provided[i].user); i++) {
        STORE(provided[i].user, 0);
        STORE(provided[i].memory, NULL);
    }
}

static bool may_run_out_of_stack(const Thread *thread, uintptr_t sp)
{
    Range own = thread->machine_stack;
    return own.end && (!range_holds(own, sp, 1) || sp - own.start < PROVIDED_SIZE);
}

/* The main thread can run to the end of its stack between two samples. Where it has a roomy
 * alternate one, as faulthandler gives it, that is used from the start. */
static void note_size(Thread *thread, size_t size)
{
    STORE(thread->signal_stack_size, size);
    if (size && !signal_stacks_are_required() && !signal_stack_is_modest(size) &&
        thread->tid == getpid())
        signal_stacks_require();
}

void signal_stack_note_signal(Thread *thread, ucontext_t *context)
{
    Range alternate = alternate_stack(context);
    note_size(thread, alternate.end - alternate.start);
    uintptr_t sp = INTERRUPTED_SP(context), frame = (uintptr_t)context;
    bool has_moved = range_holds(alternate, frame, 1) && !range_holds(alternate, sp, 1);
    size_t size = (has_moved ? alternate.end : sp) - frame;
    if (size > LOAD(frame_size) && size < LARGEST_FRAME)
        STORE(frame_size, size);
    if (!may_run_out_of_stack(thread, sp) || range_holds(alternate, sp, 1) ||
        signal_stack_is_modest(alternate.end - alternate.start))
        return;
    if (alternate.end == alternate.start)
        context->uc_stack = stack_to_provide(); /* the kernel installs it as the handler returns */
    signal_stacks_require();
}

bool signal_stack_suits_go(const ucontext_t *context)
{
    Range alternate = alternate_stack(context);
    return range_holds(alternate, (uintptr_t)context, 1) &&
           (uintptr_t)context - alternate.start >= COMPILED_HANDLER;
}

size_t own_signal_stack_size(void)
{
    stack_t current;
    return sigaltstack(NULL, &current) == 0 ? size_of(&current) : 0;
}

/* It must hold the frame of a handler of the program's, and ours on top of that. */
static bool is_too_small(size_t size, size_t handlers_use)
{
    return size > 0 && size < 2 * LOAD(frame_size) + handlers_use;
}

bool signal_stack_is_modest(size_t size) { return is_too_small(size, COMPILED_HANDLER); }

bool signal_stacks_expect_handler(void)
{
    return !atomic_exchange(&has_compiled_handler, true) && atomic_load(&has_modest_stack);
}

static bool finds_compiled_handler(void)
{
    atomic_store(&has_modest_stack, true);
    struct sigaction action;
    for (int number = 1; number < NSIG && !atomic_load(&has_compiled_handler); number++)
        if (sigaction(number, NULL, &action) == 0 && action.sa_flags & SA_ONSTACK &&
            action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
            !is_runtime_code((uintptr_t)action.sa_handler))
            atomic_store(&has_compiled_handler, true);
    return atomic_load(&has_compiled_handler);
}

bool signal_stack_is_too_small(const Thread *thread)
{
    size_t size = LOAD(thread->signal_stack_size);
    return thread->stack_changes || is_too_small(size, BRIEF_HANDLERS) ||
           (signal_stack_is_modest(size) && finds_compiled_handler());
}

bool signal_stack_holds_a_frame(const Thread *thread)
{
    size_t size = LOAD(thread->signal_stack_size);
    return !thread->stack_changes && (size == 0 || size >= LOAD(frame_size) + BRIEF_HANDLERS);
}

static size_t place_among_unlisted(pid_t tid, unsigned long pthread)
{
    size_t place = 0;
    while (place < Py_ARRAY_LENGTH(unlisted) &&
           (unlisted[place].tid != tid || unlisted[place].pthread != pthread))
        place++;
    return place;
}

void signal_stack_remember(void)
{
    pid_t tid = own_tid();
    size_t place = place_among_unlisted(tid, (unsigned long)pthread_self());
    if (place == Py_ARRAY_LENGTH(unlisted))
        place = unlisted_ever++ % Py_ARRAY_LENGTH(unlisted);
    unlisted[place].tid = tid;
    unlisted[place].pthread = (unsigned long)pthread_self();
    unlisted[place].size = own_signal_stack_size();
}

void signal_stack_look_up(Thread *thread)
{
    if (thread->pthread == (unsigned long)pthread_self()) {
        note_size(thread, own_signal_stack_size());
        return;
    }
    size_t place = place_among_unlisted(thread->tid, thread->pthread);
    if (place < Py_ARRAY_LENGTH(unlisted))
        STORE(thread->signal_stack_size, unlisted[place].size);
}
