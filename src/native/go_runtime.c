/* The dynamic linker's lock may be held by a thread that waits for ours, or, in a forked child, by
 * none. So its list is read with no lock, and with reads that cannot fault. */
#include "go_runtime.h"

#include <stdlib.h>
#include <string.h>

#include "elf_image.h"
#include "safe_read.h"

enum { MAX_LIBRARIES = 4096, MAX_SEGMENTS = 32 };

typedef struct {
    struct dl_phdr_info loaded;
    ElfW(Phdr) segments[MAX_SEGMENTS];
} Library;

static bool read_library(Library *library, uintptr_t base)
{
    ElfW(Ehdr) header;
    if (!safe_read(&header, (const void *)base, sizeof header) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_phnum > MAX_SEGMENTS)
        return false;
    library->loaded = (struct dl_phdr_info){
        .dlpi_addr = base, .dlpi_phdr = library->segments, .dlpi_phnum = header.e_phnum};
    return safe_read(library->segments, (const void *)(base + header.e_phoff),
                     header.e_phnum * sizeof *library->segments);
}

static bool has_go_build_id(const Library *library)
{
    static const char type_and_owner[] = {4, 0, 0, 0, 'G', 'o', 0, 0};
    char notes[512];
    for (int i = 0; i < library->loaded.dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->segments[i];
        size_t size = segment->p_memsz < sizeof notes ? segment->p_memsz : sizeof notes;
        if (segment->p_type == PT_NOTE &&
            safe_read(notes, (const void *)(library->loaded.dlpi_addr + segment->p_vaddr), size) &&
            memmem(notes, size, type_and_owner, sizeof type_and_owner))
            return true;
    }
    return false;
}

/* A build can leave out the note. A library whose handler is installed may be read directly. */
static bool is_go(const Library *library, uintptr_t handler)
{
    if (!handler)
        return has_go_build_id(library);
    Image image = {.loaded = &library->loaded};
    return image_holds(&image, handler) &&
           (has_go_build_id(library) ||
            (image_read(&image, &library->loaded) && image_definition(&image, "crosscall2")));
}

/* With musl, Go's runtime cannot be loaded into a running process. */
static bool finds_go(uintptr_t handler)
{
#ifdef __GLIBC__
    struct link_map each = {.l_next = _r_debug.r_map};
#else
    struct link_map each = {0};
#endif
    Library library;
    for (int i = 0; i < MAX_LIBRARIES && each.l_next && safe_read(&each, each.l_next, sizeof each);
         i++)
        if (read_library(&library, each.l_addr) && is_go(&library, handler))
            return true;
    return false;
}

bool go_is_loaded(void) { return finds_go(0); }

bool go_preempts_with(uintptr_t handler)
{
    if (!finds_go(handler))
        return false;
    const char *debug_settings = getenv("GODEBUG");
    return !debug_settings || !strstr(debug_settings, "asyncpreemptoff=1");
}
