#include "weights.h"

#include "basics.h"
#include "fine_timers.h"
#include "settings.h"

enum { SAMPLES_TO_PAY_OFF = 8, SAMPLES_TO_PAY_OFF_IN_STEP = 32, MOST_SILENT_PERIODS = 4 };
enum { MOST_TIME_PER_TICK = 2 };

#define RECENT (500 * MILLISECOND)

/* It can fall silent, as when the kernel throttles it. */
static bool fine_timer_is_working(const Thread *thread, Mark now)
{
    int64_t period_ns = LOAD(thread->fine_period_ns);
    int64_t silence_ns = now.user_ticks_ns - thread->tally.fine_user_ticks_ns;
    return period_ns && silence_ns <= MOST_SILENT_PERIODS * (period_ns + settings.tick_ns);
}

/* For rates below a fine timer's, a random wait keeps samples from falling in step with the work. */
static bool has_waited_enough(const Thread *thread, int64_t waited_ns)
{
    if (settings.period_ns <= CPU_TIMER_PERIOD)
        return true;
    int64_t half_ns = settings.period_ns / 2;
    int64_t wait_ns = random_between(half_ns, 3 * half_ns, thread->sampled.wall_ns);
    return waited_ns >= wait_ns - CPU_TIMER_PERIOD / 2;
}

static void note_ticks(Tally *tally, Mark now)
{
    if (tally->cpu_ns) {
        tally->recent_cpu_ns += now.cpu_ns - tally->cpu_ns;
        tally->recent_ticks_ns += now.all_ticks_ns - tally->all_ticks_ns;
    }
    if (tally->recent_cpu_ns > RECENT) {
        tally->recent_cpu_ns /= 2;
        tally->recent_ticks_ns /= 2;
    }
    tally->cpu_ns = now.cpu_ns;
    tally->all_ticks_ns = now.all_ticks_ns;
    tally->user_ticks_ns = now.user_ticks_ns;
}

/* On a crowded core a thread often runs between ticks, so each that it meets stands for more. */
static int64_t time_behind_ticks(const Tally *tally, int64_t ticks_ns)
{
    double ratio = (double)(tally->recent_cpu_ns + RECENT / 16) /
                   (double)(larger(tally->recent_ticks_ns, 0) + RECENT / 16);
    return smaller((int64_t)((double)ticks_ns * ratio), MOST_TIME_PER_TICK * ticks_ns);
}

static SampleKind note_tick_beside_fine_timer(Tally *tally, int64_t user_ns, int64_t kernel_ns)
{
    if (kernel_ns > 0 && kernel_ns >= user_ns) {
        tally->due_system_ns += time_behind_ticks(tally, kernel_ns);
        bool is_enough = tally->due_system_ns >= settings.period_ns - settings.tick_ns / 2;
        return is_enough ? SAMPLE_OF_KERNEL : NO_SAMPLE;
    }
    tally->unlooked_ns += settings.tick_ns;
    if (tally->unlooked_ns < CPU_TIMER_PERIOD || !fine_timers_are_on_trial())
        return NO_SAMPLE;
    tally->unlooked_ns %= CPU_TIMER_PERIOD;
    return LOOK_AT_TICK;
}

SampleKind weights_note_signal(Thread *thread, Mark now, bool is_from_fine_timer)
{
    Tally *tally = &thread->tally;
    if (is_from_fine_timer) {
        int64_t period_ns = LOAD(thread->fine_period_ns);
        tally->fine_user_ticks_ns = now.user_ticks_ns;
        tally->due_user_ns += period_ns;
        return period_ns ? SAMPLE_OF_USER : NO_SAMPLE;
    }
    int64_t user_ns = now.user_ticks_ns - tally->user_ticks_ns;
    int64_t kernel_ns = now.all_ticks_ns - tally->all_ticks_ns - user_ns;
    note_ticks(tally, now);
    if (!LOAD(thread->fine_period_ns))
        tally->fine_user_ticks_ns = now.user_ticks_ns;
    if (fine_timer_is_working(thread, now))
        return note_tick_beside_fine_timer(tally, user_ns, kernel_ns);
    int64_t waited_ns = now.cpu_ns - thread->sampled.cpu_ns;
    /* Alone it keeps the rate by itself, but fires at once whenever it is started again. */
    bool is_due = LOAD(thread->fine_period_ns)
                      ? has_waited_enough(thread, waited_ns)
                      : waited_ns >= (settings.period_ns - CPU_TIMER_PERIOD) / 2 - settings.tick_ns;
    return is_due ? SAMPLE_OF_ALL : NO_SAMPLE;
}

