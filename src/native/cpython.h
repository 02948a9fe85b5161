/* Every difference between CPython versions lives here.
 *
 * Nothing in this header dereferences a pointer that it was not handed, so the
 * signal handler and the observer can both use it on copies of CPython's structs.
 */
#ifndef SCALEPROF_CPYTHON_H
#define SCALEPROF_CPYTHON_H

#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
#error "The sampler knows the frames of CPython 3.10 to 3.13, with the GIL"
#endif

#define AT_LEAST_3(minor) (PY_MINOR_VERSION >= (minor))

/* An allocator leaves zero or a pointer where a freed object's reference count was. */
static inline bool object_is_alive(const PyObject *copy)
{
    return copy->ob_refcnt > 0 && copy->ob_refcnt < INT64_C(1) << 33;
}

/* ---- Frames ---- */

#if AT_LEAST_3(11)
#include <internal/pycore_frame.h>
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
} Frame;

static inline Frame frame_fields(const RawFrame *raw)
{
#if AT_LEAST_3(11)
#if AT_LEAST_3(13)
    uintptr_t code = (uintptr_t)raw->f_executable, instruction = (uintptr_t)raw->instr_ptr;
#else
    uintptr_t code = (uintptr_t)raw->f_code, instruction = (uintptr_t)raw->prev_instr;
#endif
#if AT_LEAST_3(12)
    if (raw->owner == FRAME_OWNED_BY_CSTACK)
        return (Frame){raw->previous, NULL, 0};
#endif
    ptrdiff_t bytes = (ptrdiff_t)(instruction - code - CODE_HEADER_SIZE);
    return (Frame){raw->previous, (const PyCodeObject *)code, bytes / 2};
#else
    return (Frame){raw->f_back, raw->f_code, raw->f_lasti};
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

static inline bool thread_state_holds_gil(const PyThreadState *state, const PyThreadState *copy)
{
    (void)state, (void)copy;
#if AT_LEAST_3(12)
    return copy->_status.active;
#else
    return _PyThreadState_UncheckedGet() == state; /* one global up to 3.11: the GIL's holder */
#endif
}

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

/* ---- Suspended coroutines, dictionaries and attributes, for the sampling of tasks ---- */

#ifdef SCALEPROF_NEEDS_OBJECTS
#if AT_LEAST_3(11)
#include <internal/pycore_dict.h>
typedef PyDictKeysObject DictKeys;
#else
typedef struct { /* from Objects/dict-common.h, which is not installed */
    Py_ssize_t dk_refcnt, dk_size;
    void *dk_lookup;
    Py_ssize_t dk_usable, dk_nentries;
    char dk_indices[];
} DictKeys;
#endif

/* Generators, coroutines and asynchronous generators all start as a PyGenObject does. */
#if AT_LEAST_3(11)
#define GENERATOR_HEADER_SIZE offsetof(PyGenObject, gi_iframe)
#else
#define GENERATOR_HEADER_SIZE sizeof(PyGenObject)
#endif

static inline const RawFrame *generator_frame(const void *generator, const PyGenObject *copy)
{
    (void)generator, (void)copy;
#if AT_LEAST_3(11)
    return (const RawFrame *)((const char *)generator + GENERATOR_HEADER_SIZE);
#else
    return copy->gi_frame; /* NULL once it has finished */
#endif
}

#if AT_LEAST_3(13)
#define FRAME_POSITION_OFFSET offsetof(RawFrame, instr_ptr)
#elif AT_LEAST_3(11)
#define FRAME_POSITION_OFFSET offsetof(RawFrame, prev_instr)
#else
#define FRAME_POSITION_OFFSET offsetof(RawFrame, f_lasti)
#endif

typedef enum { NOT_STARTED, SUSPENDED, RUNNING, FINISHED } Progress;

static inline Progress generator_progress(const PyGenObject *copy, const RawFrame *frame_copy)
{
    (void)copy, (void)frame_copy;
#if AT_LEAST_3(11)
    int state = copy->gi_frame_state;
#else
    int state = frame_copy->f_state;
#endif
    return state == FRAME_CREATED     ? NOT_STARTED
           : state < FRAME_EXECUTING  ? SUSPENDED
           : state == FRAME_EXECUTING ? RUNNING
                                      : FINISHED;
}

/* Where a suspended frame keeps the object that it awaits, if it does: on top of its stack. */
static inline const void *awaited_address(const RawFrame *frame, const RawFrame *copy)
{
    (void)frame;
#if AT_LEAST_3(11)
    uintptr_t bottom = (uintptr_t)frame + offsetof(RawFrame, localsplus);
    return (const void *)(bottom + (uintptr_t)((ptrdiff_t)copy->stacktop - 1) * sizeof(void *));
#else
    uintptr_t bottom = (uintptr_t)copy->f_valuestack;
    return (const void *)(bottom + (uintptr_t)((ptrdiff_t)copy->f_stackdepth - 1) * sizeof(void *));
#endif
}

/* A suspended generator stands at `yield from`, not `yield`, if this instruction after its position
 * says so. RESUME keeps its argument however it is specialized or instrumented. */
#define RESUMING_INSTRUCTION (AT_LEAST_3(13) ? 0 : 1)

static inline bool resumes_delegation(uint8_t opcode, uint8_t argument)
{
    (void)opcode, (void)argument;
#if AT_LEAST_3(11)
    return (argument & 3) >= 2;
#else
    return opcode == 72; /* YIELD_FROM */
#endif
}

/* Each entry ends with its key and its value. */
typedef struct {
    const char *first;
    ptrdiff_t count;
    size_t size;
} DictEntries;

static inline DictEntries dict_entries(const DictKeys *keys, const DictKeys *copy)
{
#if AT_LEAST_3(11)
    size_t index_bytes = (size_t)1 << (copy->dk_log2_index_bytes & 63);
    size_t words = copy->dk_kind == DICT_KEYS_GENERAL ? 3 : 2;
#else
    size_t slots = (size_t)copy->dk_size, words = 3;
    size_t index_bytes = slots * (slots <= 0xFF ? 1 : slots <= 0xFFFF ? 2 : 4);
#endif
    const char *indices = (const char *)keys + offsetof(DictKeys, dk_indices);
    return (DictEntries){indices + index_bytes, copy->dk_nentries, words * sizeof(void *)};
}

/* Where the values lie apart from keys that a class's instances share, they start here. */
#if AT_LEAST_3(11)
#define SPLIT_VALUES_OFFSET offsetof(PyDictValues, values)
#else
#define SPLIT_VALUES_OFFSET 0
#endif

/* An instance has a dictionary, or only values that go with its class's `ht_cached_keys`. */
typedef struct {
    const void *dict, *values;
} Attributes;

/* `read_word` gives 0 for an address that cannot be read. */
static inline Attributes instance_attributes(const void *instance, unsigned long type_flags,
                                             ptrdiff_t dict_offset,
                                             uintptr_t (*read_word)(const void *))
{
    const char *base = instance;
    (void)type_flags;
#if AT_LEAST_3(11)
    if (type_flags & Py_TPFLAGS_MANAGED_DICT) {
        uintptr_t dict = read_word(base - 3 * sizeof(void *));
#if AT_LEAST_3(13)
        bool is_inline = !dict && type_flags & Py_TPFLAGS_INLINE_VALUES;
        return (Attributes){(const void *)dict, is_inline ? base + sizeof(PyObject) : NULL};
#elif AT_LEAST_3(12)
        return dict & 1 ? (Attributes){NULL, (const void *)(dict + 1)}
                        : (Attributes){(const void *)dict, NULL};
#else
        return (Attributes){(const void *)dict, (const void *)read_word(base - 4 * sizeof(void *))};
#endif
    }
#endif
    return (Attributes){dict_offset > 0 ? (const void *)read_word(base + dict_offset) : NULL, NULL};
}

/* The attribute of `_asyncio` that is a WeakSet of all tasks, but for an eager one's first step. */
#define TASK_SET_NAME (AT_LEAST_3(12) ? "_scheduled_tasks" : "_all_tasks")

/* A thread's running loop is in its dictionary, or from 3.13 just behind its PyThreadState. */
#define RUNNING_LOOP_IS_IN_DICT (!AT_LEAST_3(13))

/* An object that has the default hash, from that hash. */
static inline const void *object_of_hash(Py_hash_t hash)
{
    return (const void *)((uintptr_t)hash << 4 | (uintptr_t)hash >> 60);
}
#endif

/* ---- Opcodes. CPython does not export its table, so one file compiles it in. ---- */

#ifdef SCALEPROF_NEEDS_OPCODES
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
#if AT_LEAST_3(11)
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
#endif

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
