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


class Descriptor(NamedTuple):
    pid: int
    fdinfo_path: str
    driver: str
    address: PciAddress | None


@dataclass(slots=True)
class _Rota:
    """Processes that take turns at being searched, as far as an allowance of CPU time goes."""

    pids: deque[int] = field(default_factory=deque)
    allowance_s: float = 0.0


class DescriptorIndex:
    def __init__(self, proc_root: str, drivers: tuple[str, ...]) -> None:
        self._root = proc_root
        self._drivers = drivers
        self._lock = threading.Lock()
        self._young, self._old = _Rota(), _Rota()
        self._young_until_s: dict[int, float] = {}  # for every known process
        self._by_pid: dict[int, list[Descriptor]] = {}
        self._refused_pids: set[int] = set()
        self._lists_all = False
        self._searched_s: float | None = None
        self._period_s = _SHORTEST_SEARCH_PERIOD_S
        self._descriptors: list[Descriptor] = []
        self.is_complete = False  # every process of the machine could be searched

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
        new_pids = self._list_processes()
        self._period_s = max(
            _SHORTEST_SEARCH_PERIOD_S, (time.thread_time() - started_cpu_s) / _CPU_SHARE
        )
        if self._searched_s is not None:
            for rota in (self._young, self._old):
                self._take_turns(rota, now_s, now_s - self._searched_s)
        for pid in new_pids:
            # At first, only the job's processes count as young: this one and those after it.
            is_young = self._searched_s is not None or pid >= os.getpid()
            self._young_until_s[pid] = now_s + _YOUTH_S if is_young else now_s
            (self._young if is_young else self._old).pids.append(pid)
            self._search(pid)
        self._descriptors = [each for pid in sorted(self._by_pid) for each in self._by_pid[pid]]
        self.is_complete = self._lists_all and not self._refused_pids
        self._searched_s = now_s

    def _list_processes(self) -> set[int]:
        """Forgets the processes that have ended, and gives the new ones."""
        try:
            pids = {int(name) for name in os.listdir(self._root) if name.isdecimal()}
        except OSError:
            pids = set()
        self._lists_all = self._is_whole_machine(pids)
        if ended := self._young_until_s.keys() - pids:
            for pid in ended:
                del self._young_until_s[pid]
                self._by_pid.pop(pid, None)
            self._refused_pids -= ended
            for rota in (self._young, self._old):
                rota.pids = deque(pid for pid in rota.pids if pid not in ended)
        return pids - self._young_until_s.keys()

    def _is_whole_machine(self, pids: set[int]) -> bool:
        try:
            namespace = os.readlink(f"{self._root}/self/ns/pid")
        except OSError:  # a kernel without namespaces
            return bool(pids)
        # The mount option hidepid hides other users' processes, init among them.
        return namespace == INITIAL_PID_NAMESPACE and 1 in pids

    def _take_turns(self, rota: _Rota, now_s: float, elapsed_s: float) -> None:
        allowance_s = min(rota.allowance_s + elapsed_s * _CPU_SHARE, _LARGEST_ALLOWANCE_S)
        deadline_cpu_s = time.thread_time() + allowance_s
        for _ in range(len(rota.pids)):
            if time.thread_time() >= deadline_cpu_s:
                break
            pid = rota.pids.popleft()
            self._search(pid)
            (self._young if now_s < self._young_until_s[pid] else self._old).pids.append(pid)
        rota.allowance_s = deadline_cpu_s - time.thread_time()

    def _search(self, pid: int) -> None:
        self._refused_pids.discard(pid)
        known = {each.fdinfo_path: each for each in self._by_pid.pop(pid, [])}
        try:
            paths = _candidate_fdinfo_paths(f"{self._root}/{pid}")
        except PermissionError:
            self._refused_pids.add(pid)
            return
        except OSError:  # it has ended
            return
        for path in paths:
            if client := parse_client(read_text(path) or ""):
                descriptor = Descriptor(pid, path, client.driver, client.address)
            elif path in known:
                descriptor = known[path]
            else:
                continue
            if descriptor.driver in self._drivers:
                self._by_pid.setdefault(pid, []).append(descriptor)


def _candidate_fdinfo_paths(process_folder: str) -> list[str]:
    """Leaves out the descriptors whose link shows that they are not DRM's: links are cheaper."""
    paths = []
    for number in os.listdir(f"{process_folder}/fdinfo"):
        try:
            if "/dri/" not in os.readlink(f"{process_folder}/fd/{number}"):
                continue
        except PermissionError:
            raise
        except OSError:
            pass  # with no link to go by, the text decides
        if number.isdecimal():
            paths.append(f"{process_folder}/fdinfo/{number}")
    return paths
