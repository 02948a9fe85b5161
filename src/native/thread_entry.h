/* A callable that samples the thread which calls it, for as long as its function runs. */
#ifndef SCALEPROF_THREAD_ENTRY_H
#define SCALEPROF_THREAD_ENTRY_H

#include "cpython.h"

PyObject *thread_entry_new(PyObject *function);

#endif
