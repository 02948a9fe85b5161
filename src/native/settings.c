#include "settings.h"

#include <stdlib.h>
#include <string.h>

#include "basics.h"

enum { LOWEST_RATE = 10, HIGHEST_RATE = 10000 };

Settings settings;

void settings_read(const char *text)
{
    int64_t rate = smaller(larger(strtol(text, NULL, 10), LOWEST_RATE), HIGHEST_RATE);
    struct timespec tick = as_timespec(4 * MILLISECOND);
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    settings = (Settings){
        .period_ns = SECOND / rate,
        .tick_ns = smaller(larger(tick.tv_nsec, MILLISECOND), 10 * MILLISECOND),
        .samples_allocations = strchr(text, 'm'),
        .filter_allows_perf = strchr(text, 'p'),
        .filter_forbids_reads = strchr(text, 'r'),
    };
}
