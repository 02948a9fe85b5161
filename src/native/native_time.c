#include "native_time.h"

#include <dlfcn.h>
#include <link.h>

#include "basics.h"

enum { MAX_RANGES = 16, CALL_SITES = 1 << 14, CREDIT_PER_SAMPLE = 10, MAX_CREDIT = 100 };

static Range eval_loop;

/* The interpreter and the system libraries that ordinary bytecode runs through. */
static Range runtime[MAX_RANGES];
static int runtime_count;

/* Setting up a call of a Python function looks just like running a built-in: a call opcode, and
 * the PC in the interpreter but outside its loop. So each sample inside a Python callee earns
 * its call site some credit, and doubtful samples there count as Python while that lasts. */
static _Atomic uint8_t python_call_credit[CALL_SITES];

static bool is_system_library(const char *path)
{
    static const char *const prefixes[] = {
        "libc.", "libc-", "libm.", "libm-", "libpthread", "ld-", "libjemalloc", "libtcmalloc",
    };
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

static int note_runtime_code(struct dl_phdr_info *image, size_t Py_UNUSED(size),
                             void *Py_UNUSED(data))
{
    for (int i = 0; i < image->dlpi_phnum && runtime_count < MAX_RANGES; i++) {
        const ElfW(Phdr) *segment = &image->dlpi_phdr[i];
        uintptr_t start = image->dlpi_addr + segment->p_vaddr;
        Range range = {start, start + segment->p_memsz};
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X &&
            (range_holds(range, eval_loop.start, 1) || is_system_library(image->dlpi_name)))
            runtime[runtime_count++] = range;
    }
    return 0;
}

void native_time_init(void)
{
    if (runtime_count > 0)
        return;
    eval_loop.start = eval_loop.end = (uintptr_t)_PyEval_EvalFrameDefault;
#ifdef __GLIBC__
    Dl_info place;
    void *symbol = NULL;
    if (dladdr1((void *)eval_loop.start, &place, &symbol, RTLD_DL_SYMENT) && symbol)
        eval_loop.end += ((const ElfW(Sym) *)symbol)->st_size;
#endif
    dl_iterate_phdr(note_runtime_code, NULL);
}

bool is_in_eval_loop(uintptr_t pc) { return range_holds(eval_loop, pc, 1); }

bool is_runtime_code(uintptr_t pc)
{
    for (int i = 0; i < runtime_count; i++)
        if (range_holds(runtime[i], pc, 1))
            return true;
    return false;
}

static _Atomic uint8_t *credit_at(const PyCodeObject *code, ptrdiff_t position)
{
    return &python_call_credit[hash_with((uintptr_t)code, (uint64_t)position) % CALL_SITES];
}

static void earn_credit(_Atomic uint8_t *credit)
{
    STORE(*credit, (uint8_t)smaller(LOAD(*credit) + CREDIT_PER_SAMPLE, MAX_CREDIT));
}

bool is_native_time(const Walk *walk, uintptr_t pc)
{
    Frame running = walk->innermost[0], caller = walk->innermost[1];
    if (caller.code) {
        earn_credit(credit_at(caller.code, caller.position));
        if (CALLER_POSITION_SKEW && !walk->sites[1].is_call)
            earn_credit(credit_at(caller.code, caller.position - CALLER_POSITION_SKEW));
    }
    if (!walk->holds_gil)
        return true;
    if (!is_runtime_code(pc))
        return !trace_has_code_at(walk->trace, pc);
    if (!walk->sites[0].is_call || is_in_eval_loop(pc) || site_calls_python(running))
        return false;

    _Atomic uint8_t *credit = credit_at(running.code, running.position);
    uint8_t left = LOAD(*credit);
    if (left > 0)
        STORE(*credit, left - 1);
    return left == 0;
}