/* Where a line mixes brief system calls with its own work, the fine timer places it better. */
static bool is_better_spread(Thread *thread, uint64_t stack)
{
    return LOAD(thread->step_test.is_in_step) && step_test_is_common(&thread->step_test, stack) &&
           thread->tally.due_system_ns < settings.period_ns + settings.tick_ns / 2;
}

bool weights_note_stack(Thread *thread, Mark now, SampleKind kind, uint64_t stack)
{
    Tally *tally = &thread->tally;
    if (kind == SAMPLE_OF_ALL)
        step_test_watch(&thread->step_test, stack, now.cpu_ns);
    if (kind == LOOK_AT_TICK) {
        step_test_note_tick(&thread->step_test, stack);
        return false;
    }
    if (kind == SAMPLE_OF_USER) {
        if (fine_timers_are_on_trial())
            step_test_note_fine(&thread->step_test, stack, now.cpu_ns);
        return has_waited_enough(thread, tally->due_user_ns);
    }
    if (kind == SAMPLE_OF_KERNEL && is_better_spread(thread, stack)) {
        tally->spread_system_ns += tally->due_system_ns;
        tally->due_system_ns = 0;
        return false;
    }
    return true;
}

Weight weight_by_ticks(int64_t cpu_ns, Mark before, Mark now)
{
    int64_t all_ticks = now.all_ticks_ns - before.all_ticks_ns;
    int64_t user_ticks = larger(0, now.user_ticks_ns - before.user_ticks_ns);
    if (user_ticks >= all_ticks)
        return (Weight){cpu_ns, 0};
    int64_t user_ns = (int64_t)((double)cpu_ns * (double)user_ticks / (double)all_ticks);
    return (Weight){user_ns, cpu_ns - user_ns};
}

Weight weights_take(Thread *thread, Mark now, SampleKind kind)
{
    Tally *tally = &thread->tally;
    int64_t owed_ns = tally->balance_ns + now.cpu_ns - thread->sampled.cpu_ns;
    /* In step, ticks miss system time. Lines that are known to have some get it first. */
    bool is_in_step = LOAD(thread->step_test.is_in_step);
    Weight weight = {0, 0};
    if (kind == SAMPLE_OF_ALL) {
        weight = weight_by_ticks(larger(owed_ns, 0), thread->sampled, now);
        tally->due_user_ns = tally->due_system_ns = tally->spread_system_ns = 0;
    } else if (kind == SAMPLE_OF_USER) {
        int64_t due_ns = tally->due_user_ns;
        int64_t surplus_ns = owed_ns - due_ns - tally->due_system_ns - tally->spread_system_ns;
        int parts = is_in_step && surplus_ns > 0 ? SAMPLES_TO_PAY_OFF_IN_STEP : SAMPLES_TO_PAY_OFF;
        weight.user_ns = larger(due_ns + surplus_ns / parts, due_ns / 4);
        weight.system_ns = tally->spread_system_ns / 2;
        tally->spread_system_ns -= weight.system_ns;
        tally->due_user_ns = 0;
    } else {
        int64_t most_ns = larger(owed_ns, 0) + 2 * settings.tick_ns; /* ticks pass while disarmed */
        weight.system_ns = smaller(tally->due_system_ns, most_ns);
        /* On a crowded core ticks miss some, and a long stay in the kernel has no other samples. */
        int64_t backlog_ns = owed_ns - weight.system_ns - tally->due_user_ns -
                             LOAD(thread->fine_period_ns) - 2 * settings.tick_ns;
        weight.system_ns += larger(backlog_ns, 0) / 2;
        if (is_in_step)
            weight.system_ns = larger(owed_ns - tally->spread_system_ns - tally->due_user_ns -
                                          LOAD(thread->fine_period_ns) / 2,
                                      settings.tick_ns / 8);
        tally->due_system_ns = 0;
    }
    tally->balance_ns = owed_ns - weight.user_ns - weight.system_ns;
    return weight;
}
