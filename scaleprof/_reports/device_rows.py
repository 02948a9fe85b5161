"""The rows by which every report ranks the devices' busy time, idle time and energy.

A line that is unresolved on a device has a part of these that was only shared out by time. The
sum over its group is what was measured, so the group is one row and its lines have no figure.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter, itemgetter

from scaleprof._model import Device, Line, LineDevice, Profile, charged_devices
from scaleprof._reports import figures
from scaleprof._reports.narrowing import lines_of_other_processes
from scaleprof._reports.shares import OF_BUSY_TIME, OF_DEVICE_TIME
from scaleprof._unknowns import total, weighted_mean

SHARED_OUT = ("busy_s", "idle_s", "energy_j")

_LEAST_IDLE_SHARE = 0.01
_LEAST_SHARE_OF_BUSY_TIME = 0.05
_LEAST_BUSY_SHARE = 0.001
_MOST_BUSY_ROWS = 16
# Devices' groups are joined by their main lines. Brief ones fall into groups almost by chance.
_MAIN_LINE_SHARE = 0.1
_NAMED_SHARE_OF_TIME = 0.02
_NAMED_SHARE_OF_BUSY_TIME = 0.1
_MOST_NAMED = 60
_MOST_QUOTED = 5

_Part = tuple[Line, str, LineDevice]  # a line's figures on one device


@dataclass(eq=False)
class DeviceRow:
    """A line on the devices where it is resolved, or lines that cannot be told apart."""

    parts: list[_Part]
    _totals: dict[str, float | None] = field(default_factory=dict, init=False)

    @property
    def is_joint(self) -> bool:
        return not self.parts[0][2].resolved

    @cached_property
    def members(self) -> list[Line]:
        """In the order of the source, since nothing ranks them."""
        return _in_source_order({id(line): line for line, _, _ in self.parts}.values())

    @cached_property
    def device_ids(self) -> list[str]:
        return list(dict.fromkeys(id_ for _, id_, _ in self.parts))

    @property
    def has_amounts(self) -> bool:
        """The sum over one unresolved line would be that line's share again."""
        return not self.is_joint or len(self.members) > 1

    @cached_property
    def is_ranked(self) -> bool:
        """Lines of no group are what is left over, and need not even be neighbours."""
        is_known = any(each.resolved or each.group is not None for _, _, each in self.parts)
        return is_known and self.has_amounts

    def _total(self, name: str) -> float | None:
        if name not in self._totals:
            self._totals[name] = total(map(attrgetter(name), map(itemgetter(2), self.parts)))
        return self._totals[name]

    def summed(self, name: str) -> float:
        return self._total(name) or 0.0

    def amount(self, name: str) -> float | None:
        """What a report may show of one of SHARED_OUT."""
        return self._total(name) if self.has_amounts else None

    @cached_property
    def line(self) -> Line:
        """For a joint row, a stand-in that has its name and its figures on each device."""
        if not self.is_joint:
            return self.members[0]
        name = f"<{figures.counted(len(self.members), 'unresolved line')}>"
        on_device: defaultdict[str, list[LineDevice]] = defaultdict(list)
        for _, id_, figure in self.parts:
            on_device[id_].append(figure)
        devices = {id_: self._joint_figure(alike) for id_, alike in on_device.items()}
        return Line(file=name, line=0, devices=devices)

    @property
    def utilization(self) -> str:
        """From the least to the most busy of the row's devices."""
        return figures.utilization_range(self.line.devices[id_] for id_ in self.device_ids)

    def _joint_figure(self, alike: list[LineDevice]) -> LineDevice:
        groups = {each.group for each in alike}
        joint = LineDevice(
            utilization_pct=weighted_mean((each.utilization_pct, _time_s(each)) for each in alike),
            group=groups.pop() if len(groups) == 1 else None,
        )
        for name in SHARED_OUT if len(alike) > 1 else ():
            setattr(joint, name, total(getattr(each, name) for each in alike))
        return joint

    @cached_property
    def _named(self) -> list[Line]:
        """The long lines, and all that last long enough to be the busy one."""
        if not self.is_joint:
            return []
        times_s: defaultdict[int, float] = defaultdict(float)
        busy_s: defaultdict[int, float] = defaultdict(float)
        for line, _, figure in self.parts:
            times_s[id(line)] += _time_s(figure)
            busy_s[id(line)] += figure.busy_s or 0.0
        all_s, all_busy_s = sum(times_s.values()), self.summed("busy_s")
        least_s = min(_NAMED_SHARE_OF_TIME * all_s, _NAMED_SHARE_OF_BUSY_TIME * all_busy_s or all_s)

        def weight(line: Line) -> float:
            """The larger of its two shares. Lines of no group differ in the load around them."""
            return max(times_s[id(line)], busy_s[id(line)] * all_s / (all_busy_s or 1.0))

        first = heapq.nlargest(_MOST_NAMED, self.members, key=weight)
        return [line for line in first if times_s[id(line)] >= least_s] or first[:_MOST_QUOTED]

    @property
    def quoted(self) -> list[Line]:
        """The lines of a joint row that a report shows with their source."""
        return _in_source_order(self._named[:_MOST_QUOTED])

    @property
    def listed(self) -> list[Line]:
        """And those that it only names."""
        return _in_source_order(self._named[_MOST_QUOTED:])

    def others(self, name_of: Callable[[Line], str]) -> str:
        """Words for the lines after the quoted ones. Empty if there are none."""
        names = ", ".join(map(name_of, self.listed))
        count = len(self.members) - len(self._named) if self.is_joint else 0
        unnamed = figures.counted(count, "other line") if count else ""
        return " ".join(f"and {words}" for words in (names, unnamed) if words)


