"""Joins readings and spans into a report. It has no clock, thread or driver of its own."""

import copy
import dataclasses
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from scaleprof._activity import LineKey, Span
from scaleprof._devices.attribution import LineAttribution
from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._devices.batches import BATCH_S, Batch, Batcher
from scaleprof._devices.holders import Holders
from scaleprof._devices.series import Interval
from scaleprof._devices.settling import SettlingEstimator
from scaleprof._devices.totals import DeviceTotals
from scaleprof._model import Device, LineDevice

# A reading says nothing about the time before the longest window. That time is a gap.
_LONGEST_INTERVAL_S = 1.0
_HIGHEST_POWER_W = 20_000


@dataclass(slots=True)
class DeviceReport:
    devices: list[Device] = field(default_factory=list)
    lines: dict[LineKey, dict[str, LineDevice]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class _Account:
    """All that is known of one device."""

    def __init__(self, identity: DeviceIdentity, started_s: float, holders: Holders) -> None:
        self.identity = identity
        self.holders = holders
        self._last_reading_s = started_s
        self._recent: deque[Interval] = deque()  # their spans may still come
        self._totals = DeviceTotals(started_s)  # of the readings before those
        self._settling = SettlingEstimator()
        self._attribution = LineAttribution()

    def add_reading(self, time_s: float, reading: Reading) -> None:
        start_s = max(self._last_reading_s, time_s - _LONGEST_INTERVAL_S)
        self._recent.append(Interval(start_s, time_s, reading))
        self._last_reading_s = time_s
        if reading.utilization_pct is not None:
            self._settling.add(time_s, reading.utilization_pct)

    def add_batch(self, batch: Batch, ended_s: float) -> None:
        self.retire(batch.start_s, ended_s)
        intervals = list(takewhile(lambda recent: recent.start_s < batch.end_s, self._recent))
        self._attribution.add(batch, intervals, self.holders.among(batch.pids))

    def retire(self, until_s: float, ended_s: float) -> None:
        while self._recent and self._recent[0].end_s <= until_s:
            self._totals.add(self._recent.popleft(), ended_s)
        self.holders.forget_before(until_s)

    def figures(self, ended_s: float) -> tuple[Device, dict[LineKey, LineDevice]]:
        totals = copy.deepcopy(self._totals)
        for interval in self._recent:
            totals.add(interval, ended_s)
        if math.isfinite(ended_s):
            totals.timeline.extend_to(ended_s)
        sums = totals.sums
        utilization_pct = sums.utilization_pct.value
        device = Device(
            **dataclasses.asdict(self.identity),
            host=os.uname().nodename,
            used_by_job=self.holders.used_by_job(utilization_pct),
            peak_memory_bytes=sums.peak_memory_bytes,
            mean_power_w=sums.power_w.value,
            energy_j=totals.energy.energy_j,
            timeline=totals.timeline.columns(),
        )
        if utilization_pct is not None:
            device.utilization_pct = min(100.0, utilization_pct)
            device.busy_s, device.idle_s = sums.busy_s, sums.idle_s
        if device.used_by_job is False or not sums.seconds:
            return device, {}
        return device, self._attribution.figures(self._settling.settling_s, sums, device.energy_j)


class Ledger:
    def __init__(self, started_s: float, *, pids_are_comparable: bool) -> None:
        self._started_s = started_s
        self._ended_s = math.inf
        self._pids_are_comparable = pids_are_comparable
        self._accounts: dict[str, _Account] = {}
        self._batcher = Batcher(started_s)
        self._warnings: dict[tuple[str, str], str] = {}

    def add_device(self, identity: DeviceIdentity) -> None:
        holders = Holders(self._pids_are_comparable)
        self._accounts[identity.id] = _Account(identity, self._started_s, holders)

    def add_reading(self, device_id: str, time_s: float, reading: Reading) -> None:
        account = self._accounts[device_id]
        for name, highest in (
            ("utilization_pct", 100),
            ("memory_bytes", account.identity.total_memory_bytes or math.inf),
            ("power_w", _HIGHEST_POWER_W),
            ("energy_counter_j", math.inf),
        ):
            value = getattr(reading, name)
            if value is not None and not (0 <= value <= highest and math.isfinite(value)):
                unknown: dict[str, Any] = {name: None}
                reading = dataclasses.replace(reading, **unknown)
                self.warn_once(
                    (device_id, name),
                    f"{device_id} gave an impossible {name} of {value:g} at"
                    f" {time_s - self._started_s:.1f} s; such readings are left out.",
                )
        account.add_reading(time_s, reading)

    def add_listing(
        self, device_id: str, time_s: float, job_pids: Mapping[int, int | None]
    ) -> None:
        """Takes the job's process for each pid on the device: None where it is not the job's."""
        self._accounts[device_id].holders.add_listing(time_s, job_pids)

    def add_spans(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._batcher.add(span)

    def warn_once(self, subject: tuple[str, str], warning: str) -> None:
        self._warnings.setdefault(subject, warning)

    def advance(self, watermark_s: float) -> None:
        """Folds what lies before the watermark into running sums. Later spans for it are lost."""
        for batch in self._batcher.close_until(watermark_s):
            for account in self._accounts.values():
                account.add_batch(batch, self._ended_s)
        for account in self._accounts.values():
            account.retire(self._batcher.closed_until_s, self._ended_s)

    def finish(self, ended_s: float) -> None:
        self._ended_s = ended_s
        self._batcher.end_at(ended_s)
        self.advance(ended_s + BATCH_S)

    def report(self) -> DeviceReport:
        report = DeviceReport(warnings=list(self._warnings.values()))
        for account in self._accounts.values():
            device, lines = account.figures(self._ended_s)
            report.devices.append(device)
            for line, figure in lines.items():
                report.lines.setdefault(line, {})[device.id] = figure
        return report
