#include "sites.h"

#include "basics.h"
#include "code_lifetimes.h"
#include "cpython_opcodes.h"
#include "fingerprint.h"
#include "safe_read.h"
#include "spool.h"

enum { CACHED_SITES = 1 << 13, GENERATIONS = 1 << 13 };

/* `check` is the key XOR both values, so an entry torn by two writers matches no key. */
typedef struct {
    _Atomic uint64_t check, function, details;
} CachedSite;

static CachedSite cache[CACHED_SITES];

/* A freed code object's address is reused at once. The cache's keys include a count of the
 * deaths at that address, so a hit proves that the object is alive without reading it. */
static _Atomic uint32_t generations[GENERATIONS];

/* Entries made for a parent's spool are of no use to a forked child. */
static uint64_t spool_number;

static uint64_t command_hash;

/* Moves with any generation and with the spool, and so voids all recent sites at once. */
static _Atomic uint64_t epoch;

/* The launcher forgets a rare generated function after two eras, so each era defines its own. */
enum { FUNCTIONS_PER_ERA = 1024 };
static _Atomic uint64_t functions_defined;

static uint64_t function_era(void) { return LOAD(functions_defined) / FUNCTIONS_PER_ERA; }

static _Atomic uint32_t *generation_of(const void *code)
{
    return &generations[hash_with(0, (uintptr_t)code) % GENERATIONS];
}

static void forget_sites_in(const void *code)
{
    ADD(*generation_of(code), 1);
    atomic_fetch_add(&epoch, 1); /* last, so that no stale site is taken into the new epoch */
}

void sites_init(const char *command, size_t size)
{
    command_hash = hash_bytes(0, command, size);
    spool_number++;
    atomic_fetch_add(&epoch, 1);
    code_lifetimes_watch(forget_sites_in);
}

static bool cache_get(uint64_t key, Site *site)
{
    const CachedSite *entry = &cache[key % CACHED_SITES];
    uint64_t check = atomic_load_explicit(&entry->check, memory_order_acquire);
    uint64_t function = LOAD(entry->function), details = LOAD(entry->details);
    *site = (Site){function, (int32_t)(details >> 2), details & 2, details & 1};
    return (check ^ function ^ details) == key;
}

static void cache_put(uint64_t key, const Site *site)
{
    CachedSite *entry = &cache[key % CACHED_SITES];
    uint64_t details = (uint64_t)site->line << 2 | (uint64_t)site->has_started << 1 | site->is_call;
    STORE(entry->function, site->function);
    STORE(entry->details, details);
    atomic_store_explicit(&entry->check, key ^ site->function ^ details, memory_order_release);
}

static bool is_live_code(const PyCodeObject *copy)
{
    const PyObject *object = (const PyObject *)copy;
    return object->ob_type == &PyCode_Type && object_is_alive(object);
}

static bool copy_text(const PyObject *string, char *into, uint16_t *size, uint16_t *width)
{
    PyASCIIObject header;
    if (!safe_read(&header, string, sizeof header) || header.length < 0)
        return false;
    *width = header.state.kind;
    if (*width != 1 && *width != 2 && *width != 4)
        return false;
    const char *base = (const char *)string;
    const void *characters =
        base + (header.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject));
    if (!header.state.compact &&
        !safe_read(&characters, base + offsetof(PyUnicodeObject, data), sizeof characters))
        return false;
    *size = (uint16_t)(smaller(header.length, MAX_TEXT_BYTES / *width) * *width);
    return safe_read(into, characters, *size);
}

/* Such code has no text to be found, and a program can make any number of versions of it. So it
 * is told apart only by the command line, which may be its text. */
static bool is_from_a_string(const FunctionRecord *record)
{
    static const char name[] = "<string>";
    return record->file_bytes == sizeof name - 1 &&
           memcmp(record->text + record->name_bytes, name, sizeof name - 1) == 0;
}

/* The launcher keeps these for good. If they counted, a job that runs over 1,024 functions of
 * libraries would start one era after another. */
