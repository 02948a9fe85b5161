#include "weights.h"

#include "basics.h"
#include "settings.h"

enum { SAMPLES_TO_PAY_OFF = 8, MOST_SILENT_PERIODS = 4 };

/* It can fall silent, as when the kernel throttles it. */
static bool fine_timer_is_working(const Thread *thread, Mark now)
{
    int64_t period_ns = LOAD(thread->fine_period_ns);
    int64_t silence_ns = now.user_ticks_ns - thread->tally.fine_user_ticks_ns;
    return period_ns && silence_ns <= MOST_SILENT_PERIODS * (period_ns + settings.tick_ns);
}

/* For rates below the timer's, a random wait keeps samples from falling in step with the work. */
static bool has_waited_enough(const Thread *thread, Mark now)
{
    if (settings.period_ns <= CPU_TIMER_PERIOD)
        return true;
    uint64_t chance = hash_with(0, (uint64_t)thread->sampled.wall_ns);
    int64_t wait_ns = settings.period_ns / 2 + (int64_t)(chance % (uint64_t)settings.period_ns);
    return now.cpu_ns - thread->sampled.cpu_ns >= wait_ns - CPU_TIMER_PERIOD / 2;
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
    int64_t all_ns = now.all_ticks_ns - tally->all_ticks_ns;
    int64_t kernel_ns = all_ns - (now.user_ticks_ns - tally->user_ticks_ns);
    tally->all_ticks_ns = now.all_ticks_ns;
    tally->user_ticks_ns = now.user_ticks_ns;
    if (!LOAD(thread->fine_period_ns))
        tally->fine_user_ticks_ns = now.user_ticks_ns;
    if (!fine_timer_is_working(thread, now))
        return has_waited_enough(thread, now) ? SAMPLE_OF_ALL : NO_SAMPLE;
    if (2 * kernel_ns < all_ns || kernel_ns <= 0)
        return NO_SAMPLE;
    tally->due_system_ns += kernel_ns;
    bool is_enough = tally->due_system_ns >= settings.period_ns - settings.tick_ns / 2;
    return is_enough ? SAMPLE_OF_KERNEL : NO_SAMPLE;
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
    Weight weight = {0, 0};
    if (kind == SAMPLE_OF_ALL) {
        weight = weight_by_ticks(larger(owed_ns, 0), thread->sampled, now);
        tally->due_user_ns = tally->due_system_ns = 0;
    } else if (kind == SAMPLE_OF_USER) {
        int64_t due_ns = tally->due_user_ns;
        int64_t surplus_ns = owed_ns - due_ns - tally->due_system_ns;
        weight.user_ns = larger(due_ns + surplus_ns / SAMPLES_TO_PAY_OFF, due_ns / 4);
        tally->due_user_ns = 0;
    } else {
        int64_t most_ns = larger(owed_ns, 0) + 2 * settings.tick_ns; /* ticks pass while disarmed */
        weight.system_ns = smaller(tally->due_system_ns, most_ns);
        tally->due_system_ns = 0;
    }
    tally->balance_ns = owed_ns - weight.user_ns - weight.system_ns;
    return weight;
}
