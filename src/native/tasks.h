/* Samples the asyncio tasks that stand suspended. */
#ifndef SCALEPROF_TASKS_H
#define SCALEPROF_TASKS_H

#include "cpython.h"

/* GIL holder. For each compiled module once it is initialized, and again at each new start. */
void tasks_notice_module(PyObject *module, const char *name);

/* Observer, each round, without the threads' lock. */
void tasks_visit(void);

/* GIL holder, while no observer runs. Begins the accounts of a new spool. */
void tasks_init(void);

#endif
