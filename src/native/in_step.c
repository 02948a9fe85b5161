#include "in_step.h"

#include <string.h>

#include "basics.h"

enum { REPEATS_FOR_TRIAL = 8, MOST_COUNTED = 1024, COMMON_ONE_IN = 16 };

/* In samples. A trial goes on while the shares differ by more than is harmless. */
enum { SAMPLES_PER_LOOK = 8, SHORTEST_TRIAL = 48, LONGEST_TRIAL = 256 };
#define HARMLESS_GAP 0.08

/* In squared standard deviations. */
enum { SURELY_APART = 10, PERHAPS_APART = 4 };

/* In CPU time. After the first few, trials take a tenth of it at most. */
#define FREE_TRIALS SECOND
#define LONGEST_WITHOUT_TRIAL (8 * SECOND)

static uint64_t *tried_word(StepTest *test, uint64_t stack)
{
    return &test->tried[(stack >> 16) % TRIED_STACK_WORDS];
}

static uint64_t tried_bit(uint64_t stack) { return UINT64_C(1) << (stack >> 32) % 64; }

/* Work that begins as a trial ends has too few samples to show a gap, and needs its own trial.
 * The timer also runs on after a trial, until the observer's next round. */
static void note_tried(StepTest *test, uint64_t stack)
{
    if (LOAD(test->wants_trial) && test->trial_samples < SHORTEST_TRIAL / 2)
        *tried_word(test, stack) |= tried_bit(stack);
}

/* The first few stacks have classes to themselves, since two that shared one could hide a gap. */
static int class_of(StepTest *test, uint64_t stack)
{
    uint32_t name = (uint32_t)stack | 1;
    for (int i = 0; i < OWN_CLASSES; i++) {
        if (!test->names[i])
            test->names[i] = name;
        if (test->names[i] == name)
            return i;
    }
    return OWN_CLASSES + (int)(stack % (STACK_CLASSES - OWN_CLASSES));
}

static int total(const uint16_t *counts)
{
    int sum = 0;
    for (int i = 0; i < STACK_CLASSES; i++)
        sum += counts[i];
    return sum;
}

static void forget_part(StepTest *test, int shift)
{
    for (int i = 0; i < STACK_CLASSES; i++) {
        test->by_tick[i] = (uint16_t)(test->by_tick[i] >> shift);
        test->by_fine_timer[i] = (uint16_t)(test->by_fine_timer[i] >> shift);
    }
}

void step_test_watch(StepTest *test, uint64_t stack, int64_t cpu_ns)
{
    bool repeats = stack == test->recent[0] || stack == test->recent[1];
    test->recent[1] = test->recent[0];
    test->recent[0] = stack;
    test->untried_repeats += repeats && !(*tried_word(test, stack) & tried_bit(stack));
    bool is_new_work = test->untried_repeats >= REPEATS_FOR_TRIAL;
    if (LOAD(test->wants_trial) || test->trials_cpu_ns > FREE_TRIALS + cpu_ns / 10 ||
        !(is_new_work || cpu_ns - LOAD(test->trial_ended_cpu_ns) > LONGEST_WITHOUT_TRIAL))
        return;
    if (is_new_work) {
        forget_part(test, 16);
        memset(test->names, 0, sizeof test->names);
        memset(test->tried, 0, sizeof test->tried);
    }
    test->trial_samples = 0;
    STORE(test->wants_trial, true);
}

void step_test_note_tick(StepTest *test, uint64_t stack)
{
    note_tried(test, stack);
    uint16_t *count = &test->by_tick[class_of(test, stack)];
    *count += *count < UINT16_MAX;
}

typedef struct {
    double share;      /* the widest gap between the two shares of one class */
    double deviations; /* the most standard deviations that such a gap makes, squared */
} Gap;

static Gap widest_gap(const StepTest *test)
{
    double ticks = total(test->by_tick), fines = total(test->by_fine_timer);
    /* The two come at about the same rate, unless the work dodges the ticks or meets them all. */
    double excess = ticks > fines ? ticks - fines : fines - ticks;
    if (excess > (ticks + fines) / 3)
        return (Gap){1, excess * excess / (ticks + fines)};
    Gap widest = {0, 0};
    for (int i = 0; i < STACK_CLASSES; i++) {
        double share = test->by_tick[i] / ticks - test->by_fine_timer[i] / fines;
        double pooled = (test->by_tick[i] + test->by_fine_timer[i]) / (ticks + fines);
        double variance = pooled * (1 - pooled) * (1 / ticks + 1 / fines);
        if (variance > 0 && share * share / variance > widest.deviations)
            widest.deviations = share * share / variance;
        if (share > widest.share || -share > widest.share)
            widest.share = share > 0 ? share : -share;
    }
    return widest;
}

void step_test_note_fine(StepTest *test, uint64_t stack, int64_t cpu_ns)
{
    note_tried(test, stack);
    test->by_fine_timer[class_of(test, stack)]++;
    if (++test->trial_samples % SAMPLES_PER_LOOK != 0)
        return;
    Gap gap = widest_gap(test);
    if (gap.deviations >= SURELY_APART)
        STORE(test->is_in_step, true);
    if (test->trial_samples < (gap.share < HARMLESS_GAP ? SHORTEST_TRIAL : LONGEST_TRIAL))
        return;
    bool is_in_step = LOAD(test->is_in_step) && gap.deviations >= PERHAPS_APART;
    STORE(test->is_in_step, is_in_step);
    if (total(test->by_fine_timer) > (is_in_step ? 2 * LONGEST_TRIAL : MOST_COUNTED))
        forget_part(test, 1);
    test->trials_cpu_ns += is_in_step ? 0 : test->trial_samples * 4 * MILLISECOND;
    test->trial_samples = test->untried_repeats = 0;
    STORE(test->trial_ended_cpu_ns, cpu_ns);
    STORE(test->wants_trial, false);
}

bool step_test_is_common(StepTest *test, uint64_t stack)
{
    return test->by_fine_timer[class_of(test, stack)] * COMMON_ONE_IN > total(test->by_fine_timer);
}
