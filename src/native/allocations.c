#include "heap_python.h"

#include "allocations.h"
#include "heap_countdown.h"
#include "heap_free_lists.h"
#include "heap_hooks.h"
#include "heap_ledger.h"
#include "heap_origin.h"
#include "redirects.h"

static bool is_hooked; /* a forked child inherits the hooks */

void allocations_start(void)
{
    countdowns_init();
    origin_init();
    if (!is_hooked) {
        is_hooked = heap_hooks_install();
        if (!is_hooked)
            return;
        heap_python_install();
    }
    ledger_open();
}

void allocations_end(void)
{
    ledger_close();
    free_lists_restore();
}

void allocations_stop(void)
{
    ledger_close();
    if (!is_hooked || !Py_IsInitialized())
        return;
    free_lists_restore();
    heap_python_remove();
    redirects_remove();
    is_hooked = false;
}

void allocations_follow_libraries(void) { redirects_follow(); }

void allocations_forget(void) { ledger_forget(); }
