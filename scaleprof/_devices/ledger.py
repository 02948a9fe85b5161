"""Joins readings and spans into a report. It has no clock, thread or driver of its own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from scaleprof._activity import SPAN_DELAY_S, LineKey, Span
from scaleprof._devices.account import Account
from scaleprof._devices.backend import POLL_PERIOD_S, DeviceIdentity, Reading
from scaleprof._devices.batches import BATCH_S, LONG_BATCH_S, Batcher
from scaleprof._devices.holders import Holders
from scaleprof._devices.notices import Notices
from scaleprof._model import Device, LineDevice

# Spans from this early in the run are kept for the vendors that are slow to open.
_DISCOVERY_S = 10.0
_NO_READING = Reading()
_GAP = "; device figures leave out the gap"


@dataclass(slots=True)
class DeviceReport:
    devices: list[Device] = field(default_factory=list)
    lines: dict[LineKey, dict[str, LineDevice]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Group:
    """The devices that share batches of one length."""

    batcher: Batcher
    accounts: list[Account] = field(default_factory=list)

    def advance(self, watermark_s: float, ended_s: float) -> None:
        for batch in self.batcher.close_until(watermark_s):
            for account in self.accounts:
                account.add_batch(batch, ended_s)
        for account in self.accounts:
            account.retire(self.batcher.closed_until_s, ended_s)


class Ledger:
    def __init__(self, started_s: float, *, pids_are_comparable: bool) -> None:
        self.notices = Notices(started_s)
        self._started_s = started_s
        self._ended_s = math.inf
        self._pids_are_comparable = pids_are_comparable
        self._accounts: dict[str, Account] = {}
        self._ranks: dict[str, int] = {}
        self._groups: dict[float, _Group] = {}
        self._early_spans: list[Span] | None = []

    def add_device(
        self, identity: DeviceIdentity, poll_period_s: float = POLL_PERIOD_S, rank: int = 0
    ) -> None:
        """Devices are reported by rank, and then in the order added."""
        holders = Holders(self._pids_are_comparable)
        account = Account(identity, self._started_s, poll_period_s, holders)
        self._accounts[identity.id], self._ranks[identity.id] = account, rank
        # Short batches would tell nothing more about a device that is seldom read.
        batch_s = BATCH_S if poll_period_s <= POLL_PERIOD_S else LONG_BATCH_S
        if batch_s not in self._groups:
            self._groups[batch_s] = _Group(Batcher(self._started_s, batch_s))
            for span in self._early_spans or ():
                self._groups[batch_s].batcher.add(span)
        self._groups[batch_s].accounts.append(account)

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
            self.notices.add(device_id, name, time_s, what, "; such readings are left out")
        if account.is_overdue(time_s):
            self.add_silence(device_id)
        account.add_reading(time_s, reading)
        if job_pids is not None:
            account.add_listing(time_s, reading, job_pids)

    def add_nothing_new(self, device_id: str) -> None:
        self._accounts[device_id].pace.note_nothing_new()

    def add_loss(self, device_id: str, time_s: float, cause: str) -> None:
        consequence = f" ({cause}){_GAP}" if cause else _GAP
        self.notices.add(device_id, "unreachable", time_s, "was lost", consequence)
        self._accounts[device_id].add_reading(time_s, _NO_READING)

    def add_silence(self, device_id: str) -> None:
        since_s = self._accounts[device_id].last_reading_s
        self.notices.add(device_id, "unreachable", since_s, "stopped answering", _GAP)

    def add_spans(self, spans: list[Span]) -> None:
        if self._early_spans is not None:
            self._early_spans += spans
        for group in self._groups.values():
            for span in spans:
                group.batcher.add(span)

    def advance(self, watermark_s: float) -> None:
        """Folds what lies before the watermark into running sums. Later spans for it are lost."""
        if watermark_s > self._started_s + _DISCOVERY_S:
            self._early_spans = None
        for group in self._groups.values():
            if group.batcher.can_close(watermark_s):
                # The readings for that time must have come too.
                reach_s = max(account.pace.reach_s for account in group.accounts)
                until_s = watermark_s - max(0.0, reach_s - SPAN_DELAY_S)
                if group.batcher.can_close(until_s):
                    group.advance(until_s, self._ended_s)

    def finish(self, ended_s: float) -> None:
        self._ended_s = ended_s
        for device_id, account in self._accounts.items():
            if account.is_overdue(ended_s):
                self.add_silence(device_id)
            else:
                account.hold_last_reading(ended_s)
        for batch_s, group in self._groups.items():
            group.batcher.end_at(ended_s)
            group.advance(ended_s + batch_s, ended_s)

    def is_driven_by(self, pid: int) -> bool:
        accounts = self._accounts.values()
        return any(account.was_busy and account.holders.may_include(pid) for account in accounts)

    def latest(self) -> dict[str, tuple[float, Reading]]:
        return {
            account.identity.id: (account.latest.end_s, account.latest.reading)
            for account in self._in_order()
            if account.latest
        }

    def report(self) -> DeviceReport:
        report = DeviceReport(warnings=self.notices.warnings())
        for account in self._in_order():
            device, lines = account.figures(self._ended_s)
            report.devices.append(device)
            for line, figure in lines.items():
                report.lines.setdefault(line, {})[device.id] = figure
        return report

    def _in_order(self) -> Iterable[Account]:
        return map(self._accounts.__getitem__, sorted(self._ranks, key=self._ranks.__getitem__))
