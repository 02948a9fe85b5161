/* /proc/self/mem, for safe reads where process_vm_readv is refused. It takes one descriptor with
 * a high number. If the program puts a file of its own there, that is at worst read. */
#ifndef SCALEPROF_MEMORY_FILE_H
#define SCALEPROF_MEMORY_FILE_H

#include <stdbool.h>
#include <stddef.h>

/* Opens it, unless it is still open. */
bool memory_file_keep_open(void);

/* Also for a forked child, whose copy reads the parent. */
void memory_file_close(void);

/* Safe in the signal handler. */
bool memory_file_is_used(void);
bool memory_file_read(void *into, const void *address, size_t size);

#endif
