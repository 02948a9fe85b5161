"""The figures of one device's lines, made to add up to the device's own."""

from typing import NamedTuple

import numpy as np

from scaleprof._devices.fit.arrays import TINY, Flags, Floats, Integers, ratio
from scaleprof._devices.fit.device import POWER, UTILIZATION, DeviceFit, LineSums
from scaleprof._devices.fit.quantity import QuantityFit
from scaleprof._devices.fit.sums import Sums
from scaleprof._devices.fit.tracks import FIRST_LINE_COLUMN
from scaleprof._devices.fit.verdict import (
    LEAST_ERROR_PCT,
    WIDEST_RESOLVED_PCT,
    judge,
    neighbourhood_mean,
)
from scaleprof._devices.series import ReadingSums
from scaleprof._model import LineDevice

_FITTED_SHARE = 0.8  # of a line's driving time, for the fit to speak for it
_DRIVEN_SHARE = 0.002  # of a line's time over all threads, likewise
_UNEXPLAINED_EFFECT = 5.0
_WIDEST_POWER_PCT = 15.0
_LEVEL_PCT, _UNLIKE_PCT = 10.0, 20.0
_UNBLURRED_SHARE = 0.75  # of the windows around a line


class _Loads(NamedTuple):
    """By line number."""

    shown: Floats
    counted: Floats  # what busy time goes by
    error: Floats
    is_resolved: Flags
    group: Integers


class LineFigures(NamedTuple):
    by_line: dict[int, LineDevice]
    follows_lines: bool


def line_figures(
    fit: DeviceFit,
    line_count: int,
    found: set[str],
    power_scale: float,
    device: ReadingSums,
    device_energy_j: float | None,
) -> LineFigures:
    """`found` names the quantities whose window was found."""
    sums = fit.line_sums(line_count)
    loads = _around(sums, fit.quantities[UTILIZATION])
    follows_lines = _sharpen(loads, sums, fit.quantities[UTILIZATION], UTILIZATION in found)
    np.clip(loads.shown, 0, 100, out=loads.shown)
    np.minimum(loads.error, np.maximum(loads.shown, 100 - loads.shown), out=loads.error)
    busy_s = _busy_s(sums.known_driven_s, loads.counted, device)
    power_fit = fit.quantities[POWER] if POWER in found else None
    power_w, is_own_power = _power_w(sums, power_fit, power_scale, loads)
    energy_j = _energy_j(sums, power_w, device, device_energy_j)
    memory = fit.memory.figures(line_count)
    # A line that is seen only in a gap gets no figure.
    has_load = sums.known_s > 1e-9
    has_energy = (sums.powered_s if device.energy_j > 0 else sums.seconds) > 1e-9
    if device.energy_j <= 0 and not _is_level(fit.quantities[UTILIZATION]):
        has_energy[:] = False
    has_energy &= device_energy_j is not None
    # The power around a line is not its own where the load around it is not.
    is_unlike = np.abs(loads.shown - ratio(sums.driven_load, sums.known_driven_s)) > _UNLIKE_PCT
    has_energy &= is_own_power | ~(loads.is_resolved & is_unlike & _is_driven(sums))
    has_memory = (sums.seconds > 1e-9) & (device.peak_memory_bytes is not None)
    lines = np.flatnonzero(has_load | has_energy | has_memory | ~np.isnan(memory).all(axis=0))
    idle_s = np.maximum(sums.known_driven_s - busy_s, 0)
    columns = (
        lines,
        *(
            _or_none(values, has_load)[lines]
            for values in (loads.shown, loads.error, busy_s, idle_s)
        ),
        *(
            _or_none(np.nan_to_num(each).astype(np.int64), ~np.isnan(each))[lines]
            for each in memory
        ),
        _or_none(energy_j, has_energy)[lines],
        (loads.is_resolved & has_load)[lines],
        _or_none(loads.group, loads.group >= 0)[lines],
    )
    by_line = {
        line: LineDevice(
            utilization_pct=pct,
            error_pct=error,
            busy_s=busy,
            idle_s=idle,
            peak_memory_bytes=peak,
            memory_growth_bytes=growth,
            energy_j=energy,
            resolved=resolved,
            group=group,
        )
        for line, pct, error, busy, idle, peak, growth, energy, resolved, group in zip(
            *(column.tolist() for column in columns), strict=True
        )
    }
    return LineFigures(by_line, follows_lines)


def _is_level(utilization: QuantityFit) -> bool:
    """Only then does time tell how the lines share an energy that comes with no power."""
    return 0 <= utilization.highest - utilization.lowest <= _LEVEL_PCT


def _or_none(values: Floats | Integers, is_known: Flags) -> Floats:
    result = values.astype(object)
    result[~is_known] = None
    return result


def _around(sums: LineSums, fit: QuantityFit) -> _Loads:
    """The averages around the lines, which are their own only if their stays are long."""
    around = np.clip(ratio(sums.load, sums.known_s), 0, 100)
    driven_around = np.clip(ratio(sums.driven_load, sums.known_driven_s), 0, 100)
    brief = np.minimum(ratio(sums.brief_s, sums.seconds), 1)
    blurred = np.minimum(ratio(sums.blurred_s, sums.seconds), 0.9)
    # Brief stays could have had any load. The blur of long ones comes from loads that were read.
    furthest = np.maximum(fit.highest - around, around - fit.lowest)
    error = np.maximum(around, 100 - around) * brief + furthest * blurred / (1 - blurred)
    error = np.minimum(error + LEAST_ERROR_PCT, np.maximum(around, 100 - around))
    shown = np.where(_is_driven(sums), driven_around, around)
    error += np.abs(shown - around)
    return _Loads(
        shown, driven_around, error, error <= WIDEST_RESOLVED_PCT, np.full(len(shown), -1)
    )


