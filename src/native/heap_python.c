/* To count the pools' arenas would blame whichever line happens to need the next one. So objects
 * are counted, and for one that is sampled we ask for more than a pool can hold. Python then gets
 * it from malloc and gives it back to free, which are hooked. Its own free needs no hook at all.
 *
 * Without the GIL, Python gets every size from a mimalloc of its own, hooked as malloc is. */
#include "heap_python.h"

#include "heap_countdown.h"
#include "heap_free_lists.h"
#include "heap_hooks.h"
#include "heap_ledger.h"

enum { SIZE_STEP = 8, LARGEST_PROBE = 1024 };

typedef struct {
    PyMemAllocatorDomain name;
    PyMemAllocatorEx real;
    void *(*hooked_malloc)(void *, size_t); /* NULL while it is not hooked */
} Domain;

static Domain buffers = {.name = PYMEM_DOMAIN_MEM}, objects = {.name = PYMEM_DOMAIN_OBJ};
static Domain raw = {.name = PYMEM_DOMAIN_RAW};
static PyObjectArenaAllocator real_arenas;
static size_t largest_pooled;
static Countdown countdown;

/* ---- Objects ---- */

static inline bool is_sampled(size_t size)
{
    return size <= largest_pooled && countdown_passes_mark(&countdown, size);
}

static inline bool holds_objects(const Domain *domain) { return domain == &objects; }

/* Does as realloc if there is an `old` block. One that came from malloc stays there, and is
 * counted there, so it is not the block that is expected. */
static __attribute__((noinline, cold)) void *allocate_sample(const Domain *domain, void *context,
                                                             void *old, size_t size)
{
    /* An interpreter with a GIL of its own can get here as the hooks are being removed. */
    size_t unpooled = (size_t)larger((int64_t)largest_pooled, (int64_t)size) + 1;
    bool is_expected = heap_hooks_expect(unpooled, countdown_restart(&countdown));
    size = is_expected ? unpooled : size;
    void *block = old ? domain->real.realloc(context, old, size)
                      : domain->real.calloc(context, 1, size);
    if (is_expected)
        heap_hooks_stop_expecting();
    if (holds_objects(domain))
        free_lists_review();
    return block;
}

#define DEFINE_POOL_HOOKS(domain)                                                \
    static void *malloc_##domain(void *context, size_t size)                     \
    {                                                                            \
        if (!AT_LEAST_3(14) && holds_objects(&domain))                           \
            free_lists_keep_off();                                               \
        return is_sampled(size) ? allocate_sample(&domain, context, NULL, size)  \
                                : domain.real.malloc(context, size);             \
    }                                                                            \
    static void *calloc_##domain(void *context, size_t count, size_t each)       \
    {                                                                            \
        size_t size = count * each; /* Python has checked for overflow */        \
        return is_sampled(size) ? allocate_sample(&domain, context, NULL, size)  \
                                : domain.real.calloc(context, count, each);      \
    }                                                                            \
    static void *realloc_##domain(void *context, void *old, size_t size)         \
    {                                                                            \
        return is_sampled(size) ? allocate_sample(&domain, context, old, size)   \
                                : domain.real.realloc(context, old, size);       \
    }
