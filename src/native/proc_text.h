/* Reads a file of /proc. It takes a descriptor for a moment. */
#ifndef SCALEPROF_PROC_TEXT_H
#define SCALEPROF_PROC_TEXT_H

#include <fcntl.h>

#include "basics.h"

/* Empty if it cannot be read. By bare system calls, which no preloaded I/O library hears of. */
static inline void read_proc_text(const char *path, char *text, size_t room)
{
    long descriptor = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    long size = descriptor < 0 ? 0 : syscall(SYS_read, descriptor, text, room - 1);
    if (descriptor >= 0)
        syscall(SYS_close, descriptor);
    text[larger(size, 0)] = '\0';
}

#endif
