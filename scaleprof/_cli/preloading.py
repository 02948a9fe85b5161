"""Loads what the reports will need while the program runs, so that they follow it at once."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from importlib import import_module

from scaleprof._outputs import Output
from scaleprof._threads import start_thread


class Preloading:
    def __init__(self, outputs: Sequence[Output], has_tables: bool) -> None:
        self._has_page = any(output.extension == ".html" for output in outputs)
        self._has_tables = has_tables
        self._is_wanted = True
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread(self._load, "scaleprof-preloading")

    def stop(self) -> None:
        """After a short run, the reports load what they turn out to need."""
        self._is_wanted = False
        if self._thread:
            self._thread.join()

    def _load(self) -> None:
        with contextlib.suppress(Exception):  # the delivery tells of it
            for _ in self._steps():
                if not self._is_wanted:
                    return

    def _steps(self) -> Iterator[object]:
        if self._has_page:
            yield import_module("scaleprof._page.render")
        if self._has_tables:
            yield import_module("scaleprof._reports.terminal")
            yield import_module("scaleprof._reports.line_tables")
        if self._has_page:
            yield import_module("scaleprof._page.highlight").lexer()
