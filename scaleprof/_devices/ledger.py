"""Joins readings and spans into a report. It has no clock, thread or driver of its own."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

from scaleprof._activity import SPAN_DELAY_S, LineKey, Span
from scaleprof._devices import gaps
from scaleprof._devices.account import Account
from scaleprof._devices.attribution import Attribution
from scaleprof._devices.backend import POLL_PERIOD_S, DeviceIdentity, Reading
from scaleprof._devices.holders import Holders, Placement
from scaleprof._devices.inference import Inference
from scaleprof._devices.notices import Notices, compact_ids
from scaleprof._devices.report import DeviceReport
from scaleprof._devices.series import ReadingSums
from scaleprof._devices.stays import BATCH_S, StayLog, Stint
from scaleprof._model import Device, LineDevice

# Who ran this early in the run is kept for the vendors that are slow to open.
_DISCOVERY_S = 10.0
# The least idle time for which a user would miss the finding.
_NOTABLE_IDLE_PCT = 15

_LEFT_OUT = "; device figures leave out the time before"
_NOTABLE_LATE_SHARE = 0.02  # of a block


class Ledger:
    def __init__(
        self,
        started_s: float,
        *,
        pids_are_comparable: bool,
        assigned_device: Callable[[int], str | None] | None = None,
        inference: Inference | None = None,
        has_job: bool = True,
    ) -> None:
        """assigned_device(pid) is the device that a process's rank points to, if any."""
        self._has_job = has_job
        self._inference = inference or Inference(started_s, pids_are_comparable)
        self._notices = Notices(started_s)
        self._started_s = started_s
        self._ended_s = math.inf
        self._placement = Placement(pids_are_comparable, assigned_device, self._inference)
        self._pause_s = (-math.inf, -math.inf)
        self._accounts: dict[str, Account] = {}
        self._ranks: dict[str, int] = {}
        self._stays = StayLog(started_s)
        self._attribution = Attribution(self._stays, started_s)
        self._early_stints: list[Stint] = []

    def add_device(
        self, identity: DeviceIdentity, poll_period_s: float = POLL_PERIOD_S, rank: int = 0
    ) -> None:
        """Devices are reported by rank, and then in the order added."""
        if not self._has_job:  # then the whole device's energy is what was asked for
            identity = dataclasses.replace(identity, shares_power=False)
        holders = Holders(identity.id, self._placement)
        started_earlier = self._inference.job_started_earlier
        account = Account(identity, self._started_s, poll_period_s, holders, started_earlier)
        self._accounts[identity.id], self._ranks[identity.id] = account, rank
        for stint in self._early_stints:
            account.add_stint(stint)

    def remove_device(self, device_id: str) -> None:
        del self._accounts[device_id], self._ranks[device_id]

    def add_absence(self, device_id: str, time_s: float) -> None:
        """Takes a device that the user chose, and that its driver or tool does not list."""
        consequence = "; those in use have other numbers, which a run without --device shows"
        self._notices.add(device_id, "absent", time_s, "turned out not to exist", consequence)

    def has_device(self, device_id: str) -> bool:
        return device_id in self._accounts

    def add_reading(
        self,
        device_id: str,
        time_s: float,
        reading: Reading,
        job_pids: Mapping[int, int | None] | None = None,
    ) -> None:
        """job_pids has the job's process for each pid on the device, or None for a tenant's."""
        account = self._accounts[device_id]
        reading, impossible = account.plausibility.weed(reading)
        for name, value in impossible:
            what = f"gave an impossible {name} of {value:g}"
            self._notices.add(device_id, name, time_s, what, "; such readings are left out")
        for what, consequence in reading.troubles:
            self._notices.add(device_id, what, time_s, what, consequence)
        if account.is_late(time_s):
            if not self._inference.job_started_earlier:  # there it is usual; see finish()
                self._notices.add(device_id, "late", time_s, "first answered", _LEFT_OUT)
            account.gaps.begin(self._started_s, gaps.LATE)
        if account.is_overdue(time_s):
            self._note_gap(account, time_s)
        account.add_reading(time_s, reading)
        if self._has_job:
            self._inference.add_reading(device_id, time_s, reading, job_pids)
        if job_pids is not None:
            account.add_listing(time_s, reading, job_pids)

    def add_unlisted(self, device_id: str, time_s: float, includes_job: bool) -> None:
        """Takes whether one of a reading's `unlisted_pids` is the job's."""
        self._accounts[device_id].add_unlisted(time_s, includes_job)

    def add_driver_use(self, vendor: str, may_include_job: bool) -> None:
        """Takes whether a process of the job may have opened the vendor's driver so far."""
        unopened = self._placement.unopened_vendors
        (unopened.discard if may_include_job else unopened.add)(vendor)

    def add_pause(self, start_s: float, end_s: float) -> None:
        """Takes a time in which the threads that read the devices did not run."""
        self._pause_s = start_s, end_s

    def _note_gap(self, account: Account, until_s: float) -> None:
        account.gaps.begin(account.last_reading_s, self._why_overdue(account, until_s))

    def _why_overdue(self, account: Account, until_s: float) -> gaps.Cause:
        (start_s, end_s), since_s = self._pause_s, account.last_reading_s
        paused_s = min(end_s, until_s) - max(start_s, since_s)
        is_explained = paused_s > 0 and until_s - since_s - paused_s <= account.pace.reach_s
        return gaps.PAUSE if is_explained else gaps.SILENCE

    def _gaps_so_far(self, account: Account, now_s: float) -> gaps.GapLog:
        """A silence is entered only at its end, and a checkpoint may be all that the run leaves."""
        if not (now_s < self._ended_s == math.inf and account.is_overdue(now_s)):
            return account.gaps
        log = copy.deepcopy(account.gaps)
        log.begin(account.last_reading_s, self._why_overdue(account, now_s))
        return log

    def add_nothing_new(self, device_id: str) -> None:
        self._accounts[device_id].pace.note_nothing_new()

    def add_loss(self, device_id: str, time_s: float, cause: str) -> None:
        self._accounts[device_id].add_loss(time_s, gaps.loss(cause))

    def add_silence(self, device_id: str) -> None:
        account = self._accounts[device_id]
        account.gaps.begin(account.last_reading_s, gaps.SILENCE)

    def add_spans(self, spans: list[Span]) -> None:
        for span in spans:
            self._stays.add(span)
        if self._accounts:
            for pid in {span.thread.pid for span in spans}:
                self._placement.note_alive(pid)

    def advance(self, watermark_s: float) -> None:
        """Folds what lies before the watermark into running sums. Later spans for it are lost."""
        if not self._stays.has_stint_until(watermark_s):
            return
        # The readings for that time must have come too.
        accounts = self._accounts.values()
        reach_s = max((account.pace.reach_s for account in accounts), default=0.0)
        until_s = watermark_s - max(0.0, reach_s - SPAN_DELAY_S)
        if self._stays.has_stint_until(until_s):
            self._close_until(until_s)
            self._attribution.advance(accounts)

    def finish(self, ended_s: float) -> None:
        self._ended_s = self._inference.ended_s = ended_s
        for account in self._accounts.values():
            if self._inference.job_started_earlier:
                self._note_late_start(account, ended_s)
            if self._inference.job_started_earlier and account.first_reading_s > ended_s:
                account.forget_readings()  # they are of what the program did afterwards
            elif account.is_overdue(ended_s):
                self._note_gap(account, ended_s)
            else:
                account.hold_last_reading(ended_s)
        self._stays.end_at(ended_s)
        self._close_until(ended_s + BATCH_S)
        self._attribution.fit_until(ended_s, self._accounts.values())

    def _note_late_start(self, account: Account, ended_s: float) -> None:
        """Of a block, which does not wait for the driver unless it names a device."""
        first_s, length_s = account.first_reading_s, ended_s - self._started_s
        tally = account.gaps.tallies(ended_s).get(gaps.LATE)
        if tally and tally.end_s - tally.start_s > _NOTABLE_LATE_SHARE * length_s:
            consequence = _LEFT_OUT if first_s <= ended_s else ", after the block had ended"
            advice = ". With `device`, a block waits for its driver"
            what = "first answered"
            self._notices.add(account.identity.id, "late", first_s, what, consequence + advice)

    def _close_until(self, time_s: float) -> None:
        for stint in self._stays.close_until(time_s):
            if stint.start_s < self._started_s + _DISCOVERY_S:
                self._early_stints.append(stint)
            self._placement.note_active(stint.pids)
            for account in self._accounts.values():
                account.add_stint(stint)
        self._placement.trim()
        for account in self._accounts.values():
            account.retire(self._stays.closed_until_s, self._ended_s)

    def driving_pids(self) -> set[int] | None:
        """The processes that hold a device that has been busy, or None if any may."""
        pids: set[int] = set()
        for account in self._accounts.values():
            if account.was_busy:
                if (suspects := account.holders.suspects()) is None:
                    return None
                pids |= suspects
        return pids

    def latest(self) -> dict[str, tuple[float, Reading]]:
        return {
            account.identity.id: (account.latest.end_s, account.latest.reading)
            for account in self._in_order()
            if account.latest
        }

    def report(self, now_s: float = math.inf) -> DeviceReport:
        """Before finish(), a gap that still lasts is taken to end at `now_s`."""
        logs = {name: self._gaps_so_far(each, now_s) for name, each in self._accounts.items()}
        warnings = gaps.gap_warnings(logs, self._started_s, min(self._ended_s, now_s))
        report = DeviceReport([], {}, warnings + self._notices.warnings())
        attribution = self._attribution
        if self._ended_s == math.inf:
            attribution = attribution.provisional(self._accounts.values())
        unmatched: list[Device] = []
        for account in self._in_order():
            device, sums = account.figures(self._ended_s, now_s, logs[account.identity.id])
            report.devices.append(device)
            if device.used_by_job is not False and sums.seconds:
                for line, figure in _by_line(attribution, device, sums, account).items():
                    report.lines.setdefault(line, {})[device.id] = figure
            if fault := account.utilization_fault:
                _forget_utilization(report, device)
                if device.used_by_job is not False:
                    report.warnings.append(f"The utilization of {device.id} is unknown: {fault}.")
            if powers_w := account.energy_disagreement():
                report.warnings.append(
                    f"The energy counter of {device.id} implies {powers_w[0]:.0f} W where its "
                    f"power read {powers_w[1]:.0f} W, so the two may cover different hardware."
                )
            if account.holders.has_unmatched_pids and device.used_by_job is not False:
                unmatched.append(device)
        if report.lines:
            _withhold_guesses(report, unmatched)
        report.warnings.extend(filter(None, [attribution.fault]))
        return report

    def _in_order(self) -> Iterable[Account]:
        return map(self._accounts.__getitem__, sorted(self._ranks, key=self._ranks.__getitem__))


