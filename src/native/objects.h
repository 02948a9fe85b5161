/* Reads Python objects without the GIL. Any address may be stale, so every answer can be wrong
 * and has to be checked against another. For the observer. */
#ifndef SCALEPROF_OBJECTS_H
#define SCALEPROF_OBJECTS_H

#include "cpython_objects.h"

/* Like safe_read, but it keeps the bytes that follow, so that an object costs one system call.
 * `object_kind` and `peek_afresh` drop what was kept. */
bool peek(void *into, const void *address, size_t size);
void peek_afresh(void);

/* While on, `peek` keeps whole pages and never reads them again. For many neighbouring objects,
 * where an answer that is out of date does no harm. */
void peek_in_bulk(bool is_on);

/* NULL if it cannot be read. */
const void *peek_pointer(const void *address);

typedef enum {
    OBJECT_GONE,
    OBJECT_COROUTINE, /* or an asynchronous generator */
    OBJECT_GENERATOR,
    OBJECT_FORWARDER, /* an awaitable whose first field is what it passes everything on to */
    OBJECT_LOOP_HOLDER,
    OBJECT_C_TASK,   /* also of a subclass */
    OBJECT_INSTANCE, /* of any other class that was made at run time */
    OBJECT_OTHER,
} ObjectKind;

ObjectKind object_kind(const void *object);

/* A class can be freed and another take its address, so kinds are remembered only for a while. */
void objects_forget_types(void);

/* These find a key or a name by its address, so a string must be interned. NULL if it is absent. */
const void *dict_value(const void *dict, const void *key);
const void *instance_attribute(const void *instance, const void *name);

#endif
