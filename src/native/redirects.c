#include "redirects.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>

#include "basics.h"
#include "elf_image.h"

typedef int Visitor(struct dl_phdr_info *, size_t, void *);
typedef struct {
    unsigned long long loads, unloads;
} Changes;

/* One round over the loaded images. */
typedef struct {
    Changes expected;
    size_t index;
    bool is_past_linker, binds_early, is_outdated;
} Round;

static const Redirect *redirects;
static size_t redirect_count;
static _Atomic bool is_installed;
static _Atomic unsigned long long loads_seen;

/* Under the dynamic linker's lock, which dl_iterate_phdr holds. */
static size_t images_seen;
static unsigned long long unloads_seen;
static bool has_rival_allocator, is_found[MAX_REDIRECTS];
static uintptr_t lowest_real = UINTPTR_MAX, highest_real;

static bool is_libc(const Image *image) { return image_definition(image, "__libc_start_main"); }

static bool is_rival_allocator(const Image *image)
{
    return image_definition(image, "malloc") && !is_libc(image);
}

static void set_real(const Redirect *redirect, uintptr_t address)
{
    *redirect->real = (void *)address;
    lowest_real = address < lowest_real ? address : lowest_real;
    highest_real = address > highest_real ? address : highest_real;
}

/* The first definition wins, as for the dynamic linker. dlsym will not do: in a program that is
 * not position-independent it can give a stub, which jumps through the very slot that we change. */
static void find_real_functions(const Image *image)
{
    for (size_t i = 0; i < redirect_count; i++) {
        const Redirect *each = &redirects[i];
        const ElfW(Sym) *symbol = is_found[i] ? NULL : image_definition(image, each->name);
        is_found[i] |= symbol != NULL;
        if (!symbol || (each->provider == OF_THE_ALLOCATOR &&
                        !image_holds(image, (uintptr_t)*redirects[0].real)))
            continue;
        uintptr_t address = image->loaded->dlpi_addr + symbol->st_value;
        if (ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC) /* on x86-64 it takes no argument */
            address = ((uintptr_t(*)(unsigned long))address)(getauxval(AT_HWCAP));
        set_real(each, address);
    }
}

static int learn_image(struct dl_phdr_info *loaded, size_t size, void *data)
{
    (void)size;
    Round *round = data;
    round->is_outdated = loaded->dlpi_adds != round->expected.loads;
    if (round->is_outdated)
        return 1;
    if (loaded->dlpi_subs != unloads_seen)
        images_seen = 0, unloads_seen = loaded->dlpi_subs;
    Image image;
    if (round->index++ >= images_seen && image_read(&image, loaded)) {
        find_real_functions(&image);
        has_rival_allocator |= is_rival_allocator(&image);
    }
    return 0;
}

void *redirect_of(const void *function)
{
    if ((uintptr_t)function < lowest_real || (uintptr_t)function > highest_real)
        return NULL;
    for (const Redirect *each = redirects; each < redirects + redirect_count; each++)
        if (*each->real == function)
            return each->hook;
    return NULL;
}

static uintptr_t choose_hook(Slot slot, void *data)
{
    const Round *round = data;
    if (!slot.unbound_name)
        return (uintptr_t)redirect_of((void *)LOAD(*slot.place));
    for (size_t i = 0; round->binds_early && i < redirect_count; i++)
        if (*redirects[i].real && slot.unbound_name[0] == redirects[i].name[0] &&
            strcmp(slot.unbound_name, redirects[i].name) == 0)
            return (uintptr_t)redirects[i].hook;
    return 0;
}

static uintptr_t choose_real(Slot slot, void *data)
{
    (void)data;
    for (size_t i = 0; i < redirect_count; i++)
        if (LOAD(*slot.place) == (uintptr_t)redirects[i].hook)
            return (uintptr_t)*redirects[i].real;
    return 0;
}

static int rewrite_image(struct dl_phdr_info *loaded, size_t size, void *data)
{
    (void)size;
    Round *round = data;
    round->is_outdated = loaded->dlpi_adds != round->expected.loads ||
                         loaded->dlpi_subs != round->expected.unloads;
    if (round->is_outdated)
        return 1;
    bool is_linker = loaded->dlpi_addr == getauxval(AT_BASE), is_wanted = LOAD(is_installed);
    round->is_past_linker |= is_linker;
    Image image;
    if (round->index++ < images_seen && is_wanted)
        return 0;
    images_seen = is_wanted ? round->index : 0;
    /* What an allocator maps is not live memory, and our own calls must reach the real thing. */
    if (!image_read(&image, loaded) || is_rival_allocator(&image) ||
        image_holds(&image, (uintptr_t)&redirects) || (is_linker && !is_libc(&image)))
        return 0;
    /* With RTLD_DEEPBIND a call may come to be bound to another allocator than the process's.
     * What is listed before the linker was there from the start, and has no such flag. */
    round->binds_early = !round->is_past_linker || !has_rival_allocator;
    image_rewrite_slots(&image, is_wanted ? choose_hook : choose_real, round);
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
enum { MOST_NAPS = 2000 };

static void nap(void) { syscall(SYS_nanosleep, &(struct timespec){0, MILLISECOND}, NULL); }

static void before_fork(void)
{
    forking++;
    for (int naps = 0; iterating > 0 && naps < MOST_NAPS; naps++)
        nap();
}

static void after_fork_in_parent(void) { forking--; }
static void after_fork_in_child(void) { forking = iterating = 0; }

static bool iterate_unless_forking(Visitor *visit, void *data)
{
    iterating++;
    bool may = forking == 0;
    if (may)
        dl_iterate_phdr(visit, data);
    iterating--;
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
    int saved_errno = errno;
    bool is_done = false;
    Changes changes;
    for (int attempt = 0; !is_done && attempt < ATTEMPTS; attempt++) {
        if (!iterate_unless_forking(read_changes, &changes))
            break;
        dladdr(&changes, &(Dl_info){0});
        is_done = visit_images(learn_image, changes) &&
                  (!rewrites || visit_images(rewrite_image, changes));
    }
    if (is_done)
        STORE(loads_seen, changes.loads);
    errno = saved_errno;
    return is_done;
}

static void update_images(bool rewrites)
{
    for (int naps = 0; !try_to_update_images(rewrites) && naps < MOST_NAPS; naps++)
        nap();
}

void redirects_prepare(const Redirect *given, size_t count)
{
    if (!redirects)
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    redirects = given;
    redirect_count = count;
    update_images(false);
}

void redirects_install(void)
{
    STORE(is_installed, true);
    update_images(true);
}

void redirects_follow(void)
{
    Changes changes;
    if (LOAD(is_installed) && iterate_unless_forking(read_changes, &changes) &&
        changes.loads != LOAD(loads_seen))
        try_to_update_images(true); /* if that fails, the next call catches up */
}

void redirects_remove(void)
{
    STORE(is_installed, false);
    update_images(true);
}
