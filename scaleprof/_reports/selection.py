"""Which lines a report shows, and in what order."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._model import Line, LineDevice, Profile
from scaleprof._reports.device_rows import DeviceTable, busy_table, idle_table
from scaleprof._unknowns import total

_SCREEN_CPU_LINES = 8
_SCREEN_WAIT_LINES = 4
_SCREEN_DEVICE_LINES = 3
_SCREEN_IDLE_LINES = 4
_SCREEN_BUSY_LINES = 3
_SCREEN_LAUNCHERS = 4
_SCREEN_BLOCKERS = 3
_SCREEN_IMPORT_LINES = 2
# Against the hottest line and not the job, so that a flat profile still shows its top.
_LEAST_SHARE_OF_HOTTEST = 0.01
_LEAST_WAIT_SHARE_OF_RUN = 0.01
_LEAST_SHARE_OF_LARGEST = 0.02
_LEAST_BLOCKED_S = 0.15
_LEAST_UNPARKED_SHARE = 0.01
_LEAST_IMPORT_SHARE_OF_RUN = 0.05


class FirstScreen(NamedTuple):
    idle: DeviceTable
    busy: DeviceTable
    by_cpu: list[Line]
    by_wait: list[Line]
    by_device: list[Line]  # only lines that are in no list above
    by_import: list[Line]


def first_screen(profile: Profile, top: int | None = None) -> FirstScreen:
    """With `top`, each list holds that many lines, however little they cost."""
    idle = idle_table(profile, top or _SCREEN_IDLE_LINES, any_size=bool(top))
    busy = busy_table(profile, top or _SCREEN_BUSY_LINES, any_size=bool(top))
    by_cpu, by_wait = _hottest(profile.lines, top), _longest_waits(profile, top)
    by_import = slowest_imports(profile, top or _SCREEN_IMPORT_LINES, any_size=bool(top))
    shown = {
        id(line)
        for line in [*by_cpu, *by_wait, *by_import, *(row.line for row in (*idle.rows, *busy.rows))]
    }
    others = [line for line in profile.lines if id(line) not in shown]
    by_device = _busiest_devices(others if top else filter(_is_telling, others))
    by_device = by_device[: top or _SCREEN_DEVICE_LINES]
    return FirstScreen(idle, busy, by_cpu, by_wait, by_device, by_import)


def largest(
    lines: Iterable[Line],
    amount: Callable[[Line], float | None],
    top: int | None,
    most: int,
    least: float = 0.0,
) -> list[Line]:
    """`top` lines, or else `most` that reach `least` and are not dwarfed by the first."""
    ranked = sorted(filter(amount, lines), key=lambda line: -(amount(line) or 0))[: top or most]
    if top or not ranked:
        return ranked
    least = max(least, _LEAST_SHARE_OF_LARGEST * (amount(ranked[0]) or 0))
    return [line for line in ranked if (amount(line) or 0) >= least]


def on_devices(line: Line, name: str) -> float | None:
    return total(getattr(figure, name) for figure in line.devices.values())


def launchers(profile: Profile, top: int | None = None) -> list[Line]:
    """The lines of a trace whose kernels take longest."""
    lines = profile.lines if profile.from_trace else []
    return largest(lines, lambda line: on_devices(line, "kernel_s"), top, _SCREEN_LAUNCHERS)


def tracks_allocations(profile: Profile) -> bool:
    """Whether it was recorded with `--memory`."""
    return any(
        line.memory_at_peak_bytes is not None or line.memory_untracked_bytes
        for line in profile.lines
    )


def loop_blockers(profile: Profile, top: int | None = None) -> list[Line]:
    """By the seconds alone: a block delays every task, however long the loop idles otherwise."""
    lines = [line for line in profile.lines if line.loop_blocked_s]
    found = {(each.file, each.line) for each in profile.findings if each.kind == "loop_blocked"}
    lines.sort(key=lambda line: -(line.loop_blocked_s or 0.0))
    return [
        line
        for place, line in enumerate(lines[:top])
        if top
        or (line.file, line.line) in found
        or (place < _SCREEN_BLOCKERS and (line.loop_blocked_s or 0.0) >= _LEAST_BLOCKED_S)
    ]


def import_s(profile: Profile) -> float:
    return sum(line.import_s for line in profile.lines)


def slowest_imports(profile: Profile, most: int, any_size: bool = False) -> list[Line]:
    """None, where imports are no real part of the run."""
    importing = (line for line in profile.lines if line.import_s)
    top = sorted(importing, key=lambda line: -line.import_s)[:most]
    if any_size:
        return top
    total_s = import_s(profile)
    if not total_s or total_s < _LEAST_IMPORT_SHARE_OF_RUN * (profile.elapsed_s or 0.0):
        return []
    return [line for line in top if line.import_s >= 0.05 * top[0].import_s]


def device_columns(profile: Profile, lines: Iterable[Line]) -> list[str]:
    """The ids of the devices for which any of the lines has a figure, in the profile's order."""
    with_figure = {id_ for line in lines for id_ in _known_figures(line)}
    listed = [device.id for device in profile.devices if device.id in with_figure]
    return listed + sorted(with_figure.difference(listed))


