#include "line_tables.h"

#include "basics.h"
#include "safe_read.h"

/* A table can only be decoded from its start. So the decoder's state is kept at checkpoints along
 * a long one, or else every sample in a generated file of 500,000 lines would read 10 MB. */
enum { CHECKPOINTS = 1 << 13, MAX_CHECKPOINTS_PER_TABLE = CHECKPOINTS / 2, MIN_STRIDE = 512 };
enum { FIRST_READ_BYTES = 2048 };

/* `check` is the key XOR the values, so an entry torn by two writers matches no key. */
typedef struct {
    _Atomic uint64_t check, place, line;
} Checkpoint;

static Checkpoint checkpoints[CHECKPOINTS];

typedef struct {
    LineDecoder decoder;
    ptrdiff_t offset; /* of the next byte of the table */
} Cursor;

static void save_checkpoint(uint64_t key, const Cursor *cursor)
{
    Checkpoint *entry = &checkpoints[key % CHECKPOINTS];
    uint64_t place = (uint64_t)cursor->offset << 32 | (uint32_t)cursor->decoder.end;
    uint64_t line = (uint64_t)cursor->decoder.line;
    STORE(entry->place, place);
    STORE(entry->line, line);
    STORE(entry->check, key ^ place ^ hash_with(0, line));
}

static bool load_checkpoint(uint64_t key, Cursor *cursor)
{
    const Checkpoint *entry = &checkpoints[key % CHECKPOINTS];
    uint64_t check = LOAD(entry->check), place = LOAD(entry->place), line = LOAD(entry->line);
    *cursor = (Cursor){{.end = (uint32_t)place, .line = (int64_t)line}, (ptrdiff_t)(place >> 32)};
    return (check ^ place ^ hash_with(0, line)) == key;
}

static Cursor advance(Cursor cursor, const uint8_t *bytes, ptrdiff_t count, ptrdiff_t position,
                      uint64_t owner, ptrdiff_t stride)
{
    LineDecoder decoder = cursor.decoder;
    ptrdiff_t done = 0, index = decoder.end / stride + 1;
    while (done < count && decoder.end <= position) {
        if (count - done >= 8 && line_decoder_skip(&decoder, bytes + done, position))
            done += 8;
        else
            line_decoder_feed(&decoder, bytes[done++]);
        /* The decoder's end moves only as it finishes an entry, when it has no other state. */
        if (decoder.end >= index * stride && decoder.end <= UINT32_MAX) {
            Cursor here = {{.end = decoder.end, .line = decoder.line}, cursor.offset + done};
            save_checkpoint(hash_with(owner, (uint64_t)index++), &here);
        }
    }
    return (Cursor){decoder, cursor.offset + done};
}

/* A position past the table's end keeps the last line: tools that rewrite code drop tables. */
bool line_table_decode(LineTable *table, ptrdiff_t position, LineDecoder *result)
{
    const char *bytes = (const char *)table->copy->co_linetable;
    PyVarObject header;
    if (!safe_read(&header, bytes, sizeof header) || header.ob_base.ob_type != &PyBytes_Type)
        return false;
    ptrdiff_t size = smaller(header.ob_size, INT32_MAX);
    ptrdiff_t stride = larger(MIN_STRIDE, size / MAX_CHECKPOINTS_PER_TABLE);
    /* A code object that is being made can still point to the table of the last one. */
    uint64_t owner = hash_with(hash_with(table->identity, (uintptr_t)bytes), (uint64_t)size);
    owner = hash_with(owner, (uint64_t)table->copy->co_firstlineno);

    Cursor cursor;
    ptrdiff_t index = smaller(position / stride, CHECKPOINTS);
    while (index > 0 && !(load_checkpoint(hash_with(owner, (uint64_t)index), &cursor) &&
                          cursor.decoder.end <= position))
        index--;
    if (index <= 0)
        cursor = (Cursor){.decoder = {.line = table->copy->co_firstlineno}};

    /* Most lookups end within the first read, and a long way takes few system calls. */
    ptrdiff_t wanted = FIRST_READ_BYTES;
    for (; cursor.offset < size && cursor.decoder.end <= position; wanted = sizeof table->buffer) {
        ptrdiff_t count = smaller(size - cursor.offset, wanted);
        const char *from = bytes + offsetof(PyBytesObject, ob_sval) + cursor.offset;
        if (!safe_read(table->buffer, from, (size_t)count))
            return false;
        cursor = advance(cursor, table->buffer, count, position, owner, stride);
    }
    *result = cursor.decoder;
    return true;
}
