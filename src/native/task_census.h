/* Finds the tasks that are in no group, before chance would. For the observer. */
#ifndef SCALEPROF_TASK_CENSUS_H
#define SCALEPROF_TASK_CENSUS_H

#include "asyncio_state.h"

/* For a new spool. */
void census_init(void);

/* After each round's samples. Does as much as is due and its budget allows. */
void census_visit(const TaskTable *table, size_t loop_count);

#endif
