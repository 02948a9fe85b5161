/* The sampler's life in one process. These functions are for the GIL's holder. */
#ifndef SCALEPROF_SAMPLER_H
#define SCALEPROF_SAMPLER_H

#include <stdbool.h>
#include <stddef.h>

/* Starts sampling into a new spool, which goes to the launcher at `address` with `greeting`.
 * Where it cannot, the launcher is told why and the program runs as it would have. */
void sampler_start(const char *address, const char *greeting, size_t greeting_size,
                   bool with_allocations);

/* Starts again in a forked child. The wrapper on os.fork starts its observer, so that a child of
 * subprocess stays single-threaded while it runs `preexec_fn`. */
void sampler_restart(void);

bool sampler_is_running(void);

#endif