static bool is_installed(const FunctionRecord *record)
{
    const char *file = record->text + record->name_bytes;
    return memmem(file, record->file_bytes, "-packages/", strlen("-packages/")) ||
           memmem(file, record->file_bytes, "/lib/python3.", strlen("/lib/python3."));
}

static Lookup define_function(const PyCodeObject *copy, FunctionRecord *record, Window *window)
{
    if (!copy_text(code_name(copy), record->text, &record->name_bytes, &record->name_width) ||
        !copy_text(copy->co_filename, record->text + record->name_bytes, &record->file_bytes,
                   &record->file_width))
        return LOOKUP_UNREADABLE;

    record->fingerprint = command_hash;
    record->first_line = 0;
    if (!is_from_a_string(record)) {
        record->first_line = copy->co_firstlineno;
        if (!fingerprint_safely(copy, window, &record->fingerprint))
            return LOOKUP_UNREADABLE;
    }

    size_t text_size = (size_t)record->name_bytes + record->file_bytes;
    uint64_t id = hash_with(hash_with(record->fingerprint, record->name_bytes), record->file_bytes);
    id = hash_with(id, record->name_width * 8u + record->file_width);
    record->id = id = hash_bytes(id, record->text, text_size);
    size_t size = offsetof(FunctionRecord, text) + text_size;
    uint64_t key = hash_with(id, function_era());
    if (spool_has_defined(key))
        return LOOKUP_OK;
    if (!spool_define(key, RECORD_FUNCTION, record, size))
        return LOOKUP_RING_FULL;
    if (!is_installed(record) &&
        (atomic_fetch_add(&functions_defined, 1) + 1) % FUNCTIONS_PER_ERA == 0)
        atomic_fetch_add(&epoch, 1);
    return LOOKUP_OK;
}

/* `position` may be at the jump, at a prefix that widens its argument, or just before those. */
static ptrdiff_t find_loop_top(const char *instructions, ptrdiff_t position)
{
    enum { MOST_PREFIXES = 2, FURTHEST_JUMP = 6 };
    struct {
        uint8_t opcode, argument;
    } unit;
    ptrdiff_t argument = 0;
    for (ptrdiff_t at = larger(position - MOST_PREFIXES, 0); at <= position + FURTHEST_JUMP; at++) {
        if (!safe_read(&unit, instructions + 2 * at, sizeof unit))
            break;
        argument = argument << 8 | unit.argument;
        if (unspecialized(unit.opcode) == EXTENDED_ARG)
            continue;
        if (at >= position && !opcode_leads_to_jump(unit.opcode))
            return loop_jump_target(unit.opcode, at, argument);
        argument = 0;
    }
    return -1;
}

static bool find_line(LineTable *table, const char *instructions, ptrdiff_t position, int32_t *line)
{
    LineDecoder decoder;
    if (!line_table_decode(table, position, &decoder))
        return false;
    /* The jump that ends a loop often has no line, and the one before it may never run. Threads
     * hand over the GIL right there. */
    ptrdiff_t loop_top = decoder.has_no_line ? find_loop_top(instructions, position) : -1;
    if (loop_top >= 0 && !line_table_decode(table, loop_top, &decoder))
        return false;
    *line = (int32_t)larger(1, smaller(decoder.line, INT32_MAX)); /* a module starts on line 0 */
    return true;
}

/* A stale pointer can lead to a new code object that still has some of the last one's fields. */
static bool code_is_unchanged(const PyCodeObject *code, SiteScratch *scratch)
{
    const PyCodeObject *first = &scratch->code, *again = &scratch->code_again;
    return safe_read(&scratch->code_again, code, CODE_HEADER_SIZE) && is_live_code(again) &&
           memcmp((const PyObject *)first + 1, (const PyObject *)again + 1,
                  CODE_HEADER_SIZE - sizeof(PyObject)) == 0;
}

