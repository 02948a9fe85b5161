#include "heap_hooks.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>

#include "heap_countdown.h"
#include "heap_free_lists.h"
#include "heap_ledger.h"
#include "redirects.h"
#include "spool.h"

#define RARE __attribute__((noinline, cold))
#define FOR_ASSEMBLY __attribute__((used, visibility("hidden")))

/* Python's debugging allocator adds this much to a size at most. */
enum { MOST_PADDING = 32 };

static struct {
    _Atomic uintptr_t thread;
    size_t size, bytes;
    int64_t bytes_left;
    bool has_come;
} expected;

bool heap_hooks_expect(size_t size, size_t bytes)
{
    uintptr_t none = 0;
    if (!atomic_compare_exchange_strong(&expected.thread, &none, thread_pointer()))
        return false;
    expected.size = size, expected.bytes = bytes, expected.has_come = false;
    expected.bytes_left = LOAD(own_countdown()->bytes_left);
    STORE(own_countdown()->bytes_left, 0); /* which leads the next block to weigh_block */
    return true;
}

bool heap_hooks_stop_expecting(void)
{
    bool has_come = expected.has_come;
    STORE(own_countdown()->bytes_left, expected.bytes_left);
    atomic_store(&expected.thread, 0);
    return has_come;
}

/* ---- Blocks ---- */

static RARE void weigh_block(void *block, size_t size, bool is_new)
{
    size_t bytes = size >= SAMPLE_BYTES ? size : 0;
    if (LOAD(expected.thread) != thread_pointer()) {
        bytes = bytes ? bytes : countdown_restart(own_countdown());
    } else if (is_new && !expected.has_come && size - expected.size <= MOST_PADDING) {
        expected.has_come = true;
        bytes = expected.bytes;
    }
    if (bytes || block_may_be_at(block))
        ledger_set(block, bytes);
}

/* A sample that is still listed at this address was freed where we could not see it, or was just
 * taken by a hook further in. Replacing it keeps both from counting for too much. */
static inline bool needs_weighing(void *block, size_t size)
{
    return block && (size >= SAMPLE_BYTES || countdown_passes_mark(own_countdown(), size) ||
                     block_may_be_at(block));
}

static inline void *noted(void *block, size_t size, bool is_new)
{
    if (needs_weighing(block, size))
        weigh_block(block, size, is_new);
    return block;
}

/* The size comes first or second. What else there is passes through in its register. */
typedef void *Allocator(size_t, size_t, size_t);
typedef void Releaser(void *, size_t, size_t);

#define ALLOCATORS(X)                                                    \
    X(malloc, OF_THE_SYSTEM, first)                                      \
    X(calloc, OF_THE_SYSTEM, first * second)                             \
    X(aligned_alloc, OF_THE_SYSTEM, second)                              \
    X(memalign, OF_THE_SYSTEM, second)                                   \
    X(valloc, OF_THE_SYSTEM, first)                                      \
    /* operator new, which in libstdc++ calls malloc */                  \
    X(_Znwm, OF_THE_ALLOCATOR, first)                                    \
    X(_Znam, OF_THE_ALLOCATOR, first)                                    \
    X(_ZnwmRKSt9nothrow_t, OF_THE_ALLOCATOR, first)                      \
    X(_ZnamRKSt9nothrow_t, OF_THE_ALLOCATOR, first)                      \
    X(_ZnwmSt11align_val_t, OF_THE_ALLOCATOR, first)                     \
    X(_ZnamSt11align_val_t, OF_THE_ALLOCATOR, first)                     \
    X(_ZnwmSt11align_val_tRKSt9nothrow_t, OF_THE_ALLOCATOR, first)       \
    X(_ZnamSt11align_val_tRKSt9nothrow_t, OF_THE_ALLOCATOR, first)       \
    /* c10::alloc_cpu: some builds of PyTorch have a mimalloc inside */  \
    X(_ZN3c109alloc_cpuEm, OF_A_LIBRARY, first)

#define RELEASERS(X)                                         \
    X(free, OF_THE_SYSTEM)                                   \
    X(free_sized, OF_THE_ALLOCATOR)                          \
    X(free_aligned_sized, OF_THE_ALLOCATOR)                  \
    X(sdallocx, OF_THE_ALLOCATOR)                            \
    X(_ZdlPv, OF_THE_ALLOCATOR)                              \
    X(_ZdaPv, OF_THE_ALLOCATOR)                              \
    X(_ZdlPvm, OF_THE_ALLOCATOR)                             \
    X(_ZdaPvm, OF_THE_ALLOCATOR)                             \
    X(_ZdlPvRKSt9nothrow_t, OF_THE_ALLOCATOR)                \
    X(_ZdaPvRKSt9nothrow_t, OF_THE_ALLOCATOR)                \
    X(_ZdlPvSt11align_val_t, OF_THE_ALLOCATOR)               \
    X(_ZdaPvSt11align_val_t, OF_THE_ALLOCATOR)               \
    X(_ZdlPvmSt11align_val_t, OF_THE_ALLOCATOR)              \
    X(_ZdaPvmSt11align_val_t, OF_THE_ALLOCATOR)              \
    X(_ZdlPvSt11align_val_tRKSt9nothrow_t, OF_THE_ALLOCATOR) \
    X(_ZdaPvSt11align_val_tRKSt9nothrow_t, OF_THE_ALLOCATOR) \
    X(_ZN3c108free_cpuEPv, OF_A_LIBRARY)

