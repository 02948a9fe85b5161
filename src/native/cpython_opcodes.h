/* Part of cpython.h: opcodes. This compiles CPython's tables in, so only one file includes it. */
#ifndef SCALEPROF_CPYTHON_OPCODES_H
#define SCALEPROF_CPYTHON_OPCODES_H

#include "cpython.h"

#include <opcode.h>
#if AT_LEAST_3(13)
#define NEED_OPCODE_METADATA
#include <internal/pycore_opcode_metadata.h>
#elif AT_LEAST_3(11)
#define NEED_OPCODE_TABLES
#include <internal/pycore_opcode.h>
#endif

static inline uint8_t unspecialized(uint8_t opcode)
{
#if AT_LEAST_3(11)
    return _PyOpcode_Deopt[opcode];
#else
    return opcode;
#endif
}

/* Bookkeeping with no line of its own that can come before the jump that ends a loop. */
static inline bool opcode_leads_to_jump(uint8_t opcode)
{
#if AT_LEAST_3(14)
    return opcode == NOP || opcode == NOT_TAKEN;
#elif AT_LEAST_3(11)
    return opcode == NOP;
#else
    return opcode == NOP || opcode == POP_BLOCK;
#endif
}

/* Where a jump back to the top of a loop goes, or -1 for any other instruction. */
static inline ptrdiff_t loop_jump_target(uint8_t opcode, ptrdiff_t position, ptrdiff_t argument)
{
#if AT_LEAST_3(11)
    ptrdiff_t next = position + 1 + _PyOpcode_Caches[JUMP_BACKWARD];
    return unspecialized(opcode) == JUMP_BACKWARD ? next - argument : -1;
#else
    (void)position;
    return opcode == JUMP_ABSOLUTE ? argument : -1;
#endif
}

static inline bool opcode_is_call(uint8_t opcode)
{
    switch (unspecialized(opcode)) {
    case CALL_FUNCTION_EX:
#if AT_LEAST_3(11)
    case CALL:
#else
    case CALL_FUNCTION:
    case CALL_FUNCTION_KW:
    case CALL_METHOD:
#endif
#if AT_LEAST_3(12)
    case INSTRUMENTED_CALL:
    case INSTRUMENTED_CALL_FUNCTION_EX:
#elif AT_LEAST_3(11)
    case PRECALL:
#endif
#if AT_LEAST_3(13)
    case CALL_KW:
    case INSTRUMENTED_CALL_KW:
#endif
        return true;
    default:
        return false;
    }
}

/* From 3.14 much of the eval loop can lie outside its function: all of it, if it is built with tail
 * calls. But a call that has been specialized tells whether the callee is written in Python. */
#define OPCODES_TELL_PYTHON_CALLS AT_LEAST_3(14)

static inline bool opcode_calls_python(uint8_t opcode)
{
    switch (opcode) {
#if OPCODES_TELL_PYTHON_CALLS
    case CALL_ALLOC_AND_ENTER_INIT:
    case CALL_BOUND_METHOD_EXACT_ARGS:
    case CALL_BOUND_METHOD_GENERAL:
    case CALL_KW_BOUND_METHOD:
    case CALL_KW_PY:
    case CALL_PY_EXACT_ARGS:
    case CALL_PY_GENERAL:
#if AT_LEAST_3(15)
    case CALL_EX_PY:
#endif
        return true;
#endif
    default:
        return false;
    }
}

/* A trace has the size and the address of its machine code here, in that order. */
#if AT_LEAST_3(14)
#include <internal/pycore_optimizer.h>
#define TRACE_CODE_OFFSET offsetof(_PyExecutorObject, jit_size)
#else
#define TRACE_CODE_OFFSET 0
#endif

#endif
