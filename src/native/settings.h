/* What the launcher has asked for. */
#ifndef SCALEPROF_SETTINGS_H
#define SCALEPROF_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t period_ns, tick_ns;
    bool samples_allocations;
    /* What the launcher has found out about the seccomp filter that it passes on. */
    bool filter_allows_perf, filter_allows_own_table;
    /* These change just before the program adds a filter. */
    _Atomic bool filter_forbids_reads, program_adds_filter;
} Settings;

extern Settings settings;

/* How many seccomp filters this process is under. */
int filter_count(void);

/* A filter may kill for a call that has not been found to pass it. */
bool may_try(bool is_known_to_pass);

/* The rate in Hz, a letter for each flag, and after `#` the number of filters that were tried. */
void settings_read(const char *text);

#endif
