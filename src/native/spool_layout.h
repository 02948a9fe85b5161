/* The spool's records and constants as the compiler sees them. The launcher compares this with
 * what scaleprof/_record/spool.py expects before it reads anything. */
#ifndef SCALEPROF_SPOOL_LAYOUT_H
#define SCALEPROF_SPOOL_LAYOUT_H

#include <stdint.h>

typedef struct {
    const char *name; /* NULL in the last */
    int64_t value;    /* a constant's value, a record's size or a field's offset */
    const char *type; /* a field's, as Python's struct module spells it */
} LayoutEntry;

extern const LayoutEntry spool_layout[];

/* A hash of it all, by which a spool from another build is refused. */
uint64_t spool_layout_id(void);

#endif
