"""Which lines a report shows, and in what order."""

from collections.abc import Iterable
from typing import NamedTuple

from scaleprof._model import Line, LineDevice, Profile

_SCREEN_CPU_LINES = 8
_SCREEN_WAIT_LINES = 4
_SCREEN_DEVICE_LINES = 3
# Against the hottest line and not the job, so that a flat profile still shows its top.
_LEAST_SHARE_OF_HOTTEST = 0.01
_LEAST_WAIT_SHARE_OF_RUN = 0.01

_PAGE_LINES = 300
_LEAST_LIBRARY_SHARE_OF_HOTTEST = 0.001


class FirstScreen(NamedTuple):
    by_cpu: list[Line]
    by_wait: list[Line]
    by_device: list[Line]  # only lines that are in neither list above
    left_out: int


def first_screen(profile: Profile) -> FirstScreen:
    by_cpu, by_wait = _hottest(profile.lines), _longest_waits(profile)
    shown = {(line.file, line.line) for line in by_cpu + by_wait}
    others = [line for line in profile.lines if (line.file, line.line) not in shown]
    by_device = _busiest_devices(others)
    return FirstScreen(by_cpu, by_wait, by_device, len(others) - len(by_device))


def page_lines(profile: Profile) -> list[Line]:
    """The costliest lines and, however cheap, those that tell something about a device."""
    ranked = sorted(profile.lines, key=lambda line: line.ranked_s, reverse=True)
    return [
        line
        for rank, line in enumerate(ranked)
        if _tells_about_device(line) or (rank < _PAGE_LINES and _costs_enough(line, ranked[0]))
    ]


def device_columns(profile: Profile, lines: Iterable[Line]) -> list[str]:
    """The ids of the devices for which any of the lines has a figure, in the profile's order."""
    with_figure = {id_ for line in lines for id_ in _known_figures(line)}
    listed = [device.id for device in profile.devices if device.id in with_figure]
    return listed + sorted(with_figure.difference(listed))


def any_unresolved(lines: Iterable[Line]) -> bool:
    return any(not each.resolved for line in lines for each in _known_figures(line).values())


def _hottest(lines: list[Line]) -> list[Line]:
    running = (line for line in lines if line.cpu_s > 0)
    top = sorted(running, key=lambda line: line.cpu_s, reverse=True)[:_SCREEN_CPU_LINES]
    return [line for line in top if line.cpu_s >= _LEAST_SHARE_OF_HOTTEST * top[0].cpu_s]


def _longest_waits(profile: Profile) -> list[Line]:
    least_s = _LEAST_WAIT_SHARE_OF_RUN * (profile.elapsed_s or 0.0)
    waiting = (line for line in profile.lines if line.blocked_s > 0 and line.blocked_s >= least_s)
    return sorted(waiting, key=lambda line: line.blocked_s, reverse=True)[:_SCREEN_WAIT_LINES]


def _busiest_devices(lines: list[Line]) -> list[Line]:
    resolved = [line for line in lines if _resolved_utilizations(line)]
    resolved.sort(key=lambda line: (max(_resolved_utilizations(line)), line.ranked_s), reverse=True)
    return resolved[:_SCREEN_DEVICE_LINES]


def _known_figures(line: Line) -> dict[str, LineDevice]:
    return {id_: each for id_, each in line.devices.items() if each.utilization_pct is not None}


def _resolved_utilizations(line: Line) -> list[float]:
    return [
        each.utilization_pct
        for each in line.devices.values()
        if each.resolved and each.utilization_pct is not None
    ]


def _tells_about_device(line: Line) -> bool:
    return any(each.resolved or line.is_user_code for each in _known_figures(line).values())


def _costs_enough(line: Line, hottest: Line) -> bool:
    least_s = 0.0 if line.is_user_code else _LEAST_LIBRARY_SHARE_OF_HOTTEST * hottest.ranked_s
    return line.ranked_s > least_s
