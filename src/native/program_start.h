/* For the launcher: starts the program as it would have started without us. */
#ifndef SCALEPROF_PROGRAM_START_H
#define SCALEPROF_PROGRAM_START_H

#include <signal.h>
#include <stdbool.h>
#include <sys/resource.h>

typedef enum { STDOUT_KEPT, STDOUT_TO_STDERR, STDOUT_TO_NOTHING } StdoutChoice;

typedef struct {
    char **paths; /* to try in turn; this list and the next two end with NULL */
    char **arguments, **environment;
    StdoutChoice stdout_choice;
    /* What the launcher was given, and has changed for itself. */
    sigset_t mask;
    bool ignores_children;
    bool has_limit[RLIM_NLIMITS];
    struct rlimit limits[RLIM_NLIMITS];
} Spawning;

/* Returns its pid, or -1 with errno set. It is killed when the calling thread ends. */
pid_t spawn_program(const Spawning *spawning);

#endif
