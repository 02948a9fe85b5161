#include "memory_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "basics.h"

enum { WANTED_NUMBER = 1000 };

static _Atomic int descriptor = -1;
static struct stat identity;

static bool is_still_ours(void)
{
    struct stat now;
    return descriptor >= 0 && syscall(SYS_fstat, LOAD(descriptor), &now) == 0 &&
           now.st_dev == identity.st_dev && now.st_ino == identity.st_ino;
}

bool memory_file_keep_open(void)
{
    if (is_still_ours())
        return true;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    long number = limit.rlim_cur > WANTED_NUMBER ? WANTED_NUMBER : (long)limit.rlim_cur - 1;
    long low = syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (low < 0)
        return false;
    long high = syscall(SYS_fcntl, low, F_DUPFD_CLOEXEC, number);
    syscall(SYS_close, low);
    if (high < 0)
        return false;
    syscall(SYS_fstat, high, &identity);
    descriptor = (int)high;
    return true;
}

void memory_file_close(void)
{
    if (is_still_ours())
        syscall(SYS_close, LOAD(descriptor));
    descriptor = -1;
}

bool memory_file_is_used(void) { return LOAD(descriptor) >= 0; }

bool memory_file_read(void *into, const void *address, size_t size)
{
    return syscall(SYS_pread64, LOAD(descriptor), into, size, (off_t)address) == (long)size;
}