@dataclass
class DeviceTable:
    title: str
    heading: str  # "idle" or "busy"
    share_heading: str
    whole_s: float  # the divisor of its shares
    rows: list[DeviceRow]
    device_ids: Collection[str]

    @property
    def meaning(self) -> str:
        return f"{self.heading} while the line ran or waited"

    @property
    def longest_s(self) -> float:
        return max(self.seconds(row) or 0.0 for row in self.rows)

    @property
    def has_energy(self) -> bool:
        return any(row.amount("energy_j") for row in self.rows)

    def seconds(self, row: DeviceRow) -> float | None:
        return row.amount(f"{self.heading}_s")

    def time_text(self, row: DeviceRow, write: Callable[[float | None], str]) -> str:
        seconds = self.seconds(row)
        return figures.UNRESOLVED_MARK * (row.is_joint and seconds is not None) + write(seconds)

    def share(self, row: DeviceRow) -> str:
        seconds = self.seconds(row)
        return figures.UNKNOWN if seconds is None else figures.share(seconds, self.whole_s)

    def remark(self, row: DeviceRow) -> str:
        """Names the row's devices, where its lines have time on others that is in another row."""
        ids = row.device_ids
        has_others = any(
            id_ in self.device_ids and id_ not in ids and _time_s(figure)
            for line in (row.quoted or row.members)
            for id_, figure in line.devices.items()
        )
        names = " and ".join(ids) if len(ids) < 3 else figures.counted(len(ids), "device")
        return f"on {names} only" if has_others else ""


def idle_table(profile: Profile, most: int, any_size: bool = False) -> DeviceTable:
    """Where the devices that follow the job stand idle longest. Imports have their own table."""
    ids = {device.id for device in profile.devices if device.follows_job}
    watched_s = _watched_s(device for device in profile.devices if device.follows_job)
    least_s = 0.0 if any_size else _LEAST_IDLE_SHARE * watched_s
    rows = _rows(profile, ids, lambda line: not (line.import_s and line.is_mostly_import))
    rows = [row for row in rows if row.summed("idle_s") and row.summed("idle_s") >= least_s]
    rows = sorted(rows, key=lambda row: -row.summed("idle_s"))[:most]
    return DeviceTable(
        "Device time wasted", "idle", OF_DEVICE_TIME, watched_s, _ranked_first(rows), ids
    )


def busy_table(profile: Profile, most: int, any_size: bool = False) -> DeviceTable:
    """Where the job's devices are busy longest, and always where each one of them is.

    Only the devices' time counts, so a line is here even if it is parked, or imports.
    """
    devices = [] if profile.from_trace else _of_the_job(profile)  # a trace has `launchers`
    busy_s = sum(device.busy_s or 0.0 for device in devices)
    ids = {device.id for device in devices}
    rows = [row for row in _rows(profile, ids) if _is_ever_busy(row)]
    rows.sort(key=lambda row: -row.summed("busy_s"))
    least_s = _LEAST_SHARE_OF_BUSY_TIME * busy_s
    large = [row for row in rows[:most] if any_size or row.summed("busy_s") >= least_s]
    kept = list(dict.fromkeys([*large, *_busiest_of_each(devices, rows)]))
    kept = sorted(kept[: max(most, _MOST_BUSY_ROWS)], key=lambda row: -row.summed("busy_s"))
    return DeviceTable("Devices kept busy", "busy", OF_BUSY_TIME, busy_s, _ranked_first(kept), ids)


