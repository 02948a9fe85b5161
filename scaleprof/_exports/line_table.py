"""Every line as a row of CSV, under the names that the JSON has."""

from dataclasses import fields
from itertools import chain
from operator import attrgetter

from scaleprof._exports.call_paths import unmeasured
from scaleprof._exports.spreadsheet import csv_text, inert
from scaleprof._model import Cost, Line, LineDevice, Profile
from scaleprof._reports import labels

_COSTS = tuple(field.name for field in fields(Cost) if field.name != "waits_s")
_FIGURES = ("is_user_code", "stands_for_function", "cpu_s", *_COSTS)
_DEVICE_FIGURES = tuple(field.name for field in fields(LineDevice))
_NO_FIGURES = (None,) * len(_DEVICE_FIGURES)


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
    return csv_text(chain([map(inert, header)], rows))


def _row(line: Line, unknown: tuple[str, ...], kinds: list[str], ids: list[str]) -> list[object]:
    figures = [None if name in unknown else getattr(line, name) for name in _FIGURES]
    figures += [line.waits_s.get(kind, 0.0) for kind in kinds]
    of_device = attrgetter(*_DEVICE_FIGURES)
    for id_ in ids:
        figures += of_device(line.devices[id_]) if id_ in line.devices else _NO_FIGURES
    place = [inert(line.file), line.line, inert(line.function), inert(labels.source_text(line))]
    return [*place, *map(_cell, figures)]


def _cell(value: float | None) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    return round(value, 6) if value else value
