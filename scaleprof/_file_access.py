"""Looks at the job's files on other threads, so that a mount that hangs costs only their text."""

import os
import queue
import stat
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from scaleprof._threads import start_thread

Result = TypeVar("Result")

LONGEST_WAIT_S = 5.0
_MOST_STUCK_THREADS = 3


class _Reader:
    def __init__(self) -> None:
        self.steps: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self.outcomes: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        start_thread(self._serve, "scaleprof-files")

    def _serve(self) -> None:
        while True:
            try:
                self.outcomes.put((self.steps.get()(), None))
            except Exception as error:
                self.outcomes.put((None, error))


_idle: list[_Reader] = []
_stuck: dict[_Reader, str] = {}  # and the folder that each is stuck in
os.register_at_fork(after_in_child=_idle.clear)


def patiently(file: str, step: Callable[[], Result]) -> Result:
    """Runs a step that touches this file. Raises TimeoutError, an OSError, if that hangs."""
    for reader in list(_stuck):
        if not reader.outcomes.empty() and _stuck.pop(reader, None) is not None:
            reader.outcomes.get()
            _idle.append(reader)
    folder = os.path.dirname(file)
    if folder in _stuck.values() or len(_stuck) >= _MOST_STUCK_THREADS:
        raise TimeoutError(file)
    try:
        reader = _idle.pop()
    except IndexError:
        try:
            reader = _Reader()
        except RuntimeError:  # a limit allows no more threads
            return step()
    reader.steps.put(step)
    try:
        result, error = reader.outcomes.get(timeout=LONGEST_WAIT_S)
    except queue.Empty:
        _stuck[reader] = folder
        raise TimeoutError(file) from None
    _idle.append(reader)
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def open_regular(path: str) -> BinaryIO:
    """Raises OSError for a pipe or a device, where reading would block or take the job's input."""
    if stat.S_ISREG(os.stat(path).st_mode):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):  # it may have been replaced meanwhile
            return open(descriptor, "rb")
        os.close(descriptor)
    raise OSError(f"{path} is not a regular file")
