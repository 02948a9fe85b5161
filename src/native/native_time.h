/* Tells time in native code from time in the interpreter. */
#ifndef SCALEPROF_NATIVE_TIME_H
#define SCALEPROF_NATIVE_TIME_H

#include "stacks.h"

/* Before the first timer is armed; not safe in the handler. */
void native_time_init(void);

/* Whether it is in the interpreter, or in a system library that ordinary bytecode runs through. */
bool is_runtime_code(uintptr_t pc);
bool is_in_eval_loop(uintptr_t pc);

/* Handler. `walk` found at least one frame of a thread that was interrupted at `pc`. */
bool is_native_time(const Walk *walk, uintptr_t pc);

#endif
