"""How every report writes a number. None is always written as unknown."""

import math
from collections.abc import Callable, Iterable

from scaleprof._model import Cost, Device, LineDevice, Profile

UNKNOWN = "unknown"
UNRESOLVED_MARK = "~"
CPU_KINDS = ("Python", "native", "system")
GROUP_LEGEND = "Lines with the same letter cannot be told apart: the figure is their joint one."

_WAIT_KINDS = {"loader": "data loader", "io": "I/O", "lock": "lock or GIL", "core": "a free core"}
_LEAST_KIND_SHARE = 0.5
_LEAST_HELPER_SHARE = 0.2
_SAVED_AS_ZERO = 5e-7  # a run's own report must agree with that of its saved profile
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_ENERGY_UNITS = ("J", "kJ", "MJ", "GJ")


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.0005:
        return "<0.001 s"
    return quantity(value, "s")


def fine_seconds(value: float | None) -> str:
    """For exact times. `us` needs no encoding that has a micro sign."""
    if not value or value >= 0.9995:
        return seconds(value)
    if value >= 0.0009995:
        return quantity(1e3 * value, "ms")
    return f"{1e6 * value:.0f} us" if value >= 0.95e-6 else "<1 us"


def seconds_of(profile: Profile) -> Callable[[float | None], str]:
    """Samples do not resolve the microseconds that a trace does."""
    return fine_seconds if profile.from_trace else seconds


def percent(pct: float | None, decimals: int = 0) -> str:
    if pct is None:
        return UNKNOWN
    if pct > _SAVED_AS_ZERO and round(pct, decimals) == 0:
        return f"<{10**-decimals}%"
    return f"{pct:.{decimals}f}%"


def percent_range(percents: list[float]) -> str:
    lowest, highest = percent(min(percents)), percent(max(percents))
    is_one = lowest == highest or highest.startswith("<")
    return highest if is_one else f"{lowest.removesuffix('%')}-{highest}"


def share(part: float, whole: float | None) -> str:
    return percent(100 * part / whole, decimals=1) if whole else UNKNOWN


def cpu_split(cost: Cost) -> dict[str, str]:
    """Each kind of CPU time as a percentage of the cost's own. Empty if it has none."""
    if cost.cpu_s <= 0:
        return {}
    parts = zip(CPU_KINDS, (cost.python_s, cost.native_s, cost.system_s), strict=True)
    return {kind: percent(100 * part_s / cost.cpu_s) for kind, part_s in parts}


def helper_remark(cost: Cost) -> str:
    """Empty unless much of the CPU time is that of threads with no Python frames, as in BLAS."""
    is_much = cost.helper_s > _LEAST_HELPER_SHARE * cost.cpu_s
    return f"{seconds(cost.helper_s)} of it on other, native threads" if is_much else ""


def longest_block(cost: Cost) -> str:
    """Empty for a line whose blocks were all too brief to be timed one by one."""
    return seconds(cost.longest_block_s) if cost.longest_block_s else ""


def wait_kind(cost: Cost) -> str:
    """What most of the waiting is for."""
    if not cost.waits_s or sum(cost.waits_s.values()) < _LEAST_KIND_SHARE * cost.steady_wait_s:
        return UNKNOWN
    kind = max(cost.waits_s, key=lambda kind: cost.waits_s[kind])
    return _WAIT_KINDS.get(kind, kind)


def line_utilization(figure: LineDevice | None) -> str:
    if figure is None or figure.utilization_pct is None:
        return UNKNOWN
    if figure.resolved:
        return percent(figure.utilization_pct)
    return UNRESOLVED_MARK + percent(figure.utilization_pct)


def utilization_range(on_devices: Iterable[LineDevice]) -> str:
    known = [(each.utilization_pct, each.resolved) for each in on_devices]
    percents = [pct for pct, _ in known if pct is not None]
    if not percents:
        return UNKNOWN
    is_resolved = all(resolved for pct, resolved in known if pct is not None)
    return ("" if is_resolved else UNRESOLVED_MARK) + percent_range(percents)


def error_bar(figure: LineDevice | None, sign: str = "±") -> str:
    """Only a resolved figure is the line's own, which is what the bar is about."""
    if figure is None or figure.utilization_pct is None or figure.error_pct is None:
        return ""
    return f"{sign}{math.ceil(figure.error_pct)}" if figure.resolved else ""


def size(byte_count: int | None) -> str:
    if byte_count is not None and byte_count < 1024:
        return f"{byte_count} B"
    return _with_unit(byte_count, 1024, _BYTE_UNITS)


def size_change(byte_count: int | None) -> str:
    if not byte_count:
        return size(byte_count)
    return ("+" if byte_count > 0 else "-") + size(abs(byte_count))


def occupancy(device: Device) -> str:
    """Over the kernels whose occupancy the trace has. `occupancy_pct` counts the others as 0."""
    is_partial = bool(device.unknown_occupancy_share_pct)
    return percent(device.known_occupancy_pct if is_partial else device.occupancy_pct)


def occupancy_coverage(device: Device) -> str:
    """The share of kernel time for which `occupancy` is known."""
    unknown_pct = device.unknown_occupancy_share_pct
    return percent(None if unknown_pct is None else 100 - unknown_pct)


def device_memory(device: Device) -> str:
    """Peak and total, with the unit once where they have the same."""
    peak, total = size(device.peak_memory_bytes), size(device.total_memory_bytes)
    if peak == total == UNKNOWN:
        return UNKNOWN
    unit = total.partition(" ")[2]
    return f"{peak.removesuffix(' ' + unit)} / {total}"


def quantity(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    digits = f"{value:.3f}" if 0 < value < 0.9995 else _three_digits(value)
    return f"{digits} {unit}".rstrip()


def power(watts: float | None) -> str:
    return quantity(watts, "W")


def energy(joules: float | None) -> str:
    return _with_unit(joules, 1000, _ENERGY_UNITS)


def watt_hours(joules: float | None) -> str:
    if joules is not None and 0 < joules < 1.8:
        return "<0.001 Wh"
    return _with_unit(joules and joules / 3600, 1000, ("Wh", "kWh", "MWh"))


def energy_both_ways(joules: float | None) -> str:
    return UNKNOWN if joules is None else f"{energy(joules)} = {watt_hours(joules)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _with_unit(value: float | None, step: int, units: tuple[str, ...]) -> str:
    if value is None:
        return UNKNOWN
    exponent = 0
    while round(value) >= step and exponent < len(units) - 1:
        value /= step
        exponent += 1
    return quantity(value, units[exponent])


def _three_digits(value: float) -> str:
    if value == 0:
        return "0"
    decimals = 2 if value < 9.995 else 1 if value < 99.95 else 0
    return f"{value:,.{decimals}f}"
