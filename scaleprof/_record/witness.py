"""A process in the job's group, which tells whether a signal went to the whole group."""

import os
import signal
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

    def got(self, number: int) -> bool:
        """Whether it has been sent this signal since it was last asked."""
        try:
            if os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG):
                # The group was stopped, and only the launcher has been continued.
                os.kill(self._process.pid, signal.SIGCONT)
                self._ask(signal.SIGCONT)
            return self._ask(number)
        except OSError:
            return False

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _ask(self, number: int) -> bool:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(bytes([number]))
        return bool(self._process.stdout.read(1) == b"y")
