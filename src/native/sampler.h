/* The sampler's life in one process. These functions are for the GIL's holder. */
#ifndef SCALEPROF_SAMPLER_H
#define SCALEPROF_SAMPLER_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct {
    const char *address, *greeting, *settings;
    ssize_t greeting_size;
} Destination;

/* Starts sampling into a new spool, which goes to the launcher at `address` with `greeting`.
 * Where it cannot, the launcher is told why and the program runs as it would have.
 * The caller starts the observer. */
bool sampler_start(const Destination *destination, const char *thread_name);

/* Leaves no thread, timer or signal handler. Sampling can be started again. */
void sampler_stop(void);

/* Whether it is running, and its spool is still being read. */
bool sampler_is_heard(void);

/* Starts again in a forked child. The wrapper on os.fork starts its observer, so that a child of
 * subprocess stays single-threaded while it runs `preexec_fn`. */
void sampler_restart(void);

bool sampler_is_running(void);

#endif
