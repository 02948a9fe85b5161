"""A process that outlives a launcher that is killed outright, to leave no orphan on the devices."""

import contextlib
import os
import subprocess
import sys

from scaleprof._record import orphans

_MARK = "SCALEPROF_LAUNCHER"
# A script would be compiled anew for each job.
_SOURCE = "import sys; sys.path.append('.'); import orphans; orphans.watch()"


class Warden:
    """It has a session of its own, so that it survives a SIGKILL for the launcher's group."""

    def __init__(self, program_pid: int, environment: dict[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        value = environment.get(_MARK)
        is_this_jobs = value and value != os.environ.get(_MARK)  # not that of a job around us
        with contextlib.suppress(OSError, LookupError):  # the program runs without one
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
            self._process.stdin.write(os.fsencode(" ".join([*map(str, facts), mark])))

    def dismiss(self) -> None:
        """What the program has left behind at its own end is left alone."""
        if self._process:
            self._process.kill()
            self._process.communicate()
