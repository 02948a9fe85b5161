/* For the launcher: tries the system calls that a seccomp filter may refuse, or kill for. */
#ifndef SCALEPROF_FILTER_PROBE_H
#define SCALEPROF_FILTER_PROBE_H

#include "cpython.h"

/* The letters for settings.h. */
PyObject *probe_filter(PyObject *module, PyObject *ignored);

#endif
