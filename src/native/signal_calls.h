/* Hears of the calls of sigaltstack, sigaction, signal and makecontext that libraries make. Linux
 * cannot tell us another thread's alternate stack, and the first signal on a tiny one is fatal. */
#ifndef SCALEPROF_SIGNAL_CALLS_H
#define SCALEPROF_SIGNAL_CALLS_H

/* For a new spool. */
void signal_calls_follow_process(void);

/* GIL holder, which lets go of it for a moment. For after a library may have been loaded. It also
 * sees to what the constructors have done. */
void signal_calls_follow_libraries(void);

/* GIL holder. The hooks go on working: a library may have kept a copy of a pointer. */
void signal_calls_release(void);

/* Around code that may change the calling thread's alternate stack. It gets no signal meanwhile. */
void signal_calls_before_stack_change(void);
void signal_calls_after_stack_change(void);

/* Before a handler with SA_ONSTACK may be installed. */
void signal_calls_before_stack_handler(void);

#endif
