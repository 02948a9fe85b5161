/* For the launcher: follows the resident memory of processes more closely than Python could. */
#ifndef SCALEPROF_RESIDENT_H
#define SCALEPROF_RESIDENT_H

#include "cpython.h"

PyObject *follow_resident(PyObject *module, PyObject *args);

#endif
