/* What native libraries do behind the interpreter's back. */
#include <Python.h>

#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>

static void *burn(void *milliseconds)
{
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        for (volatile int i = 0; i < 100000; i++) {
        }
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1e3 + (now.tv_nsec - start.tv_nsec) / 1e6 <
             *(int *)milliseconds);
    return NULL;
}

void work_on_helper(int helper_ms, int own_ms)
{
    pthread_t helper;
    pthread_create(&helper, NULL, burn, &helper_ms);
    burn(&own_ms);
    pthread_join(helper, NULL);
}

static void *fill(void *mebibytes)
{
    for (int i = 0; i < *(int *)mebibytes; i++) {
        volatile char *block = malloc(1 << 20);
        for (int at = 0; at < 1 << 20; at += 4096)
            block[at] = 1;
        burn(&(int){2});
    }
    return NULL;
}

void grow_on_helper(int mebibytes)
{
    pthread_t helper;
    pthread_create(&helper, NULL, fill, &mebibytes);
    pthread_join(helper, NULL);
}

typedef struct {
    void (*function)(void);
    int times;
} Calls;

static void *call(void *argument)
{
    for (Calls *calls = argument; calls->times > 0; calls->times--)
        calls->function();
    return NULL;
}

void call_on_helper(void (*function)(void), int times)
{
    Calls calls = {function, times};
    pthread_t helper;
    pthread_create(&helper, NULL, call, &calls);
    pthread_join(helper, NULL);
}

static PyThreadState *volatile workers_state;

static void *run_python_then_spin(void *unused)
{
    PyThreadState *state = PyThreadState_New(PyInterpreterState_Main());
    PyEval_RestoreThread(state);
    PyRun_SimpleString("time.sleep(0.1)");
    workers_state = PyEval_SaveThread();
    for (;;) {
    }
    return unused;
}

void start_worker(void)
{
    pthread_t worker;
    pthread_create(&worker, NULL, run_python_then_spin, NULL);
    while (!workers_state)
        usleep(1000);
}

void free_workers_state(void)
{
    PyThreadState_Clear(workers_state);
    PyThreadState_Delete(workers_state);
}

int fork_without_handlers(void)
{
    PyOS_BeforeFork();
    int pid = (int)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (pid)
        PyOS_AfterFork_Parent();
    else
        PyOS_AfterFork_Child();
    return pid;
}

void burn_with_stack_left(int bytes, int milliseconds)
{
    pthread_attr_t attributes;
    void *bottom;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &bottom, &size);
    volatile char *filler = alloca((char *)&size - (char *)bottom - bytes);
    filler[0] = 0;
    burn(&milliseconds);
}

void change_mask(int how)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(how, &all, NULL);
}

/* The lowest signal that waits for this thread, or 0. */
int first_pending(void)
{
    sigset_t pending;
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&pending, number) == 1)
            return number;
    return 0;
}

volatile sig_atomic_t signals_counted;

void count_signal(int number) { signals_counted += number > 0; }

void handle_every_signal(int with_counter)
{
    for (int number = 1; number < NSIG; number++)
        signal(number, with_counter ? count_signal : SIG_DFL);
}

void burn_with_handler_reset(int milliseconds)
{
    struct sigaction reset = {.sa_handler = SIG_DFL}, before;
    sigaction(SIGURG, &reset, &before);
    burn(&milliseconds);
    sigaction(SIGURG, &before, NULL);
}

/* When preloaded, it follows descriptors as I/O tracers do. */
int closings;

int close(int descriptor)
{
    closings++;
    return (int)syscall(SYS_close, descriptor);
}
