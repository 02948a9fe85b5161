"""A process in the job's group, which tells src/native/relay.c whether a signal reached that."""

import subprocess
import sys

_SOURCE = """\
import _signal, posix  # scaleprof's signal witness
while number := posix.read(0, 1):
    posix.write(1, b"y" if _signal.sigtimedwait(number, 0) else b"n")
"""


class Witness:
    """It inherits the blocked signals of the thread that makes it."""

    def __init__(self, command: list[str]) -> None:
        # With the command among its arguments, `pkill -f` picks it when it picks the program.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SOURCE, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    @property
    def handles(self) -> tuple[int, int, int]:
        """Its pid, and the descriptors for questions and for answers."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        return self._process.pid, self._process.stdin.fileno(), self._process.stdout.fileno()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
