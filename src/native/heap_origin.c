#include "threads.h"

#include <pthread.h>

#include "basics.h"
#include "heap_origin.h"
#include "own_state.h"

static Walk walk;

static struct {
    const PyThreadState *state;
    unsigned long pthread;
    uint32_t number;
} main_thread;

void origin_init(void)
{
    const Thread *own = thread_own();
    main_thread.state = PyThreadState_Get();
    main_thread.pthread = (unsigned long)pthread_self();
    main_thread.number = own ? own->number : 0;
}

static uint64_t stack_after(Lookup result)
{
    return result == LOOKUP_OK && walk_name_stack(&walk) == LOOKUP_OK ? walk.stack : NO_STACK;
}

/* The pools of OpenMP, Arrow and the like work for a thread that is in a native call. */
static Origin borrowed_origin(void)
{
    Lookup result = walk_any_thread(&walk, main_thread.state, main_thread.pthread);
    if (result != LOOKUP_OK || walk.depth == 0 || (walk.holds_gil && !walk.sites[0].is_call))
        return (Origin){.stack = NO_STACK};
    return (Origin){stack_after(result), main_thread.number, true};
}

static Origin origin_in(const Thread *own)
{
    const PyThreadState *state = own_state(own ? LOAD(own->state) : NULL);
    if (!state)
        return borrowed_origin();
    Lookup result;
    if (own && !own->is_foreign) {
        uintptr_t here = (uintptr_t)__builtin_frame_address(0);
        bool is_on_own_stack = range_holds(own->machine_stack, here, 1);
        Range live = {here, is_on_own_stack ? own->machine_stack.end : here};
        result = walk_own_thread(&walk, state, live);
    } else {
        result = walk_any_thread(&walk, state, (unsigned long)pthread_self());
    }
    if (result == LOOKUP_OK && walk.depth == 0 && (!own || own->is_foreign))
        return borrowed_origin(); /* as PyTorch's autograd threads, which keep a state at hand */
    return (Origin){stack_after(result), own ? own->number : 0, false};
}

Origin origin_of_caller(void) { return origin_in(thread_own()); }
