/* The writing end of the spool. */
#ifndef SCALEPROF_SPOOL_H
#define SCALEPROF_SPOOL_H

#include <stddef.h>
#include <sys/uio.h>

#include "spool_format.h"

extern Spool *spool;

/* Maps a new spool and returns its descriptor, or -1. It replaces the old one at the same address,
 * so that a writer that was held up until now does not fault. */
int spool_create(void);

/* Hands `message`, and `descriptor` unless it is -1, to the launcher. Never blocks. */
bool spool_announce(const char *address, const void *message, size_t size, int descriptor);

/* Safe in the signal handler. The profile gets a warning for each TROUBLE_ bit. */
static inline void spool_note_trouble(uint64_t bit) { atomic_fetch_or(&spool->troubles, bit); }

/* Safe in the signal handler. False if the ring is full, or if the caller was held up for so long
 * that the reader has abandoned the record. */
bool spool_write(RecordType type, const void *record, size_t size);

/* The same for a record in several parts, each of which is padded to whole words. */
bool spool_write_parts(RecordType type, const struct iovec *parts, int count);

/* Safe in the signal handler. Whether the launcher has been told what `id` stands for. The
 * answer may turn false again, since only so many ids are remembered. */
bool spool_has_defined(uint64_t id);
bool spool_define(uint64_t id, RecordType type, const void *record, size_t size);

#endif
