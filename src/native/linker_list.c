#include "linker_list.h"

#include <dlfcn.h>
#include <pthread.h>

#include "basics.h"
#include "held_signals.h"
#include "safe_read.h"

static int read_changes(struct dl_phdr_info *loaded, size_t size, void *changes)
{
    (void)size;
    *(Changes *)changes = (Changes){loaded->dlpi_adds, loaded->dlpi_subs};
    return 1;
}

/* A forked child would inherit the lock that dl_iterate_phdr holds, and hang in its next dlopen.
 * This is no mutex, since the program's own callback of dl_iterate_phdr may call dlsym. */
static _Atomic int iterating, forking;
static _Atomic uintptr_t visitor; /* the one of those threads that has the lock */
enum { MOST_NAPS = 2000 };

static void nap(void) { syscall(SYS_nanosleep, &(struct timespec){0, MILLISECOND}, NULL); }

/* A visit waits for nothing, so it is waited for however long it takes. A thread that cannot begin
 * one is kept out by the program, perhaps by this very thread. The child then inherits the
 * program's own hold on the lock, as it would have. */
static void before_fork(void)
{
    forking++;
    for (int naps = 0; iterating > 0 && naps < MOST_NAPS; nap()) {
        uintptr_t holder = visitor;
        naps = holder && holder != thread_pointer() ? 0 : naps + 1;
    }
}

static void after_fork_in_parent(void) { forking--; }

static void after_fork_in_child(void)
{
    forking = iterating = 0;
    visitor = 0;
}

static _Atomic(const struct link_map *) first_map;
static const struct link_map *last_map; /* for visitors */

/* A second caller must not wait: it may be in a constructor, which dlopen waits for. */
void linker_list_init(void)
{
    static _Atomic bool has_begun;
    if (atomic_exchange(&has_begun, true))
        return;
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    const struct link_map *map = NULL;
    dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &map);
    first_map = map;
}

typedef struct {
    bool has_begun;
    Visitor *visit;
    void *data;
} Visit;

static int visit_with_lock(struct dl_phdr_info *loaded, size_t size, void *data)
{
    Visit *visit = data;
    /* Both writes also order the visits for ThreadSanitizer, which cannot see the linker's lock. */
    atomic_exchange(&visitor, thread_pointer());
    if (!visit->has_begun)
        for (last_map = first_map; last_map && last_map->l_next;)
            last_map = last_map->l_next;
    visit->has_begun = true;
    int result = visit->visit(loaded, size, visit->data);
    atomic_exchange(&visitor, thread_pointer());
    return result;
}

bool linker_list_visit(Visitor *visit, void *data)
{
    KernelMask mask = signals_hold();
    iterating++;
    bool may = forking == 0;
    if (may)
        dl_iterate_phdr(visit_with_lock, &(Visit){.visit = visit, .data = data});
    atomic_compare_exchange_strong(&visitor, &(uintptr_t){thread_pointer()}, 0);
    iterating--;
    signals_release(mask);
    return may;
}

/* dladdr waits for a dlopen that is under way in another thread. A fork does not wait for that,
 * since a constructor may be what forks. */
bool linker_list_settle(Changes *changes)
{
    if (!linker_list_visit(read_changes, changes))
        return false;
    dladdr(changes, &(Dl_info){0});
    return true;
}

/* 0 if it cannot be read. */
static uint64_t hash_end_of_list(const void *map, const void *slot)
{
    struct link_map copy;
    uintptr_t value = 0;
    if (!safe_read(&copy, map, sizeof copy) || (slot && !safe_read(&value, slot, sizeof value)))
        return 0;
    return hash_bytes(value, (const char *)&copy, sizeof copy);
}

void list_end_note(ListEnd *end, const struct dl_phdr_info *loaded)
{
    if (!last_map || last_map->l_name != loaded->dlpi_name)
        return;
    STORE(end->map, last_map);
    STORE(end->slot, end->last_hooked_slot);
    atomic_store(&end->hash, hash_end_of_list(last_map, end->last_hooked_slot));
}

bool list_end_has_moved(ListEnd *end)
{
    uint64_t hash = atomic_load(&end->hash);
    return !hash || hash != hash_end_of_list(LOAD(end->map), LOAD(end->slot));
}
