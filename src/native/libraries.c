#include "libraries.h"

#include "native_time.h"

#include "basics.h"
#include "pool_records.h"
#include "spool.h"
#include "task_files.h"

/* A library takes four mappings or more, and by default Linux allows a process 65,530. */
enum { MOST_LIBRARIES = 16384, LONGEST_PATH = 256, DEEPEST_CALL = 8192 };

/* Arm's pointer authentication keeps a signature in the upper bits of a return address. */
#define ADDRESS_BITS ((UINT64_C(1) << 48) - 1)

static Range libraries[MOST_LIBRARIES]; /* in the order of their addresses, and no runtimes */
static size_t library_count;
static long mapped_code_kib;

void libraries_forget(void)
{
    library_count = 0;
    mapped_code_kib = 0;
}

static bool is_runtime(Range code, const char *path)
{
    static const char *const prefixes[] = {"libstdc++", "libc++", "libgcc_s", "libffi", "_ctypes."};
    if (*path != '/')
        return true; /* the vDSO */
    const char *name = strrchr(path, '/') + 1;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return is_runtime_code(code.start + (code.end - code.start) / 2) ||
           range_holds(code, (uintptr_t)libraries_forget, 1);
}

/* A line is "START-END r-xp OFFSET DEVICE INODE PATH". */
static void note_mapping(char *line)
{
    Range code;
    code.start = strtoull(line, &line, 16);
    if (*line != '-')
        return;
    code.end = strtoull(line + 1, &line, 16);
    const char *path = strstr(line, "[vdso]") ? strchr(line, '[') : strchr(line, '/');
    if (!path || path - line < 4 || line[3] != 'x')
        return;
    struct {
        PoolFact fact;
        char path[LONGEST_PATH];
    } record = {.fact = {POOLS_LIBRARY, code.start, code.end, is_runtime(code, path), 0}};
    size_t length = strlen(path), kept = (size_t)smaller((int64_t)length, LONGEST_PATH);
    memcpy(record.path, path + length - kept, kept);
    uint64_t id = hash_with(hash_with(POOLS_LIBRARY, code.start), code.end);
    if (!spool_has_defined(id) &&
        !spool_define(id, RECORD_POOLS, &record, sizeof record.fact + (kept + 7) / 8 * 8))
        mapped_code_kib = 0; /* so that the next refresh tries again */
    if (record.fact.third)
        return;
    if (library_count < MOST_LIBRARIES)
        libraries[library_count++] = code;
    else
        spool_note_trouble(TROUBLE_MANY_LIBRARIES);
}

/* Not by dl_iterate_phdr: a child forked while we held the loader's lock would hang in dlopen. */
static void read_mappings(void)
{
    static char text[16384];
    long descriptor = syscall(SYS_openat, AT_FDCWD, "/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    library_count = 0;
    size_t held = 0;
    for (long size; (size = syscall(SYS_read, descriptor, text + held, sizeof text - held)) > 0;) {
        char *line = text, *end = text + held + size;
        for (char *stop; (stop = memchr(line, '\n', (size_t)(end - line))); line = stop + 1) {
            *stop = '\0';
            note_mapping(line);
        }
        held = (size_t)(end - line);
        memmove(text, line, held);
    }
    syscall(SYS_close, descriptor);
}

void libraries_refresh(void)
{
    static const char field[] = "\nVmLib:";
    char status[4096];
    read_proc_text("/proc/self/status", status, sizeof status);
    const char *found = strstr(status, field);
    long code_kib = found ? atol(found + strlen(field)) : 0;
    if (code_kib && code_kib == mapped_code_kib)
        return;
    mapped_code_kib = code_kib;
    read_mappings();
}

static void note_address(Libraries *found, uintptr_t address)
{
    if (!library_count || address < libraries[0].start)
        return;
    size_t low = 0;
    for (size_t high = library_count; high - low > 1;)
        *(address < libraries[(low + high) / 2].start ? &high : &low) = (low + high) / 2;
    if (address >= libraries[low].end || found->count == Py_ARRAY_LENGTH(found->starts))
        return;
    for (size_t i = 0; i < found->count; i++)
        if (found->starts[i] == libraries[low].start)
            return;
    found->starts[found->count++] = libraries[low].start;
}

static Window window;

static bool read_word(uintptr_t place, uintptr_t *word)
{
    const uintptr_t *copy = window_read(&window, (const void *)place, sizeof *word);
    *word = copy ? *copy & ADDRESS_BITS : 0;
    return copy != NULL;
}

void libraries_below(Libraries *found, uintptr_t top, size_t size)
{
    window_clear(&window);
    uintptr_t word;
    top -= top % sizeof word;
    for (size_t depth = sizeof word; depth <= size && read_word(top - depth, &word);
         depth += sizeof word)
        note_address(found, word);
}

void libraries_called_by_python(Libraries *found, uintptr_t stack_pointer)
{
    window_clear(&window);
    uintptr_t word;
    stack_pointer -= stack_pointer % sizeof word;
    for (size_t offset = 0; offset < DEEPEST_CALL && read_word(stack_pointer + offset, &word) &&
                            !is_in_eval_loop(word);
         offset += sizeof word)
        note_address(found, word);
}
