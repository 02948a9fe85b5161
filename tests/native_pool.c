/* A library with a pool of one thread. The tests load two copies, which are two libraries. */
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

static sem_t asked, done;
static int asked_ms;

void compute(int milliseconds)
{
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        for (volatile int i = 0; i < 100000; i++) {
        }
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1e3 + (now.tv_nsec - start.tv_nsec) / 1e6 < milliseconds);
}

static void *serve(void *unused)
{
    while (sem_wait(&asked) == 0) {
        compute(asked_ms);
        sem_post(&done);
    }
    return unused;
}

void submit(int milliseconds)
{
    static pthread_t thread;
    if (!thread) {
        sem_init(&asked, 0, 0);
        sem_init(&done, 0, 0);
        pthread_create(&thread, NULL, serve, NULL);
    }
    asked_ms = milliseconds;
    sem_post(&asked);
}

void collect(void)
{
    while (sem_wait(&done) != 0) {
    }
}

void run(int milliseconds)
{
    submit(milliseconds);
    collect();
}

void doze(int milliseconds) { nanosleep(&(struct timespec){0, milliseconds * 1000000L}, NULL); }