def any_unresolved(lines: Iterable[Line]) -> bool:
    return any(not each.resolved for line in lines for each in _known_figures(line).values())


def any_error_bar(lines: Iterable[Line]) -> bool:
    figures = (each for line in lines for each in _known_figures(line).values())
    return any(each.resolved and each.error_pct is not None for each in figures)


def _is_rankable(line: Line) -> bool:
    """The sum of many brief calls is nothing that could be fixed."""
    return line.file != BRIEF_CALLS


def _hottest(lines: list[Line], top: int | None) -> list[Line]:
    running = [line for line in lines if line.steady_cpu_s > 0 and (top or _is_rankable(line))]
    running.sort(key=lambda line: line.steady_cpu_s, reverse=True)
    if top or not running:
        return running[:top]
    least_s = _LEAST_SHARE_OF_HOTTEST * running[0].steady_cpu_s
    return [line for line in running[:_SCREEN_CPU_LINES] if line.steady_cpu_s >= least_s]


def _longest_waits(profile: Profile, top: int | None) -> list[Line]:
    least_s = _LEAST_WAIT_SHARE_OF_RUN * (profile.elapsed_s or 0.0)
    waiting = [line for line in profile.lines if line.steady_wait_s > 0]
    if not top:
        waiting = [line for line in waiting if _is_rankable(line) and _own_wait_s(line) > 0]
    longest = sorted(waiting, key=_own_wait_s, reverse=True)[: top or _SCREEN_WAIT_LINES]
    long_enough = (line for line in longest if top or _own_wait_s(line) >= least_s)
    return sorted(long_enough, key=lambda line: line.steady_wait_s, reverse=True)


def _own_wait_s(line: Line) -> float:
    """On a crowded machine every hot line waits for a core, which would hide the real waits."""
    core_s = line.waits_s.get("core", 0.0)
    if core_s > line.steady_wait_s / 2:  # then what has no known kind is likely more of the same
        return sum(line.waits_s.values()) - core_s
    return line.steady_wait_s - core_s


def _is_telling(line: Line) -> bool:
    """Neither an import, nor a line whose error bars all reach down to an idle device."""
    figures = _known_figures(line).values()
    return not line.is_mostly_import and any(
        each.error_pct is None or (each.utilization_pct or 0.0) > each.error_pct for each in figures
    )


def _busiest_devices(lines: Iterable[Line]) -> list[Line]:
    resolved = [line for line in lines if _resolved_utilizations(line) and not _is_parked(line)]
    resolved.sort(key=lambda line: (max(_resolved_utilizations(line)), line.ranked_s), reverse=True)
    return resolved


def _is_parked(line: Line) -> bool:
    return line.ranked_s < _LEAST_UNPARKED_SHARE * line.parked_s


def _known_figures(line: Line) -> dict[str, LineDevice]:
    return {id_: each for id_, each in line.devices.items() if each.utilization_pct is not None}


def _resolved_utilizations(line: Line) -> list[float]:
    return [
        each.utilization_pct
        for each in line.devices.values()
        if each.resolved and each.utilization_pct is not None
    ]
