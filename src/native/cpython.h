/* Every difference between CPython versions lives here, or in cpython_objects.h and
 * cpython_opcodes.h.
 *
 * Up to the last section, nothing dereferences a pointer that it was not handed, so the signal
 * handler and the observer can both use it on copies of CPython's structs.
 */
#ifndef SCALEPROF_CPYTHON_H
#define SCALEPROF_CPYTHON_H

#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AT_LEAST_3(minor) (PY_MINOR_VERSION >= (minor))

#ifdef Py_GIL_DISABLED
#define IS_FREE_THREADED 1
#else
#define IS_FREE_THREADED 0
#endif

#if !AT_LEAST_3(10) || AT_LEAST_3(16) || (IS_FREE_THREADED && !AT_LEAST_3(14))
#error "The sampler knows CPython 3.10 to 3.15, and free-threaded builds from 3.14"
#endif

/* An allocator leaves zero or a pointer where a freed object's reference count was. */
static inline bool object_is_alive(const PyObject *copy)
{
#if IS_FREE_THREADED
    return copy->ob_ref_local > 0 || copy->ob_ref_shared >> _Py_REF_SHARED_SHIFT > 0;
#elif AT_LEAST_3(14)
    return copy->ob_refcnt > 0 && copy->ob_overflow == 0;
#else
    return copy->ob_refcnt > 0 && copy->ob_refcnt < INT64_C(1) << 33;
#endif
}

/* From 3.14 the lowest bit of a reference in a frame says whether it is counted. */
static inline const void *untagged(uintptr_t reference)
{
    return (const void *)(AT_LEAST_3(14) ? reference & ~(uintptr_t)1 : reference);
}

#if AT_LEAST_3(12)
#define INTEGER_DIGITS_OFFSET offsetof(PyLongObject, long_value.ob_digit)
#else
#define INTEGER_DIGITS_OFFSET offsetof(PyLongObject, ob_digit)
#endif

/* ---- Frames ---- */

#if AT_LEAST_3(11)
#include <internal/pycore_frame.h>
#if AT_LEAST_3(14)
#include <internal/pycore_interpframe_structs.h>
#endif
typedef _PyInterpreterFrame RawFrame;
#define RAW_FRAME_SIZE offsetof(RawFrame, localsplus)
#define CODE_HEADER_SIZE offsetof(PyCodeObject, co_code_adaptive)
#else
#include <frameobject.h>
typedef PyFrameObject RawFrame;
#define RAW_FRAME_SIZE offsetof(RawFrame, f_blockstack)
#define CODE_HEADER_SIZE sizeof(PyCodeObject)
#endif

/* 3.10 links a frame only while it is whole, and unlinks it before freeing it. Later
 * versions relink inside the eval loop, where a signal can see any half-done state. */
#define OWN_FRAMES_ARE_ALWAYS_READABLE (!AT_LEAST_3(11))

typedef struct {
    const RawFrame *caller;
    const PyCodeObject *code; /* NULL in a shim frame, which runs no Python code */
    ptrdiff_t position;       /* in 2-byte code units; -1 before the first instruction */
    /* Without the GIL each thread runs a copy of the bytecode. In any but copy 0, `position` still
     * leads from code_instructions to the instruction, but lies outside the code object. */
    int32_t bytecode_copy;
} Frame;

static inline Frame frame_fields(const RawFrame *raw)
{
#if AT_LEAST_3(11)
#if AT_LEAST_3(14)
    uintptr_t code = (uintptr_t)untagged(raw->f_executable.bits);
    uintptr_t instruction = (uintptr_t)raw->instr_ptr;
#elif AT_LEAST_3(13)
    uintptr_t code = (uintptr_t)raw->f_executable, instruction = (uintptr_t)raw->instr_ptr;
#else
    uintptr_t code = (uintptr_t)raw->f_code, instruction = (uintptr_t)raw->prev_instr;
#endif
#if AT_LEAST_3(12)
    if (raw->owner > FRAME_OWNED_BY_FRAME_OBJECT) /* by the interpreter or the C stack */
        return (Frame){.caller = raw->previous};
#endif
    ptrdiff_t bytes = (ptrdiff_t)(instruction - code - CODE_HEADER_SIZE);
    Frame frame = {raw->previous, (const PyCodeObject *)code, bytes / 2, 0};
#if IS_FREE_THREADED
    frame.bytecode_copy = raw->tlbc_index;
#endif
    return frame;
#else
    return (Frame){raw->f_back, raw->f_code, raw->f_lasti, 0};
#endif
}

/* The shim under all of a thread's frames, which need not be read. NULL where there is none. */
static inline const RawFrame *bottom_frame(const PyThreadState *copy)
{
#if AT_LEAST_3(15)
    return copy->base_frame;
#else
    (void)copy;
    return NULL;
#endif
}

