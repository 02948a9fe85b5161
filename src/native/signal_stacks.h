/* Where the kernel puts a signal's frame, and whether it fits there.
 *
 * SA_ONSTACK holds for all threads, and any of them may install a tiny alternate stack unseen. So
 * the flag is off until something needs it. A thread whose alternate stack is known to be too small
 * gets no signal at all: even without the flag, one that interrupts the program's handler goes
 * there.
 */
#ifndef SCALEPROF_SIGNAL_STACKS_H
#define SCALEPROF_SIGNAL_STACKS_H

#include "threads.h"

#include <ucontext.h>

#if defined(__x86_64__)
#define INTERRUPTED_PC(context) ((uintptr_t)(context)->uc_mcontext.gregs[REG_RIP])
#define INTERRUPTED_SP(context) ((uintptr_t)(context)->uc_mcontext.gregs[REG_RSP])
#elif defined(__aarch64__)
#define INTERRUPTED_PC(context) ((uintptr_t)(context)->uc_mcontext.pc)
#define INTERRUPTED_SP(context) ((uintptr_t)(context)->uc_mcontext.sp)
#else
#error "The sampler runs on x86-64 and aarch64"
#endif

/* Any thread or handler. From the next claim of the signal on, and for good, it has SA_ONSTACK. */
void signal_stacks_require(void);
bool signal_stacks_are_required(void);

/* Calls the function on the stack that ends at `top`, which is aligned to 16 bytes. */
void call_on_stack(void (*function)(void *), void *argument, void *top);

/* Handler. Learns the thread's alternate stack, and how large the kernel's frames are. A thread
 * that is on a fiber or near the end of its stack is given an alternate one. */
void signal_stack_note_signal(Thread *thread, ucontext_t *context);

/* Gives the calling thread an alternate stack, unless it has one. */
void signal_stack_provide(void);

/* In a forked child. */
void signal_stacks_forget_others(void);

/* Handler. Whether it runs on an alternate stack with room for Go's handler. */
bool signal_stack_suits_go(const ucontext_t *context);

/* 0 if the calling thread has none. */
size_t own_signal_stack_size(void);

/* Whether a stack of this size could be too small, depending on the program's handlers. */
bool signal_stack_is_modest(size_t size);

/* Any thread. Compiled code is about to install a handler with SA_ONSTACK. Tells whether that can
 * change what signal_stack_is_too_small has answered. */
bool signal_stacks_expect_handler(void);

/* ---- Lock holders only ---- */

bool signal_stack_is_too_small(const Thread *thread);
bool signal_stack_holds_a_frame(const Thread *thread); /* or it has none */

/* The calling thread, which is not listed, has changed its alternate stack. */
void signal_stack_remember(void);

/* For a thread that has just been listed. */
void signal_stack_look_up(Thread *thread);

#endif
