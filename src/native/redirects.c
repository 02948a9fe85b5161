#include "redirects.h"

#include <errno.h>
#include <string.h>
#include <sys/auxv.h>

#include "basics.h"
#include "elf_image.h"
#include "linker_list.h"

/* One round over the loaded images. */
typedef struct {
    Changes expected;
    size_t index;
    bool is_past_linker, is_outdated;
} Round;

static const Redirect *redirects;
static size_t redirect_count;
static uintptr_t lowest_hook = UINTPTR_MAX, highest_hook;
static _Atomic bool is_installed;
static _Atomic uintptr_t lowest_real = UINTPTR_MAX, highest_real;

/* Under the dynamic linker's lock, which dl_iterate_phdr holds. */
static size_t images_seen;
static unsigned long long unloads_seen;
static struct {
    const ElfW(Sym) *first;
    bool has_rival; /* another image defines that name too */
} definitions[MAX_REDIRECTS];
static ListEnd list_end;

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
        list_end.last_hooked_slot = (const void *)slot.place;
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
        forget_unloaded_functions();
    if (images_seen == 0)
        list_end.last_hooked_slot = NULL;
    bool is_linker = loaded->dlpi_addr == getauxval(AT_BASE), is_wanted = LOAD(is_installed);
    round->is_past_linker |= is_linker;
    if (round->index++ >= images_seen || !is_wanted) {
        images_seen = is_wanted ? round->index : 0;
        Image image;
        if (image_read(&image, loaded) && gets_hooks(&image, is_linker))
            image_rewrite_slots(&image, is_wanted ? choose_hook : choose_real, round);
    }
    list_end_note(&list_end, loaded);
    return 0;
}

static bool visit_images(Visitor *visit, Changes expected)
{
    Round round = {.expected = expected};
    return linker_list_visit(visit, &round) && !round.is_outdated;
}

static bool try_to_update_images(bool rewrites)
{
    enum { ATTEMPTS = 20 };
    bool is_done = false;
    Changes changes;
    for (int attempt = 0; !is_done && attempt < ATTEMPTS; attempt++) {
        if (!linker_list_settle(&changes))
            break;
        is_done = visit_images(learn_image, changes) &&
                  (!rewrites || visit_images(rewrite_image, changes));
    }
    return is_done;
}

static bool update_images(bool rewrites)
{
    enum { MOST_NAPS = 2000 };
    for (int naps = 0; naps < MOST_NAPS; naps++) {
        if (try_to_update_images(rewrites))
            return true;
        syscall(SYS_nanosleep, &(struct timespec){0, MILLISECOND}, NULL);
    }
    return false;
}

bool redirects_prepare(const Redirect *given, size_t count)
{
    if (!redirects) {
        linker_list_init();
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
    if (list_end_has_moved(&list_end))
        try_to_update_images(true); /* if that fails, the next call catches up */
    errno = saved_errno;
}

void redirects_remove(void)
{
    STORE(is_installed, false);
    update_images(true);
}
