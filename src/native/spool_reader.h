/* The reading end of the spool, as a Python type for the launcher. */
#ifndef SCALEPROF_SPOOL_READER_H
#define SCALEPROF_SPOOL_READER_H

#include "cpython.h"

extern PyType_Spec spool_reader_spec;

#endif
