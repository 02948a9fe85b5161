"""The lines on which a device that the job holds stands idle."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from scaleprof._findings.naming import place_name
from scaleprof._job import Job
from scaleprof._model import Device, Finding, Line, LineDevice, Profile

# Of the device's time: the least that is worth a finding, and worth blaming a line for.
_LEAST_IDLE_SHARE = 0.15
_LEAST_BLAMED_SHARE = 0.08
_LEAST_BLAMED_S = 0.5
# A line that keeps the device this busy is where the work is done, not where it is held up.
_BUSY_PCT = 70
_IDLE_GROUP_PCT = 20  # with more, the line that keeps the device busy may be among them
_MOST_FINDINGS = 5
_MOST_NAMED = 3
_NOT_OPERATORS = ("ProfilerStep", "nn.Module: ")


class _Blame(NamedTuple):
    device: Device
    lines: list[Line]  # several if they cannot be told apart, most idle time first
    idle_s: float
    is_placed: bool  # if not, the readings do not tell where the idle time passes


def idle_devices(job: Job) -> list[Finding]:
    """Most idle time first. Devices that idle on the same line share a finding."""
    profile = job.profile
    by_line: defaultdict[tuple[str, int, bool], list[_Blame]] = defaultdict(list)
    least_s = 0.0 if profile.from_trace else _LEAST_BLAMED_S  # a trace is short, but exact
    for device in profile.devices:
        for blame in _blames(device, profile.lines, least_s):
            by_line[blame.lines[0].file, blame.lines[0].line, blame.is_placed].append(blame)
    findings = [_finding(job, blames) for blames in by_line.values()]
    return sorted(findings, key=lambda finding: -(finding.lost_s or 0))[:_MOST_FINDINGS]


def _watched_s(device: Device) -> float:
    return (device.busy_s or 0) + (device.idle_s or 0)


def _blames(device: Device, lines: list[Line], least_s: float) -> Iterator[_Blame]:
    watched_s = _watched_s(device)
    if not device.follows_job or (device.idle_s or 0) < _LEAST_IDLE_SHARE * watched_s:
        return
    suspects: defaultdict[object, list[tuple[Line, LineDevice]]] = defaultdict(list)
    for line in lines:
        if (figure := line.devices.get(device.id)) and figure.idle_s and not line.is_mostly_import:
            suspects[id(line) if figure.resolved else ("group", figure.group)].append(
                (line, figure)
            )
    for members in suspects.values():
        members.sort(key=lambda member: -(member[1].idle_s or 0))
        idle_s = sum(figure.idle_s or 0 for _, figure in members)
        busy_s = sum(figure.busy_s or 0 for _, figure in members)
        is_large = idle_s >= max(_LEAST_BLAMED_SHARE * watched_s, least_s)
        if is_large and 100 * busy_s < _BUSY_PCT * (busy_s + idle_s):
            figure = members[0][1]
            is_idle = 100 * busy_s < _IDLE_GROUP_PCT * (busy_s + idle_s)
            is_placed = figure.resolved or (figure.group is not None and is_idle)
            yield _Blame(device, [line for line, _ in members], idle_s, is_placed)


def _finding(job: Job, blames: list[_Blame]) -> Finding:
    profile = job.profile
    worst = max(blames, key=lambda blame: blame.idle_s)
    watched_s = sum(_watched_s(blame.device) for blame in blames)
    lost_s = sum(blame.idle_s for blame in blames)
    idle_pct = 100 * sum(blame.device.idle_s or 0 for blame in blames) / watched_s
    ids = [blame.device.id for blame in blames]
    places = _listed([_name(profile, line) for line in worst.lines], "lines")
    text = (
        f"{_listed(ids, 'devices')} {'is' if len(ids) == 1 else 'are'} idle {idle_pct:.0f}% of the "
        f"run; {'' if worst.is_placed else 'about '}{100 * lost_s / watched_s:.0f} of those points "
        f"pass {'on' if worst.is_placed else 'around'} {places}"
    )
    if not worst.is_placed:
        text += ", but the readings do not show which lines are to blame"
    elif len(worst.lines) > 1:
        text += ", which the readings cannot tell apart"
    first = worst.lines[0]
    if profile.from_trace and first.line and (operator := _main_operator(job, first)):
        text += f", where the CPU is mostly in {operator}"
    return Finding(
        kind="device_idle" if worst.is_placed else "device_underused",
        file=first.file,
        line=first.line,
        text=f"{text}.",
        lost_s=lost_s,
        devices=ids,
    )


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
