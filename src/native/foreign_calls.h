/* Applies the wrappers to the C library's functions too, where they are called through ctypes. */
#ifndef SCALEPROF_FOREIGN_CALLS_H
#define SCALEPROF_FOREIGN_CALLS_H

#include "wrappers.h"

/* GIL holder, once `_ctypes` has been loaded. May leave an exception set. */
void foreign_calls_watch(PyObject *ctypes_module);

/* For ctypes' dlopen, since the library may deal with signals, or be libseccomp. */
Wrapper with_library_searched;

#endif
