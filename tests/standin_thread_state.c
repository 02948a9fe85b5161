/* The sampler's search for CPython 3.15's thread-local state, in a stand-in for the interpreter.
 * Two other variables hold the same pointer while it searches, as a host program's might. */
#include "cpython.h"

#undef OWN_STATE_GETTER_IS_SIGNAL_SAFE
#define OWN_STATE_GETTER_IS_SIGNAL_SAFE false
#include "own_state.c"

static _Thread_local struct {
    PyThreadState *before, *real, *after;
} variables;

__attribute__((noipa)) PyThreadState *PyGILState_GetThisThreadState(void) { return variables.real; }

bool safe_read(void *into, const void *address, size_t size)
{
    return memcpy(into, address, size);
}

static const char *name_of(const PyThreadState *found, const PyThreadState *own)
{
    return found == own ? "own" : found ? "wrong" : "none";
}

/* Prints what a thread is told with no hint, and with its own state as one. */
static void *look(void *unused)
{
    PyThreadState own = {.thread_id = (unsigned long)pthread_self()}, other = {0};
    variables.before = variables.after = &other;
    variables.real = &own;
    printf("%s %s\n", name_of(own_state(NULL), &own), name_of(own_state(&own), &own));
    return unused;
}

int main(void)
{
    static PyThreadState first;
    variables.before = variables.real = variables.after = &first;
    own_state_init();
    pthread_t thread;
    pthread_create(&thread, NULL, look, NULL);
    pthread_join(thread, NULL);
    return variables.before != &first || variables.real != &first || variables.after != &first;
}
