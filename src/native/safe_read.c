#include "safe_read.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "memory_file.h"
#include "settings.h"

static pid_t own_pid;

static bool can_read(void)
{
    pid_t copy = 0;
    return safe_read(&copy, &own_pid, sizeof copy) && copy == own_pid;
}

bool safe_read_init(void)
{
    own_pid = getpid();
    return (!settings.filter_forbids_reads && can_read()) || (memory_file_keep_open() && can_read());
}

static bool has_no_executable(void)
{
    char byte;
    return syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", &byte, 1) < 0 && errno == ENOENT &&
           syscall(SYS_faccessat, AT_FDCWD, "/proc/self", F_OK) == 0;
}

bool safe_read_check(void)
{
    if (!memory_file_is_used() && can_read())
        return true;
    if (memory_file_is_used() ? has_no_executable() : errno == ESRCH)
        return false;
    memory_file_keep_open();
    return true;
}

bool safe_read(void *into, const void *address, size_t size)
{
    if (memory_file_is_used() || settings.filter_forbids_reads)
        return memory_file_read(into, address, size);
    struct iovec local = {into, size}, remote = {(void *)address, size};
    return syscall(SYS_process_vm_readv, own_pid, &local, 1UL, &remote, 1UL, 0UL) == (long)size;
}

bool safe_read_words(uintptr_t *into, const void *const *addresses, size_t count)
{
    if (memory_file_is_used() || settings.filter_forbids_reads) {
        size_t done = 0;
        while (done < count && memory_file_read(&into[done], addresses[done], sizeof *into))
            done++;
        return done == count;
    }
    struct iovec local = {into, count * sizeof *into}, remote[MOST_WORDS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        remote[i] = (struct iovec){(void *)addresses[i], sizeof *into};
    return syscall(SYS_process_vm_readv, own_pid, &local, 1UL, remote, count, 0UL) ==
           (long)local.iov_len;
}

const void *window_read(Window *window, const void *address, size_t size)
{
    uintptr_t start = (uintptr_t)address, end = start + size;
    if (size > WINDOW_LONGEST_READ || end < start)
        return NULL;
    if (start < window->start || end > window->end) {
        uintptr_t page = start & ~(uintptr_t)(WINDOW_PAGE - 1);
        size_t length = end - page > WINDOW_PAGE ? end - page : WINDOW_PAGE;
        window_clear(window);
        if (!safe_read(window->bytes, (const void *)page, length))
            return NULL;
        window->start = page;
        window->end = page + length;
    }
    return window->bytes + (start - window->start);
}
