"""Kills the job's processes if the launcher is killed outright. The warden runs it alone.

The kernel kills the program at once and gives its children another parent, so the line of descent
has to be known beforehand. It imports little, since it runs beside every job.
"""

import os
import select
import time

_POLL_PERIOD_S = 0.2
_LONGEST_SWEEP_S = 10.0
# The program can die, and its children be handed on, before the launcher is seen to have died.
_LONGEST_DYING_S = 1.0
_SIGHUP, _SIGKILL, _SIGTERM = 1, 9, 15


def _read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return b""


class Stat:
    """Raises LookupError if the process has gone."""

    def __init__(self, pid: int) -> None:
        fields = _read(f"{pid}/stat").rpartition(b")")[2].split()
        self.pid, self.parent_pid, self.session = pid, int(fields[1]), int(fields[3])
        self.started_ticks = int(fields[19])
        ignored = int(fields[30]) << 1
        self.is_under_nohup = bool(ignored >> _SIGHUP & 1 and not ignored >> _SIGTERM & 1)
        self.has_ended = fields[0] == b"Z" and int(fields[17]) <= 1
        self.was_killed = fields[49:50] == [b"%d" % _SIGKILL]


def _stat(pid: int) -> Stat | None:
    try:
        return Stat(pid)
    except LookupError:
        return None


def _environment(pid: int) -> list[bytes]:
    return _read(f"{pid}/environ").split(b"\0")


class _Descendant:
    def __init__(self, pid: int, started_ticks: int, parent: "_Descendant | None") -> None:
        self.pid, self.parent = pid, parent
        self._started_ticks = started_ticks
        self.session: int | None = None
        self.is_under_nohup = False
        self.rank: set[bytes] = set()
        self.refresh()

    def stat(self) -> Stat | None:
        """None once it has gone, even if another process has its pid."""
        stat = _stat(self.pid)
        return stat if stat and stat.started_ticks == self._started_ticks else None

    def refresh(self) -> bool:
        if (stat := self.stat()) is None:
            return False
        self.session, self.is_under_nohup = stat.session, stat.is_under_nohup
        rank = {entry for entry in _environment(self.pid) if b"LOCAL_RANK=" in entry}
        self.rank = rank or self.rank  # setproctitle wipes the variables
        return True

    def has_detached(self, jobs_sessions: tuple[int, ...]) -> bool:
        """Whether it, or a process above it, set out to outlive the job."""
        process = self
        while parent := process.parent:
            # torchrun gives each rank a session of its own.
            is_rank = process.session == process.pid and process.rank - parent.rank
            if process.session not in (parent.session, *jobs_sessions) and not is_rank:
                return True
            if process.is_under_nohup and not parent.is_under_nohup:
                return True
            process = parent
        return False


class _Job:
    def __init__(self, pid: int, started_ticks: int, session: int) -> None:
        self._program = _Descendant(pid, started_ticks, None)
        self._sessions = session, pid
        self._descendants = {pid: self._program}
        self._first_seen_s = {pid: 0.0}

    def has_ended_by_itself(self) -> bool:
        """A launcher that is stopped cannot say so."""
        stat = self._program.stat()
        return bool(stat and stat.has_ended and not stat.was_killed)

    def find_newcomers(self, adopter: int | None = None, mark: bytes = b"") -> None:
        """One that `adopter` took in before it was ever seen is told by the variable `mark`."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        stats = filter(None, map(_stat, pids - self._first_seen_s.keys()))
        for stat in sorted(stats, key=lambda stat: (stat.started_ticks, stat.pid)):
            parent = self._descendants.get(stat.parent_pid)
            if parent is None or not parent.refresh():
                # Its parent may have been dying as it was read.
                is_orphan = parent is not None or stat.parent_pid == adopter
                if not (is_orphan and mark and mark in _environment(stat.pid)):
                    continue
            parent = parent or self._program
            self._descendants[stat.pid] = _Descendant(stat.pid, stat.started_ticks, parent)
        self._descendants = {pid: each for pid, each in self._descendants.items() if pid in pids}
        now_s = time.monotonic()
        self._first_seen_s = {pid: self._first_seen_s.get(pid, now_s) for pid in pids}

    def forget_recent_strangers(self) -> None:
        since_s = time.monotonic() - _LONGEST_DYING_S
        for pid, seen_s in list(self._first_seen_s.items()):
            if seen_s > since_s and pid not in self._descendants:
                del self._first_seen_s[pid]

    def kill(self) -> bool:
        """Returns whether there was any process to kill."""
        listed = [each for each in self._descendants.values() if each.refresh()]
        has_killed = False
        for process in listed:
            stat = None if process.has_detached(self._sessions) else process.stat()
            if stat and not stat.has_ended:
                try:
                    os.kill(process.pid, _SIGKILL)
                except OSError:
                    continue  # it has gone, or is another user's
                has_killed = True
        return has_killed


def _launcher_ends_within(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def watch() -> None:
    *numbers, mark = os.read(0, select.PIPE_BUF).split(b" ", 4)
    launcher, pid, started_ticks, session = map(int, numbers)
    if os.readlink("/proc/self") != str(os.getpid()):
        return  # these pids are another namespace's
    job = _Job(pid, started_ticks, session)
    newest_pid: list[bytes] | None = None
    while not _launcher_ends_within(0 if newest_pid is None else _POLL_PERIOD_S):
        if job.has_ended_by_itself():
            return
        before, newest_pid = newest_pid, _read("loadavg").split()[-1:]
        if newest_pid != before or newest_pid in ([], [b"0"]):
            job.find_newcomers()

    job.forget_recent_strangers()
    deadline_s = time.monotonic() + _LONGEST_SWEEP_S
    while os.getppid() == launcher and time.monotonic() < deadline_s:
        time.sleep(0.001)  # its descriptors close before its children are handed on
    calm_rounds = 0
    while calm_rounds < 2 and time.monotonic() < deadline_s:  # one may fork as it is killed
        job.find_newcomers(os.getppid(), mark)
        calm_rounds = 0 if job.kill() else calm_rounds + 1
        time.sleep(0.02)
