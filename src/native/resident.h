/* Reads resident memory. */
#ifndef SCALEPROF_RESIDENT_H
#define SCALEPROF_RESIDENT_H

#include "cpython.h"

/* For the launcher: follows its processes more closely than Python could. */
PyObject *follow_resident(PyObject *module, PyObject *args);

/* For a sampled process whose program has run. From outside, a temporary of the last line cannot
 * be told from what the interpreter frees a moment later. */
void resident_write_last(void);

#endif