def _is_driven(sums: LineSums) -> Flags:
    return sums.known_driven_s > _DRIVEN_SHARE * sums.known_s


def _fitted(regression: Sums, driven_s: Floats) -> tuple[Integers, Integers]:
    """The columns that speak for their lines, and those lines."""
    columns = np.arange(FIRST_LINE_COLUMN, len(regression.lines))
    # The last window of a run may never be reported, so a stay's time is what counts.
    covers = regression.line_s[columns] >= _FITTED_SHARE * driven_s[regression.lines[columns]]
    columns = columns[covers & (regression.seconds[0, columns] > 1e-9)]
    return columns, regression.lines[columns]


def _sharpen(loads: _Loads, sums: LineSums, fit: QuantityFit, is_found: bool) -> bool:
    """Puts in the regression's figures. Tells whether the device's load follows the lines."""
    estimate = fit.estimate()
    if estimate is None:
        return False
    regression = fit.sums
    unexplained = np.zeros(len(estimate.load))
    if not is_found:
        # Swings that no line explains may still be some line's, under a delay that was missed.
        blur = 1 - ratio(np.diagonal(regression.together), regression.seconds[0])
        swing = np.sqrt(regression.variation / regression.seconds[0].sum())
        unexplained = _UNEXPLAINED_EFFECT * swing * blur
    verdict = judge(regression, estimate, unexplained)
    columns, lines = _fitted(regression, sums.known_driven_s)
    loads.counted[lines] = verdict.load[columns]
    is_own = _is_driven(sums)[lines]
    columns, lines = columns[is_own], lines[is_own]
    is_known = verdict.is_resolved[columns] | (verdict.group[columns] >= 0)
    shown = np.where(is_known, verdict.load[columns], loads.shown[lines])
    loads.shown[lines] = shown
    error = np.maximum(verdict.highest[columns] - shown, shown - verdict.lowest[columns])
    loads.error[lines] = np.maximum(error, LEAST_ERROR_PCT)
    loads.is_resolved[lines] = verdict.is_resolved[columns]
    loads.group[lines] = (
        np.unique(np.r_[-1, verdict.group[columns]], return_inverse=True)[1][1:] - 1
    )
    return is_found and estimate.follows_lines


def _busy_s(seconds: Floats, load_pct: Floats, device: ReadingSums) -> Floats:
    """Neither busy nor idle time may exceed the device's, whose readings come late."""
    busy_s = seconds * load_pct / 100
    wanted_s = np.clip(busy_s.sum(), seconds.sum() - device.idle_s, device.busy_s)
    # Missing busy time goes first to the lines that are neither wholly idle nor wholly busy.
    for is_choosy in (True, False):
        missing_s = wanted_s - busy_s.sum()
        room_s = busy_s
        if missing_s > 0:
            room_s = np.minimum(busy_s, seconds - busy_s) if is_choosy else seconds - busy_s
        busy_s = busy_s + room_s * np.clip(missing_s / (room_s.sum() + TINY), -1, 1)
    return np.clip(busy_s, 0, seconds)


def _power_w(
    sums: LineSums, fit: QuantityFit | None, scale: float, loads: _Loads
) -> tuple[Floats, Flags]:
    """A line that is not resolved gets the power of its group or neighbourhood.

    Also tells for which lines the fit has found their own.
    """
    power = ratio(sums.driven_energy_j, sums.powered_driven_s)
    is_own = np.zeros(len(power), bool)
    estimate = fit.estimate() if fit else None
    if fit and estimate:
        columns, lines = _fitted(fit.sums, sums.powered_driven_s)
        verdict = judge(fit.sums, estimate, np.zeros(len(estimate.load)))
        is_sharp = verdict.is_resolved & (verdict.highest - verdict.lowest < _WIDEST_POWER_PCT)
        own_share = ratio(fit.sums.unblurred_s[0], fit.sums.seconds[0])
        is_own[lines] = (is_sharp | (own_share > _UNBLURRED_SHARE))[columns]
        fitted = ratio(fit.sums.load[0], fit.sums.seconds[0])
        fitted[is_sharp] = verdict.load[is_sharp]
        is_loose = np.ones(len(fitted), bool)
        is_loose[columns] = ~loads.is_resolved[lines] & (loads.group[lines] < 0)
        shared = neighbourhood_mean(fit.sums, fitted, is_loose)
        power[lines] = np.where(is_loose, shared, fitted)[columns] / scale
    grouped = np.flatnonzero(loads.group >= 0)
    groups, seconds = loads.group[grouped], sums.powered_driven_s[grouped]
    totals, totals_s = np.bincount(groups, seconds * power[grouped]), np.bincount(groups, seconds)
    power[grouped] = ratio(totals.astype(float), totals_s.astype(float))[groups]
    return power, is_own


def _energy_j(
    sums: LineSums, power_w: Floats, device: ReadingSums, device_energy_j: float | None
) -> Floats:
    """By power where it is known. A device that has only a counter is shared out by time."""
    if device.energy_j <= 0:
        return sums.driven_s * ((device_energy_j or 0) / max(device.seconds, TINY))
    read_j = sums.powered_driven_s * power_w
    # What the lines leave over must be what the device could use in the time with no line.
    lineless_j = max(0.0, device.power_s - sums.powered_driven_s.sum()) * device.peak_power_w
    share = np.clip(read_j.sum(), device.energy_j - lineless_j, device.energy_j) / device.energy_j
    return np.asarray(read_j * ((device_energy_j or 0) * share / max(read_j.sum(), TINY)))
