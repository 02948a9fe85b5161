/* What native libraries do with SIGURG, alternate stacks and fibers. */
#define _GNU_SOURCE
#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

static double cpu_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

void burn(int milliseconds)
{
    for (double end = cpu_ms() + milliseconds; cpu_ms() < end;)
        for (volatile int i = 0; i < 100000; i++) {
        }
}

/* ---- A handler for SIGURG ---- */

enum { CHAINS = 1, CHAINS_THE_NUMBER_ALONE = 2, UNLESS_INSTALLED = 4, UNSEEN = 8 };

volatile int raised, strays, mask_was_right = 1;
static struct sigaction previous;
static int style;

static void on_urgent(int number, siginfo_t *info, void *context)
{
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    if (info->si_code != SI_TKILL) {
        strays++;
    } else {
        raised++;
        mask_was_right &= sigismember(&mask, SIGURG) && sigismember(&mask, SIGUSR1) &&
                          !sigismember(&mask, SIGUSR2);
    }
    if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN)
        return;
    if (style & CHAINS)
        previous.sa_sigaction(number, info, context);
    if (style & CHAINS_THE_NUMBER_ALONE)
        previous.sa_sigaction(number, (siginfo_t *)8, NULL);
}

/* dlsym stands for any way that the sampler does not hear of. */
static void exchange(const struct sigaction *action, struct sigaction *old)
{
    __typeof__(sigaction) *call = style & UNSEEN ? dlsym(RTLD_DEFAULT, "sigaction") : sigaction;
    call(SIGURG, action, old);
}

void install(int new_style, int flags)
{
    style = new_style;
    struct sigaction action = {.sa_sigaction = on_urgent, .sa_flags = SA_SIGINFO | flags}, found;
    sigaddset(&action.sa_mask, SIGUSR1);
    exchange(NULL, &found);
    if (!(style & UNLESS_INSTALLED) || found.sa_sigaction != on_urgent)
        exchange(&action, &previous);
}

void restore(void) { exchange(&previous, NULL); }

/* A change of mask has the kernel look at the process's queue, as a handler's return does. */
void take_signal_for_process(int number)
{
    sigset_t other, before;
    sigemptyset(&other);
    sigaddset(&other, SIGUSR2);
    pthread_sigmask(SIG_BLOCK, &other, &before);
    kill(getpid(), number);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* It starts the whole sleep again each time. */
int interruptions_of_a_sleep(int milliseconds)
{
    int count = 0;
    while (usleep(milliseconds * 1000) != 0 && count < 10)
        count++;
    return count;
}

int interruptions_after_a_signal(int number)
{
    raise(number);
    burn(300);
    return interruptions_of_a_sleep(300);
}

/* ---- Alternate stacks ---- */

static char *guarded(size_t size)
{
    size_t page = (size_t)getpagesize();
    char *memory =
        mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, page, PROT_NONE);
    return memory + page;
}

static stack_t installed;

/* 0, or why the kernel refuses. */
int use_signal_stack(size_t size, int is_unseen)
{
    installed = (stack_t){.ss_sp = guarded(size), .ss_size = size};
    long failed =
        is_unseen ? syscall(SYS_sigaltstack, &installed, NULL) : sigaltstack(&installed, NULL);
    return failed ? errno : 0;
}

static int handler_ms, handler_bytes, ran_on_its_stack;

static void on_user_signal(int number)
{
    volatile char *filler = alloca(handler_bytes);
    filler[0] = filler[handler_bytes - 1] = (char)number;
    burn(handler_ms);
    ran_on_its_stack = (size_t)((char *)filler - (char *)installed.ss_sp) < installed.ss_size;
}

int burn_in_handler(int bytes, int milliseconds)
{
    handler_bytes = bytes;
    handler_ms = milliseconds;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_user_signal, .sa_flags = SA_ONSTACK},
              NULL);
    raise(SIGUSR1);
    return ran_on_its_stack;
}

static void *call_with_stack(void *function)
{
    use_signal_stack(2048, 0);
    ((void (*)(void))function)();
    return NULL;
}

void call_on_helper_with_tiny_stack(void *function)
{
    pthread_t helper;
    pthread_create(&helper, NULL, call_with_stack, function);
    pthread_join(helper, NULL);
}

static void change_stack(int number) { use_signal_stack(8192, 0); }

/* The sampler calls timer_settime with its lock held. When preloaded, a handler interrupts it. */
volatile int interrupts_timers, timers_interrupted;

int timer_settime(timer_t timer, int flags, const struct itimerspec *new, struct itimerspec *old)
{
    if (interrupts_timers && gettid() == getpid()) {
        interrupts_timers = 0;
        timers_interrupted++;
        signal(SIGUSR1, change_stack);
        raise(SIGUSR1);
    }
    return ((__typeof__(timer_settime) *)dlsym(RTLD_NEXT, "timer_settime"))(timer, flags, new, old);
}

/* Burns with only so many bytes of the calling thread's stack left. */
void burn_at_end_of_stack(int bytes_left, int milliseconds)
{
    pthread_attr_t attributes;
    void *start;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &start, &size);
    volatile char *filler = alloca((char *)&size - (char *)start - bytes_left);
    filler[0] = 0;
    burn(milliseconds);
}

__attribute__((constructor)) static void on_load(void)
{
    if (getenv("STACK_ON_LOAD")) {
        use_signal_stack((size_t)atoi(getenv("STACK_ON_LOAD")), 0);
        burn(50);
    }
    if (getenv("HANDLER_ON_LOAD"))
        install(CHAINS, SA_RESTART);
    if (getenv("CALL_ON_LOAD"))
        ((void (*)(void))atol(getenv("CALL_ON_LOAD")))();
}

/* ---- When preloaded: a stall in the sampler's handler, which calls getrusage ---- */

volatile int stall_ms, has_stalled, has_gone_on;

int getrusage(__rusage_who_t who, struct rusage *usage)
{
    if (who == RUSAGE_THREAD && stall_ms && gettid() != getpid() && !has_stalled++) {
        while (stall_ms < 0)
            pause();
        struct timespec start, now;
        clock_gettime(CLOCK_MONOTONIC, &start);
        do
            clock_gettime(CLOCK_MONOTONIC, &now);
        while ((now.tv_sec - start.tv_sec) * 1e3 + (now.tv_nsec - start.tv_nsec) / 1e6 < stall_ms);
        has_gone_on = 1;
    }
    return (int)syscall(SYS_getrusage, who, usage);
}

/* ---- Fibers ---- */

static void burn_deeper(int first_ms, int bytes, int milliseconds)
{
    burn(first_ms);
    volatile char *filler = alloca(bytes);
    filler[0] = 0;
    burn(milliseconds);
}

/* It works near the top of its stack first, and then with only so many bytes left. */
void burn_on_fiber(int first_ms, int bytes_left, int milliseconds, int is_unseen)
{
    enum { SIZE = 32768 };
    static ucontext_t caller, fiber;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = guarded(SIZE), .ss_size = SIZE};
    fiber.uc_link = &caller;
    __typeof__(makecontext) *make = is_unseen ? dlsym(RTLD_DEFAULT, "makecontext") : makecontext;
    make(&fiber, (void (*)(void))burn_deeper, 3, first_ms, SIZE - bytes_left, milliseconds);
    swapcontext(&caller, &fiber);
}
