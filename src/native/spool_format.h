/* The memory that a profiled process shares with the launcher: a header and a ring of records.
 * scaleprof/_record/spool.py parses the records. Each record and constant that it needs is listed
 * in spool_layout.c, and the launcher does not start unless the two agree. */
#ifndef SCALEPROF_SPOOL_FORMAT_H
#define SCALEPROF_SPOOL_FORMAT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define RING_WORDS (UINT64_C(1) << 18) /* 2 MiB */
#define LARGEST_PAGE 65536

/* Why CPU time went without samples. */
typedef enum {
    LOSS_SIGNAL_TAKEN,
    LOSS_SIGNAL_BLOCKED,
    LOSS_NO_TIMER,
    LOSS_RING_FULL,
    LOSS_OBSERVER,
    LOSS_COUNT
} Loss;

/* What the kernel has refused, as bits. */
enum { REFUSED_OBSERVER = 1, REFUSED_READS = 2, REFUSED_FINE_TIMERS = 4 };

/* Waits that the sampler gave up so as not to hang the program, and tables that filled. */
enum {
    TROUBLE_HEAP_LOCK = 1 << 0,
    TROUBLE_LOADER_LOCK = 1 << 1,
    TROUBLE_LINGERING_THREAD = 1 << 2,
    TROUBLE_HEAP_TABLE = 1 << 3,
    TROUBLE_MANY_THREADS = 1 << 4,
    TROUBLE_MANY_HELPERS = 1 << 5,
    TROUBLE_MANY_LIBRARIES = 1 << 6,
    TROUBLE_LOST_AWAITS = 1 << 7,
};

typedef struct {
    union {
        struct {
            uint64_t layout_id;
            _Atomic int64_t heartbeat_ns; /* the observer's last round, on CLOCK_MONOTONIC */
            _Atomic int64_t cpu_ns;
            _Atomic int64_t peak_rss_bytes; /* 0 while unknown */
            _Atomic int64_t lost_cpu_ns[LOSS_COUNT];
            _Atomic uint64_t refusals;
            _Atomic uint64_t troubles;
            _Atomic uint64_t reader_has_left;
            _Atomic uint64_t wants_open_waits;    /* the reader asks, and a writer clears it */
            _Atomic uint64_t times_waits_closely; /* set by the reader while it drives a device */
            _Alignas(64) _Atomic uint64_t head; /* words reserved by writers, ever */
            _Alignas(64) _Atomic uint64_t tail; /* words given back by the reader, ever */
            _Atomic uint64_t passed;            /* words that it has read or abandoned, ever */
        };
        char header_pages[LARGEST_PAGE]; /* so that the ring starts on a page of any size */
    };
    _Atomic uint64_t ring[RING_WORDS];
} Spool;

typedef enum {
    RECORD_FUNCTION = 1,
    RECORD_STACK,
    RECORD_SAMPLE,
    RECORD_THREAD_START,
    RECORD_THREAD_END,
    RECORD_POOLS, /* laid out by pool_records.h */
    RECORD_HEAP,  /* laid out by heap_records.h */
    RECORD_TASKS, /* laid out by task_records.h */
    RECORD_LAST_RESIDENT,
    RECORD_LOAD,
} RecordType;

/* A record is a tag, a body and a checksum, which is the sum of the words before it. The tag is
 * written last, and counts itself and the body. It names its own place in the ring, which tells a
 * finished record from what an earlier lap left there. */
static inline uint64_t record_tag(uint64_t place, uint64_t words, RecordType type)
{
    return (uint64_t)(uint32_t)~place << 32 | words << 16 | type;
}

/* A writer can be stopped or killed at any point, and the reader then abandons its record. The two
 * race to replace the first word, so a writer that goes on knows whether its record was read. */
static inline uint64_t open_tag(uint64_t place) { return record_tag(place, 0, 0) | 1; }
static inline uint64_t abandoned_tag(uint64_t place) { return record_tag(place, 0, 0) | 2; }

static inline uint64_t tag_words(uint64_t tag) { return tag >> 16 & 0xFFFF; }

static inline bool tag_is_at(uint64_t tag, uint64_t place)
{
    return tag >> 32 == (uint32_t)~place && tag_words(tag) > 0;
}

/* Functions and stacks are named by a hash of their content. So writers share no counter and no
 * lock, and a definition that is written twice does no harm. */
enum { NO_STACK = 0, MAX_TEXT_BYTES = 4096 };

typedef struct {
    uint64_t id;
    uint64_t fingerprint; /* see fingerprint.h */
    int64_t first_line;
    uint16_t name_bytes, file_bytes;
    uint16_t name_width, file_width; /* bytes per character: 1, 2 or 4 */
    char text[2 * MAX_TEXT_BYTES];   /* the name, then the file; only the used part is written */
} FunctionRecord;

typedef enum {
    LOAD_TEXT,   /* a text was compiled */
    LOAD_PARSED, /* a text was parsed into a syntax tree */
    LOAD_TREE,   /* a syntax tree was compiled, perhaps after it was rewritten */
    LOAD_CACHED, /* a module came from its .pyc file */
    LOAD_MISSED, /* from here on, some loads are not reported */
} LoadKind;

enum { LOAD_TEXT_IS_UTF8 = 1, LOAD_TEXT_LEFT_OUT = 2 }; /* else it declares its own encoding */
enum { MAX_SOURCE_BYTES = 256 << 10 };                  /* a record has under 65,536 words */

/* The program has made code. The file's name and then the text follow. */
typedef struct {
    uint64_t stack;       /* that did it */
    uint64_t fingerprint; /* with all nested code */
    uint32_t text_bytes;
    uint16_t file_bytes;
    uint8_t kind, flags;
} LoadRecord;

/* In place of a function: the frames beyond the greatest depth, and those of repeated lines. */
enum { OUTER_FRAMES = 1, REPEATED_FRAMES = 2 };

typedef struct {
    uint64_t function;
    int64_t line;
} StackFrame;

/* All of the stack's frames follow, outermost first, so that the launcher need not keep callers. */
typedef struct {
    uint64_t id;
} StackRecord;

enum {
    SAMPLE_NATIVE = 1,   /* the user time was spent in native code */
    SAMPLE_STANDING = 2, /* the thread still waits here */
    SAMPLE_FAULTED = 4,  /* it had page faults meanwhile */
    SAMPLE_HOLDS_GIL = 8, /* so it waits for something else */
    SAMPLE_NEVER_BLOCKED = 16, /* since its last CPU sample, so any wait was for a core */
    SAMPLE_RUN_DELAY = 32, /* no sample: `wait_ns` is all that it has ever waited for a core */
};

/* Time that ended at `time_ns`. The handler's samples have CPU time; the observer's have none. */
typedef struct {
    int64_t time_ns;
    uint64_t stack;
    uint32_t thread, flags;
    int64_t user_ns, system_ns, wait_ns;
} SampleRecord;

enum { THREAD_IS_MAIN = 1, THREAD_IS_JOINED = 2 /* at exit, as it is no daemon */ };

typedef struct {
    uint32_t thread, flags;
    char name[120]; /* UTF-8, padded with zeros */
} ThreadStartRecord;

/* The time since the thread's last samples. */
typedef struct {
    uint64_t thread;
    int64_t cpu_ns, wait_ns;
} ThreadEndRecord;

/* The process's memory once the program has run, before the interpreter frees what it kept. */
typedef struct {
    int64_t resident_bytes, shared_bytes;
} LastResidentRecord;

#endif
