#include "stacks.h"

#include "basics.h"
#include "spool.h"

_Static_assert(RAW_FRAME_SIZE <= WINDOW_LONGEST_READ, "a frame must fit the window");

static bool block_holds(FrameBlock block, uintptr_t address, size_t size)
{
    return range_holds((Range){block.start, block.end}, address, size);
}

static bool is_surely_mapped(Walk *walk, uintptr_t address, size_t size)
{
    if (!walk->trusts_state)
        return false;
    if (OWN_FRAMES_ARE_ALWAYS_READABLE || block_holds(walk->block, address, size) ||
        range_holds(walk->machine_stack, address, size) ||
        range_holds(walk->state_range, address, size))
        return true;
    FrameBlock older = frame_block(walk->block.older);
    if (!block_holds(older, address, size))
        return false; /* a generator's frame, or a stale pointer */
    walk->block = older;
    return true;
}

static const void *view(Walk *walk, const void *address, size_t size)
{
    if ((uintptr_t)address % sizeof(void *) != 0)
        return NULL;
    if (is_surely_mapped(walk, (uintptr_t)address, size))
        return address;
    return window_read(&walk->window, address, size);
}

static Lookup walk_frames(Walk *walk, const PyThreadState *state, const PyThreadState *copy)
{
    walk->holds_gil = thread_state_holds_gil(state, copy);
    walk->trace = running_trace(copy);
    walk->innermost[0] = walk->innermost[1] = (Frame){.code = NULL};
    walk->depth = 0;
    window_clear(&walk->window);

    const RawFrame *const *top = view(walk, top_frame_address(state, copy), sizeof *top);
    if (!top)
        return LOOKUP_UNREADABLE;
    const RawFrame *next = *top, *bottom = bottom_frame(copy);
    for (int steps = 0; next && next != bottom && walk->depth < MAX_DEPTH; steps++) {
        const RawFrame *raw = view(walk, next, RAW_FRAME_SIZE);
        if (!raw || steps > 4 * MAX_DEPTH) /* stale links can form a loop of shims */
            return LOOKUP_UNREADABLE;
        Frame frame = frame_fields(raw);
        next = frame.caller;
        if (!frame.code)
            continue;
        Site *site = &walk->sites[walk->depth];
        Lookup result = site_lookup(frame, &walk->site_scratch, site);
        if (result != LOOKUP_OK)
            return result;
        if (!site->has_started)
            continue;
        if (walk->depth < 2)
            walk->innermost[walk->depth] = frame;
        walk->depth++;
    }
    walk->is_truncated = next && next != bottom;
    return LOOKUP_OK;
}

Lookup walk_own_thread(Walk *walk, const PyThreadState *state, Range machine_stack)
{
    walk->trusts_state = true;
    walk->machine_stack = machine_stack;
    walk->state_range = (Range){(uintptr_t)state, (uintptr_t)(state + 1)};
    walk->block = frame_block(newest_frame_block(state));
    return walk_frames(walk, state, state);
}

Lookup walk_any_thread(Walk *walk, const PyThreadState *state, unsigned long owner)
{
    walk->trusts_state = false;
    if (!safe_read(&walk->state, state, sizeof walk->state) || walk->state.thread_id != owner)
        return LOOKUP_UNREADABLE;
    return walk_frames(walk, state, &walk->state);
}

static uint64_t stack_id(uint64_t caller, const Site *site)
{
    return hash_with(caller, site->function + (uint64_t)site->line);
}

static Lookup define_stack(Walk *walk, uint64_t root)
{
    for (int i = walk->depth - 1; i >= 0; i--)
        walk->ids[i] = stack_id(i + 1 < walk->depth ? walk->ids[i + 1] : root, &walk->sites[i]);
    int undefined = 0;
    while (undefined < walk->depth && !spool_has_defined(walk->ids[undefined]))
        undefined++;
    for (int i = undefined - 1; i >= 0; i--) {
        StackRecord record = {
            .id = walk->ids[i],
            .caller = i + 1 < walk->depth ? walk->ids[i + 1] : root,
            .function = walk->sites[i].function,
            .line = walk->sites[i].line,
        };
        if (!spool_define(record.id, RECORD_STACK, &record, sizeof record))
            return LOOKUP_RING_FULL;
    }
    return LOOKUP_OK;
}

Lookup walk_name_stack(Walk *walk)
{
    uint64_t root = walk->is_truncated ? TRUNCATED_STACK : NO_STACK;
    walk->stack = root;
    for (int i = walk->depth - 1; i >= 0; i--)
        walk->stack = stack_id(walk->stack, &walk->sites[i]);
    return spool_has_defined(walk->stack) ? LOOKUP_OK : define_stack(walk, root);
}