static Lookup read_site(const PyCodeObject *code, uint64_t identity, ptrdiff_t position,
                        SiteScratch *scratch, Site *site)
{
    const PyCodeObject *copy = &scratch->code;
    code_lifetimes_cover_subinterpreters();
    if (!safe_read(&scratch->code, code, CODE_HEADER_SIZE) || !is_live_code(copy) ||
        !code_contains(copy, position))
        return LOOKUP_UNREADABLE;
    *site = (Site){.has_started = code_has_started(copy, position)};
    if (!site->has_started)
        return code_is_unchanged(code, scratch) ? LOOKUP_OK : LOOKUP_UNREADABLE;

    uint8_t opcode;
    const char *instructions = code_instructions(code, copy);
    scratch->line_table.copy = copy;
    scratch->line_table.identity = identity;
    if (!safe_read(&opcode, instructions + 2 * position, 1) ||
        !find_line(&scratch->line_table, instructions, position, &site->line))
        return LOOKUP_UNREADABLE;
    site->is_call = opcode_is_call(opcode);

    /* The function has an entry of its own, so that its other sites need not name it again. */
    Site whole;
    Lookup result = LOOKUP_OK;
    if (!cache_get(identity, &whole)) {
        result = define_function(copy, &scratch->function, &scratch->window);
        whole = (Site){.function = scratch->function.id};
    }
    site->function = whole.function;
    if (!code_is_unchanged(code, scratch))
        return LOOKUP_UNREADABLE;
    if (result == LOOKUP_OK)
        cache_put(identity, &whole);
    return result;
}

/* The same place in the code object's own bytecode, which some thread has likely been seen at. */
static Lookup look_up_original(Frame frame, SiteScratch *scratch, Site *site)
{
    const PyCodeObject *copy = &scratch->code;
    uintptr_t start;
    if (!safe_read(&scratch->code, frame.code, CODE_HEADER_SIZE) ||
        !safe_read(&start, bytecode_copy_address(copy, frame.bytecode_copy), sizeof start))
        return LOOKUP_UNREADABLE;
    frame.position -= (ptrdiff_t)(start - (uintptr_t)code_instructions(frame.code, copy)) / 2;
    frame.bytecode_copy = 0;
    return site_lookup(frame, scratch, site);
}

static Lookup look_up_shared(Frame frame, SiteScratch *scratch, Site *site)
{
    bool is_in_copy = IS_FREE_THREADED && frame.bytecode_copy != 0;
    uint64_t era = (spool_number + function_era()) << 32 | LOAD(*generation_of(frame.code));
    uint64_t identity = hash_with((uintptr_t)frame.code, era);
    uint64_t key = hash_with(identity, (uint64_t)frame.position);
    if (is_in_copy)
        key = hash_with(key, (uint64_t)frame.bytecode_copy);
    if (cache_get(key, site))
        return LOOKUP_OK;

    Lookup result = is_in_copy ? look_up_original(frame, scratch, site)
                               : read_site(frame.code, identity, frame.position, scratch, site);
    if (result == LOOKUP_OK)
        cache_put(key, site);
    return result;
}

Lookup site_lookup(Frame frame, SiteScratch *scratch, Site *site)
{
    uint64_t place = hash_with((uintptr_t)frame.code, (uint64_t)frame.position);
    if (IS_FREE_THREADED)
        place = hash_with(place, (uint64_t)frame.bytecode_copy);
    uint64_t key = place + atomic_load(&epoch);
    RecentSite *recent = &scratch->recent[place % RECENT_SITES];
    if (recent->key == key) {
        *site = recent->site;
        return LOOKUP_OK;
    }
    Lookup result = look_up_shared(frame, scratch, site);
    if (result == LOOKUP_OK)
        *recent = (RecentSite){key, *site};
    return result;
}

bool site_calls_python(Frame frame)
{
    uint8_t opcode;
    const char *instruction = (const char *)frame.code + CODE_HEADER_SIZE + 2 * frame.position;
    return OPCODES_TELL_PYTHON_CALLS && safe_read(&opcode, instruction, 1) &&
           opcode_calls_python(opcode);
}

bool trace_has_code_at(const void *trace, uintptr_t pc)
{
    struct {
        uintptr_t size, start;
    } code;
    return trace && safe_read(&code, (const char *)trace + TRACE_CODE_OFFSET, sizeof code) &&
           pc - code.start < code.size;
}
