/* Libraries for test_memory_loader.py. Each is this file, compiled with one of the macros. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#ifdef PLUGIN
void *allocate(size_t size) { return malloc(size); }
const char *who(void) { return "plugin"; }
#endif

/* It has an `mremap` of its own, which its user reaches by RTLD_DEEPBIND or by its version. */
#ifdef RIVAL
void *mremap(void *old, size_t old_size, size_t size, int flags, ...) { return "rival"; }
#endif

#ifdef RIVALS_USER
const char *who(void)
{
    void *answer = mremap(NULL, 0, 0, 0);
    return answer == MAP_FAILED ? "libc" : answer;
}
#endif

/* PyTorch's allocator by name, and a library that has another function at the same offset. */
#ifdef TENSORS
void *_ZN3c109alloc_cpuEm(size_t size) { return (void *)size; }
#endif

#ifdef NO_TENSORS
void *_ZN3c109unrelatedEm(size_t size) { return (void *)size; }
#endif

/* Whoever resolves its allocator writes to a pipe, and is then held up as if it had no core. */
#ifdef SLOW
static void *allocate(size_t size) { return NULL; }

static void *resolve_slowly(void)
{
    write(atoi(getenv("PIPE")), "x", 1);
    sleep(4);
    return allocate;
}

void *_ZN3c109alloc_cpuEm(size_t size) __attribute__((ifunc("resolve_slowly")));
#endif

/* The CUDA driver exports few functions, and hands out the rest through one of them. */
#ifdef DRIVER
static int allocate_on_host(void **block, size_t size) { return !(*block = malloc(size)); }

int cuGetProcAddress(const char *name, void **function, int version, unsigned long flags)
{
    *function = strcmp(name, "cuMemAllocHost") == 0 ? allocate_on_host : NULL;
    return *function ? 0 : 500;
}
#endif

/* To be preloaded, as by tools that limit a container's share of a GPU. */
#ifdef INTERPOSER
static const char *interposed(void) { return "interposer"; }

void *dlsym(void *library, const char *name)
{
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return strcmp(name, "who") == 0 ? interposed : next(library, name);
}
#endif

#ifdef HOST
typedef const char *Who(void);
typedef void *Allocate(size_t);

const char *who(void) { return "host"; }

static const char *ask(void *library)
{
    Who *function = dlsym(library, "who");
    return function ? function() : "nobody";
}

/* A bare name is found through this library's own RUNPATH. */
const char *ask_library(const char *name, int flags)
{
    void *library = dlopen(name, flags);
    return library ? ask(library) : dlerror();
}

const char *ask_default(void) { return ask(RTLD_DEFAULT); }
const char *ask_next(void) { return ask(RTLD_NEXT); } /* its own dependency has one */

const char *ask_namespace(void)
{
    void *library = dlmopen(LM_ID_NEWLM, "libplugin.so", RTLD_LAZY);
    void (*its_free)(void *) = dlsym(library, "free");
    its_free(((Allocate *)dlsym(library, "allocate"))(1 << 20));
    return its_free == free ? "one libc" : ask(library);
}

const char *describe_errors(void)
{
    static char text[1024];
    void *library = dlopen("libplugin.so", RTLD_NOW);
    errno = EDOM;
    dlsym(library, "absent");
    int kept_errno = errno;
    free(malloc(1 << 20));
    int length = snprintf(text, sizeof text, "%d %s", kept_errno, dlerror());
    dlsym(library, "absent");
    dlsym(library, "who");
    snprintf(text + length, sizeof text - length, ", then %s", dlerror() ? "an error" : "none");
    return text;
}

const char *describe_protection(const char *name)
{
    static char text[256];
    char line[1024];
    ask(dlopen(name, RTLD_NOW));
    FILE *maps = fopen("/proc/self/maps", "r");
    for (text[0] = '\0'; fgets(line, sizeof line, maps);)
        if (strstr(line, name))
            strncat(text, strchr(line, ' '), 5);
    fclose(maps);
    return text;
}

void allocate_and_unload(size_t size)
{
    void *library = dlopen("libplugin.so", RTLD_NOW);
    ((Allocate *)dlsym(library, "allocate"))(size);
    dlclose(library);
}

void allocate_through_driver(size_t size)
{
    int (*find)(const char *, void *, int, unsigned long), (*allocate)(void **, size_t);
    find = dlsym(dlopen("libdriver.so", RTLD_NOW), "cuGetProcAddress");
    find("cuMemAllocHost", &allocate, 12000, 0);
    allocate(&(void *){NULL}, size);
}

static sigjmp_buf before_the_work;
static void jump_back(int number) { siglongjmp(before_the_work, 1); }

/* As cysignals interrupts a computation. The C library's mmap holds no lock. */
void jump_out_of_mapping(int times)
{
    char *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGALRM, jump_back);
    for (volatile int done = 0; done < times; done++) {
        if (sigsetjmp(before_the_work, 1))
            continue;
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200 + done}, NULL);
        for (;;)
            mmap(page, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
}

/* In rising order, each within one reservation, so that the kernel merges them. */
int map_pages(size_t count)
{
    size_t size = getpagesize();
    char *start = mmap(NULL, count * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (char *page = start; page < start + count * size; page += size)
        if (mmap(page, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page)
            return 0;
    return munmap(start, count * size) == 0;
}
#endif
