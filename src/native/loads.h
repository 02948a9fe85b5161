/* Tells the launcher which source text the program compiles and which cached modules it loads.
 * A file can change before any of its code is sampled, and some code has no file. */
#ifndef SCALEPROF_LOADS_H
#define SCALEPROF_LOADS_H

#include "wrappers.h"

/* For builtins.compile and _imp._fix_co_filename, which importlib calls for each .pyc file. */
Wrapper with_compilation_reported, with_cached_module_reported;

/* GIL holder, for each new spool. */
void loads_init(void);

#endif
