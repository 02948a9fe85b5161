"""Which devices are the job's where the driver lists none of its pids, as in many containers.

A process that takes a GPU shows as a new pid, if only under the host's number, and its context
takes memory. Either sign counts if it comes just after the job starts, and so does a pid that
leaves as the job ends.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from scaleprof._devices.backend import Reading, vendor_of

# Imports and the loading of data come before a job's first use of a device.
_ARRIVAL_S = 60.0
_DEPARTURE_S = 1.0
# What a device holds this early is not the job's: a framework takes about as long to import.
_BASELINE_S = 2.0
_SMALLEST_CONTEXT_BYTES = 64 << 20
_MOST_COUNTED_PROCESSES = 128  # more than a machine has GPUs


@dataclass(slots=True)
class _Signs:
    """What one device has shown."""

    first_read_s: float
    # Another tenant's memory can grow too, and the driver does not always tell by how much.
    has_other_cause_of_growth: bool
    listed: dict[int, bool] | None = None  # the unmatched pids, and whether each may be the job's
    early_pids: set[int] = field(default_factory=set)
    has_other_new_pid: bool = False  # one that came late, or from another device
    left_s: dict[int, float] = field(default_factory=dict)  # of the pids that left last
    lowest_bytes: float = math.inf  # of the memory that no listed process accounts for
    first_rise_s: float = math.inf
    lowest_total_bytes: float = math.inf
    has_grown: bool = False  # in all of its memory

    def note_total(self, memory_bytes: int) -> None:
        self.lowest_total_bytes = min(self.lowest_total_bytes, memory_bytes)
        self.has_grown |= memory_bytes - self.lowest_total_bytes >= _SMALLEST_CONTEXT_BYTES


@dataclass(slots=True)
class _Vendor:
    devices: dict[str, _Signs] = field(default_factory=dict)
    first_pids: set[int] = field(default_factory=set)  # on a device's first list
    early_pids: dict[int, None] = field(default_factory=dict)  # in the order of arrival


class Inference:
    """It outlives a restart of the recording, since the job's start is its evidence."""

    def __init__(
        self,
        started_s: float,
        pids_are_comparable: bool,
        is_local: Callable[[int], bool] | None = None,
    ) -> None:
        """is_local(pid) tells whether a pid that is not the job's is another process's here."""
        self.job_started_earlier = False  # as with the Python API
        self.ended_s = math.inf
        self._started_s = started_s
        self._pids_are_comparable = pids_are_comparable
        self._is_local = is_local
        self._vendors: defaultdict[str, _Vendor] = defaultdict(_Vendor)
        self._job_pids: set[int] = set()
        self._assigned_ids: set[str] = set()

    def note_job_process(self, pid: int, assigned_id: str | None) -> None:
        """Takes the device that the process's rank points to, if any."""
        if assigned_id:
            self._assigned_ids.add(assigned_id)
        if len(self._job_pids) < _MOST_COUNTED_PROCESSES:
            self._job_pids.add(pid)

    def add_reading(
        self,
        device_id: str,
        time_s: float,
        reading: Reading,
        job_pids: Mapping[int, int | None] | None,
    ) -> None:
        if reading.memory_bytes is None and reading.processes is None:
            return
        vendor = self._vendors[vendor_of(device_id)]
        if (signs := vendor.devices.get(device_id)) is None:
            has_context = (reading.memory_bytes or 0) >= _SMALLEST_CONTEXT_BYTES
            is_in_use = has_context and bool(reading.utilization_pct)
            signs = vendor.devices[device_id] = _Signs(time_s, is_in_use)
        if reading.memory_bytes is not None:
            signs.note_total(reading.memory_bytes)
        if reading.processes is not None:
            # A process whose own pid is known needs no inference.
            pids = [use.pid for use in reading.processes if use.own_pid is None]
            if job_pids is None:  # the job has ended
                pids = [pid for pid in pids if pid in (signs.listed or ())]
            else:
                pids = [pid for pid in pids if job_pids.get(pid) is None]
            self._add_listing(vendor, signs, time_s, pids)
        elif signs.listed is not None:
            return  # only beside a list can a rise be told from the growth of a listed process
        if reading.memory_bytes is not None:
            listed_bytes = sum(use.memory_bytes or 0 for use in reading.processes or ())
            unlisted_bytes = max(0, reading.memory_bytes - listed_bytes)
            signs.lowest_bytes = min(signs.lowest_bytes, unlisted_bytes)
            if unlisted_bytes - signs.lowest_bytes >= _SMALLEST_CONTEXT_BYTES:
                signs.first_rise_s = min(signs.first_rise_s, time_s)

    def _add_listing(self, vendor: _Vendor, signs: _Signs, time_s: float, pids: list[int]) -> None:
        before, listed = signs.listed or {}, {}
        for pid in pids:
            if pid in before:
                listed[pid] = before[pid]
                continue
            is_local = self._is_local(pid) if self._is_local else self._pids_are_comparable
            listed[pid] = not is_local
            signs.has_other_cause_of_growth |= is_local or self._pids_are_comparable
            if signs.listed is None:
                vendor.first_pids.add(pid)
            elif not is_local:
                is_early = time_s - self._started_s <= _ARRIVAL_S and pid not in vendor.first_pids
                if is_early or pid in vendor.early_pids:
                    signs.early_pids.add(pid)
                    vendor.early_pids[pid] = None
                else:
                    signs.has_other_new_pid = True
        if left := [
            pid for pid, may_be_ours in before.items() if may_be_ours and pid not in listed
        ]:
            recent = {pid: s for pid, s in signs.left_s.items() if s >= time_s - _DEPARTURE_S}
            signs.left_s = recent | dict.fromkeys(left, time_s)
        signs.listed = listed

    def early_pids(self, device_id: str) -> Collection[int]:
        """The device's unmatched pids that first showed just after the job started."""
        signs = self._signs(device_id)
        return signs.early_pids if signs else ()

    def are_early_pids_the_jobs(self, device_id: str) -> bool:
        early_pids = set(self.early_pids(device_id))
        return bool(early_pids) and early_pids <= self._inferred_pids(device_id)

    def used_by_job(self, device_id: str) -> bool | None:
        if (signs := self._signs(device_id)) is None:
            return None
        vendor = self._vendors[vendor_of(device_id)]
        # What was taken for the job elsewhere may be a tenant, and a device that is wrongly called
        # unused loses all its figures. So any change leaves the question open.
        has_changed = signs.has_other_new_pid or signs.has_grown
        if inferred := self._inferred_pids(device_id):
            if not inferred.isdisjoint(self._candidates(signs)):
                return True
            if confirmed := vendor.early_pids.keys() & self._all_left_with_job(vendor):
                # A pid that both came and left with the job is no tenant's.
                has_changed = signs.has_other_new_pid and len(self._job_pids) > len(confirmed)
            may_hold_job = has_changed or signs.listed is None
        elif self._rose_early(signs):
            return True
        elif any(map(self._rose_early, vendor.devices.values())):
            may_hold_job = has_changed or signs.lowest_bytes == math.inf
        else:
            return None
        if may_hold_job or self._candidates(signs) or device_id in self._assigned_ids:
            return None
        has_baseline = signs.first_read_s - self._started_s <= _BASELINE_S
        return False if has_baseline and not self.job_started_earlier else None

    def _signs(self, device_id: str) -> _Signs | None:
        vendor = self._vendors.get(vendor_of(device_id))
        return vendor.devices.get(device_id) if vendor else None

    def _inferred_pids(self, device_id: str) -> set[int]:
        """No more than the job has processes, since other tenants come and go too."""
        vendor = self._vendors[vendor_of(device_id)]
        left = sorted(self._all_left_with_job(vendor), key=lambda pid: pid not in vendor.early_pids)
        likeliest_first = list(dict.fromkeys(left) | vendor.early_pids)
        # Ranks that each have a launcher of their own come and go together.
        at_assigned = {
            pid
            for assigned_id in self._assigned_ids & vendor.devices.keys()
            for pid in self._candidates(vendor.devices[assigned_id])
        }
        likeliest_first.sort(key=lambda pid: pid not in at_assigned)
        return set(likeliest_first[: max(1, len(self._job_pids))])

    def _candidates(self, signs: _Signs) -> set[int]:
        return signs.early_pids.union(self._left_with_job(signs))

    def _all_left_with_job(self, vendor: _Vendor) -> list[int]:
        return [pid for signs in vendor.devices.values() for pid in self._left_with_job(signs)]

    def _left_with_job(self, signs: _Signs) -> list[int]:
        return [pid for pid, s in signs.left_s.items() if s >= self.ended_s - _DEPARTURE_S]

    def _rose_early(self, signs: _Signs) -> bool:
        is_early = signs.first_rise_s - self._started_s <= _ARRIVAL_S
        return is_early and not signs.has_other_cause_of_growth
