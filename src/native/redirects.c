#include "redirects.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>

#include "basics.h"
#include "elf_image.h"
#include "held_signals.h"
#include "safe_read.h"

typedef int Visitor(struct dl_phdr_info *, size_t, void *);
typedef struct {
    unsigned long long loads, unloads;
} Changes;

/* One round over the loaded images. */
typedef struct {
    Changes expected;
    size_t index;
    const struct link_map *last_map;
    bool is_past_linker, is_outdated;
} Round;

static const Redirect *redirects;
static size_t redirect_count;
static uintptr_t lowest_hook = UINTPTR_MAX, highest_hook;
static const struct link_map *first_map;
static _Atomic bool is_installed;
static _Atomic uintptr_t lowest_real = UINTPTR_MAX, highest_real;

/* Under the dynamic linker's lock, which dl_iterate_phdr holds. */
static size_t images_seen;
static unsigned long long unloads_seen;
static struct {
    const ElfW(Sym) *first;
    bool has_rival; /* another image defines that name too */
} definitions[MAX_REDIRECTS];
static const void *last_hooked_slot;

/* What a load would change. It adds to the end of the linker's list, and a library that is loaded
 * again at the same place has lost its hooks. */
static struct {
    _Atomic(const void *) map, slot;
    _Atomic uint64_t hash;
} end_of_list;

static bool is_libc(const Image *image) { return image_definition(image, "__libc_start_main"); }

static bool is_rival_allocator(const Image *image)
{
    return image_definition(image, "malloc") && !is_libc(image);
}

static void set_real(const Redirect *redirect, uintptr_t address)
{
    if (*redirect->real == (void *)address)
        return;
    __atomic_store_n(redirect->real, (void *)address, __ATOMIC_RELEASE);
    if (address && address < LOAD(lowest_real))
        STORE(lowest_real, address);
    if (address > LOAD(highest_real))
        STORE(highest_real, address);
}

/* The first definition wins, as for the dynamic linker. dlsym will not do: in a program that is
 * not position-independent it can give a stub, which jumps through the very slot that we change. */
static void find_real_functions(const Image *image)
{
    for (size_t i = 0; i < redirect_count; i++) {
        const Redirect *each = &redirects[i];
        const ElfW(Sym) *symbol = image_definition(image, each->name);
        if (symbol && definitions[i].first && symbol != definitions[i].first)
            definitions[i].has_rival = true;
        if (!symbol || definitions[i].first)
            continue;
        definitions[i].first = symbol;
        if (each->provider == OF_THE_ALLOCATOR &&
            !image_holds(image, (uintptr_t)*redirects[0].real))
            continue;
        uintptr_t address = image->loaded->dlpi_addr + symbol->st_value;
        if (ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC) /* on x86-64 it takes no argument */
            address = ((uintptr_t(*)(unsigned long))address)(getauxval(AT_HWCAP));
        set_real(each, address);
    }
}

/* Another function may come to lie where one of an unloaded library was. */
static void forget_unloaded_functions(void)
{
    for (size_t i = 0; i < redirect_count; i++)
        if (!definitions[i].first)
            set_real(&redirects[i], 0);
}

static int learn_image(struct dl_phdr_info *loaded, size_t size, void *data)
{
    (void)size;
    Round *round = data;
    round->is_outdated = loaded->dlpi_adds != round->expected.loads;
    if (round->is_outdated)
        return 1;
    if (loaded->dlpi_subs != unloads_seen) {
        unloads_seen = loaded->dlpi_subs;
        images_seen = 0;
        memset(definitions, 0, sizeof definitions);
    }
    Image image;
    if (round->index++ >= images_seen && image_read(&image, loaded))
        find_real_functions(&image);
    return 0;
}

void *redirect_of(const void *function)
{
    if ((uintptr_t)function < LOAD(lowest_real) || (uintptr_t)function > LOAD(highest_real))
        return NULL;
    for (const Redirect *each = redirects; each < redirects + redirect_count; each++)
        if (__atomic_load_n(each->real, __ATOMIC_ACQUIRE) == function)
            return each->hook;
    return NULL;
}

/* Whether a call that has yet to be bound is sure to go to the real function. With RTLD_DEEPBIND
 * or a symbol version it may go to a rival, but what is listed before the linker was there from
 * the start and has no such flag. Only the linker can keep a library loaded for its callers. */
static bool can_bind_early(size_t index, const Round *round)
{
    bool has_rival = definitions[index].has_rival || definitions[0].has_rival;
    return *redirects[index].real && redirects[index].provider != OF_A_LIBRARY &&
           !(has_rival && round->is_past_linker);
}

static void *hook_for(Slot slot, const Round *round)
{
    if (!slot.unbound_name)
        return redirect_of((void *)LOAD(*slot.place));
    for (size_t i = 0; i < redirect_count; i++)
        if (slot.unbound_name[0] == redirects[i].name[0] &&
            strcmp(slot.unbound_name, redirects[i].name) == 0 && can_bind_early(i, round))
            return redirects[i].hook;
    return NULL;
}

static uintptr_t choose_hook(Slot slot, void *round)
{
    uintptr_t hook = (uintptr_t)hook_for(slot, round), present = LOAD(*slot.place);
    if (hook || (present >= lowest_hook && present <= highest_hook))
        last_hooked_slot = (const void *)slot.place;
    return hook;
}

