/* Native code for test_allocations.py, which calls it through ctypes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void *by_malloc(size_t size) { return malloc(size); }
void *by_calloc(size_t size) { return calloc(size / 8, 8); }
void *by_realloc(size_t size) { return realloc(realloc(malloc(10), size / 2), size); }
void *by_aligned_alloc(size_t size) { return aligned_alloc(64, size); }
void *by_memalign(size_t size) { return memalign(64, size); }
void *by_valloc(size_t size) { return valloc(size); }

void *by_posix_memalign(size_t size)
{
    void *block;
    return posix_memalign(&block, 64, size) == 0 ? block : NULL;
}

void *(*allocator_in_a_table)(size_t) = malloc;
void *by_pointer(size_t size) { return allocator_in_a_table(size); }

void by_strdup(size_t size)
{
    for (char *volatile copy; size >= 32; size -= 32)
        copy = strdup("thirty-one letters and one zero"), (void)copy;
}

static char *map(void *address, size_t size, int protection, int flags)
{
    return mmap(address, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

void *by_mmap(size_t size) { return map(NULL, size, PROT_READ | PROT_WRITE, 0); }
void *by_mremap(size_t size) { return mremap(by_mmap(size / 4), size / 4, size, MREMAP_MAYMOVE); }

/* Gives back the head, the middle and the tail of a larger mapping. */
void by_trimming(size_t size)
{
    size_t part = size / 2;
    char *start = by_mmap(5 * part);
    munmap(start, part);
    map(start + 2 * part, part, PROT_NONE, MAP_FIXED);
    munmap(start + 4 * part, part);
}

static void *allocate_in_thread(void *size) { return malloc((size_t)size); }

void by_native_thread(size_t size)
{
    pthread_t thread;
    pthread_create(&thread, NULL, allocate_in_thread, (void *)size);
    pthread_join(thread, NULL);
}

/* The plugin is found through this library's own RUNPATH. */
void *by_plugin(size_t size)
{
    void *(*allocate)(size_t) = dlsym(dlopen("libplugin.so", RTLD_LAZY), "by_malloc");
    return allocate(size);
}

void only_reserve(size_t size)
{
    map(NULL, size, PROT_NONE, 0);
    map(NULL, size, PROT_READ | PROT_WRITE, MAP_NORESERVE);
    map(NULL, size, PROT_READ | PROT_WRITE, MAP_STACK);
}

void allocate_and_free(size_t size)
{
    free(by_malloc(size));
    free(by_realloc(size));
    free(by_posix_memalign(size));
    munmap(by_mremap(size), size);
}

/* Through a pointer that no hook can be put in. */
void free_behind_our_back(size_t size)
{
    void (*real_free)(void *) = dlsym(RTLD_DEFAULT, "free");
    for (size_t done = 0; done < 20 * size; done += 1000)
        real_free(malloc(1000));
}

/* PyTorch's allocator, as in the builds that carve tensors out of a reserved arena. */
void *_ZN3c109alloc_cpuEm(size_t size)
{
    return map(NULL, size, PROT_READ | PROT_WRITE, MAP_NORESERVE);
}

void *by_private_allocator(size_t size) { return _ZN3c109alloc_cpuEm(size); }

/* Only a search from this library finds its own symbols, since it is loaded as RTLD_LOCAL. */
int next_symbol_is_found_from_here(void)
{
    return dlsym(RTLD_NEXT, "by_malloc") == NULL && dlsym(RTLD_DEFAULT, "by_malloc") != NULL;
}

int is_given_the_real_malloc(void)
{
    return dlsym(dlopen("libc.so.6", RTLD_NOW), "malloc") == dlsym(RTLD_DEFAULT, "malloc");
}

int keeps_errno_and_fails_properly(void)
{
    volatile size_t too_much = (size_t)1 << 60;
    void *block = malloc(1 << 20);
    errno = 0;
    if (malloc(too_much) || errno != ENOMEM || realloc(block, too_much) || errno != ENOMEM)
        return 0;
    errno = EDOM;
    free(block);
    munmap(by_mmap(1 << 20), 1 << 20);
    return errno == EDOM;
}

static void map_in_handler(int number)
{
    (void)number;
    munmap(by_mmap(4096), 4096);
}

static void *churn(void *rounds)
{
    for (size_t round = 0; round < (size_t)rounds; round++) {
        allocate_and_free(round % 2 ? 600 << 10 : 40 << 10);
        if (round % 16 == 0)
            kill(getpid(), SIGUSR1);
    }
    return NULL;
}

/* Threads with the smallest stacks, whose signal handlers map memory too. */
void churn_in_threads(size_t rounds)
{
    pthread_t threads[4];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN + 16384);
    signal(SIGUSR1, map_in_handler);
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], &attributes, churn, (void *)rounds);
    churn((void *)rounds);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

void look_up_symbols_for_ever(void)
{
    for (void *library = dlopen("libm.so.6", RTLD_NOW);;)
        dlsym(library, "cos");
}