DEFINE_POOL_HOOKS(buffers)
DEFINE_POOL_HOOKS(objects)
#define POOL_HOOKS(domain) \
    (PyMemAllocatorEx) { NULL, malloc_##domain, calloc_##domain, realloc_##domain, NULL }

#define DEFINE_WHOLE_HOOKS(domain, note)                                                    \
    static void *any_malloc_##domain(void *context, size_t size)                            \
    {                                                                                       \
        return note(domain.real.malloc(context, size), size);                               \
    }                                                                                       \
    static void *any_calloc_##domain(void *context, size_t count, size_t each)              \
    {                                                                                       \
        return heap_hooks_note_new(domain.real.calloc(context, count, each), count * each); \
    }                                                                                       \
    static void *any_realloc_##domain(void *context, void *old, size_t size)                \
    {                                                                                       \
        uint64_t last_serial = LOAD(last_block_serial);                                     \
        void *block = domain.real.realloc(context, old, size);                              \
        return heap_hooks_note_resized(block, size, old, last_serial);                      \
    }                                                                                       \
    static void any_free_##domain(void *context, void *block)                               \
    {                                                                                       \
        if (block_may_be_at(block))                                                         \
            ledger_set(block, 0);                                                           \
        domain.real.free(context, block);                                                   \
    }
DEFINE_WHOLE_HOOKS(buffers, heap_hooks_note_new)
DEFINE_WHOLE_HOOKS(objects, heap_hooks_note_object)
DEFINE_WHOLE_HOOKS(raw, heap_hooks_note_new)
#define WHOLE_HOOKS(domain)                                                                \
    (PyMemAllocatorEx) { NULL, any_malloc_##domain, any_calloc_##domain, any_realloc_##domain, \
                         any_free_##domain }

static void *allocate_arena(void *context, size_t size)
{
    STORE(own_countdown()->exempt_thread, thread_pointer());
    void *arena = real_arenas.alloc(context, size);
    STORE(own_countdown()->exempt_thread, 0);
    return arena;
}

/* ---- Coming and going ---- */

/* A running tracemalloc must go on seeing the true sizes, and puts back what it found when it
 * stops. So we go beneath it. Its contexts are the three allocators that it found, in a row. */
static PyMemAllocatorEx *beneath_tracemalloc(const Domain *domain)
{
    PyMemAllocatorEx of_buffers, of_objects, own;
    PyMem_GetAllocator(domain->name, &own);
    PyMem_GetAllocator(PYMEM_DOMAIN_MEM, &of_buffers);
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &of_objects);
    bool is_tracing = PyTraceMalloc_Untrack(UINT_MAX, 0) != -2;
    uintptr_t distance = (uintptr_t)of_objects.ctx - (uintptr_t)of_buffers.ctx;
    return is_tracing && distance == 2 * sizeof own ? own.ctx : NULL;
}

static PyMemAllocatorEx allocator_of(const Domain *domain)
{
    PyMemAllocatorEx allocator, *saved = beneath_tracemalloc(domain);
    PyMem_GetAllocator(domain->name, &allocator);
    return saved ? *saved : allocator;
}

static void set_allocator(const Domain *domain, PyMemAllocatorEx allocator)
{
    PyMemAllocatorEx *saved = beneath_tracemalloc(domain);
    if (saved)
        *saved = allocator;
    else
        PyMem_SetAllocator(domain->name, &allocator);
}

static bool goes_to_malloc(const Domain *domain, size_t size)
{
    PyMemAllocatorEx allocator = allocator_of(domain);
    if (!heap_hooks_expect(size, 0))
        return false;
    void *block = allocator.malloc(allocator.ctx, size);
    bool is_from_malloc = heap_hooks_stop_expecting();
    allocator.free(allocator.ctx, block);
    return is_from_malloc;
}

/* PYTHONMALLOC decides. 0 if everything goes to malloc, or nothing does. */
static size_t find_largest_pooled(void)
{
    for (size_t size = 1; size < LARGEST_PROBE; size += SIZE_STEP)
        if (goes_to_malloc(&objects, size))
            return size - 1;
    return 0;
}

static void hook(Domain *domain, PyMemAllocatorEx hooks)
{
    if (domain->hooked_malloc)
        return;
    domain->real = allocator_of(domain);
    hooks.ctx = domain->real.ctx;
    hooks.free = hooks.free ? hooks.free : domain->real.free;
    domain->hooked_malloc = hooks.malloc;
    set_allocator(domain, hooks);
}

/* Beneath someone else's hook ours has to stay. It only passes calls on then. */
static void unhook(Domain *domain)
{
    if (allocator_of(domain).malloc != domain->hooked_malloc)
        return;
    set_allocator(domain, domain->real);
    domain->hooked_malloc = NULL;
}

void heap_python_install(void)
{
    countdown_init(&countdown);
    free_lists_init();
    if (IS_FREE_THREADED) {
        hook(&buffers, WHOLE_HOOKS(buffers));
        hook(&objects, WHOLE_HOOKS(objects));
        if (!goes_to_malloc(&raw, 1))
            hook(&raw, WHOLE_HOOKS(raw));
    } else if ((largest_pooled = find_largest_pooled())) {
        hook(&buffers, POOL_HOOKS(buffers));
        hook(&objects, POOL_HOOKS(objects));
    } else {
        return;
    }
    if (!real_arenas.alloc) {
        PyObject_GetArenaAllocator(&real_arenas);
        PyObjectArenaAllocator hooks = {real_arenas.ctx, allocate_arena, real_arenas.free};
        PyObject_SetArenaAllocator(&hooks);
    }
}

void heap_python_remove(void)
{
    largest_pooled = 0;
    unhook(&buffers);
    unhook(&objects);
    unhook(&raw);
    PyObjectArenaAllocator arenas;
    PyObject_GetArenaAllocator(&arenas);
    if (arenas.alloc == allocate_arena) {
        PyObject_SetArenaAllocator(&real_arenas);
        real_arenas.alloc = NULL;
    }
}
