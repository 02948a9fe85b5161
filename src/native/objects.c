#include "objects.h"

#include "basics.h"
#include "safe_read.h"

enum { READ_AHEAD = 512, KEPT_PAGES = 128 };
enum { KNOWN_TYPES = 64, MOST_BASES = 16, MOST_DICT_ENTRIES = 4096 };

static struct {
    uintptr_t start, end;
    char bytes[READ_AHEAD];
} kept;

static Window pages[KEPT_PAGES];
static bool is_in_bulk;

typedef struct {
    const void *address;
    ObjectKind kind;
    Layout layout;
} KnownType;

static KnownType known_types[KNOWN_TYPES];

void peek_afresh(void) { kept.start = kept.end = 0; }

void peek_in_bulk(bool is_on)
{
    for (int i = 0; is_in_bulk && i < KEPT_PAGES; i++)
        if (pages[i].end) /* untouched ones cost no memory */
            window_clear(&pages[i]);
    is_in_bulk = is_on;
}

bool peek(void *into, const void *address, size_t size)
{
    uintptr_t start = (uintptr_t)address;
    if (start < WINDOW_PAGE || start + size < start)
        return false;
    if (is_in_bulk && size <= WINDOW_LONGEST_READ) {
        Window *page = &pages[hash_with(0, start / WINDOW_PAGE) % KEPT_PAGES];
        const void *bytes = window_read(page, address, size);
        return bytes && memcpy(into, bytes, size);
    }
    if (size > READ_AHEAD)
        return safe_read(into, address, size);
    if (start < kept.start || start + size > kept.end) {
        int64_t rest_of_page = WINDOW_PAGE - (int64_t)(start % WINDOW_PAGE);
        size_t length = (size_t)larger((int64_t)size, smaller(READ_AHEAD, rest_of_page));
        peek_afresh();
        if (!safe_read(kept.bytes, address, length))
            return false;
        kept.start = start;
        kept.end = start + length;
    }
    memcpy(into, kept.bytes + (start - kept.start), size);
    return true;
}

const void *peek_pointer(const void *address)
{
    const void *pointer;
    return peek(&pointer, address, sizeof pointer) ? pointer : NULL;
}

/* ---- Types ---- */

/* By name, since not every version exports these types. */
static ObjectKind kind_of_name(const char *address)
{
    static const struct {
        const char *name;
        ObjectKind kind;
    } kinds[] = {
        {"coroutine_wrapper", OBJECT_FORWARDER},
        {"async_generator_asend", OBJECT_FORWARDER},
        {"async_generator_athrow", OBJECT_FORWARDER},
        {"anext_awaitable", OBJECT_FORWARDER},
        {"_RunningLoopHolder", OBJECT_LOOP_HOLDER},
        {"_asyncio.Task", OBJECT_C_TASK},
    };
    char name[24] = {0};
    int64_t rest_of_page = WINDOW_PAGE - (int64_t)((uintptr_t)address % WINDOW_PAGE);
    if (!safe_read(name, address, sizeof name - 1))
        safe_read(name, address, (size_t)smaller(rest_of_page, sizeof name - 1));
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strcmp(name, kinds[i].name) == 0)
            return kinds[i].kind;
    return OBJECT_OTHER;
}

static KnownType read_type(const void *address)
{
    PyTypeObject type;
    if (!safe_read(&type, address, sizeof type) || !(type.tp_flags & Py_TPFLAGS_READY))
        return (KnownType){.address = address, .kind = OBJECT_GONE};
    Layout layout = {type.tp_flags, type.tp_dictoffset, type.tp_basicsize};
    KnownType known = {address, kind_of_name(type.tp_name), layout};
    if (!(type.tp_flags & Py_TPFLAGS_HEAPTYPE) || known.kind == OBJECT_C_TASK)
        return known;
    known.kind = OBJECT_INSTANCE;
    for (int i = 0; i < MOST_BASES && safe_read(&type, type.tp_base, sizeof type); i++)
        if (kind_of_name(type.tp_name) == OBJECT_C_TASK)
            known.kind = OBJECT_C_TASK;
    return known;
}

static const KnownType *known_type(const void *address)
{
    KnownType *known = &known_types[hash_with(0, (uintptr_t)address) % KNOWN_TYPES];
    if (known->address != address)
        *known = read_type(address);
    return known;
}

void objects_forget_types(void) { memset(known_types, 0, sizeof known_types); }

ObjectKind object_kind(const void *object)
{
    PyObject head;
    peek_afresh();
    if ((uintptr_t)object % sizeof(void *) != 0 || !peek(&head, object, sizeof head) ||
        !object_is_alive(&head))
        return OBJECT_GONE;
    if (head.ob_type == &PyCoro_Type || head.ob_type == &PyAsyncGen_Type)
        return OBJECT_COROUTINE;
    return head.ob_type == &PyGen_Type ? OBJECT_GENERATOR : known_type(head.ob_type)->kind;
}

/* ---- Dictionaries ---- */

/* `values` is NULL where the entries hold them. */
static const void *look_up(const DictKeys *keys, const char *values, const void *key)
{
    DictKeys copy;
    if (!peek(&copy, keys, offsetof(DictKeys, dk_indices)))
        return NULL;
    DictEntries entries = dict_entries(keys, &copy);
    for (ptrdiff_t i = 0; i < smaller(entries.count, MOST_DICT_ENTRIES); i++) {
        const void *pair[2];
        if (!peek(pair, entries.first + (size_t)(i + 1) * entries.size - sizeof pair, sizeof pair))
            break;
        if (pair[0] == key)
            return values ? peek_pointer(values + SPLIT_VALUES_OFFSET + sizeof key * (size_t)i)
                          : pair[1];
    }
    return NULL;
}

const void *dict_value(const void *dict, const void *key)
{
    PyDictObject copy;
    peek_afresh();
    if (!peek(&copy, dict, sizeof copy) || copy.ob_base.ob_type != &PyDict_Type)
        return NULL;
    return look_up((const DictKeys *)copy.ma_keys, (const char *)copy.ma_values, key);
}

static uintptr_t peek_word(const void *address) { return (uintptr_t)peek_pointer(address); }

const void *instance_attribute(const void *instance, const void *name)
{
    const char *type = peek_pointer((const char *)instance + offsetof(PyObject, ob_type));
    const KnownType *known = known_type(type);
    Attributes held = instance_attributes(instance, known->layout, peek_word);
    if (!held.values)
        return dict_value(held.dict, name);
    const DictKeys *keys = peek_pointer(type + offsetof(PyHeapTypeObject, ht_cached_keys));
    return look_up(keys, held.values, name);
}
