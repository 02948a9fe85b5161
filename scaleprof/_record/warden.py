"""A process that outlives a launcher that is killed outright, to leave no orphan on the devices."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable

from scaleprof._record import orphans

_MARK = "SCALEPROF_LAUNCHER"
# A script would be compiled anew for each job.
_SOURCE = "import sys; sys.path.append('.'); import orphans; orphans.watch()"


class Warden:
    """It has a session of its own, so that it survives a SIGKILL for the launcher's group."""

    def __init__(
        self, program_pid: int, environment: dict[str, str], keep: Callable[[int, int], object]
    ) -> None:
        """`keep` gets its pid and pipe before it is armed, to dismiss it if nothing else can."""
        self._process: subprocess.Popen[bytes] | None = None
        if os.getpid() == 1:  # the kernel kills a container's processes along with its first
            return
        value = environment.get(_MARK)
        is_this_jobs = value and value != os.environ.get(_MARK)  # not that of a job around us
        with contextlib.suppress(Exception):  # the program runs without one
            facts = os.getpid(), program_pid, orphans.Stat(program_pid).started_ticks, os.getsid(0)
            mark = f"{_MARK}={value}" if is_this_jobs else ""
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SOURCE],
                cwd=os.path.dirname(orphans.__file__),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            keep(self._process.pid, self._process.stdin.fileno())
            self._process.stdin.write(os.fsencode(" ".join([*map(str, facts), mark])))

    def dismiss(self) -> None:
        """What the program has left behind at its own end is left alone."""
        if self._process:
            self._process.kill()
            self._process.communicate()
