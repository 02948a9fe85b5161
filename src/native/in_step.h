/* Finds out whether a thread's work repeats in step with the kernel's tick.
 *
 * A fine timer costs several times what a tick does, so it runs only for short trials: when the
 * ticks keep seeing a stack that no trial has seen, and now and then. It stays on for as long as
 * it sees other stacks than the ticks do. */
#ifndef SCALEPROF_IN_STEP_H
#define SCALEPROF_IN_STEP_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { STACK_CLASSES = 32, OWN_CLASSES = 16, TRIED_STACK_WORDS = 8 };

/* The thread's own handler writes it. */
typedef struct {
    _Atomic bool wants_trial, is_in_step;
    _Atomic int64_t trial_ended_cpu_ns;
    int64_t trials_cpu_ns;
    int trial_samples, untried_repeats;
    uint64_t recent[2], tried[TRIED_STACK_WORDS];
    uint32_t names[OWN_CLASSES];
    uint16_t by_tick[STACK_CLASSES], by_fine_timer[STACK_CLASSES];
} StepTest;

/* Each takes a sample in user mode. The first is for the time between trials. */
void step_test_watch(StepTest *test, uint64_t stack, int64_t cpu_ns);
void step_test_note_tick(StepTest *test, uint64_t stack);
void step_test_note_fine(StepTest *test, uint64_t stack, int64_t cpu_ns);

/* Whether the fine timer often finds the thread on this stack. */
bool step_test_is_common(StepTest *test, uint64_t stack);

#endif
