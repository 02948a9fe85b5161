"""Where a device that the job holds stands idle.

The idle time of an unresolved line is a share of its group's, so no line is named or ordered by it.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._findings.naming import place_name
from scaleprof._job import Job
from scaleprof._model import Device, Finding, Line, Profile

# Of the device's time: the least that is worth a finding, and worth blaming a line for.
_LEAST_IDLE_SHARE = 0.15
_LEAST_BLAMED_SHARE = 0.08
_LEAST_BLAMED_S = 0.5
# A healthy job too idles a little on many lines, and a lot while it imports.
_LEAST_SCATTERED_SHARE = 0.3
_ALWAYS_REPORTED_SHARE = 0.7
# A line that keeps the device this busy is where the work is done, not where it is held up.
_BUSY_PCT = 70
_IDLE_GROUP_PCT = 20  # with more, the line that keeps the device busy may be among them
_IDLE_GROUP_WORK_SHARE = 0.1  # of the device's busy time, likewise
_MOST_BLAMES = 5
_MOST_NAMED = 3
_LEAST_MENTIONED_PCT = 5
_NOT_OPERATORS = ("ProfilerStep", "nn.Module: ")


@dataclass(slots=True)
class _Pool:
    """Lines, and a device's time on them together."""

    lines: list[Line] = field(default_factory=list)
    busy_s: float = 0.0
    idle_s: float = 0.0

    @property
    def busy_pct(self) -> float:
        return 100 * self.busy_s / (self.busy_s + self.idle_s)

    def add(self, other: "_Pool") -> None:
        self.lines += other.lines
        self.busy_s += other.busy_s
        self.idle_s += other.idle_s


class _Idleness(NamedTuple):
    """Where one device's idle time passes, but for what passes on lines that keep it busy."""

    device: Device
    blamed: list[_Pool]  # each a resolved line, or a group that is idle throughout
    mixed: _Pool  # unresolved lines, among which the busy one may be
    scattered: _Pool  # lines with too little idle time to be worth a finding each
    imports: _Pool
    lineless_s: float


def idle_devices(job: Job) -> list[Finding]:
    """Most idle time first. Devices that idle on the same lines, or on none, share a finding."""
    profile = job.profile
    least_s = 0.0 if profile.from_trace else _LEAST_BLAMED_S  # a trace is short, but exact
    idle = [
        _idleness(device, profile.lines, least_s)
        for device in profile.devices
        if device.follows_job and device.idle_s and _idle_share(device) >= _LEAST_IDLE_SHARE
    ]
    by_lines: defaultdict[frozenset[LineKey], list[tuple[Device, _Pool]]] = defaultdict(list)
    for each in idle:
        for pool in each.blamed:
            by_lines[frozenset(map(_key, pool.lines))].append((each.device, pool))
    ranked = sorted(by_lines.values(), key=lambda blames: -sum(pool.idle_s for _, pool in blames))
    findings = [_blaming(job, blames) for blames in ranked[:_MOST_BLAMES]]
    left_out = {id(pool) for blames in ranked[_MOST_BLAMES:] for _, pool in blames}
    for each in idle:
        for pool in each.blamed:
            if id(pool) in left_out:
                each.scattered.add(pool)
        each.blamed[:] = [pool for pool in each.blamed if id(pool) not in left_out]
    if unexplained := [each for each in idle if _is_unexplained(each, least_s)]:
        findings.append(_blaming_none(unexplained))
    return sorted(findings, key=lambda finding: -(finding.lost_s or 0))


def _key(line: Line) -> LineKey:
    return line.file, line.line


def _watched_s(device: Device) -> float:
    return (device.busy_s or 0) + (device.idle_s or 0)


def _idle_share(device: Device) -> float:
    return (device.idle_s or 0) / _watched_s(device)


def _is_large(idle_s: float, device: Device, least_s: float) -> bool:
    return idle_s >= max(_LEAST_BLAMED_SHARE * _watched_s(device), least_s)


def _idleness(device: Device, lines: list[Line], least_s: float) -> _Idleness:
    resolved: list[_Pool] = []
    groups: defaultdict[int | None, _Pool] = defaultdict(_Pool)
    imports = _Pool()
    for line in lines:
        if (figure := line.devices.get(device.id)) and (figure.idle_s or figure.busy_s):
            pool = _Pool([line], figure.busy_s or 0, figure.idle_s or 0)
            if line.is_mostly_import:
                imports.add(pool)
            elif figure.resolved:
                resolved.append(pool)
            else:
                groups[figure.group].add(pool)
    on_lines_s = sum(pool.idle_s for pool in (imports, *resolved, *groups.values()))
    lineless_s = max(0.0, (device.idle_s or 0) - on_lines_s)
    idleness = _Idleness(device, [], _Pool(), _Pool(), imports, lineless_s)
    for group, pool in groups.items():
        # On a device that is hardly used, even a nearly idle group holds the busy line.
        holds_work = pool.busy_s > _IDLE_GROUP_WORK_SHARE * (device.busy_s or 0)
        if group is not None and pool.busy_pct < _IDLE_GROUP_PCT and not holds_work:
            resolved.append(pool)
        elif pool.busy_pct < _BUSY_PCT:
            idleness.mixed.add(pool)
    for pool in resolved:
        if pool.busy_pct < _BUSY_PCT:
            is_large = _is_large(pool.idle_s, device, least_s)
            (idleness.blamed.append if is_large else idleness.scattered.add)(pool)
    return idleness


