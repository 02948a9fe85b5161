#include "loads.h"

#include "basics.h"
#include "fingerprint.h"
#include "spool.h"
#include "stacks.h"

/* A program that compiles code without end must not keep the launcher busy. */
enum { MAX_LOADS = 8192 };
#define MAX_TOTAL_BYTES (INT64_C(16) << 20)

static _Atomic int64_t loads_sent, bytes_sent;
static _Atomic bool has_reported_a_miss;

static Walk walk;
static atomic_flag walk_is_taken = ATOMIC_FLAG_INIT; /* free-threaded builds have no GIL for it */

void loads_init(void)
{
    STORE(loads_sent, 0);
    STORE(bytes_sent, 0);
    STORE(has_reported_a_miss, false);
    atomic_flag_clear(&walk_is_taken);
}

/* Installed libraries are thousands of files, and their change times tell the launcher enough. */
static bool is_worth_reporting(const char *file)
{
    return !strstr(file, "-packages/") && !strstr(file, "/lib/python3.") &&
           !strstr(file, "/lib64/python3.") && strcmp(file, "<string>") != 0 &&
           strcmp(file, "<unknown>") != 0 && strcmp(file, "<scaleprof>") != 0;
}

static uint64_t own_stack(void)
{
    if (atomic_flag_test_and_set(&walk_is_taken))
        return NO_STACK;
    Lookup result = walk_any_thread(&walk, PyThreadState_Get(), (unsigned long)pthread_self());
    uint64_t stack =
        result == LOOKUP_OK && walk_name_stack(&walk) == LOOKUP_OK ? walk.stack : NO_STACK;
    atomic_flag_clear(&walk_is_taken);
    return stack;
}

/* Samples come first, so a text never takes the second half of the ring. */
static bool has_room_for(size_t size)
{
    return LOAD(spool->head) + size / 8 < LOAD(spool->tail) + RING_WORDS / 2;
}

/* The launcher must not take the last text that it heard of for the only one under its name. */
static void report_a_miss(void)
{
    LoadRecord record = {.stack = NO_STACK, .kind = LOAD_MISSED};
    if (!LOAD(has_reported_a_miss) && spool_write(RECORD_LOAD, &record, sizeof record))
        STORE(has_reported_a_miss, true);
}

static bool send_load(LoadRecord header, const char *file, const char *text)
{
    if (header.text_bytes > MAX_SOURCE_BYTES || !has_room_for(header.text_bytes) ||
        ADD(bytes_sent, header.text_bytes) > MAX_TOTAL_BYTES) {
        header.text_bytes = 0;
        header.flags |= LOAD_TEXT_LEFT_OUT;
    }
    if (!has_room_for(0))
        return false;
    header.stack = own_stack();
    struct iovec parts[] = {
        {&header, sizeof header},
        {(void *)file, header.file_bytes},
        {(void *)text, header.text_bytes},
    };
    return spool_write_parts(RECORD_LOAD, parts, 3);
}

/* `file` is a str or bytes object. Anything else would run the program's code to give its name. */
static void report(PyObject *file, LoadKind kind, PyObject *source, const PyCodeObject *code)
{
    if (LOAD(loads_sent) >= MAX_LOADS || !file || !(PyUnicode_Check(file) || PyBytes_Check(file)))
        return;
    PyObject *name = PyBytes_Check(file) ? Py_NewRef(file) : PyUnicode_EncodeFSDefault(file);
    if (name && PyBytes_GET_SIZE(name) <= MAX_TEXT_BYTES &&
        is_worth_reporting(PyBytes_AS_STRING(name))) {
        LoadRecord header = {.kind = (uint8_t)kind};
        header.fingerprint = code ? fingerprint_code(code, true) : 0;
        const char *text = NULL;
        Py_ssize_t size = 0;
        if (source && PyBytes_Check(source)) {
            text = PyBytes_AS_STRING(source), size = PyBytes_GET_SIZE(source);
        } else if (source && PyUnicode_Check(source)) {
            text = PyUnicode_AsUTF8AndSize(source, &size); /* the compiler has cached it */
            header.flags |= LOAD_TEXT_IS_UTF8;
        }
        if (source && !text)
            header.flags |= LOAD_TEXT_LEFT_OUT;
        header.file_bytes = (uint16_t)PyBytes_GET_SIZE(name);
        header.text_bytes = text ? (uint32_t)smaller(size, UINT32_MAX) : 0;
        bool is_last = ADD(loads_sent, 1) >= MAX_LOADS - 1;
        if (!send_load(header, PyBytes_AS_STRING(name), text) || is_last)
            report_a_miss();
    }
    Py_XDECREF(name);
    PyErr_Clear();
}

/* Borrowed from the call, whose own tuple and dictionary no other thread has. */
static PyObject *argument(Call call, Py_ssize_t index, const char *keyword)
{
    if (index < PyTuple_GET_SIZE(call.args))
        return PyTuple_GET_ITEM(call.args, index);
    return call.keywords ? PyDict_GetItemString(call.keywords, keyword) : NULL;
}

PyObject *with_compilation_reported(Call call)
{
    PyObject *result = perform(call), *source = argument(call, 0, "source");
    if (!result || !source)
        return result;
    PyObject *file = argument(call, 1, "filename");
    bool is_text = PyUnicode_Check(source) || PyObject_CheckBuffer(source);
    if (PyCode_Check(result)) {
        const PyCodeObject *code = (const PyCodeObject *)result;
        report(code->co_filename, is_text ? LOAD_TEXT : LOAD_TREE, is_text ? source : NULL, code);
    } else if (is_text) {
        report(file, LOAD_PARSED, source, NULL);
    }
    return result;
}

PyObject *with_cached_module_reported(Call call)
{
    PyObject *result = perform(call), *code = first_argument(call);
    if (result && code && PyCode_Check(code)) {
        const PyCodeObject *module = (const PyCodeObject *)code;
        report(module->co_filename, LOAD_CACHED, NULL, module);
    }
    return result;
}
