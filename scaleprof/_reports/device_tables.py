"""The terminal's tables of devices."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import TextIO

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from scaleprof._accelerator import Accelerator
from scaleprof._model import Device, Profile
from scaleprof._reports import figures, summary
from scaleprof._reports.screen import print_parts
from scaleprof._reports.text import encodable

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


def plain_table(text_headings: list[str], figure_headings: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in text_headings:
        table.add_column(heading, overflow="fold")
    for heading in figure_headings:
        table.add_column(heading, justify="right", overflow="fold")
    table.columns[0].style = "cyan"
    return table


def print_inventory(accelerators: list[Accelerator], absences: list[str], stream: TextIO) -> None:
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


def device_parts(profile: Profile, encoding: str) -> Iterator[RenderableType]:
    devices = profile.devices
    if not devices:
        yield Text(summary.why_no_devices(profile), "dim")
        return
    yield Text()
    yield _totals(devices, encoding)
    if unused := [device.id for device in devices if device.used_by_job is False]:
        yield Text(f"Not used by the job: {encodable(', '.join(unused), encoding)}")
    job_parts = [part for device in devices if (part := _job_part(device))]
    if 0 < len(job_parts) <= _MOST_JOB_PARTS:
        yield Text(f"The job's own part: {encodable('; '.join(job_parts), encoding)}")
    for device in devices:
        if device.statistics:
            yield Text()
            yield from _statistics(device, encoding)


def _totals(devices: list[Device], encoding: str) -> Table:
    table = plain_table(["device", "name"], ["busy", "peak memory", "power", "energy"])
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
        table.add_row(*map(Text, cells), style="dim" if device.used_by_job is False else None)
    return table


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
