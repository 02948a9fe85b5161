/* Samples the small objects that Python keeps in pools of its own. For the GIL's holder. */
#ifndef SCALEPROF_HEAP_PYTHON_H
#define SCALEPROF_HEAP_PYTHON_H

#include "cpython.h"

/* After heap_hooks_install. */
void heap_python_install(void);

void heap_python_remove(void);

#endif