/* Where the pointer to the innermost frame is kept. `copy` holds the bytes of `*state`. */
static inline const void *top_frame_address(const PyThreadState *state, const PyThreadState *copy)
{
    (void)state, (void)copy;
#if AT_LEAST_3(13)
    return (const char *)state + offsetof(PyThreadState, current_frame);
#elif AT_LEAST_3(11)
    return (const char *)copy->cframe + offsetof(_PyCFrame, current_frame);
#else
    return (const char *)state + offsetof(PyThreadState, frame);
#endif
}

/* The blocks that hold a thread's ordinary frames, newest first. CPython unlinks one before it
 * unmaps it, so a thread's own signal handler may read any that it can reach. */
typedef struct {
    const void *older;
    uintptr_t start, end;
} FrameBlock;

static inline const void *newest_frame_block(const PyThreadState *state)
{
#if AT_LEAST_3(11)
    return state->datastack_chunk;
#else
    (void)state;
    return NULL;
#endif
}

static inline FrameBlock frame_block(const void *block)
{
#if AT_LEAST_3(11)
    const _PyStackChunk *chunk = block;
    if (chunk)
        return (FrameBlock){chunk->previous, (uintptr_t)chunk, (uintptr_t)chunk + chunk->size};
#else
    (void)block;
#endif
    return (FrameBlock){NULL, 0, 0};
}

/* In 3.11 and 3.12 a frame that calls a Python function stands on the call's last cache slot. */
#if AT_LEAST_3(13) || !AT_LEAST_3(11)
#define CALLER_POSITION_SKEW 0
#elif AT_LEAST_3(12)
#define CALLER_POSITION_SKEW 3
#else
#define CALLER_POSITION_SKEW 4
#endif

/* ---- Thread states ---- */

#define THREAD_STATE_HAS_KERNEL_ID AT_LEAST_3(11)

static inline pid_t thread_state_kernel_id(const PyThreadState *copy)
{
#if THREAD_STATE_HAS_KERNEL_ID
    return (pid_t)copy->native_thread_id;
#else
    (void)copy;
    return 0;
#endif
}

/* Without a GIL: whether it is attached, which it is not wherever it would have released one. */
static inline bool thread_state_holds_gil(const PyThreadState *state, const PyThreadState *copy)
{
    (void)state, (void)copy;
#if AT_LEAST_3(12)
    return copy->_status.active;
#else
    return _PyThreadState_UncheckedGet() == state; /* one global up to 3.11: the GIL's holder */
#endif
}

/* The trace that the JIT compiler's code is running, or NULL. Before 3.14 it cannot be told. */
static inline const void *running_trace(const PyThreadState *copy)
{
#if AT_LEAST_3(14)
    return copy->current_executor;
#else
    (void)copy;
    return NULL;
#endif
}

/* Up to 3.14 PyGILState_GetThisThreadState is pthread_getspecific. Then it reads a thread-local
 * variable, for which the dynamic linker may allocate memory if libpython is shared. */
#define OWN_STATE_GETTER_IS_SIGNAL_SAFE (!AT_LEAST_3(15))

