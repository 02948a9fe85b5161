"""Keeps track of the DRM descriptors that are open on the machine, at a bounded cost."""

import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from scaleprof._devices.drm_cards import PciAddress
from scaleprof._devices.drm_fdinfo import parse_client
from scaleprof._devices.holders import INITIAL_PID_NAMESPACE
from scaleprof._devices.sysfs import read_text

_SHORTEST_SEARCH_PERIOD_S = 0.15
# Of one core, for each of: listing processes, searching young ones again, searching old ones again.
_CPU_SHARE = 0.002
_LARGEST_ALLOWANCE_S = 0.01
# Most processes that open a GPU at all do so while they start up.
_YOUTH_S = 60.0
# For the searches of all processes that a sign of a new client asks for.
_URGENT_CPU_SHARE = 0.02


class Descriptor(NamedTuple):
    pid: int
    fdinfo_path: str
    driver: str
    address: PciAddress | None
    client_id: str | None
    node: str | None  # its path under /dev


@dataclass(slots=True)
class _Rota:
    """Processes that take turns at being searched, as far as an allowance of CPU time goes."""

    pids: deque[int] = field(default_factory=deque)
    allowance_s: float = 0.0


class DescriptorIndex:
    def __init__(
        self, proc_root: str, drivers: tuple[str, ...], other_nodes: tuple[str, ...] = ()
    ) -> None:
        self._root = proc_root
        self._drivers = drivers
        self._other_nodes = other_nodes
        self._lock = threading.Lock()
        self._young, self._old = _Rota(), _Rota()
        self._young_until_s: dict[int, float] = {}  # for every known process
        self._by_pid: dict[int, list[Descriptor]] = {}
        self._refused_pids: set[int] = set()
        self._last_silent: dict[int, frozenset[str] | None] = {}
        self._silent: dict[int, frozenset[str] | None] = {}
        self.owes_full_search = False
        self._next_full_search_s = 0.0
        self._searched_s: float | None = None
        self._period_s = _SHORTEST_SEARCH_PERIOD_S
        self._descriptors: list[Descriptor] = []
        self.is_complete = False  # every process of the machine could be searched
        self.sees_processes = False
        self.has_host_pids = False
        # For each process, the open nodes whose fdinfo tells nothing, or None if it may have any.
        # `other_nodes` count only for a process without a client.
        self.silent_nodes: dict[int, frozenset[str] | None] = {}

    def search_all_soon(self) -> None:
        """For when some process is known to have become a client, but not which."""
        self.owes_full_search = True

    def descriptors(self) -> list[Descriptor]:
        """In the order of their pids. Some may have been closed since they were found."""
        # Other cards go on with what is known rather than wait for a search.
        if self._lock.acquire(blocking=self._searched_s is None):
            try:
                now_s = time.monotonic()
                if self._searched_s is None or now_s - self._searched_s >= self._period_s:
                    self._update(now_s)
            finally:
                self._lock.release()
        return self._descriptors

    def _update(self, now_s: float) -> None:
        started_cpu_s = time.thread_time()
        self.has_host_pids = _is_in_initial_namespace(self._root)
        new_pids = self._list_processes()
        self._period_s = max(
            _SHORTEST_SEARCH_PERIOD_S, (time.thread_time() - started_cpu_s) / _CPU_SHARE
        )
        if self._searched_s is not None:
            if self.owes_full_search and now_s >= self._next_full_search_s:
                self._search_all(now_s)
            for rota in (self._young, self._old):
                self._take_turns(rota, now_s, now_s - self._searched_s)
        for pid in new_pids:
            # At first, only the job's processes count as young: our owner and those after it.
            is_young = self._searched_s is not None or pid >= os.getppid()
            self._young_until_s[pid] = now_s + _YOUTH_S if is_young else now_s
            (self._young if is_young else self._old).pids.append(pid)
            self._search(pid, now_s)
        self._descriptors = [each for pid in sorted(self._by_pid) for each in self._by_pid[pid]]
        self.silent_nodes = dict(self._silent)
        self.sees_processes = bool(self._young_until_s)
        # The mount option hidepid hides other users' processes, init among them.
        lists_all = self.has_host_pids and 1 in self._young_until_s
        self.is_complete = lists_all and not self._refused_pids
        self._searched_s = now_s

    def _search_all(self, now_s: float) -> None:
        self.owes_full_search, started_cpu_s = False, time.thread_time()
        for pid in self._young_until_s:
            self._search(pid, now_s)
        self._next_full_search_s = now_s + (time.thread_time() - started_cpu_s) / _URGENT_CPU_SHARE

    def _list_processes(self) -> set[int]:
        """Forgets the processes that have ended, and gives the new ones."""
        try:
            pids = {int(name) for name in os.listdir(self._root) if name.isdecimal()}
        except OSError:
            pids = set()
        if ended := self._young_until_s.keys() - pids:
            for pid in ended:
                del self._young_until_s[pid]
                for known in (self._by_pid, self._last_silent, self._silent):
                    known.pop(pid, None)
            self._refused_pids -= ended
            for rota in (self._young, self._old):
                rota.pids = deque(pid for pid in rota.pids if pid not in ended)
        return pids - self._young_until_s.keys()

    def _take_turns(self, rota: _Rota, now_s: float, elapsed_s: float) -> None:
        allowance_s = min(rota.allowance_s + elapsed_s * _CPU_SHARE, _LARGEST_ALLOWANCE_S)
        deadline_cpu_s = time.thread_time() + allowance_s
        for _ in range(len(rota.pids)):
            if time.thread_time() >= deadline_cpu_s:
                break
            pid = rota.pids.popleft()
            self._search(pid, now_s)
            (self._young if now_s < self._young_until_s[pid] else self._old).pids.append(pid)
        rota.allowance_s = deadline_cpu_s - time.thread_time()

    def _search(self, pid: int, now_s: float) -> None:
        self._refused_pids.discard(pid)
        known = {each.fdinfo_path: each for each in self._by_pid.pop(pid, [])}
        folder = f"{self._root}/{pid}"
        try:
            nodes = _open_nodes(folder, self._other_nodes)
        except PermissionError:
            self._refused_pids.add(pid)
            # The old ones are the system's, and a zombie has nothing open.
            if now_s < self._young_until_s[pid] and not _is_zombie(folder):
                self._note_silent(pid, None)
            return
        except OSError:  # it has ended
            return
        silent = set()
        for path, node in nodes.items():
            if client := parse_client(read_text(path) or ""):
                descriptor = Descriptor(pid, path, client.driver, client.address, client.id, node)
            elif path in known:
                descriptor = known[path]
            else:
                silent.update([node] if node else [])
                continue
            if descriptor.driver in self._drivers:
                self._by_pid.setdefault(pid, []).append(descriptor)
        if pid in self._by_pid:
            silent.difference_update(self._other_nodes)
        self._note_silent(pid, frozenset(silent))

    def _note_silent(self, pid: int, nodes: frozenset[str] | None) -> None:
        """It takes two searches that agree, since one may catch a process as it opens its nodes."""
        self._silent.pop(pid, None)
        if nodes is None or nodes:
            if self._last_silent.get(pid, frozenset()) == nodes:
                self._silent[pid] = nodes
            self._last_silent[pid] = nodes
        else:
            self._last_silent.pop(pid, None)


def _is_in_initial_namespace(proc_root: str) -> bool:
    try:
        return os.readlink(f"{proc_root}/self/ns/pid") == INITIAL_PID_NAMESPACE
    except OSError:  # a kernel without namespaces
        return True


def _is_zombie(process_folder: str) -> bool:
    return (read_text(f"{process_folder}/stat") or "").rpartition(") ")[2].startswith("Z")


def _open_nodes(process_folder: str, other_nodes: tuple[str, ...]) -> dict[str, str | None]:
    """The link of each descriptor that may be DRM's, by its fdinfo's path. Links are cheaper."""
    nodes: dict[str, str | None] = {}
    for number in filter(str.isdecimal, os.listdir(f"{process_folder}/fdinfo")):
        try:
            node = os.readlink(f"{process_folder}/fd/{number}")
        except PermissionError:
            raise
        except OSError:
            node = None  # with no link to go by, the text decides
        if node is None or "/dri/" in node or node in other_nodes:
            nodes[f"{process_folder}/fdinfo/{number}"] = node
    return nodes
