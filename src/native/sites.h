/* Turns a code object and a position in it into a function and a line. */
#ifndef SCALEPROF_SITES_H
#define SCALEPROF_SITES_H

#include "cpython.h"

#include "line_tables.h"
#include "safe_read.h"
#include "spool_format.h"

typedef struct {
    uint64_t function;
    int32_t line;
    bool has_started;
    bool is_call;
} Site;

/* One walker's latest lookups. The shared cache spreads a stack over dozens of pages, each of
 * which is cold in the handler, and these fill two. */
enum { RECENT_SITES = 256 };
typedef struct {
    uint64_t key;
    Site site;
} RecentSite;

/* Working space, which is too large for the handler's stack. It must start out as zeros. */
typedef struct {
    RecentSite recent[RECENT_SITES];
    PyCodeObject code, code_again;
    FunctionRecord function;
    Window window;
    LineTable line_table;
} SiteScratch;

typedef enum { LOOKUP_OK, LOOKUP_UNREADABLE, LOOKUP_RING_FULL } Lookup;

/* GIL holder, before any lookup into a new spool. */
void sites_init(const char *command, size_t size);

/* Handler or observer. The frame's code may be any address at all. */
Lookup site_lookup(Frame frame, SiteScratch *scratch, Site *site);

/* Handler, for a frame that was just looked up. By its instruction as it is now. */
bool site_calls_python(Frame frame);

/* Handler. `trace` may be any address at all. */
bool trace_has_code_at(const void *trace, uintptr_t pc);

#endif
