"""Fits all devices to one stretch of the run after another."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scaleprof._activity import LineKey
from scaleprof._devices.account import Account
from scaleprof._devices.fit.cadence import Series
from scaleprof._devices.fit.device import POWER, UTILIZATION, DeviceFit, Readings
from scaleprof._devices.fit.figures import line_figures
from scaleprof._devices.fit.memory import Sources
from scaleprof._devices.fit.quantity import Probe, Sensor
from scaleprof._devices.fit.stretch import Holding, Stretch
from scaleprof._devices.fit.tracks import FIRST_LINE_COLUMN
from scaleprof._devices.series import ReadingSums
from scaleprof._model import Device, LineDevice

# Time and memory go with the devices times the square of the lines that each one tells apart.
_MOST_LINES, _FEWEST_LINES = 210, 18
_POWER_HEADROOM = 1.5
_TELLING_S = 0.02  # of a stay

_Model = tuple[str, str | None]  # the vendor and the device's name


class _Input(NamedTuple):
    account: Account
    holding: Holding
    readings: Readings
    measured: dict[str, tuple[Series, Sensor]]


class Fitter:
    def __init__(self) -> None:
        self._devices: dict[str, DeviceFit] = {}
        self._sensors: dict[tuple[_Model, str], Sensor] = {}
        # Power is fitted as a percentage too, of a little more than the peak so far.
        self._full_power_w = 1.0

    @np.errstate(all="ignore")  # stderr belongs to the program
    def add(
        self,
        stays: "array[float]",
        keys: Sequence[LineKey],
        accounts: Sequence[Account],
        start_s: float,
        end_s: float,
    ) -> None:
        stretch, sources = Stretch(stays, start_s, end_s), Sources(keys)
        busy_count = max(1, sum(account.was_busy for account in accounts))
        most_lines = max(_FEWEST_LINES, int(_MOST_LINES / np.sqrt(busy_count)))
        logged = [(account, Readings(account.log.numbers)) for account in accounts]
        self._widen_power_range([readings for _, readings in logged])
        inputs = [self._input(*entry, stretch, most_lines) for entry in logged]
        self._learn(inputs)
        for account, holding, readings, measured in inputs:
            if account.identity.id not in self._devices:
                self._devices[account.identity.id] = DeviceFit()
            fit = self._devices[account.identity.id]
            fit.add(stretch, holding, readings, measured, len(keys), 100 / self._full_power_w)
            fit.memory.add(stretch, account, readings.columns, sources)

    @np.errstate(all="ignore")
    def complete(
        self, device: Device, totals: ReadingSums, account: Account, line_count: int
    ) -> dict[int, LineDevice]:
        """Adds what the fit found to the device, and gives its figures by line number."""
        if device.id not in self._devices:
            return {}
        model = _model_of(account)
        searches = {
            name: sensor.search
            for name in (UTILIZATION, POWER)
            if (sensor := self._sensors.get((model, name))) and sensor.search.is_found
        }
        fit, power_scale = self._devices[device.id], 100 / self._full_power_w
        figures = line_figures(fit, line_count, {*searches}, power_scale, totals, device.energy_j)
        device.follows_job = device.follows_job or figures.follows_lines
        if UTILIZATION in searches:
            device.window_s, delay_s = searches[UTILIZATION].likeliest
            device.delay_s = max(0.0, delay_s)
        return figures.by_line

    def lines_told_apart(self) -> set[int]:
        """Those that have a column in a regression."""
        fits = (fit for device in self._devices.values() for fit in device.quantities.values())
        return {line for fit in fits for line in fit.sums.lines[FIRST_LINE_COLUMN:].tolist()}

    def renumber(self, numbers: Sequence[int]) -> None:
        """Takes each line's new number. Those that are told apart must keep their order."""
        for device in self._devices.values():
            device.renumber(np.array(numbers))

    def _widen_power_range(self, all_readings: list[Readings]) -> None:
        peak_w = max(np.nan_to_num(readings.columns[POWER]).max() for readings in all_readings)
        if (full_w := _POWER_HEADROOM * float(peak_w)) > self._full_power_w:
            for device in self._devices.values():
                device.quantities[POWER].sums.rescale(self._full_power_w / full_w)
            self._full_power_w = full_w

    def _input(
        self, account: Account, readings: Readings, stretch: Stretch, most_lines: int
    ) -> _Input:
        model = _model_of(account)
        measured = {}
        for name, scale in ((UTILIZATION, 1.0), (POWER, 100 / self._full_power_w)):
            if series := readings.series(name, scale):
                if (model, name) not in self._sensors:
                    has_own_pace = not account.pace.can_be_read_on_demand
                    self._sensors[model, name] = Sensor(
                        account.pace.period_s, has_own_pace, is_usually_held=name == UTILIZATION
                    )
                measured[name] = series, self._sensors[model, name]
        return _Input(
            account,
            stretch.holding(account.log.stints, most_lines if account.was_busy else _FEWEST_LINES),
            readings,
            measured,
        )

    def _learn(self, inputs: list[_Input]) -> None:
        probes: defaultdict[Sensor, list[tuple[bool, float, Probe]]] = defaultdict(list)
        for account, holding, _, measured in inputs:
            is_held = account.holders.used_by_job(None) is True
            # A holder that stands on one line, or races through its lines, shows no window.
            seat = max(
                holding.seats, key=lambda seat: np.sum(seat.track.stays.seconds > _TELLING_S)
            )
            for series, sensor in measured.values():
                liveliness = float(np.abs(np.diff(series.values)).sum())
                probes[sensor].append((is_held, liveliness, Probe(series, seat)))
        for sensor, ranked in probes.items():
            ranked.sort(key=lambda entry: entry[:2], reverse=True)
            sensor.learn([probe for _, liveliness, probe in ranked if liveliness])


def _model_of(account: Account) -> _Model:
    return account.identity.id.partition(":")[0], account.identity.name
