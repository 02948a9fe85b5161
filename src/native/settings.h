/* What the launcher has asked for. It is fixed while the sampler runs. */
#ifndef SCALEPROF_SETTINGS_H
#define SCALEPROF_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t period_ns, tick_ns;
    bool samples_allocations;
    /* What the launcher has found out about the seccomp filter that it passes on. */
    bool filter_allows_perf, filter_forbids_reads;
} Settings;

extern Settings settings;

/* The rate in Hz and a letter for each flag, as scaleprof/_record/settings.py writes them. */
void settings_read(const char *text);

#endif
