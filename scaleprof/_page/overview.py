"""The short rankings and summaries that the HTML itself holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._model import Device, Line
from scaleprof._page.lines import device_total
from scaleprof._reports import figures

_MOST_ROWS = 10
_LEAST_BYTES = 1 << 20
_LEAST_SECONDS = 0.005


class Measure(NamedTuple):
    """A column of a ranking."""

    heading: str
    of: Callable[[Line], float | None]
    written: Callable[[float | None], str]
    least: float  # below which a line is not worth a row


class Ranking(NamedTuple):
    measures: list[Measure]
    lines: list[Line]


def _size(byte_count: float | None) -> str:
    return figures.size(None if byte_count is None else int(byte_count))


def _growth(byte_count: float | None) -> str:
    sign = "" if not byte_count else "+" if byte_count > 0 else "-"
    return sign + _size(byte_count and abs(byte_count))


def _device_growth(line: Line) -> float | None:
    return device_total(line, lambda each: each.memory_growth_bytes) if line.devices else None


MEMORY = (
    Measure("At peak", lambda line: line.memory_at_peak_bytes, _size, _LEAST_BYTES),
    Measure("Piled up", lambda line: line.memory_piled_bytes, _size, _LEAST_BYTES),
    Measure("Growth", lambda line: line.memory_growth_bytes, _growth, _LEAST_BYTES),
    Measure("Device growth", _device_growth, _growth, _LEAST_BYTES),
)
TASKS = (
    Measure("Blocks the loop", lambda line: line.loop_blocked_s, figures.seconds, _LEAST_SECONDS),
    Measure("Awaited", lambda line: line.await_s, figures.seconds, _LEAST_SECONDS),
)


def ranking(lines: list[Line], measures: Iterable[Measure]) -> Ranking:
    """The top lines of each measure in turn, and the measures that have any."""
    used, top = [], {}
    for measure in measures:
        amounts = [(abs(measure.of(line) or 0), line) for line in lines]
        large = [each for each in amounts if each[0] >= measure.least]
        large.sort(key=lambda each: -each[0])
        if large:
            used.append(measure)
            top.update({id(line): line for _, line in large[:_MOST_ROWS]})
    return Ranking(used, list(top.values()))


def hottest(ranked: list[Line]) -> Line | None:
    """The sum of many brief calls is nothing that could be fixed."""
    return next((line for line in ranked if line.file != BRIEF_CALLS and line.steady_s), None)


def by_host(devices: list[Device]) -> dict[str, list[Device]]:
    """A profile of one host has the single key ""."""
    hosts = defaultdict(list)
    for device in devices:
        hosts[device.id.rpartition("/")[0]].append(device)
    return hosts


def brief_time(seconds: float | None) -> str:
    """A kernel often runs for microseconds."""
    if not seconds or seconds >= 0.9995:
        return figures.seconds(seconds)
    if seconds >= 0.0009995:
        return figures.quantity(seconds * 1e3, "ms")
    return figures.quantity(seconds * 1e6, "µs")
