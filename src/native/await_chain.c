#include "await_chain.h"

#include "basics.h"
#include "stacks.h"

enum { MOST_TRIES = 4, MOST_FORWARDERS = 4 };

/* One coroutine or generator of a chain. */
typedef struct {
    Progress progress;
    Frame frame;
    const void *awaited_at, *position_at;
    uintptr_t awaited, position; /* the words there, as they were read */
} Link;

static Link links[MAX_DEPTH];
static Walk walk;

static bool delegates(const PyGenObject *generator, const Frame *frame)
{
    PyCodeObject code;
    uint8_t unit[2];
    if (!peek(&code, frame->code, CODE_HEADER_SIZE))
        return false;
    const char *instructions = code_instructions(frame->code, &code);
    return peek(unit, instructions + 2 * (frame->position + 1), sizeof unit) &&
           generator_delegates(generator, unit[0], unit[1]);
}

/* False where the chain ends, as at a future. An object that has gone counts as finished. */
static bool read_link(const void *object, Link *link)
{
    ObjectKind kind = object_kind(object);
    for (int i = 0; kind == OBJECT_FORWARDER && i < MOST_FORWARDERS; i++) {
        object = peek_pointer((const char *)object + sizeof(PyObject));
        kind = object_kind(object);
    }
    *link = (Link){.progress = FINISHED};
    if (kind != OBJECT_COROUTINE && kind != OBJECT_GENERATOR)
        return object && kind == OBJECT_GONE;

    PyGenObject generator;
    RawFrame raw;
    if (!peek(&generator, object, GENERATOR_HEADER_SIZE))
        return true;
    const RawFrame *frame = generator_frame(object, &generator);
    if (!peek(&raw, frame, RAW_FRAME_SIZE))
        return true;
    link->progress = generator_progress(&generator, &raw);
    link->frame = frame_fields(&raw);
    if (link->progress != SUSPENDED)
        return true;
    link->position_at = (const char *)frame + FRAME_POSITION_OFFSET;
    memcpy(&link->position, (const char *)&raw + FRAME_POSITION_OFFSET, sizeof link->position);
    link->awaited_at = awaited_address(frame, &raw);
    link->awaited = (uintptr_t)peek_pointer(link->awaited_at);
    if (kind == OBJECT_GENERATOR && !delegates(&generator, &link->frame))
        link->awaited = 0;
    return true;
}

/* The task may go on while we read, and a freed coroutine's address is reused at once. So a chain
 * counts only if each caller awaited the same at the same place after the rest was read. */
static bool callers_stand_still(int depth)
{
    enum { AT_ONCE = MOST_WORDS_AT_ONCE / 2 };
    for (int first = 0; first < depth - 1; first += AT_ONCE) {
        const void *addresses[AT_ONCE][2];
        uintptr_t words[AT_ONCE][2];
        const Link *link = &links[first];
        size_t count = (size_t)smaller(depth - 1 - first, AT_ONCE);
        for (size_t i = 0; i < count; i++) {
            addresses[i][0] = link[i].position_at;
            addresses[i][1] = link[i].awaited_at;
        }
        if (!safe_read_words((uintptr_t *)words, (const void **)addresses, 2 * count))
            return false;
        for (size_t i = 0; i < count; i++)
            if (words[i][0] != link[i].position || words[i][1] != link[i].awaited)
                return false;
    }
    return true;
}

/* Given the first link, reads the rest. Returns how many there are, or 0 if the chain is torn. */
static int read_chain(void)
{
    int depth = 1;
    while (depth < MAX_DEPTH && read_link(untagged(links[depth - 1].awaited), &links[depth]))
        if (links[depth++].progress != SUSPENDED)
            return 0;
    return callers_stand_still(depth) ? depth : 0;
}

static uint64_t name_chain(int depth)
{
    walk.depth = depth;
    walk.is_truncated = false;
    for (int i = 0; i < depth; i++) {
        Frame frame = links[depth - 1 - i].frame;
        Site *site = &walk.sites[i];
        if (site_lookup(frame, &walk.site_scratch, site) != LOOKUP_OK || !site->has_started)
            return NO_STACK;
    }
    return walk_name_stack(&walk) == LOOKUP_OK ? walk.stack : NO_STACK;
}

const void *coroutine_code(const void *coroutine)
{
    return read_link(coroutine, links) && links->progress != FINISHED ? links->frame.code : NULL;
}

AwaitChain await_chain_of(const void *coroutine)
{
    AwaitChain chain = {coroutine_code(coroutine), NO_STACK};
    if (!chain.code || links->progress != SUSPENDED)
        return chain;
    /* It was suspended, so it has to count somewhere, or quick tasks would be undercounted. */
    Link first = *links;
    int depth = read_chain();
    for (int tries = 1; !depth && tries < MOST_TRIES; tries++)
        if (coroutine_code(coroutine) == chain.code && links->progress == SUSPENDED)
            depth = read_chain();
    if (!depth)
        *links = first;
    chain.stack = name_chain(depth ? depth : 1);
    return chain;
}
