"""What /proc tells about a process. Each function gives None once the process has gone."""

import functools
import os
import time
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Stat(NamedTuple):
    parent_pid: int
    cpu_s: float
    started_ticks: int  # since boot, which tells apart the processes that have had one pid
    is_zombie: bool


class Resident(NamedTuple):
    total_bytes: int
    shared_bytes: int  # of files and shared memory

    @property
    def private_bytes(self) -> int:
        """A forked process starts with its parent's."""
        return self.total_bytes - self.shared_bytes


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return b""


@functools.cache
def _has_our_pids() -> bool:
    """Under `unshare --pid` alone, /proc tells of the strangers that have these pids outside."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def stat(pid: int) -> Stat | None:
    fields = _read(f"{pid}/stat").rpartition(b")")[2].split()  # its name can hold anything
    if len(fields) < 20 or not _has_our_pids():
        return None
    cpu_s = (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND
    is_zombie = fields[0] == b"Z" and int(fields[17]) <= 1  # or else only its main thread has ended
    return Stat(int(fields[1]), cpu_s, int(fields[19]), is_zombie)


def started_unix_s(pid: int) -> float | None:
    """Early by up to a clock tick."""
    if (found := stat(pid)) is None:
        return None
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - found.started_ticks / _TICKS_PER_SECOND
    return time.time() - age_s


def command(pid: int) -> list[str] | None:
    words = _read(f"{pid}/cmdline").rstrip(b"\0")
    return [os.fsdecode(word) for word in words.split(b"\0")] if words else None


def environment(pid: int) -> dict[str, str] | None:
    """As it was at the last exec."""
    pairs = (entry.partition("=") for entry in os.fsdecode(_read(f"{pid}/environ")).split("\0"))
    return {name: value for name, _, value in pairs if name} or None


def peak_rss_bytes(pid: int) -> int | None:
    return _size_in(_read(f"{pid}/status"), b"VmHWM")


def proportional_bytes(pid: int) -> tuple[int | None, int | None]:
    """Its resident memory, with each page divided among the processes that share it, and the
    private part of that, which Linux tells from 5.3 on."""
    text = _read(f"{pid}/smaps_rollup")
    return _size_in(text, b"Pss"), _size_in(text, b"Pss_Anon")


def _size_in(text: bytes, field: bytes) -> int | None:
    words = text.partition(b"\n%s:" % field)[2].split(maxsplit=1)
    return int(words[0]) * 1024 if words else None


def resident(pid: int) -> Resident | None:
    pages = _read(f"{pid}/statm").split()
    if len(pages) < 3 or pages[1] == b"0":  # a zombie has none
        return None
    return Resident(int(pages[1]) * _PAGE_BYTES, int(pages[2]) * _PAGE_BYTES)


def newest_pid() -> int | None:
    """The last pid that the kernel gave out, where it tells."""
    words = _read("loadavg").split()
    return (int(words[-1]) or None) if words and words[-1].isdigit() else None


def all_pids() -> set[int]:
    try:
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}
    except OSError:
        return set()


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # it has changed its user
    return True
