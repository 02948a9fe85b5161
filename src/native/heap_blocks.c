#include "heap_blocks.h"

#include <string.h>
#include <sys/mman.h>

#include "heap_countdown.h"
#include "heap_records.h"
#include "spool.h"

enum { BITS_PER_BUCKET = 16, FIRST_ARRAY_BYTES = 1 << 16 };

/* In pages of its own, since the program's allocator is what we are inside of. */
typedef struct {
    void *items;
    size_t count, capacity_bytes;
} Array;

_Atomic uint64_t block_filter[FILTER_BITS / 64], last_block_serial;
_Atomic size_t live_sample_count;
static BlockId buckets[FILTER_BITS / BITS_PER_BUCKET];
static Array pool;     /* of Block. The first heads the ring of those with unreported changes. */
static Array mappings; /* of BlockId, by address */
static BlockId first_unused;
static size_t live_bytes;

static Block *block(BlockId id) { return (Block *)pool.items + id; }
static BlockId *mapping(size_t index) { return (BlockId *)mappings.items + index; }

/* So many samples stand for 1 TiB. Each new mapping moves those above it in their array. */
enum { MAX_BLOCKS = 1 << 21, MAX_MAPPINGS = 1 << 17 };

static bool grow(Array *array, size_t item_size)
{
    size_t old = array->capacity_bytes, new = old ? 2 * old : FIRST_ARRAY_BYTES;
    if ((array->count + 2) * item_size <= old)
        return true;
    void *items = old ? mremap(array->items, old, new, MREMAP_MAYMOVE)
                      : mmap(NULL, new, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (items != MAP_FAILED)
        *array = (Array){items, array->count, new};
    return items != MAP_FAILED;
}

static bool make_room(Array *array, size_t item_size, size_t max_count)
{
    bool has_room = array->count < max_count && grow(array, item_size);
    if (!has_room)
        spool_note_trouble(TROUBLE_HEAP_TABLE);
    return has_room;
}

void blocks_abandon(void) { pool = mappings = (Array){0}; }

void blocks_clear(void)
{
    enum { BUCKETS_PER_WORD = 64 / BITS_PER_BUCKET };
    for (size_t i = 0; i < sizeof buckets / sizeof *buckets; i++)
        if (buckets[i]) /* pages that are only read stay shared */
            buckets[i] = 0, STORE(block_filter[i / BUCKETS_PER_WORD], 0);
    if (pool.items)
        munmap(pool.items, pool.capacity_bytes);
    if (mappings.items)
        munmap(mappings.items, mappings.capacity_bytes);
    blocks_abandon();
    first_unused = 0;
    live_bytes = 0;
    STORE(live_sample_count, 0);
}

size_t blocks_live_bytes(void) { return live_bytes; }

/* ---- Changes ---- */

/* A block is listed while its two sizes differ, and unused once both are 0. So one that comes and
 * goes between two reports costs the launcher nothing, and a full ring cannot lose a free. */
static void set_sizes(BlockId id, size_t bytes, size_t reported_bytes)
{
    Block *own = block(id);
    bool was_listed = own->bytes != own->reported_bytes, is_listed = bytes != reported_bytes;
    live_bytes += bytes - own->bytes;
    STORE(live_sample_count,
          LOAD(live_sample_count) + (bytes == SAMPLE_BYTES) - (own->bytes == SAMPLE_BYTES));
    own->bytes = bytes;
    own->reported_bytes = reported_bytes;
    if (is_listed && !was_listed) {
        own->earlier_change = block(0)->earlier_change;
        own->later_change = 0;
        block(own->earlier_change)->later_change = id;
        block(0)->earlier_change = id;
    } else if (was_listed && !is_listed) {
        block(own->earlier_change)->later_change = own->later_change;
        block(own->later_change)->earlier_change = own->earlier_change;
    }
    if (!bytes && !reported_bytes) {
        own->next_in_bucket = first_unused;
        first_unused = id;
    }
}

static void resize(BlockId id, size_t bytes) { set_sizes(id, bytes, block(id)->reported_bytes); }

static BlockId new_block(uintptr_t address, Origin origin)
{
    BlockId id = first_unused;
    if (id)
        first_unused = block(id)->next_in_bucket;
    else if (make_room(&pool, sizeof(Block), MAX_BLOCKS))
        id = (BlockId)++pool.count;
    else
        return 0;
    uint64_t serial = LOAD(last_block_serial) + 1;
    STORE(last_block_serial, serial);
    *block(id) = (Block){.address = address, .origin = origin, .serial = serial};
    return id;
}

bool blocks_report(int64_t time_ns, bool is_last)
{
    static HeapRecord record;
    BlockId next = pool.items ? block(0)->later_change : 0;
    do {
        size_t count = 0;
        for (; next && count < MAX_HEAP_CHANGES; next = block(next)->later_change, count++) {
            const Block *changed = block(next);
            record.changes[count].origin = changed->origin;
            record.changes[count].bytes = (int64_t)(changed->bytes - changed->reported_bytes);
        }
        record.time_ns = time_ns;
        record.flags = next ? 0 : is_last ? HEAP_IS_WHOLE | HEAP_IS_LAST : HEAP_IS_WHOLE;
        size_t size = offsetof(HeapRecord, changes) + count * sizeof *record.changes;
        if (!spool_write(RECORD_HEAP, &record, size))
            return false;
        while (count-- > 0) {
            BlockId id = block(0)->later_change;
            set_sizes(id, block(id)->bytes, block(id)->bytes);
        }
    } while (next);
    return true;
}

/* ---- Blocks of an allocator ---- */

static BlockId *link_to(uintptr_t address)
{
    BlockId *link = &buckets[filter_bit(address) / BITS_PER_BUCKET];
    while (*link && block(*link)->address != address)
        link = &block(*link)->next_in_bucket;
    return link;
}

static void update_filter(uintptr_t address)
{
    size_t bit = filter_bit(address);
    BlockId id = buckets[bit / BITS_PER_BUCKET];
    while (id && filter_bit(block(id)->address) != bit)
        id = block(id)->next_in_bucket;
    uint64_t word = LOAD(block_filter[bit / 64]), mask = UINT64_C(1) << bit % 64;
    STORE(block_filter[bit / 64], id ? word | mask : word & ~mask);
}

const Block *block_at(uintptr_t address)
{
    BlockId id = *link_to(address);
    return id ? block(id) : NULL;
}

void block_add(uintptr_t address, size_t bytes, Origin origin)
{
    BlockId id = new_block(address, origin);
    if (!id)
        return;
    *link_to(address) = id;
    resize(id, bytes);
    update_filter(address);
}

void block_remove(uintptr_t address)
{
    BlockId *link = link_to(address), id = *link;
    if (!id)
        return;
    *link = block(id)->next_in_bucket;
    resize(id, 0);
    update_filter(address);
}

/* ---- Mappings, which can be given back in parts ---- */

static uintptr_t end_of(BlockId id) { return block(id)->address + block(id)->bytes; }

static size_t first_mapping_past(uintptr_t address)
{
    size_t low = 0, high = mappings.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(*mapping(middle)) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void mapping_add(uintptr_t address, size_t bytes, Origin origin)
{
    BlockId id = make_room(&mappings, sizeof id, MAX_MAPPINGS) ? new_block(address, origin) : 0;
    if (!id)
        return;
    size_t index = first_mapping_past(address);
    memmove(mapping(index + 1), mapping(index), (mappings.count++ - index) * sizeof id);
    *mapping(index) = id;
    resize(id, bytes);
}

bool mappings_cut(uintptr_t start, uintptr_t end)
{
    for (bool has_cut = false;; has_cut = true) {
        size_t index = first_mapping_past(start);
        if (start >= end || index == mappings.count || block(*mapping(index))->address >= end)
            return has_cut;
        BlockId id = *mapping(index);
        Block old = *block(id);
        resize(id, old.address < start ? start - old.address : 0);
        if (old.address >= start)
            memmove(mapping(index), mapping(index + 1), (--mappings.count - index) * sizeof id);
        if (old.address + old.bytes > end)
            mapping_add(end, old.address + old.bytes - end, old.origin);
    }
}