def _by_line(
    attribution: Attribution, device: Device, sums: ReadingSums, account: Account
) -> dict[LineKey, LineDevice]:
    """The lines share the energy of the time that was read. A counter has that of gaps too."""
    whole_j = device.energy_j
    if whole_j is not None and device.gap_s:
        by_time_j = whole_j * sums.seconds / (sums.seconds + device.gap_s)
        device.energy_j = min(whole_j, sums.energy_j) if sums.power_s else by_time_j
    figures = attribution.complete(device, sums, account)
    device.energy_j = whole_j
    return figures


def _withhold_guesses(report: DeviceReport, unmatched: list[Device]) -> None:
    """Takes the devices on which the driver lists pids that may or may not be the job's."""
    doubtful = [each for each in unmatched if not (each.used_by_job or each.follows_job)]
    losses = []
    most_pct = 100 - _NOTABLE_IDLE_PCT
    if idle_ids := [each.id for each in doubtful if 0 < (each.utilization_pct or 0) <= most_pct]:
        losses.append(f"No line is blamed for the idle time of {compact_ids(idle_ids)}")
    # The only device in use is taken to be the job's. Of several, any may be a tenant's.
    metered = [each for each in doubtful if each.energy_j is not None]
    if metered and len(unmatched) > 1:
        losses.append(f"The job's energy on {compact_ids(each.id for each in metered)} is unknown")
        for device in metered:
            device.energy_j = None
            for figure in _line_figures(report, device):
                figure.energy_j = None
    report.warnings.extend(
        f"{loss}: the driver lists pids that cannot be matched with the job's. In a container, "
        "--pid=host makes them match."
        for loss in losses
    )


def _forget_utilization(report: DeviceReport, device: Device) -> None:
    device.utilization_pct = device.busy_s = device.idle_s = None
    device.window_s = device.delay_s = None
    device.timeline["utilization_pct"] = [None] * len(device.timeline["time_s"])
    for figure in _line_figures(report, device):
        figure.utilization_pct = figure.error_pct = figure.busy_s = figure.idle_s = None
        figure.resolved, figure.group = False, None


def _line_figures(report: DeviceReport, device: Device) -> list[LineDevice]:
    return [figures[device.id] for figures in report.lines.values() if device.id in figures]
