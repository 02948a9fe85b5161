/* Starts a process that the program cannot mistake for a child of its own. For the GIL's holder. */
#ifndef SCALEPROF_DETACHED_H
#define SCALEPROF_DETACHED_H

#include <Python.h>

/* spawn_detached(command, environment, descriptor) -> pid. The first two are lists of bytes. The
 * process has a session of its own, all signals blocked, /dev/null on 0 to 2, `descriptor` on 3,
 * and no other descriptor. */
PyObject *spawn_detached(PyObject *module, PyObject *args);

/* reap_keepers(patience_ms): for PID 1, which cannot hand such a process over to anyone. */
PyObject *reap_keepers(PyObject *module, PyObject *args);

#endif
