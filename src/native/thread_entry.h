/* A callable that samples the thread which calls it, for as long as its function runs. */
#ifndef SCALEPROF_THREAD_ENTRY_H
#define SCALEPROF_THREAD_ENTRY_H

#include "cpython.h"

/* Before the first is made. If false, an exception is set. */
bool thread_entry_init(void);

PyObject *thread_entry_new(PyObject *function);

#endif
