"""Readings as CSV, written as they come."""

import io
import os
from collections.abc import Iterable
from datetime import datetime, timezone

from scaleprof._exports.spreadsheet import csv_text, inert
from scaleprof._monitor.rows import READINGS, Row
from scaleprof._outputs import Output

_HEADER = ("timestamp", "time_s", "device_id", "name", *READINGS)


class CsvLog:
    def __init__(self, output: Output) -> None:
        self.is_whole = False
        self._output = output
        self._file: io.FileIO | None = None

    @property
    def name(self) -> str:
        return self._output.name  # it changes if another run took the file

    def start(self) -> None:
        self._output.replace_with(_encoded([_HEADER]), will_grow=True)
        self._file = io.FileIO(self._output.path, "a")
        self.is_whole = True

    def add(self, rows: list[Row], elapsed_s: float) -> None:
        assert self._file is not None
        data, size = _encoded(map(_cells, rows)), self._file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self.is_whole = False
            self._file.truncate(size)  # half a number would be read as a wrong one
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()


def _cells(row: Row) -> list[object]:
    when = datetime.fromtimestamp(row.unix_s, timezone.utc).isoformat(timespec="milliseconds")
    values = (getattr(row.reading, name) for name in READINGS)
    numbers = ["" if value is None else round(value, 3) for value in values]
    return [when, f"{row.time_s:.3f}", row.device.id, inert(row.device.name), *numbers]


def _encoded(rows: Iterable[Iterable[object]]) -> bytes:
    return csv_text(rows).encode()