static uintptr_t choose_real(Slot slot, void *data)
{
    (void)data;
    for (size_t i = 0; i < redirect_count; i++)
        if (LOAD(*slot.place) == (uintptr_t)redirects[i].hook)
            return (uintptr_t)*redirects[i].real;
    return 0;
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

static void begin_rewriting(Round *round)
{
    forget_unloaded_functions();
    if (images_seen == 0)
        last_hooked_slot = NULL;
    for (round->last_map = first_map; round->last_map && round->last_map->l_next;)
        round->last_map = round->last_map->l_next;
}

static void end_rewriting(const Round *round)
{
    STORE(end_of_list.map, round->last_map);
    STORE(end_of_list.slot, last_hooked_slot);
    atomic_store(&end_of_list.hash, hash_end_of_list(round->last_map, last_hooked_slot));
}

/* What an allocator maps is not live memory, and our own calls must reach the real thing. */
static bool gets_hooks(const Image *image, bool is_linker)
{
#ifdef __SANITIZE_THREAD__
    if (is_libc(image))
        return false; /* it allocates for a new thread before the sanitizer is ready there */
#endif
    return !is_rival_allocator(image) && !image_holds(image, (uintptr_t)&redirects) &&
           (!is_linker || is_libc(image));
}

static int rewrite_image(struct dl_phdr_info *loaded, size_t size, void *data)
{
    (void)size;
    Round *round = data;
    round->is_outdated = loaded->dlpi_adds != round->expected.loads ||
                         loaded->dlpi_subs != round->expected.unloads;
    if (round->is_outdated)
        return 1;
    if (round->index == 0)
        begin_rewriting(round);
    bool is_linker = loaded->dlpi_addr == getauxval(AT_BASE), is_wanted = LOAD(is_installed);
    round->is_past_linker |= is_linker;
    if (round->index++ >= images_seen || !is_wanted) {
        images_seen = is_wanted ? round->index : 0;
        Image image;
        if (image_read(&image, loaded) && gets_hooks(&image, is_linker))
            image_rewrite_slots(&image, is_wanted ? choose_hook : choose_real, round);
    }
    if (round->last_map && round->last_map->l_name == loaded->dlpi_name)
        end_rewriting(round);
    return 0;
}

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

typedef struct {
    Visitor *visit;
    void *data;
} Visit;

static int visit_with_lock(struct dl_phdr_info *loaded, size_t size, void *data)
{
    const Visit *visit = data;
    /* Both writes also order the visits for ThreadSanitizer, which cannot see the linker's lock. */
    atomic_exchange(&visitor, thread_pointer());
    int result = visit->visit(loaded, size, visit->data);
    atomic_exchange(&visitor, thread_pointer());
    return result;
}

static bool iterate_unless_forking(Visitor *visit, void *data)
{
    KernelMask mask = signals_hold();
    iterating++;
    bool may = forking == 0;
    if (may)
        dl_iterate_phdr(visit_with_lock, &(Visit){visit, data});
    atomic_compare_exchange_strong(&visitor, &(uintptr_t){thread_pointer()}, 0);
    iterating--;
    signals_release(mask);
    return may;
}

static bool visit_images(Visitor *visit, Changes expected)
{
    Round round = {.expected = expected};
    return iterate_unless_forking(visit, &round) && !round.is_outdated;
}

/* An image is listed before it is relocated. dladdr waits for a dlopen that is under way in
 * another thread, so all images are whole unless one more has been loaded since. */
static bool try_to_update_images(bool rewrites)
{
    enum { ATTEMPTS = 20 };
    bool is_done = false;
    Changes changes;
    for (int attempt = 0; !is_done && attempt < ATTEMPTS; attempt++) {
        if (!iterate_unless_forking(read_changes, &changes))
            break;
        dladdr(&changes, &(Dl_info){0});
        is_done = visit_images(learn_image, changes) &&
                  (!rewrites || visit_images(rewrite_image, changes));
    }
    return is_done;
}

static bool update_images(bool rewrites)
{
    for (int naps = 0; naps < MOST_NAPS; naps++, nap())
        if (try_to_update_images(rewrites))
            return true;
    return false;
}

bool redirects_prepare(const Redirect *given, size_t count)
{
    if (!redirects) {
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
        dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &first_map);
        redirects = given;
        redirect_count = count;
        for (size_t i = 0; i < count; i++) {
            uintptr_t hook = (uintptr_t)given[i].hook;
            lowest_hook = hook < lowest_hook ? hook : lowest_hook;
            highest_hook = hook > highest_hook ? hook : highest_hook;
        }
    }
    return update_images(false);
}

bool redirects_install(void)
{
    STORE(is_installed, true);
    return update_images(true);
}

/* It takes the linker's lock only after a load, which took that lock too. A caller may hold the
 * GIL, which a callback of dl_iterate_phdr may wait for under the lock, as threadpoolctl's does. */
void redirects_follow(void)
{
    if (!LOAD(is_installed))
        return;
    int saved_errno = errno;
    uint64_t hash = atomic_load(&end_of_list.hash);
    if (!hash || hash != hash_end_of_list(LOAD(end_of_list.map), LOAD(end_of_list.slot)))
        try_to_update_images(true); /* if that fails, the next call catches up */
    errno = saved_errno;
}

void redirects_remove(void)
{
    STORE(is_installed, false);
    update_images(true);
}
