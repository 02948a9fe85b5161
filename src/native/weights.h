/* Which signals become samples, and how much CPU time each stands for. For the handler.
 *
 * With the CPU timer alone, a sample stands for the time since the last. A fine timer never fires
 * in the kernel, so there that would move a system call's time to the line after it. Instead each
 * of its signals stands for its period, and each tick in the kernel for a tick. The difference
 * from the exact clock is paid off over the next samples. */
#ifndef SCALEPROF_WEIGHTS_H
#define SCALEPROF_WEIGHTS_H

#include "threads.h"

typedef enum { NO_SAMPLE, SAMPLE_OF_ALL, SAMPLE_OF_USER, SAMPLE_OF_KERNEL, LOOK_AT_TICK } SampleKind;

typedef struct {
    int64_t user_ns, system_ns;
} Weight;

/* For every signal. What is not taken then is carried by a later sample. */
SampleKind weights_note_signal(Thread *thread, Mark now, bool is_from_fine_timer);

/* After the walk. Whether it is a sample after all. */
bool weights_note_stack(Thread *thread, Mark now, SampleKind kind, uint64_t stack);

/* Before `thread->sampled` moves on to `now`. */
Weight weights_take(Thread *thread, Mark now, SampleKind kind);

/* As the kernel's ticks divide the time between the marks. */
Weight weight_by_ticks(int64_t cpu_ns, Mark before, Mark now);

#endif
