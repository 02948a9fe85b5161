/* To count the pools' arenas would blame whichever line happens to need the next one. So objects
 * are counted, and for one that is sampled we ask for more than a pool can hold. Python then gets
 * it from malloc and gives it back to free, which are hooked. Its own free needs no hook at all. */
#include "heap_python.h"

#include "heap_countdown.h"
#include "heap_hooks.h"

enum { SIZE_STEP = 8, LARGEST_PROBE = 1024 };

typedef struct {
    PyMemAllocatorDomain name;
    PyMemAllocatorEx real;
    bool is_hooked;
} Domain;

static Domain buffers = {.name = PYMEM_DOMAIN_MEM}, objects = {.name = PYMEM_DOMAIN_OBJ};
static PyObjectArenaAllocator real_arenas;
static size_t largest_pooled;
static Countdown countdown;

/* ---- Objects ---- */

static inline bool is_sampled(size_t size)
{
    return size <= largest_pooled && countdown_passes_mark(&countdown, size);
}

/* Does as realloc if there is an `old` block. One that came from malloc stays there, and is
 * counted there, so it is not the block that is expected. */
static __attribute__((noinline, cold)) void *allocate_sample(const Domain *domain, void *context,
                                                             void *old, size_t size)
{
    size_t unpooled = largest_pooled + 1;
    bool is_expected = heap_hooks_expect(unpooled, countdown_restart(&countdown));
    size = is_expected ? unpooled : size;
    void *block = old ? domain->real.realloc(context, old, size)
                      : domain->real.calloc(context, 1, size);
    if (is_expected)
        heap_hooks_stop_expecting();
    return block;
}

#define DEFINE_HOOKS(domain)                                                     \
    static void *malloc_##domain(void *context, size_t size)                     \
    {                                                                            \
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
DEFINE_HOOKS(buffers)
DEFINE_HOOKS(objects)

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
    PyMemAllocatorEx of_buffers, of_objects;
    PyMem_GetAllocator(PYMEM_DOMAIN_MEM, &of_buffers);
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &of_objects);
    bool is_tracing = PyTraceMalloc_Untrack(UINT_MAX, 0) != -2;
    uintptr_t distance = (uintptr_t)of_objects.ctx - (uintptr_t)of_buffers.ctx;
    if (!is_tracing || distance != 2 * sizeof of_buffers)
        return NULL;
    return domain == &buffers ? of_buffers.ctx : of_objects.ctx;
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

/* PYTHONMALLOC decides. 0 if everything goes to malloc, or nothing does. */
static size_t find_largest_pooled(PyMemAllocatorEx allocator)
{
    for (size_t size = 1; size < LARGEST_PROBE && heap_hooks_expect(size, 0); size += SIZE_STEP) {
        void *block = allocator.malloc(allocator.ctx, size);
        bool is_from_malloc = heap_hooks_stop_expecting();
        allocator.free(allocator.ctx, block);
        if (is_from_malloc)
            return size - 1;
    }
    return 0;
}

static void hook(Domain *domain, PyMemAllocatorEx hooks)
{
    if (domain->is_hooked)
        return;
    domain->real = allocator_of(domain);
    hooks.ctx = domain->real.ctx;
    hooks.free = domain->real.free;
    set_allocator(domain, hooks);
    domain->is_hooked = true;
}

/* Beneath someone else's hook ours has to stay. It only passes calls on then. */
static void unhook(Domain *domain, void *(*hooked_malloc)(void *, size_t))
{
    if (allocator_of(domain).malloc != hooked_malloc)
        return;
    set_allocator(domain, domain->real);
    domain->is_hooked = false;
}

void heap_python_install(void)
{
    countdown_init(&countdown);
    largest_pooled = find_largest_pooled(allocator_of(&objects));
    if (!largest_pooled)
        return;
    hook(&buffers, (PyMemAllocatorEx){NULL, malloc_buffers, calloc_buffers, realloc_buffers, NULL});
    hook(&objects, (PyMemAllocatorEx){NULL, malloc_objects, calloc_objects, realloc_objects, NULL});
    if (!real_arenas.alloc) {
        PyObject_GetArenaAllocator(&real_arenas);
        PyObjectArenaAllocator hooks = {real_arenas.ctx, allocate_arena, real_arenas.free};
        PyObject_SetArenaAllocator(&hooks);
    }
}

void heap_python_remove(void)
{
    largest_pooled = 0;
    unhook(&buffers, malloc_buffers);
    unhook(&objects, malloc_objects);
    PyObjectArenaAllocator arenas;
    PyObject_GetArenaAllocator(&arenas);
    if (arenas.alloc == allocate_arena) {
        PyObject_SetArenaAllocator(&real_arenas);
        real_arenas.alloc = NULL;
    }
}
