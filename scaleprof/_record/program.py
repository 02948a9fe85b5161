"""The user's command as a child process, started as it would have been without us."""

import contextlib
import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

from scaleprof._errors import UsageError
from scaleprof._record.extension import load_extension
from scaleprof._record.signals import SignalRelay
from scaleprof._record.warden import Warden


class Ending(NamedTuple):
    exit_code: int
    cpu_s: float  # with that of the children that it waited for
    ended_s: float


class Program:
    """For the main thread, before it starts others. Times are time.monotonic() seconds."""

    def __init__(
        self, command: list[str], environment: dict[str, str], stdout_to_stderr: bool
    ) -> None:
        launcher_pid, native = os.getpid(), None
        with contextlib.suppress(UsageError):  # `monitor` works where the sampler is not built
            native = load_extension()
        self._relay = SignalRelay(command)

        def prepare() -> None:
            if native:
                native.die_with_parent(launcher_pid)
            self._relay.restore_in_child()

        stderr = subprocess.DEVNULL if sys.stderr is None else 2
        self.started_unix_s, self.started_s = time.time(), time.monotonic()
        try:
            self._process = subprocess.Popen(
                command,
                env=_without_locale_coercion(environment),
                stdout=stderr if stdout_to_stderr else None,
                close_fds=False,
                preexec_fn=prepare,
            )
        except OSError as error:
            self._relay.close()
            raise UsageError(
                f"cannot start {command[0]!r} ({error.strerror}); "
                "give a program on PATH, or the path of an executable file"
            ) from None
        self.pid = self._process.pid
        with contextlib.suppress(OSError, ValueError):
            # The program has the limits it was given. The launcher may need more.
            for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_CPU):
                resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)
        self._warden = Warden(self.pid, environment)

    def wait(self) -> Ending:
        """Passes signals on until the program ends."""
        try:
            exit_code, cpu_s = self._relay.relay_until_exit(self.pid)
            ending = Ending(exit_code, cpu_s, time.monotonic())
            self._warden.dismiss()
            self._process.returncode = exit_code
            return ending
        finally:
            self._relay.close()


def _without_locale_coercion(environment: dict[str, str]) -> dict[str, str]:
    """In the C locale Python sets LC_CTYPE, which would turn off a child's UTF-8 mode."""
    if environment.get("LC_CTYPE") != "C.UTF-8":
        return environment
    try:
        with open("/proc/self/environ", "rb") as stream:
            given = dict(entry.partition(b"=")[::2] for entry in stream.read().split(b"\0"))
    except OSError:
        return environment
    if b"LC_CTYPE" in given:
        return {**environment, "LC_CTYPE": os.fsdecode(given[b"LC_CTYPE"])}
    return {name: value for name, value in environment.items() if name != "LC_CTYPE"}
