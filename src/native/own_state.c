/* The thread-local variables of all that a process loads at its start lie at fixed distances from
 * the thread pointer. So CPython's variable is found once, and then read in any thread. */
#include "own_state.h"

#include <link.h>
#include <pthread.h>

#include "basics.h"
#include "safe_read.h"

static ptrdiff_t distance; /* 0 if it is not known, or not fixed */

typedef struct {
    const PyThreadState *const *words; /* the interpreter's variables, for this thread */
    size_t count;
    size_t all_bytes; /* of all libraries */
} Variables;

static int note_variables(struct dl_phdr_info *image, size_t Py_UNUSED(size), void *data)
{
    Variables *found = data;
    size_t bytes = 0;
    bool is_interpreter = false;
    for (int i = 0; i < image->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &image->dlpi_phdr[i];
        uintptr_t start = image->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD)
            is_interpreter |= (uintptr_t)PyGILState_GetThisThreadState - start < segment->p_memsz;
        if (segment->p_type == PT_TLS) {
            bytes = segment->p_memsz;
            found->all_bytes += bytes + segment->p_align;
        }
    }
    if (is_interpreter && image->dlpi_tls_data) {
        found->words = image->dlpi_tls_data;
        found->count = bytes / sizeof(void *);
    }
    return 0;
}

void own_state_init(void)
{
    if (OWN_STATE_GETTER_IS_SIGNAL_SAFE)
        return;
    const PyThreadState *state = PyGILState_GetThisThreadState();
    Variables found = {0};
    Py_BEGIN_ALLOW_THREADS /* which clears the other variable that holds the state */
    dl_iterate_phdr(note_variables, &found);
    for (size_t i = 0; state && i < found.count; i++) {
        ptrdiff_t apart = (ptrdiff_t)((uintptr_t)&found.words[i] - thread_pointer());
        if (found.words[i] == state && (size_t)labs(apart) <= found.all_bytes)
            distance = apart;
    }
    Py_END_ALLOW_THREADS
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