def _is_unexplained(idleness: _Idleness, least_s: float) -> bool:
    """Whether the idle time for which no line is blamed is worth a finding."""
    device, blamed, mixed, scattered, _, lineless_s = idleness
    blamed_s = sum(pool.idle_s for pool in blamed)
    if _idle_share(device) >= _ALWAYS_REPORTED_SHARE and 2 * blamed_s < (device.idle_s or 0):
        return True
    rest_s = mixed.idle_s + scattered.idle_s + lineless_s
    return _is_large(mixed.idle_s, device, least_s) or rest_s >= max(
        _LEAST_SCATTERED_SHARE * _watched_s(device), least_s
    )


def _blaming(job: Job, blames: list[tuple[Device, _Pool]]) -> Finding:
    profile, devices = job.profile, [device for device, _ in blames]
    lines = sorted(blames[0][1].lines, key=_key)
    lost_s = sum(pool.idle_s for _, pool in blames)
    places = _listed([_name(profile, line) for line in lines], "lines")
    text = f"{_opening(devices)}; {_points(lost_s, devices)} of those points pass on {places}"
    only = lines[0] if len(lines) == 1 else None
    if not only:
        text += ", which the readings cannot tell apart"
    elif profile.from_trace and only.line and (operator := _main_operator(job, only)):
        text += f", where the CPU is mostly in {operator}"
    return Finding(
        kind="device_idle",
        file=only.file if only else None,
        line=only.line if only else None,
        text=f"{text}.",
        lost_s=lost_s,
        devices=[device.id for device in devices],
    )


def _blaming_none(idle: list[_Idleness]) -> Finding:
    devices = [each.device for each in sorted(idle, key=lambda each: -_idle_share(each.device))]
    mixed, scattered = [each.mixed for each in idle], [each.scattered for each in idle]
    parts = [
        (
            _idle_s(mixed),
            f"around {_counted(mixed)}, where the readings do not show which lines are to blame",
        ),
        (_idle_s(scattered), f"on {_counted(scattered)}, spread thinly"),
        (_idle_s(each.imports for each in idle), "in imports"),
        (sum(each.lineless_s for each in idle), "outside the lines that have device figures"),
    ]
    lost_s = sum(idle_s for idle_s, _ in parts)
    (most_s, mostly), *others = sorted(parts, key=lambda part: -part[0])
    clauses = [f"about {_points(most_s, devices)} of those points pass {mostly}"]
    clauses += [
        f"{points} {where}"
        for idle_s, where in others
        if (points := _points(idle_s, devices)) >= _LEAST_MENTIONED_PCT
    ]
    return Finding(
        kind="device_underused",
        text=f"{_opening(devices)}; {'; '.join(clauses)}.",
        lost_s=lost_s,
        devices=[device.id for device in devices],
    )


def _idle_s(pools: Iterable[_Pool]) -> float:
    return sum(pool.idle_s for pool in pools)


def _opening(devices: list[Device]) -> str:
    names = _listed([device.id for device in devices], "devices")
    idle_pct = _points(sum(device.idle_s or 0 for device in devices), devices)
    whole = "the time with readings" if any(device.gap_s for device in devices) else "the run"
    text = f"{names} {'is' if len(devices) == 1 else 'are'} idle {idle_pct}% of {whole}"
    worst = max(devices, key=_idle_share)
    if (worst_pct := round(100 * _idle_share(worst))) > idle_pct + _LEAST_MENTIONED_PCT:
        text += f" on average, and {worst.id} {worst_pct}%"
    return text


def _points(idle_s: float, devices: list[Device]) -> int:
    return round(100 * idle_s / sum(map(_watched_s, devices)))


def _counted(pools: list[_Pool]) -> str:
    """`3 lines of train.py`, which leads to them and singles none out."""
    lines = {_key(line): line for pool in pools for line in pool.lines}
    wall_s: defaultdict[str, float] = defaultdict(float)
    for line in lines.values():
        wall_s[line.file] += line.wall_s
    counted = f"{len(lines)} line{'s' * (len(lines) != 1)}"
    main = max(wall_s, key=wall_s.__getitem__, default="")
    if len(wall_s) == 1:
        return f"{counted} of {os.path.basename(main)}"
    if wall_s and 2 * wall_s[main] > sum(wall_s.values()):
        return f"{counted}, mostly of {os.path.basename(main)}"
    return f"{counted} of {len(wall_s)} files"


def _name(profile: Profile, line: Line) -> str:
    if not line.line and line.function:  # an operator or an annotation of a trace
        return line.function
    place = place_name(profile, line.file, line.line)
    return f"{line.function} ({place})" if line.stands_for_function else place


def _main_operator(job: Job, line: Line) -> str | None:
    """The outermost call with no source beneath the line, if it takes most of the line's time."""
    profile = job.profile
    seconds: defaultdict[str | None, float] = defaultdict(float)
    for cost in profile.stack_costs:
        if job.charged_line(cost.stack) == (line.file, line.line):
            name, stack = None, cost.stack
            while stack != job.user_stacks[cost.stack]:
                frame, caller = job.frame(stack), profile.stacks[stack].caller
                if not frame.line and not frame.function.startswith(_NOT_OPERATORS):
                    name = frame.function
                if caller is None:
                    break
                stack = caller
            seconds[name] += cost.wall_s
    main = max(seconds, key=lambda name: seconds[name], default=None)
    return main if seconds[main] > line.wall_s / 2 else None


def _listed(names: list[str], plural: str) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more {plural}"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
