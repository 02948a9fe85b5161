/* Writes to a spool with the sampler's own code, as each line of its input says, and answers with
 * a line. A record's body is one number, repeated.
 *
 *   write NUMBER WORDS   answers whether it was written
 *   stall NUMBER WORDS   a thread stops half-way through the record
 *   resume               the thread that has stood longest goes on; answers as `write` does
 *   jump NUMBER WORDS    a signal handler jumps out half-way through the record
 *   cancel               the thread that has stood longest is cancelled
 *   renew                a new spool takes the old one's place
 */
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "spool.h"

typedef struct {
    uint64_t number;
    size_t words;
    void *second_half;
    pthread_t thread;
    sem_t may_go_on;
    bool jumps, has_faulted, is_written;
    sigjmp_buf exit;
} Writer;

static _Thread_local Writer *own;
static sem_t has_stalled;

static void on_fault(int number)
{
    (void)number;
    if (own->has_faulted)
        abort();
    own->has_faulted = true;
    if (own->jumps)
        siglongjmp(own->exit, 1);
    sem_post(&has_stalled);
    sem_wait(&own->may_go_on);
    mprotect(own->second_half, own->words * 4, PROT_READ);
}

static void write_record(Writer *writer, int protection)
{
    size_t size = writer->words * 4;
    uint64_t *halves[2];
    for (int half = 0; half < 2; half++) {
        halves[half] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (size_t i = 0; i < size / 8; i++)
            halves[half][i] = writer->number;
    }
    own = writer;
    mprotect(writer->second_half = halves[1], size, protection);
    struct iovec parts[] = {{halves[0], size}, {halves[1], size}};
    if (!sigsetjmp(writer->exit, 1))
        writer->is_written = spool_write_parts(RECORD_HEAP, parts, 2);
}

static void *write_with_a_fault(void *writer)
{
    write_record(writer, PROT_NONE);
    return NULL;
}

int main(void)
{
    signal(SIGSEGV, on_fault);
    sem_init(&has_stalled, 0, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%d\n", spool_create());
    Writer *stalled[8], **oldest = stalled, **next = stalled;
    for (char line[80], verb[80]; fgets(line, sizeof line, stdin);) {
        Writer *writer = calloc(1, sizeof *writer);
        sscanf(line, "%s %lu %zu", verb, &writer->number, &writer->words);
        if (strcmp(verb, "write") == 0) {
            write_record(writer, PROT_READ);
        } else if (strcmp(verb, "renew") == 0) {
            spool_create();
        } else if (strcmp(verb, "jump") == 0) {
            writer->jumps = true;
            write_with_a_fault(writer);
        } else if (strcmp(verb, "stall") == 0) {
            sem_init(&writer->may_go_on, 0, 0);
            pthread_create(&writer->thread, NULL, write_with_a_fault, *next++ = writer);
            sem_wait(&has_stalled);
        } else {
            writer = *oldest++;
            if (strcmp(verb, "cancel") == 0)
                pthread_cancel(writer->thread);
            else
                sem_post(&writer->may_go_on);
            pthread_join(writer->thread, NULL);
        }
        printf("%d\n", writer->is_written);
    }
}
