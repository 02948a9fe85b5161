"""All that is known of one device."""

import copy
import dataclasses
import math
import os
from collections import deque
from collections.abc import Mapping

from scaleprof._devices.backend import (
    FULL_POLL_PERIOD_S,
    LONGEST_FULL_POLL_PERIOD_S,
    DeviceIdentity,
    Reading,
)
from scaleprof._devices.gaps import LATE, SILENCE, Cause, GapLog
from scaleprof._devices.holders import Holders
from scaleprof._devices.job_share import JobShare
from scaleprof._devices.pace import Pace
from scaleprof._devices.plausibility import Plausibility
from scaleprof._devices.reading_log import ReadingLog
from scaleprof._devices.series import Interval, ReadingSums
from scaleprof._devices.stays import Stint
from scaleprof._devices.totals import DeviceTotals
from scaleprof._model import Device

# A first reading stands for up to a second, and drivers often take another to start.
_LATE_S = 2.0
# A program that is running already does not spend that time on its imports. NVML's shortest
# average is this long.
_LATE_IN_RUNNING_JOB_S = 1 / 6
# With more of the run in gaps, and over _LATE_S, the job may have used the device unseen.
_NOTABLE_GAP_SHARE = 0.1
_NO_READING = Reading()


class Account:
    def __init__(
        self,
        identity: DeviceIdentity,
        started_s: float,
        poll_period_s: float,
        holders: Holders,
        job_started_earlier: bool = False,
    ) -> None:
        self.identity = identity
        self.holders = holders
        self.pace = Pace(poll_period_s)
        self.plausibility = Plausibility(
            identity.memory_limit_bytes or identity.total_memory_bytes, identity.power_limit_w
        )
        self.log = ReadingLog()
        self.gaps = GapLog(started_s)
        self.was_busy = False
        self.utilization_fault: str | None = None
        self.latest: Interval | None = None
        self.first_reading_s = math.inf
        self.last_reading_s = self._started_s = started_s
        self._last_listing_s = self._unbroken_since_s = started_s
        # Of the lists, and of the times that a backend vouched for who may use the device.
        self._first_look_s, self._last_look_s = math.inf, started_s
        self._recent: deque[Interval] = deque()  # they may reach past the run's end
        self._job_started_earlier = job_started_earlier
        tolerated_gap_s = _LATE_IN_RUNNING_JOB_S if job_started_earlier else None
        self._totals = DeviceTotals(started_s, tolerated_gap_s)  # of the readings before those
        self._job_share = JobShare()
        self._inferred_share = JobShare()  # counts if the driver never lists a pid of the job

    @property
    def may_be_the_jobs(self) -> bool:
        """Whether there are readings and lines to join."""
        is_foreign = self.holders.is_a_tenants(self.was_busy)
        return not is_foreign and bool(self.log.stints) and bool(self.log.numbers)

    def is_overdue(self, time_s: float) -> bool:
        return self.latest is not None and time_s - self.last_reading_s > self.pace.reach_s

    def is_late(self, time_s: float) -> bool:
        """Whether a first reading at that time leaves a notable part of the run unseen."""
        longest_s = max(self.pace.reach_s, _LATE_S)
        if self._job_started_earlier:
            longest_s = self.pace.period_s + _LATE_IN_RUNNING_JOB_S
        return self.latest is None and time_s - self._started_s > longest_s

    def add_reading(self, time_s: float, reading: Reading) -> None:
        start_s, cause = self.last_reading_s, self.gaps.open_cause
        if cause in (None, SILENCE) or (cause == LATE and not self._job_started_earlier):
            if time_s - start_s > self.pace.reach_s:
                start_s = self._unbroken_since_s = time_s - max(self.pace.period_s, 1.0)
        else:  # the driver, or the job if that was suspended too, has only just begun or resumed
            start_s = self._unbroken_since_s = max(start_s, time_s - self.pace.period_s)
        self.gaps.end(start_s)
        self._enter(start_s, time_s, reading)

    def add_loss(self, time_s: float, cause: Cause) -> None:
        self.gaps.begin(self.last_reading_s, cause)
        time_s = max(time_s, self.last_reading_s)
        self._enter(max(self.last_reading_s, time_s - self.pace.period_s), time_s, _NO_READING)

    def forget_readings(self) -> None:
        """Those that have not been retired."""
        self._recent.clear()

    def _enter(self, start_s: float, time_s: float, reading: Reading) -> None:
        self.latest = Interval(start_s, time_s, reading)
        self.first_reading_s = min(self.first_reading_s, time_s)
        self._recent.append(self.latest)
        self.log.add_reading(self.latest, reading.arrived_s or time_s)
        if reading.utilization_pct is not None:
            self.was_busy = self.was_busy or reading.utilization_pct > 0
            self.utilization_fault = reading.utilization_fault
            self.pace.note_period(time_s - self.last_reading_s)
        self.last_reading_s = time_s

    def add_listing(
        self, time_s: float, reading: Reading, job_pids: Mapping[int, int | None]
    ) -> None:
        self.holders.add_listing(time_s, job_pids, reading.processes or ())
        inferred_pids = self.holders.with_inferred(job_pids)
        self.log.add_listing(time_s, reading, inferred_pids)
        period_s = LONGEST_FULL_POLL_PERIOD_S if reading.listing_cost_s else FULL_POLL_PERIOD_S
        seconds = min(time_s - self._last_listing_s, self.pace.reach_s + period_s)
        seconds = min(seconds, time_s - self._unbroken_since_s)
        self._job_share.add(reading, job_pids, seconds)
        self._inferred_share.add(reading, inferred_pids, seconds)
        self._note_look(time_s)
        self._last_listing_s = time_s

    def add_unlisted(self, time_s: float, includes_job: bool) -> None:
        self.holders.add_unlisted(includes_job)
        self._note_look(time_s)

    def _note_look(self, time_s: float) -> None:
        self._first_look_s, self._last_look_s = min(self._first_look_s, time_s), time_s

    def hold_last_reading(self, ended_s: float) -> None:
        """Lets the last reading stand until the end, where no later one could be asked for."""
        if self.latest and not self.pace.can_be_read_on_demand and self.last_reading_s < ended_s:
            held = dataclasses.replace(self.latest.reading, energy_counter_j=None)
            self._recent.append(Interval(self.last_reading_s, ended_s, held))
            self.log.add_reading(self._recent[-1], math.nan)

    def add_stint(self, stint: Stint) -> None:
        self.holders.forget_before(stint.start_s)
        self.log.add_holders(Stint(stint.start_s, stint.end_s, self.holders.among(stint.pids)))

    def retire(self, until_s: float, ended_s: float) -> None:
        while self._recent and self._recent[0].end_s <= until_s:
            self._totals.add(self._recent.popleft(), ended_s)
        self.holders.forget_before(until_s)

    def figures(self, ended_s: float, now_s: float, gap_log: GapLog) -> tuple[Device, ReadingSums]:
        """`ended_s` is infinite until the run has ended."""
        if math.isfinite(ended_s):
            self.retire(math.inf, ended_s)
        totals = copy.deepcopy(self._totals) if self._recent else self._totals
        for interval in self._recent:
            totals.add(interval, ended_s)
        if math.isfinite(ended_s):
            totals.timeline.extend_to(ended_s)
        sums = totals.sums
        utilization_pct = sums.utilization_pct
        used_by_job = self.holders.used_by_job(utilization_pct)
        gaps, gap_s = gap_log.figures(min(ended_s, now_s))
        notable_s = max(_LATE_S, _NOTABLE_GAP_SHARE * (min(ended_s, now_s) - self._started_s))
        if used_by_job is False and (gap_s > notable_s or self._was_mostly_unlisted(ended_s)):
            used_by_job = None
        share = self._inferred_share if self.holders.are_inferred_pids_the_jobs else self._job_share
        device = Device(
            id=self.identity.id,
            uuid=self.identity.uuid,
            name=self.identity.name,
            total_memory_bytes=self.identity.total_memory_bytes,
            host=os.uname().nodename,
            used_by_job=used_by_job,
            follows_job=used_by_job is True,
            peak_memory_bytes=sums.peak_memory_bytes,
            mean_power_w=totals.mean_power_w,
            mean_voltage_v=totals.voltage_v.value,
            energy_j=None if self.identity.shares_power else totals.energy_j,
            job_utilization_pct=share.utilization_pct(used_by_job),
            job_peak_memory_bytes=share.peak_memory_bytes(used_by_job),
            timeline=totals.timeline.columns(),
            gaps=gaps,
            gap_s=gap_s,
        )
        if utilization_pct is not None:
            device.utilization_pct = min(100.0, utilization_pct)
            device.busy_s, device.idle_s = sums.busy_s, sums.idle_s
        return device, sums

    def _was_mostly_unlisted(self, ended_s: float) -> bool:
        """The job may have held the device before the first list, or taken it after the last."""
        if ended_s < self._first_look_s < math.inf:
            return True
        is_late = _LATE_S < self._first_look_s - self._started_s < math.inf
        seen_s = self._last_look_s - (self._first_look_s if is_late else self._started_s)
        return max(seen_s, FULL_POLL_PERIOD_S) < ended_s - self._started_s - seen_s < math.inf

    def energy_disagreement(self) -> tuple[float, float] | None:
        return None if self.identity.shares_power else self._totals.energy.disagreement()
