/* The calling thread's PyThreadState, where nothing may be allocated and no lock taken. */
#ifndef SCALEPROF_OWN_STATE_H
#define SCALEPROF_OWN_STATE_H

#include "cpython.h"

/* GIL holder, before the first timer is armed. */
void own_state_init(void);

/* As PyGILState_GetThisThreadState. Where libpython 3.15 may have been loaded with dlopen, it can
 * only tell whether `last_known`, which may be NULL or freed, still belongs to this thread. */
const PyThreadState *own_state(const PyThreadState *last_known);

#endif
