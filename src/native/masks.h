/* The sampler's signal, and whether a thread blocks it. */
#ifndef SCALEPROF_MASKS_H
#define SCALEPROF_MASKS_H

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Ignored by default, so a program that resets it is not killed by a late timer. */
#define SAMPLE_SIGNAL SIGURG

sigset_t sample_signal_alone(void);
bool own_mask_blocks_signal(void);

/* A mask as the kernel has it. A sigset_t takes 128 bytes, which a signal stack may lack. */
typedef uint64_t KernelMask;
#define EVERY_SIGNAL UINT64_MAX
KernelMask kernel_mask_of(const sigset_t *set);
KernelMask own_mask_exchange(KernelMask mask);

/* Whether the signal is blocked in the calling thread and waits for it or for the process. */
bool signal_waits_here(void);

typedef struct {
    bool is_known, is_blocked;
    bool waits_for_process; /* so it is the program's own: timers signal one thread */
    KernelMask mask;
} SignalStatus;

/* Observer only. */
SignalStatus signal_status_of(pid_t tid, bool was_blocked);

/* Observer only. True also where that cannot be found out. */
bool sleeps_with_signal_open(pid_t tid);

/* It takes a descriptor for a moment, so it is for when the program has asked for us. */
bool seems_to_block_signal(pid_t tid);

#endif
