/* Puts off the program's signal handlers while this thread holds a lock. A handler can allocate,
 * fork, or jump out as those of cysignals and readline do, and would then find or leave it held. */
#ifndef SCALEPROF_HELD_SIGNALS_H
#define SCALEPROF_HELD_SIGNALS_H

#include "basics.h"
#include "masks.h"

typedef uint64_t KernelMask;

static inline KernelMask signal_bit(int number) { return UINT64_C(1) << (number - 1); }

/* Returns the mask as it was. The kernel kills a process that has blocked the signal of a fault. */
static inline KernelMask signals_hold(void)
{
    KernelMask old, held = ~(signal_bit(SAMPLE_SIGNAL) | signal_bit(SIGSEGV) | signal_bit(SIGBUS) |
                             signal_bit(SIGILL) | signal_bit(SIGFPE) | signal_bit(SIGTRAP) |
                             signal_bit(SIGSYS));
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &held, &old, sizeof old);
    return old;
}

static inline void signals_release(KernelMask old)
{
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &old, NULL, sizeof old);
}

#endif
