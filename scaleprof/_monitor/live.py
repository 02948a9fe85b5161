"""Shows the readings on a terminal as they come."""

import math
import statistics
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._monitor.rows import Row, RowSink
from scaleprof._reports import figures
from scaleprof._reports.screen import plain_table
from scaleprof._reports.text import encodable

_STALE_S = 3.0
_SHORTEST_REDRAW_S = 0.2
_STATUS_PERIOD_S = 2.0
_MOST_DEVICES_IN_STATUS = 2


def live_view(stream: TextIO | None, shares_terminal: bool) -> list[RowSink]:
    if stream is None or not stream.isatty():
        return []
    console = Console(file=stream, highlight=False)
    # Redrawing in place would wipe out what a command prints in between.
    can_redraw = not shares_terminal and not console.is_dumb_terminal
    return [_Table(console) if can_redraw else _StatusLines(console)]


class _View:
    name = "the live view"
    _period_s: float

    def __init__(self, console: Console) -> None:
        self._console = console
        self._newest: dict[str, Row] = {}
        self._drawn_s = -math.inf

    def start(self) -> None:
        pass

    def add(self, rows: list[Row], elapsed_s: float) -> None:
        self._newest.update({row.device.id: row for row in rows})
        if elapsed_s - self._drawn_s >= self._period_s and (self._newest or elapsed_s > _STALE_S):
            self._drawn_s = elapsed_s
            self._draw(
                {
                    row.device: row.reading if self._is_fresh(row, elapsed_s) else Reading()
                    for row in sorted(self._newest.values(), key=_listing_order)
                },
                elapsed_s,
            )

    @staticmethod
    def _is_fresh(row: Row, elapsed_s: float) -> bool:
        return elapsed_s - row.time_s < _STALE_S

    def close(self) -> None:
        pass

    def _draw(self, readings: dict[DeviceIdentity, Reading], elapsed_s: float) -> None:
        raise NotImplementedError


class _Table(_View):
    _period_s = _SHORTEST_REDRAW_S

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def close(self) -> None:
        self._live.stop()

    def _draw(self, readings: dict[DeviceIdentity, Reading], elapsed_s: float) -> None:
        table = plain_table(["device", "name"], ["busy", "memory", "power", "voltage", "temp."])
        for device, reading in readings.items():
            self._add_row(table, device, reading)
        table.caption = Text(f"{elapsed_s:.0f} s; Ctrl-C to stop", "dim")
        table.caption_justify = "left"
        self._live.start()
        self._console.show_cursor()  # or it would stay hidden after Ctrl-Z or SIGKILL
        waiting = Text(f"{elapsed_s:.0f} s; no accelerator has reported; Ctrl-C to stop", "dim")
        self._live.update(table if readings else waiting, refresh=True)

    def _add_row(self, table: Table, device: DeviceIdentity, reading: Reading) -> None:
        cells = (
            device.id,
            encodable(device.name or figures.UNKNOWN, self._console.encoding),
            figures.percent(reading.utilization_pct),
            figures.size(reading.memory_bytes),
            figures.power(reading.power_w),
            figures.quantity(reading.voltage_v, "V"),
            figures.quantity(reading.temperature_c, "C"),
        )
        table.add_row(*map(Text, cells))


class _StatusLines(_View):
    _period_s = _STATUS_PERIOD_S

    def _draw(self, readings: dict[DeviceIdentity, Reading], elapsed_s: float) -> None:
        if not readings:
            return
        groups = {device.id: [reading] for device, reading in readings.items()}
        if len(readings) > _MOST_DEVICES_IN_STATUS:
            groups = {f"{len(readings)} devices": list(readings.values())}
        parts = [f"{name} {_status(group)}" for name, group in groups.items()]
        self._console.print(Text(f"scaleprof {elapsed_s:.0f} s: {'; '.join(parts)}", "dim"))


def _listing_order(row: Row) -> tuple[str, int, str]:
    vendor, _, number = row.device.id.partition(":")
    return vendor, len(number), number


def _status(readings: list[Reading]) -> str:
    """The mean utilization and the summed memory and power, of the devices that tell them."""
    busy = [each.utilization_pct for each in readings if each.utilization_pct is not None]
    memory = [each.memory_bytes for each in readings if each.memory_bytes is not None]
    power = [each.power_w for each in readings if each.power_w is not None]
    parts = [f"{figures.percent(statistics.fmean(busy))} busy"] if busy else []
    parts += [figures.size(sum(memory))] if memory else []
    parts += [figures.power(sum(power))] if power else []
    return ", ".join(parts) or figures.UNKNOWN
