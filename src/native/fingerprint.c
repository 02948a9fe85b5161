#include "fingerprint.h"

#include "basics.h"

enum { MAX_TABLE_BYTES = 4096, MAX_ITEMS = 64, MAX_STRING_BYTES = 32, MAX_NESTING = 32 };

typedef struct {
    Window *window; /* NULL where the objects are sure to be alive */
    uint64_t hash;
    bool has_failed;
} Hasher;

static bool read_bytes(Hasher *hasher, void *into, const void *object, size_t offset, size_t size)
{
    const void *from = (const void *)((uintptr_t)object + offset);
    if (hasher->window && !hasher->has_failed)
        from = window_read(hasher->window, from, size);
    hasher->has_failed |= !from;
    if (!hasher->has_failed)
        memcpy(into, from, size);
    return !hasher->has_failed;
}

static void add_number(Hasher *hasher, uint64_t number)
{
    hasher->hash = hash_with(hasher->hash, number);
}

static void add_bytes(Hasher *hasher, const void *object, size_t offset, int64_t size)
{
    for (int64_t done = 0; done < size; done += 8) {
        uint64_t word = 0;
        if (!read_bytes(hasher, &word, object, offset + (size_t)done, (size_t)smaller(size - done, 8)))
            return;
        add_number(hasher, word);
    }
}

static void add_item(Hasher *hasher, const void *item)
{
    PyObject header;
    PyASCIIObject string;
    if (!read_bytes(hasher, &header, item, 0, sizeof header))
        return;
    if (header.ob_type == &PyFloat_Type) {
        add_bytes(hasher, item, offsetof(PyFloatObject, ob_fval), sizeof(double));
    } else if (header.ob_type == &PyLong_Type) {
        add_bytes(hasher, item, INTEGER_DIGITS_OFFSET, sizeof(digit));
    } else if (header.ob_type == &PyUnicode_Type &&
               read_bytes(hasher, &string, item, 0, sizeof string)) {
        add_number(hasher, (uint64_t)string.length);
        if (string.state.compact && string.state.ascii)
            add_bytes(hasher, item, sizeof string, smaller(string.length, MAX_STRING_BYTES));
    }
}

static int64_t add_length(Hasher *hasher, const void *object, const PyTypeObject *type)
{
    PyVarObject header;
    if (!read_bytes(hasher, &header, object, 0, sizeof header) || header.ob_base.ob_type != type)
        return 0;
    add_number(hasher, (uint64_t)header.ob_size);
    return header.ob_size;
}

static void add_tuple(Hasher *hasher, const void *tuple)
{
    int64_t count = smaller(add_length(hasher, tuple, &PyTuple_Type), MAX_ITEMS);
    const void *items[8]; /* several at once, since the window moves to each item's page */
    for (int64_t done = 0; done < count; done += 8) {
        size_t offset = offsetof(PyTupleObject, ob_item) + (size_t)done * sizeof *items;
        size_t batch = (size_t)smaller(count - done, 8);
        if (!read_bytes(hasher, items, tuple, offset, batch * sizeof *items))
            return;
        for (size_t i = 0; i < batch; i++)
            add_item(hasher, items[i]);
    }
}

static void add_code(Hasher *hasher, const PyCodeObject *code)
{
    add_number(hasher, (uint64_t)code->co_firstlineno);
    int64_t size = smaller(add_length(hasher, code->co_linetable, &PyBytes_Type), MAX_TABLE_BYTES);
    add_bytes(hasher, code->co_linetable, offsetof(PyBytesObject, ob_sval), size);
    add_tuple(hasher, code->co_names);
    add_tuple(hasher, code->co_consts);
}

static void add_nested(Hasher *hasher, const PyCodeObject *code, int depth_left)
{
    add_code(hasher, code);
    for (Py_ssize_t i = 0; depth_left > 0 && i < PyTuple_GET_SIZE(code->co_consts); i++) {
        PyObject *constant = PyTuple_GET_ITEM(code->co_consts, i);
        if (PyCode_Check(constant))
            add_nested(hasher, (const PyCodeObject *)constant, depth_left - 1);
    }
}

bool fingerprint_safely(const PyCodeObject *copy, Window *window, uint64_t *fingerprint)
{
    Hasher hasher = {.window = window};
    window_clear(window);
    add_code(&hasher, copy);
    *fingerprint = hasher.hash;
    return !hasher.has_failed;
}

uint64_t fingerprint_code(const PyCodeObject *code, bool with_nested)
{
    Hasher hasher = {.window = NULL};
    add_nested(&hasher, code, with_nested ? MAX_NESTING : 0);
    return hasher.hash;
}