static inline bool interpreter_is_finalizing(void)
{
#if AT_LEAST_3(13)
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

/* ---- Code objects: `copy` holds the first CODE_HEADER_SIZE bytes of `*code` ---- */

static inline const PyObject *code_name(const PyCodeObject *copy)
{
#if AT_LEAST_3(11)
    return copy->co_qualname;
#else
    return copy->co_name;
#endif
}

static inline const void *code_instructions(const PyCodeObject *code, const PyCodeObject *copy)
{
    (void)code, (void)copy;
#if AT_LEAST_3(11)
    return (const char *)code + CODE_HEADER_SIZE;
#else
    return (const char *)copy->co_code + offsetof(PyBytesObject, ob_sval);
#endif
}

/* Where the address of that copy of the bytecode is kept. */
static inline const void *bytecode_copy_address(const PyCodeObject *copy, int32_t number)
{
#if IS_FREE_THREADED
    uintptr_t entries = (uintptr_t)copy->co_tlbc + offsetof(_PyCodeArray, entries);
    return (const void *)(entries + (uintptr_t)number * sizeof(char *));
#else
    (void)copy, (void)number;
    return NULL;
#endif
}

static inline bool code_contains(const PyCodeObject *copy, ptrdiff_t position)
{
#if AT_LEAST_3(11)
    return position >= -1 && position < copy->ob_base.ob_size;
#else
    (void)copy; /* the length is in another object */
    return position >= -1;
#endif
}

/* False while the frame is still being set up, and for the stub that 3.13 puts under
 * `__init__`. That time belongs to the caller. */
static inline bool code_has_started(const PyCodeObject *copy, ptrdiff_t position)
{
#if AT_LEAST_3(11)
    return position >= copy->_co_firsttraceable;
#else
    (void)copy;
    return position >= 0;
#endif
}

/* ---- Line tables, decoded a byte at a time ---- */

typedef struct {
    ptrdiff_t end; /* the code units before this one are decoded */
    int64_t line;  /* of the last of them; an instruction with no line keeps the one before */
    unsigned pending_units, shift;
    uint64_t varint;
    bool awaits_delta, has_no_line;
} LineDecoder;

static inline void line_decoder_feed(LineDecoder *decoder, uint8_t byte)
{
#if AT_LEAST_3(11)
    if (byte & 0x80) {
        unsigned kind = (byte >> 3) & 15;
        decoder->pending_units = (byte & 7u) + 1;
        decoder->has_no_line = kind == 15;
        decoder->awaits_delta = kind == 13 || kind == 14;
        decoder->varint = decoder->shift = 0;
        if (decoder->awaits_delta)
            return;
        if (kind >= 10 && kind <= 12)
            decoder->line += kind - 10;
    } else if (decoder->awaits_delta) {
        if (decoder->shift < 36)
            decoder->varint |= (uint64_t)(byte & 63) << decoder->shift;
        decoder->shift += 6;
        if (byte & 64)
            return;
        int64_t size = (int64_t)(decoder->varint >> 1);
        decoder->line += decoder->varint & 1 ? -size : size;
    } else {
        return; /* columns */
    }
#else
    if (!decoder->awaits_delta) {
        decoder->pending_units = byte / 2u;
        decoder->awaits_delta = true;
        return;
    }
    decoder->has_no_line = (int8_t)byte == -128;
    if (!decoder->has_no_line)
        decoder->line += (int8_t)byte;
#endif
    decoder->awaits_delta = false;
    decoder->end += decoder->pending_units;
}

/* Takes eight bytes at once, if they hold only short entries that all end by `position`. Long
 * straight-line code is nearly all of that kind, and a byte at a time it costs 6% of its run. */
static inline bool line_decoder_skip(LineDecoder *decoder, const uint8_t *next, ptrdiff_t position)
{
#if AT_LEAST_3(11)
    uint64_t bytes;
    memcpy(&bytes, next, sizeof bytes);
    const uint64_t ones = UINT64_C(0x0101010101010101);
    uint64_t starts = bytes >> 7 & ones, kinds = bytes >> 3 & 15 * ones;
#define KIND_AT_LEAST(kind) ((kinds + (0x80 - (kind)) * ones) >> 7 & starts)
    uint64_t without_line = KIND_AT_LEAST(15), with_varint = KIND_AT_LEAST(13) - without_line;
    uint64_t deltas = KIND_AT_LEAST(11) + KIND_AT_LEAST(12) - 2 * without_line;
#undef KIND_AT_LEAST
    /* The product's top byte is the sum of the bytes. */
    ptrdiff_t units = (ptrdiff_t)(((bytes & 7 * starts) + starts) * ones >> 56);
    if (decoder->awaits_delta || with_varint || decoder->end + units > position)
        return false;
    decoder->end += units;
    decoder->line += (int64_t)(deltas * ones >> 56);
    decoder->has_no_line = false;
    return true;
#else
    (void)decoder, (void)next, (void)position;
    return false; /* the table has an entry for each line, not for each instruction */
#endif
}

/* ---- For a thread that may call Python: the GIL's holder, or any attached one without it ---- */

/* A new reference, or NULL with no exception. Without the GIL a borrowed one may go at once. */
static inline PyObject *dict_item(PyObject *dict, const char *key)
{
#if AT_LEAST_3(13)
    PyObject *value;
    if (PyDict_GetItemStringRef(dict, key, &value) < 0)
        PyErr_Clear();
    return value;
#else
    return Py_XNewRef(PyDict_GetItemString(dict, key));
#endif
}

#if IS_FREE_THREADED
PyAPI_FUNC(void) _PyEval_StopTheWorld(PyInterpreterState *);
PyAPI_FUNC(void) _PyEval_StartTheWorld(PyInterpreterState *);
#endif

/* In between, no other thread runs Python, as if we held the GIL. Take no lock of Python's. */
static inline void others_stop(void)
{
#if IS_FREE_THREADED
    _PyEval_StopTheWorld(PyInterpreterState_Get());
#endif
}

static inline void others_resume(void)
{
#if IS_FREE_THREADED
    _PyEval_StartTheWorld(PyInterpreterState_Get());
#endif
}

/* Reports the current exception as that of a thread started on `function`, where the report
 * holds the function itself. From 3.13 it holds only the text, and this does nothing. */
static inline bool thread_report_exception(PyObject *function)
{
#if AT_LEAST_3(13)
    (void)function;
    return false;
#else
    _PyErr_WriteUnraisableMsg("in thread started by", function);
    return true;
#endif
}

#endif