def joint_rows(profile: Profile) -> list[DeviceRow]:
    """All of them, over all devices."""
    ids = {id_ for line in profile.lines for id_ in line.devices}
    return [row for row in _rows(profile, ids) if row.is_joint]


def own_amount(figure: LineDevice, name: str) -> float | None:
    """One of a line's figures on a device, unless it was shared out."""
    return getattr(figure, name) if figure.resolved or name not in SHARED_OUT else None


def _rows(
    profile: Profile, ids: Collection[str], is_wanted: Callable[[Line], bool] = lambda line: True
) -> list[DeviceRow]:
    """A group stays whole when `--process` has left out some of its lines."""
    others = lines_of_other_processes(profile)
    own: defaultdict[int, list[_Part]] = defaultdict(list)
    groups: defaultdict[tuple[str, int | None], list[_Part]] = defaultdict(list)
    for line in (*profile.lines, *others) if ids else ():
        if not (line.devices and is_wanted(line)):
            continue
        for id_, figure in line.devices.items():
            if id_ in ids and (figure.busy_s or figure.idle_s or figure.energy_j):
                parts = own[id(line)] if figure.resolved else groups[id_, figure.group]
                parts.append((line, id_, figure))
    left_out = set(map(id, others))
    return [
        DeviceRow(parts)
        for parts in (*own.values(), *_joined(groups.values()))
        if any(id(line) not in left_out for line, _, _ in parts)
    ]


def _joined(groups: Iterable[list[_Part]]) -> list[list[_Part]]:
    """Each device numbers its own groups. Those that have a main line in common become one."""
    joined: list[tuple[set[int], list[_Part]]] = []
    for parts in groups:
        times_s = [_time_s(figure) for _, _, figure in parts]
        least_s = min(_MAIN_LINE_SHARE * sum(times_s), max(times_s) / 2)
        main = {id(part[0]) for part, s in zip(parts, times_s, strict=True) if s >= least_s}
        alike = [each for each in joined if not main.isdisjoint(each[0])]
        joined = [each for each in joined if main.isdisjoint(each[0])]
        first = alike[0] if alike else (set(), [])
        for lines, more in (*alike[1:], (main, parts)):
            first[0].update(lines)
            first[1].extend(more)
        joined.append(first)
    return [parts for _, parts in joined]


def _is_ever_busy(row: DeviceRow) -> bool:
    """A resolved figure within its error bar of 0% may be all noise."""
    return any(
        each.busy_s and (row.is_joint or (each.utilization_pct or 0.0) > (each.error_pct or 0.0))
        for _, _, each in row.parts
    )


def _busiest_of_each(devices: list[Device], rows: list[DeviceRow]) -> Iterator[DeviceRow]:
    busy_s: defaultdict[str, defaultdict[DeviceRow, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for row in rows:
        for _, id_, figure in row.parts:
            busy_s[id_][row] += figure.busy_s or 0.0
    for device in devices:
        if by_row := busy_s[device.id]:
            row = max(by_row, key=by_row.__getitem__)
            if by_row[row] > _LEAST_BUSY_SHARE * _watched_s([device]):
                yield row


def _ranked_first(rows: list[DeviceRow]) -> list[DeviceRow]:
    return sorted(rows, key=lambda row: not row.is_ranked)


def _of_the_job(profile: Profile) -> list[Device]:
    """Those that are known to be its own or, with none, those that may be."""
    known = [device for device in profile.devices if device.follows_job or device.used_by_job]
    return known or charged_devices(profile.devices)


def _watched_s(devices: Iterable[Device]) -> float:
    return sum((device.busy_s or 0.0) + (device.idle_s or 0.0) for device in devices)


def _time_s(figure: LineDevice) -> float:
    """How long the device's driving thread stood on the line, which is measured."""
    return (figure.busy_s or 0.0) + (figure.idle_s or 0.0)


def _in_source_order(lines: Iterable[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: (not line.is_user_code, line.file, line.line))
