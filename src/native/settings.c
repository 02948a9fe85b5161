#include "settings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "basics.h"
#include "proc_text.h"

enum { LOWEST_RATE = 10, HIGHEST_RATE = 10000 };

Settings settings;

int filter_count(void)
{
    if (prctl(PR_GET_SECCOMP) <= 0)
        return 0;
    static const char field[] = "\nSeccomp_filters:";
    char text[4096];
    read_proc_text("/proc/self/status", text, sizeof text);
    const char *found = strstr(text, field);
    return found ? atoi(found + strlen(field)) : 1;
}

/* The program's filter may kill for prctl too, or arrive just after the kernel has answered. */
bool may_try(bool is_known_to_pass)
{
    return !settings.program_adds_filter && (is_known_to_pass || prctl(PR_GET_SECCOMP) <= 0);
}

void settings_read(const char *text)
{
    const char *tried = strchr(text, '#');
    bool has_untried_filter = filter_count() > (tried ? atoi(tried + 1) : 0);
    int64_t rate = smaller(larger(strtol(text, NULL, 10), LOWEST_RATE), HIGHEST_RATE);
    struct timespec tick = as_timespec(4 * MILLISECOND);
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    settings = (Settings){
        .period_ns = SECOND / rate,
        .tick_ns = smaller(larger(tick.tv_nsec, MILLISECOND), 10 * MILLISECOND),
        .samples_allocations = strchr(text, 'm'),
        .filter_allows_perf = strchr(text, 'p') && !has_untried_filter,
        .filter_allows_own_table = strchr(text, 't') && !has_untried_filter,
        .filter_forbids_reads = strchr(text, 'r') || has_untried_filter,
    };
}
