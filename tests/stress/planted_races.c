/* Two races that benchmarks/sanitizers.py links into the sampler, to show that its ThreadSanitizer
 * run would find them. */
#include "threads.h"

#include "spool.h"

static volatile long records_written;

bool __real_spool_write(RecordType type, const void *record, size_t size);

/* Signal handlers and the observer share a plain counter. */
bool __wrap_spool_write(RecordType type, const void *record, size_t size)
{
    records_written++;
    return __real_spool_write(type, record, size);
}

/* The observer reads a field that belongs to the thread's signal handler. */
Mark __wrap_thread_last_sampled(const Thread *thread) { return thread->sampled; }