#define DEFINE_ALLOCATOR(name, provider, size)                          \
    static Allocator *real_##name;                                      \
    static void *hook_##name(size_t first, size_t second, size_t third) \
    {                                                                   \
        return noted(real_##name(first, second, third), size, true);    \
    }
ALLOCATORS(DEFINE_ALLOCATOR)

static RARE void release_sample(void *block, size_t second, size_t third, Releaser *release)
{
    ledger_set(block, 0);
    release(block, second, third);
}

#define DEFINE_RELEASER(name, provider)                               \
    static Releaser *real_##name;                                     \
    static void hook_##name(void *block, size_t second, size_t third) \
    {                                                                 \
        if (block_may_be_at(block))                                   \
            release_sample(block, second, third, real_##name);        \
        else                                                          \
            real_##name(block, second, third);                        \
    }
RELEASERS(DEFINE_RELEASER)

static int (*real_posix_memalign)(void **, size_t, size_t);

static int hook_posix_memalign(void **block, size_t alignment, size_t size)
{
    int error = real_posix_memalign(block, alignment, size);
    if (!error)
        noted(*block, size, true);
    return error;
}

/* A block that grows in small steps, as in `text += word`, would be sampled at every other one.
 * So while it stays in place, it is weighed anew only once it has grown by a fraction. */
enum { LEAST_CREEPING_SIZE = 4096, CREEP_FRACTION = 32, CREEPER_BITS = 6 };
static struct Creeper {
    _Alignas(64) _Atomic(void *) block;
    _Atomic size_t size, limit;
} creepers[1 << CREEPER_BITS];

static inline bool has_only_crept(void *block, size_t size)
{
    struct Creeper *creeper = &creepers[spread((uintptr_t)block, CREEPER_BITS)];
    bool has_crept =
        LOAD(creeper->block) == block && size > LOAD(creeper->size) && size < LOAD(creeper->limit);
    STORE(creeper->size, size);
    if (!has_crept) {
        STORE(creeper->block, block);
        STORE(creeper->limit, size + size / CREEP_FRACTION);
    }
    return has_crept;
}

void *heap_hooks_note_new(void *block, size_t size) { return noted(block, size, true); }

void *heap_hooks_note_object(void *block, size_t size)
{
    if (needs_weighing(block, size)) {
        weigh_block(block, size, true);
        free_lists_review();
    }
    return block;
}

static __attribute__((noinline)) void *weigh_resized(void *block, size_t size, void *old,
                                                     uint64_t last_serial)
{
    if (!block && size > 0)
        return NULL;
    if (block != old && block_may_be_at(old))
        ledger_drop_older(old, last_serial);
    return noted(block, size, false);
}

static inline void *noted_resized(void *block, size_t size, void *old, uint64_t last_serial)
{
    bool has_crept = block == old && size >= LEAST_CREEPING_SIZE && has_only_crept(block, size);
    return has_crept ? block : weigh_resized(block, size, old, last_serial);
}

void *heap_hooks_note_resized(void *block, size_t size, void *old, uint64_t last_serial)
{
    return noted_resized(block, size, old, last_serial);
}

static void *(*real_realloc)(void *, size_t);

static void *hook_realloc(void *old, size_t size)
{
    uint64_t last_serial = LOAD(last_block_serial);
    return noted_resized(real_realloc(old, size), size, old, last_serial);
}

/* ---- Mappings ---- */

static void *(*real_mmap)(void *, size_t, int, int, int, off_t);
static int (*real_munmap)(void *, size_t);
static void *(*real_mremap)(void *, size_t, size_t, int, ...);

/* Stacks and reservations are mostly never touched. */
static bool is_memory_in_use(int protection, int flags)
{
    return flags & MAP_ANONYMOUS && protection & PROT_WRITE &&
           !(flags & (MAP_STACK | MAP_GROWSDOWN | MAP_NORESERVE)) &&
           LOAD(own_countdown()->exempt_thread) != thread_pointer();
}

static void *hook_mmap(void *hint, size_t size, int protection, int flags, int file, off_t offset)
{
    void *address = real_mmap(hint, size, protection, flags, file, offset);
    if (address != MAP_FAILED && is_memory_in_use(protection, flags))
        ledger_map(address, size);
    else if (address != MAP_FAILED)
        ledger_unmap(address, size); /* MAP_FIXED replaces what was there */
    return address;
}

static bool starts_a_page(const void *address)
{
    return (uintptr_t)address % (uintptr_t)getpagesize() == 0;
}

static int hook_munmap(void *address, size_t size)
{
    if (starts_a_page(address)) /* beforehand, since another thread may be given the range */
        ledger_unmap(address, size);
    return real_munmap(address, size);
}

static void *hook_mremap(void *old, size_t old_size, size_t size, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    void *wanted = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    bool was_counted = starts_a_page(old) && ledger_unmap(old, old_size);
    void *address = real_mremap(old, old_size, size, flags, wanted);
    if (was_counted && address == MAP_FAILED)
        ledger_map(old, old_size);
    else if (was_counted)
        ledger_map(address, size);
    else if (address != MAP_FAILED)
        ledger_unmap(address, size);
    return address;
}

/* ---- Libraries that are loaded later ----
 * dlopen searches by who calls it, so it is left alone. A new library is of no use until a symbol
 * has been looked up in it, and that is when it gets its hooks. */

FOR_ASSEMBLY void *(*real_dlsym)(void *, const char *);

/* Others may want the real address in order to patch the code there. */
static bool calls_for_python(const void *caller)
{
    Dl_info place;
    if (!dladdr(caller, &place) || !place.dli_fname)
        return false;
    const char *slash = strrchr(place.dli_fname, '/'), *name = slash ? slash + 1 : place.dli_fname;
    /* At the start only, since the name of every extension has "python" in it. */
    static const char *const starts[] = {"_ctypes.", "_cffi_backend.", "python", "libpython"};
    for (size_t i = 0; i < sizeof starts / sizeof *starts; i++)
        if (strncmp(name, starts[i], strlen(starts[i])) == 0)
            return true;
    return false;
}

FOR_ASSEMBLY void *look_up_in_library(void *library, const char *name)
{
    redirects_follow();
    void *symbol = real_dlsym(library, name), *hook = redirect_of(symbol);
    return hook && calls_for_python(__builtin_return_address(0)) ? hook : symbol;
}

/* For RTLD_DEFAULT (0) and RTLD_NEXT (-1) dlsym goes by its return address, which C cannot be
 * trusted to leave in place. */
FOR_ASSEMBLY void hook_dlsym(void);
__asm__(".pushsection .text\n"
        ".balign 16\n"
        ".globl hook_dlsym\n"
        ".hidden hook_dlsym\n"
        ".type hook_dlsym, %function\n"
        "hook_dlsym:\n"
#ifdef __x86_64__
        "    endbr64\n"
        "    lea 1(%rdi), %rax\n"
        "    cmp $1, %rax\n"
        "    ja look_up_in_library\n"
        "    jmp *real_dlsym(%rip)\n"
#else
        "    hint 34\n" /* bti c */
        "    add x16, x0, 1\n"
        "    cmp x16, 1\n"
        "    b.hi look_up_in_library\n"
        "    adrp x16, real_dlsym\n"
        "    ldr x16, [x16, :lo12:real_dlsym]\n"
        "    br x16\n"
#endif
        ".size hook_dlsym, . - hook_dlsym\n"
        ".popsection\n");

#define REDIRECT(name, provider, ...) {#name, provider, hook_##name, (void **)&real_##name},

static const Redirect redirects[] = {
    ALLOCATORS(REDIRECT)
    RELEASERS(REDIRECT)
    REDIRECT(posix_memalign, OF_THE_SYSTEM)
    REDIRECT(realloc, OF_THE_SYSTEM)
    REDIRECT(mmap, OF_THE_SYSTEM)
    {"mmap64", OF_THE_SYSTEM, hook_mmap, (void **)&real_mmap},
    REDIRECT(munmap, OF_THE_SYSTEM)
    REDIRECT(mremap, OF_THE_SYSTEM)
    REDIRECT(dlsym, OF_THE_SYSTEM)
};
_Static_assert(sizeof redirects / sizeof *redirects <= MAX_REDIRECTS, "too many redirects");

bool heap_hooks_install(void)
{
    bool is_prepared = redirects_prepare(redirects, sizeof redirects / sizeof *redirects);
    bool has_allocator = is_prepared && real_malloc && real_realloc && real_free;
    if (!is_prepared || (has_allocator && !redirects_install()))
        spool_note_trouble(TROUBLE_LOADER_LOCK);
    return has_allocator;
}
