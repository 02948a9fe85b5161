/* Decodes line tables, at a cost that does not grow with the length of the code.
 * For the handler and the observer. */
#ifndef SCALEPROF_LINE_TABLES_H
#define SCALEPROF_LINE_TABLES_H

#include "cpython.h"

typedef struct {
    const PyCodeObject *copy; /* of the code object's header */
    uint64_t identity;        /* differs for every code object that has lived at its address */
    uint8_t buffer[16384];
} LineTable;

/* Gives the decoder as it stands just past `position`. False if the table cannot be read. */
bool line_table_decode(LineTable *table, ptrdiff_t position, LineDecoder *result);

#endif
