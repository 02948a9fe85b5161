"""Hands work to another core. Only for a process with one thread."""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterable
from typing import BinaryIO, ClassVar, Generic, TypeVar

_Result = TypeVar("_Result")

_PIPE_BYTES = 1 << 20  # so that a fork can go on to its next result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


class Fork(Generic[_Result]):
    """Runs through a lazy iterable in a copy of this process, and ends at any fault."""

    _pipes: ClassVar[dict[int, BinaryIO]] = {}  # by pid

    def __init__(self, results: Iterable[_Result]) -> None:
        self._pid = 0
        with contextlib.suppress(OSError):
            self._start(results)

    def next(self) -> _Result | None:
        """None if the work failed or could not start. The caller then does it, and sees why."""
        with contextlib.suppress(KeyError, EOFError, pickle.UnpicklingError):
            return pickle.load(self._pipes[self._pid])  # type: ignore[no-any-return]
        return None

    def close(self) -> None:
        if pipe := self._pipes.pop(self._pid, None):
            pipe.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)

    def _start(self, results: Iterable[_Result]) -> None:
        import fcntl

        read_end, write_end = os.pipe()
        with open(write_end, "wb") as writer, open(read_end, "rb") as reader:
            with contextlib.suppress(OSError):
                fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            if pid := os.fork():
                self._pid, self._pipes[pid] = pid, open(os.dup(read_end), "rb")  # noqa: SIM115
                return
            try:
                # With no other read end open, it ends as soon as nobody wants its results.
                for pipe in (reader, *self._pipes.values()):
                    pipe.close()
                for result in results:
                    pickle.dump(result, writer, pickle.HIGHEST_PROTOCOL)
                    writer.flush()
            finally:
                os._exit(0)
