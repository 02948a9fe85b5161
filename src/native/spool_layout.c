#include "spool_layout.h"

#include <stddef.h>

#include "basics.h"
#include "heap_countdown.h"
#include "heap_records.h"
#include "pool_records.h"
#include "spool_format.h"
#include "task_records.h"

#define TYPE_OF(value)                                                                    \
    _Generic((value), uint8_t: "B", uint16_t: "H", uint32_t: "I", uint64_t: "Q", int32_t: "i", \
             int64_t: "q", char *: "s")

#define CONSTANT(name) {#name, name, ""}
#define SIZE(record) {#record, sizeof(record), ""}
#define SIZE_BEFORE(record, rest) {#record, offsetof(record, rest), ""}
#define FIELD(record, field) \
    {#record "." #field, offsetof(record, field), TYPE_OF(((record *)NULL)->field)}

const LayoutEntry spool_layout[] = {
    CONSTANT(LOSS_SIGNAL_TAKEN),
    CONSTANT(LOSS_SIGNAL_BLOCKED),
    CONSTANT(LOSS_NO_TIMER),
    CONSTANT(LOSS_RING_FULL),
    CONSTANT(LOSS_OBSERVER),
    CONSTANT(LOSS_COUNT),
    CONSTANT(REFUSED_OBSERVER),
    CONSTANT(REFUSED_READS),
    CONSTANT(REFUSED_FINE_TIMERS),
    CONSTANT(TROUBLE_HEAP_LOCK),
    CONSTANT(TROUBLE_LOADER_LOCK),
    CONSTANT(TROUBLE_LINGERING_THREAD),
    CONSTANT(TROUBLE_HEAP_TABLE),
    CONSTANT(TROUBLE_MANY_THREADS),
    CONSTANT(TROUBLE_MANY_HELPERS),
    CONSTANT(TROUBLE_MANY_LIBRARIES),
    CONSTANT(TROUBLE_LOST_AWAITS),

    CONSTANT(RECORD_FUNCTION),
    SIZE_BEFORE(FunctionRecord, text),
    FIELD(FunctionRecord, id),
    FIELD(FunctionRecord, fingerprint),
    FIELD(FunctionRecord, first_line),
    FIELD(FunctionRecord, name_bytes),
    FIELD(FunctionRecord, file_bytes),
    FIELD(FunctionRecord, name_width),
    FIELD(FunctionRecord, file_width),

    CONSTANT(RECORD_STACK),
    CONSTANT(NO_STACK),
    CONSTANT(OUTER_FRAMES),
    CONSTANT(REPEATED_FRAMES),
    SIZE(StackRecord),
    FIELD(StackRecord, id),
    SIZE(StackFrame),
    FIELD(StackFrame, function),
    FIELD(StackFrame, line),

    CONSTANT(RECORD_SAMPLE),
    CONSTANT(SAMPLE_NATIVE),
    CONSTANT(SAMPLE_STANDING),
    CONSTANT(SAMPLE_FAULTED),
    CONSTANT(SAMPLE_HOLDS_GIL),
    CONSTANT(SAMPLE_NEVER_BLOCKED),
    CONSTANT(SAMPLE_RUN_DELAY),
    SIZE(SampleRecord),
    FIELD(SampleRecord, time_ns),
    FIELD(SampleRecord, stack),
    FIELD(SampleRecord, thread),
    FIELD(SampleRecord, flags),
    FIELD(SampleRecord, user_ns),
    FIELD(SampleRecord, system_ns),
    FIELD(SampleRecord, wait_ns),

    CONSTANT(RECORD_THREAD_START),
    CONSTANT(THREAD_IS_MAIN),
    CONSTANT(THREAD_IS_JOINED),
    SIZE(ThreadStartRecord),
    FIELD(ThreadStartRecord, thread),
    FIELD(ThreadStartRecord, flags),
    FIELD(ThreadStartRecord, name),

    CONSTANT(RECORD_THREAD_END),
    SIZE(ThreadEndRecord),
    FIELD(ThreadEndRecord, thread),
    FIELD(ThreadEndRecord, cpu_ns),
    FIELD(ThreadEndRecord, wait_ns),

    CONSTANT(RECORD_POOLS),
    CONSTANT(POOLS_CPU),
    CONSTANT(POOLS_LIBRARY),
    CONSTANT(POOLS_HELPER_IN),
    CONSTANT(POOLS_RUNS_IN),
    CONSTANT(POOLS_BLOCKED_IN),
    SIZE(PoolFact),
    FIELD(PoolFact, kind),
    FIELD(PoolFact, first),
    FIELD(PoolFact, second),
    FIELD(PoolFact, third),
    FIELD(PoolFact, fourth),

    CONSTANT(RECORD_HEAP),
    CONSTANT(HEAP_IS_WHOLE),
    CONSTANT(HEAP_IS_LAST),
    CONSTANT(SAMPLE_BYTES),
    SIZE_BEFORE(HeapRecord, changes),
    FIELD(HeapRecord, time_ns),
    FIELD(HeapRecord, flags),
    SIZE(HeapChange),
    FIELD(HeapChange, origin.stack),
    FIELD(HeapChange, origin.thread),
    FIELD(HeapChange, origin.is_borrowed),
    FIELD(HeapChange, bytes),

    CONSTANT(RECORD_TASKS),
    CONSTANT(TASKS_AWAIT),
    CONSTANT(TASKS_LOOP),
    CONSTANT(TASKS_WAIT),
    CONSTANT(TASKS_LONG_STEP),
    CONSTANT(TASKS_CALLBACK_WAITS),
    SIZE(TaskFact),
    FIELD(TaskFact, kind),
    FIELD(TaskFact, thread),
    FIELD(TaskFact, first),
    FIELD(TaskFact, second),

    CONSTANT(RECORD_LAST_RESIDENT),
    SIZE(LastResidentRecord),
    FIELD(LastResidentRecord, resident_bytes),
    FIELD(LastResidentRecord, shared_bytes),

    CONSTANT(RECORD_LOAD),
    CONSTANT(LOAD_TEXT),
    CONSTANT(LOAD_PARSED),
    CONSTANT(LOAD_TREE),
    CONSTANT(LOAD_CACHED),
    CONSTANT(LOAD_MISSED),
    CONSTANT(LOAD_TEXT_IS_UTF8),
    CONSTANT(LOAD_TEXT_LEFT_OUT),
    SIZE(LoadRecord),
    FIELD(LoadRecord, stack),
    FIELD(LoadRecord, fingerprint),
    FIELD(LoadRecord, text_bytes),
    FIELD(LoadRecord, file_bytes),
    FIELD(LoadRecord, kind),
    FIELD(LoadRecord, flags),

    {NULL, 0, NULL},
};

uint64_t spool_layout_id(void)
{
    uint64_t id = hash_with(offsetof(Spool, head), offsetof(Spool, tail));
    for (const LayoutEntry *entry = spool_layout; entry->name; entry++) {
        id = hash_bytes(id, entry->name, strlen(entry->name));
        id = hash_with(hash_with(id, (uint64_t)entry->value), (uint64_t)entry->type[0]);
    }
    return id;
}
