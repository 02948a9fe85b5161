#include "heap_countdown.h"

Countdown countdowns[1 << COUNTDOWN_BITS];
static _Atomic uint64_t draws;

static int64_t random_below(uint64_t limit)
{
    return (int64_t)(hash_with(0, ADD(draws, 1)) % limit);
}

/* Random, so that no loop keeps step with the marks, but less so than a Poisson process, which
 * makes for closer estimates. */
static int64_t random_distance(void) { return SAMPLE_BYTES / 2 + random_below(SAMPLE_BYTES + 1); }

size_t countdown_restart(Countdown *countdown)
{
    int64_t left = LOAD(countdown->bytes_left);
    size_t bytes = 0;
    for (; left < 0; bytes += SAMPLE_BYTES)
        left += random_distance();
    STORE(countdown->bytes_left, left);
    return bytes;
}

void countdown_init(Countdown *countdown)
{
    /* As from a random point between two marks, so that the first bytes count like any others. */
    int64_t left;
    do
        left = random_below(SAMPLE_BYTES * 3 / 2);
    while (left >= random_distance());
    STORE(countdown->bytes_left, left);
}

void countdowns_init(void)
{
    STORE(draws, hash_with((uint64_t)getpid(), (uint64_t)now_ns()));
    for (size_t i = 0; i < sizeof countdowns / sizeof *countdowns; i++)
        countdown_init(&countdowns[i]);
}
