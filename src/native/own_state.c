/* The thread-local variables of all that a process loads at its start lie at fixed distances from
 * the thread pointer. So CPython's variable is found once, and then read in any thread. */
#include "own_state.h"

#include <link.h>
#include <pthread.h>
#include <sys/auxv.h>

#include "basics.h"
#include "safe_read.h"

static ptrdiff_t distance; /* 0 if it is not known, or not fixed */

typedef struct {
    const PyThreadState *volatile *words; /* the interpreter's variables, for this thread */
    size_t count;
} Variables;

/* What dlopen loads is listed after the dynamic linker, so the search ends there. */
static int note_variables(struct dl_phdr_info *image, size_t Py_UNUSED(size), void *found)
{
    size_t bytes = 0;
    bool is_interpreter = false;
    for (int i = 0; i < image->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &image->dlpi_phdr[i];
        uintptr_t start = image->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD)
            is_interpreter |= (uintptr_t)PyGILState_GetThisThreadState - start < segment->p_memsz;
        if (segment->p_type == PT_TLS)
            bytes = segment->p_memsz;
    }
    if (is_interpreter && image->dlpi_tls_data)
        *(Variables *)found = (Variables){image->dlpi_tls_data, bytes / sizeof(void *)};
    uintptr_t linker = getauxval(AT_BASE); /* 0 if the linker was run as the program */
    return !linker || image->dlpi_addr == linker;
}

/* Other variables can hold the same pointer, but clearing them does not change the answer. */
static bool is_read_by_getter(const PyThreadState *volatile *word)
{
    const PyThreadState *state = PyGILState_GetThisThreadState();
    if (!state || *word != state)
        return false;
    *word = NULL;
    bool is_read = PyGILState_GetThisThreadState() == NULL;
    *word = state;
    return is_read;
}

void own_state_init(void)
{
    if (OWN_STATE_GETTER_IS_SIGNAL_SAFE)
        return;
    Variables found = {0};
    dl_iterate_phdr(note_variables, &found);
    for (size_t i = 0; i < found.count && !distance; i++)
        if (is_read_by_getter(&found.words[i]))
            distance = (ptrdiff_t)((uintptr_t)&found.words[i] - thread_pointer());
}

const PyThreadState *own_state(const PyThreadState *last_known)
{
    if (OWN_STATE_GETTER_IS_SIGNAL_SAFE)
        return PyGILState_GetThisThreadState();
    if (distance)
        return *(const PyThreadState *const volatile *)(thread_pointer() + (uintptr_t)distance);
    unsigned long owner;
    bool is_read = last_known && safe_read(&owner, &last_known->thread_id, sizeof owner);
    return is_read && owner == (unsigned long)pthread_self() ? last_known : NULL;
}
