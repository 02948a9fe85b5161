"""Every line as a row of CSV, under the names that the JSON has, and then the joint rows."""

from collections.abc import Callable
from dataclasses import fields
from itertools import chain

from scaleprof._exports.call_paths import unmeasured
from scaleprof._exports.spreadsheet import csv_text, inert
from scaleprof._model import Cost, Line, LineDevice, Profile
from scaleprof._reports import labels
from scaleprof._reports.device_rows import DeviceRow, joint_rows, own_amount

_COSTS = tuple(field.name for field in fields(Cost) if field.name != "waits_s")
_FIGURES = ("is_user_code", "stands_for_function", "cpu_s", *_COSTS)
_DEVICE_FIGURES = tuple(field.name for field in fields(LineDevice))
_LONGEST_LIST = 30_000  # a cell of Excel's holds 32,767 characters


def to_csv(profile: Profile) -> str:
    lines = profile.lines
    kinds = sorted({kind for line in lines for kind in line.waits_s})
    # The columns that vary come last, so that the others keep their places.
    with_figures = {id_ for line in lines for id_ in line.devices}
    listed = [device.id for device in profile.devices if device.id in with_figures]
    ids = list(dict.fromkeys(listed + sorted(with_figures)))
    header = [
        *("file", "line", "function", "source", *_FIGURES),
        *(f"wait_{kind}_s" for kind in kinds),
        *(f"{id_} {figure}" for id_ in ids for figure in _DEVICE_FIGURES),
    ]
    rows = (_row(line, unmeasured(profile), kinds, ids) for line in lines)
    file_names = labels.short_file_names(lines)
    joint = (_joint_row(row, file_names, len(kinds), ids) for row in joint_rows(profile))
    return csv_text(chain([map(inert, header)], rows, joint))


def _row(line: Line, unknown: tuple[str, ...], kinds: list[str], ids: list[str]) -> list[object]:
    figures = [None if name in unknown else getattr(line, name) for name in _FIGURES]
    figures += [line.waits_s.get(kind, 0.0) for kind in kinds]
    figures += _on_devices(line, ids, own_amount)
    place = [inert(line.file), line.line, inert(line.function), inert(labels.source_text(line))]
    return [*place, *map(_cell, figures)]


def _joint_row(
    row: DeviceRow, file_names: dict[str, str], kind_count: int, ids: list[str]
) -> list[object]:
    """It has the lines' names for its source, and only the figures of devices."""
    names = ", ".join(labels.location(line, file_names) for line in row.members)
    figures: list[float | None] = [False, False]
    figures += [None] * (len(_FIGURES) + kind_count - len(figures))
    figures += _on_devices(row.line, ids, getattr)
    source = inert(labels.shortened(names, _LONGEST_LIST))
    return [row.line.file, 0, None, source, *map(_cell, figures)]


def _on_devices(
    line: Line, ids: list[str], read: Callable[[LineDevice, str], float | None]
) -> list[float | None]:
    on_each = map(line.devices.get, ids)
    return [read(each, name) if each else None for each in on_each for name in _DEVICE_FIGURES]


def _cell(value: float | None) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    return round(value, 6) if value else value
