"""Whether the job's limits leave room for a profiler.

A job may need nearly all that it is given. So it is profiled only where our share is about a
twentieth or less. This is imported before anything else, and imports next to nothing.
"""

import os
import resource

# The sampler maps some 35 MiB in each process of the job.
_LEAST_SAMPLED_MEMORY_BYTES = 700 << 20
# The launcher and its helpers are about ten tasks, and each sampled process has up to two more.
_LEAST_FREE_TASKS = 256
# These are for the launcher's own work. It lifts the soft limits on descriptors and the stack.
_LEAST_MEMORY_BYTES = 200 << 20
_LEAST_DESCRIPTORS = 16
_LEAST_STACK_BYTES = 128 << 10

STACK_BYTES = 8 << 20  # what Python's compiler and its checks of recursion reckon with
UNLIMITED = 1 << 62

given_limits: list[tuple[int, tuple[int, int]]] = []  # those that have been lifted, as they were


def soft_limit(kind: int) -> int:
    return _as_number(resource.getrlimit(kind)[0])


def hard_limit(kind: int) -> int:
    return _as_number(resource.getrlimit(kind)[1])


def _as_number(limit: int) -> int:
    return UNLIMITED if limit < 0 else limit


def has_memory_limit() -> bool:
    return min(soft_limit(resource.RLIMIT_AS), soft_limit(resource.RLIMIT_DATA)) < UNLIMITED


def lift_own_limits() -> None:
    """The launcher may need more than the program, which gets `given_limits` back."""
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_CPU, resource.RLIMIT_STACK):
        given = resource.getrlimit(kind)
        wanted = min(hard_limit(kind), STACK_BYTES if kind == resource.RLIMIT_STACK else UNLIMITED)
        if wanted > soft_limit(kind):
            try:
                resource.setrlimit(kind, (given[1] if wanted == UNLIMITED else wanted, given[1]))
            except (OSError, ValueError):  # a sandbox may refuse
                continue
            given_limits.append((kind, given))


def shortage(is_sampled: bool = True) -> str | None:
    """Names a limit that is too tight to share with a profiler."""
    least_bytes = _LEAST_SAMPLED_MEMORY_BYTES if is_sampled else _LEAST_MEMORY_BYTES
    for kind, what, option in (
        (resource.RLIMIT_AS, "address space", "-v"),
        (resource.RLIMIT_DATA, "data", "-d"),
    ):
        if (size := soft_limit(kind)) < least_bytes:
            least = least_bytes >> 20
            return f"`ulimit {option}` allows {size >> 20} MiB of {what}, and {least} are needed"
    if (count := hard_limit(resource.RLIMIT_NOFILE)) < _LEAST_DESCRIPTORS:
        return f"`ulimit -Hn` allows {count} open files, and {_LEAST_DESCRIPTORS} are needed"
    if (size := hard_limit(resource.RLIMIT_STACK)) < _LEAST_STACK_BYTES:
        least = _LEAST_STACK_BYTES >> 10
        return f"`ulimit -Hs` allows {size >> 10} KiB of stack, and {least} are needed"
    count, limit = free_tasks(_LEAST_FREE_TASKS)
    if count < _LEAST_FREE_TASKS:
        more = f"{max(count, 0)} more processes or threads"
        return f"{limit} allows {more}, and {_LEAST_FREE_TASKS} are needed"
    return None


def free_tasks(enough: int) -> tuple[int, str]:
    """How many more processes or threads can start, and which limit says so.

    From `enough` on, the number may be too low, which spares a search of /proc.
    """
    return min(
        (_free_for_user(enough), "`ulimit -u`"), (_free_in_cgroup(), "the cgroup's pids.max")
    )


def _free_for_user(enough: int) -> int:
    limit = soft_limit(resource.RLIMIT_NPROC)
    if os.getuid() == 0 and _read("/proc/self/uid_map").split()[:2] in ([], [b"0", b"0"]):
        return UNLIMITED  # the limit does not bind the machine's root
    on_machine = int(_read("/proc/loadavg").partition(b"/")[2].partition(b" ")[0] or 0)
    if limit - on_machine >= enough or not on_machine:
        return limit - on_machine
    return limit - sum(map(_own_tasks_in, filter(str.isdigit, os.listdir("/proc"))))


def _own_tasks_in(pid: str) -> int:
    try:
        tasks = os.stat(f"/proc/{pid}/task")
    except OSError:
        return 0
    return tasks.st_nlink - 2 if tasks.st_uid == os.getuid() else 0


def _free_in_cgroup() -> int:
    free = UNLIMITED
    for row in os.fsdecode(_read("/proc/self/cgroup")).splitlines():
        _, controllers, path = row.split(":", 2)
        if controllers not in ("", "pids"):  # version 2 names none
            continue
        names = path.rstrip("/").split("/")
        for depth in range(len(names), 0, -1):  # each group above it has a limit of its own
            folder = f"/sys/fs/cgroup/{controllers}{'/'.join(names[:depth])}"
            if (limit := _read(f"{folder}/pids.max").strip()).isdigit():
                free = min(free, int(limit) - int(_read(f"{folder}/pids.current") or 0))
    return free


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return b""
