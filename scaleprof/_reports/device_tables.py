"""The terminal's tables of devices."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import TYPE_CHECKING, TextIO

from rich.console import RenderableType
from rich.text import Text

from scaleprof._model import Device, Profile
from scaleprof._reports import figures, summary
from scaleprof._reports.screen import plain_table, print_parts
from scaleprof._reports.text import encodable

if TYPE_CHECKING:
    from rich.table import Table

    from scaleprof._accelerator import Accelerator

DEVICE_STYLE = "green"

# Each reading's label, and what its values are divided by.
_STATISTICS_ROWS = {
    "utilization_pct": ("utilization %", 1),
    "memory_bytes": ("memory MiB", 1 << 20),
    "power_w": ("power W", 1),
    "voltage_v": ("voltage V", 1),
    "temperature_c": ("temperature C", 1),
}
_MOST_JOB_PARTS = 8
_MOST_DEVICES = 16
_SCREEN_DEVICES = 8  # where there are more than the most
_OCCUPANCY_LEGEND = "`known for` is the share of kernel time whose occupancy the trace has."


def print_inventory(accelerators: "list[Accelerator]", absences: list[str], stream: TextIO) -> None:
    def parts(width: int, encoding: str) -> Iterator[RenderableType]:
        table = plain_table(["index", "id", "name"], ["memory"])
        for each in accelerators:
            name = encodable(each.name or figures.UNKNOWN, encoding)
            cells = str(each.index), each.id, name, figures.size(each.total_memory_bytes)
            table.add_row(*map(Text, cells))
        yield table if accelerators else Text(summary.NO_ACCELERATOR)
        for absence in absences:
            yield Text(encodable(f"{absence}.", encoding), "yellow")

    print_parts(parts, stream)


def device_parts(
    profile: Profile, encoding: str, top: int | None = None
) -> Iterator[RenderableType]:
    devices = profile.devices
    if not devices:
        yield Text(summary.why_no_devices(profile), "dim")
        return
    yield Text()
    shown, others = _chosen(devices, top) if profile.sampled_lines else (devices, [])
    yield _totals(shown, encoding, has_readings=not profile.from_trace)
    if others:
        yield Text(_left_out(others), "dim")
    if unused := [device.id for device in devices if device.used_by_job is False]:
        is_long = bool(others) and len(unused) > _SCREEN_DEVICES
        names = figures.counted(len(unused), "device") if is_long else ", ".join(unused)
        yield Text(f"Not used by the job: {encodable(names, encoding)}")
    job_parts = [part for device in devices if (part := _job_part(device))]
    if 0 < len(job_parts) <= _MOST_JOB_PARTS:
        yield Text(f"The job's own part: {encodable('; '.join(job_parts), encoding)}")
    yield from _kernel_parts(shown, encoding)
    for device in devices:
        if device.statistics:
            yield Text()
            yield from _statistics(device, encoding)


def _chosen(devices: list[Device], top: int | None) -> tuple[list[Device], list[Device]]:
    """Those to show, in their order, and the rest. Of many, the job's least busy are shown."""
    if len(devices) <= _MOST_DEVICES:
        return devices, []

    def rank(device: Device) -> tuple[bool, bool, float]:
        pct = device.utilization_pct
        return device.used_by_job is False, pct is None, pct or 0.0

    ranked = sorted(devices, key=rank)
    shown = {id(device) for device in ranked[: top or _SCREEN_DEVICES]}
    return [device for device in devices if id(device) in shown], ranked[len(shown) :]


def _left_out(devices: list[Device]) -> str:
    used = (device for device in devices if device.used_by_job is not False)
    known = [device.utilization_pct for device in used if device.utilization_pct is not None]
    span = f"; the job's are {figures.percent_range(known)} busy" if known else ""
    return f"{figures.counted(len(devices), 'more device')} left out{span}."


def _totals(devices: list[Device], encoding: str, has_readings: bool) -> "Table":
    readings = ["peak memory", "power", "energy"] if has_readings else []
    table = plain_table(["device", "name"], ["busy", *readings])
    table.columns[2].style = DEVICE_STYLE
    for column in table.columns[2:]:
        column.no_wrap = True  # a narrow terminal folds the name, not a number and its unit
    for device in devices:
        cells = (
            encodable(device.id, encoding),
            encodable(device.name or figures.UNKNOWN, encoding),
            figures.percent(device.utilization_pct),
            figures.device_memory(device),
            figures.power(device.mean_power_w),
            figures.energy_both_ways(device.energy_j),
        )
        table.add_row(
            *map(Text, cells[: len(table.columns)]),
            style="dim" if device.used_by_job is False else None,
        )
    return table


def _kernel_parts(devices: list[Device], encoding: str) -> Iterator[RenderableType]:
    devices = [device for device in devices if device.kernel_count is not None]
    if not devices:
        return
    has_unknown = any(device.unknown_occupancy_share_pct for device in devices)
    headings = ["kernels", "their time", "copies", "SM eff.", "occupancy"]
    headings += ["known for"] if has_unknown else []
    table = plain_table(["device"], headings)
    for device in devices:
        cells = [
            encodable(device.id, encoding),
            f"{device.kernel_count:,}",
            figures.fine_seconds(device.kernel_s),
            figures.fine_seconds(device.copy_s),
            figures.percent(device.sm_efficiency_pct),
            figures.occupancy(device),
            figures.occupancy_coverage(device),
        ]
        table.add_row(*map(Text, cells[: len(table.columns)]))
    yield Text()
    yield table
    if has_unknown:
        yield Text(_OCCUPANCY_LEGEND, "dim")


def _job_part(device: Device) -> str | None:
    parts = []
    if device.job_utilization_pct is not None:
        parts.append(f"{figures.percent(device.job_utilization_pct)} busy")
    if device.job_peak_memory_bytes is not None:
        parts.append(figures.size(device.job_peak_memory_bytes))
    return f"{device.id} {', '.join(parts)}" if parts and device.used_by_job else None


def _statistics(device: Device, encoding: str) -> Iterator[RenderableType]:
    table = plain_table([""], ["count", "mean", "std", "min", "25%", "50%", "75%", "max"])
    table.columns[0].header = Text(encodable(device.id, encoding), "bold")
    unknown = []
    for name, (label, divisor) in _STATISTICS_ROWS.items():
        statistics = device.statistics.get(name)
        if statistics is None or not statistics.count:
            unknown.append(label.split()[0])
            continue
        count, *values = astuple(statistics)
        cells = [figures.quantity(value and value / divisor) for value in values]
        table.add_row(label, f"{count:,}", *cells)
    yield table
    if unknown:
        yield Text(f"{figures.UNKNOWN}: {', '.join(unknown)}", "dim")
