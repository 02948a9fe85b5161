"""A progress bar over the files, which shows only on a terminal and once there is much to read."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LEAST_UNPACKED_BYTES = 20_000_000


class ProgressBar(contextlib.AbstractContextManager["ProgressBar"]):
    def __init__(self, paths: Sequence[str], is_wanted: bool) -> None:
        self._is_wanted = is_wanted and sys.stderr is not None and sys.stderr.isatty()
        self._total_bytes = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        self._read_bytes = self._unpacked_bytes = 0
        self._bar: Progress | None = None

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def next_file(self) -> Callable[[int, int], None]:
        """Returns what to call with the bytes that were read from it, and those unpacked."""
        read_before, unpacked_before = self._read_bytes, self._unpacked_bytes

        def advance(read_bytes: int, unpacked_bytes: int) -> None:
            self._read_bytes = read_before + read_bytes
            self._unpacked_bytes = unpacked_before + unpacked_bytes
            if self._is_wanted and self._unpacked_bytes >= _LEAST_UNPACKED_BYTES:
                self._bar = self._bar or self._start()
                self._bar.update(self._bar.task_ids[0], completed=self._read_bytes)

        return advance

    def _start(self) -> "Progress":
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        bar.add_task("Importing", total=self._total_bytes, completed=self._read_bytes)
        bar.start()
        return bar
