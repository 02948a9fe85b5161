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

/* scaleprof/_record/process_stacks.py remembers at least twice as many definitions. */
enum { NAMINGS_PER_ERA = 512 };
static _Atomic uint64_t namings;

uint64_t stacks_era(void) { return LOAD(namings) / NAMINGS_PER_ERA; }

static uint64_t stack_id(uint64_t caller, uint64_t function, int64_t line)
{
    return hash_with(caller, function + (uint64_t)line);
}

/* A stack of 1,000 frames takes 16 KiB, so 128 new ones would fill the ring. */
static bool ring_is_short_for(const Walk *walk)
{
    enum { DEEP = 128 };
    return LOAD(spool->head) > LOAD(spool->tail) + RING_WORDS / (walk->depth > DEEP ? 8 : 2);
}

static Occurrence *occurrence_of(Walk *walk, const Site *site)
{
    for (uint64_t slot = stack_id(0, site->function, site->line);; slot++) {
        Occurrence *found = &walk->occurrences[slot % Py_ARRAY_LENGTH(walk->occurrences)];
        const Site *other = &walk->sites[found->outermost];
        if (!found->is_used || (other->function == site->function && other->line == site->line))
            return found;
    }
}

/* Of a line that comes several times, an abridged stack has the innermost frame and the outermost.
 * So it is charged to the same line as the whole one, and the launcher folds both alike. */
static bool survives_abridging(Walk *walk, int index)
{
    Occurrence *found = occurrence_of(walk, &walk->sites[index]);
    bool is_innermost = !found->is_listed;
    found->is_listed = true;
    return is_innermost || found->outermost == index;
}

/* Lists the frames innermost first, and returns their number. */
static int list_frames(Walk *walk, bool abridges)
{
    StackFrame *frames = walk->definition.frames;
    int count = 0;
    if (abridges) {
        memset(walk->occurrences, 0, sizeof walk->occurrences);
        for (int i = 0; i < walk->depth; i++)
            *occurrence_of(walk, &walk->sites[i]) = (Occurrence){(uint16_t)i, .is_used = true};
    }
    for (int i = 0; i < walk->depth; i++) {
        if (!abridges || survives_abridging(walk, i))
            frames[count++] = (StackFrame){walk->sites[i].function, walk->sites[i].line};
        else if (frames[count - 1].function != REPEATED_FRAMES)
            frames[count++] = (StackFrame){REPEATED_FRAMES, 1};
    }
    if (walk->is_truncated)
        frames[count++] = (StackFrame){OUTER_FRAMES, 1};
    return count;
}

static Lookup define_stack(Walk *walk, uint64_t era)
{
    StackFrame *frames = walk->definition.frames;
    int count = list_frames(walk, ring_is_short_for(walk));
    for (int outer = 0, inner = count - 1; outer < inner; outer++, inner--) {
        StackFrame frame = frames[outer];
        frames[outer] = frames[inner];
        frames[inner] = frame;
    }
    walk->stack = NO_STACK;
    for (int i = 0; i < count; i++)
        walk->stack = stack_id(walk->stack, frames[i].function, frames[i].line);
    walk->definition.record.id = walk->stack;

    uint64_t key = hash_with(walk->stack, era);
    size_t size = sizeof(StackRecord) + (size_t)count * sizeof *frames;
    bool is_defined =
        spool_has_defined(key) || spool_define(key, RECORD_STACK, &walk->definition, size);
    return is_defined ? LOOKUP_OK : LOOKUP_RING_FULL;
}

Lookup walk_name_stack(Walk *walk)
{
    walk->stack = walk->is_truncated ? stack_id(NO_STACK, OUTER_FRAMES, 1) : NO_STACK;
    for (int i = walk->depth - 1; i >= 0; i--)
        walk->stack = stack_id(walk->stack, walk->sites[i].function, walk->sites[i].line);
    if (walk->depth == 0)
        return LOOKUP_OK;
    uint64_t era = atomic_fetch_add_explicit(&namings, 1, memory_order_relaxed) / NAMINGS_PER_ERA;
    return spool_has_defined(hash_with(walk->stack, era)) ? LOOKUP_OK : define_stack(walk, era);
}
