"""The user's command as a child process, started as it would have been without us."""

import os
import signal
import sys
import threading
import time
from typing import NamedTuple

from scaleprof import _limits
from scaleprof._errors import UsageError
from scaleprof._job_command import cannot_start, without_locale_coercion
from scaleprof._record.extension import load_extension
from scaleprof._record.warden import Warden
from scaleprof._record.witness import Witness
from scaleprof._supervision import load_supervisor


class Ending(NamedTuple):
    exit_code: int
    cpu_s: float  # with that of the children that it waited for
    ended_s: float  # in time.monotonic() seconds


class Program:
    """For the main thread, once. From its start on, the supervisor passes signals on to it.

    Signals stay blocked after its end, so that a second Ctrl-C cannot cost the profile.
    """

    def __init__(
        self, command: list[str], environment: dict[str, str], stdout_to_stderr: bool
    ) -> None:
        self._supervisor = supervisor = load_supervisor(load_extension().__file__)
        variables = without_locale_coercion(environment).items()
        reaps_all = supervisor.gets_strangers()
        threading.stack_size(_limits.STACK_BYTES)  # by default it follows `ulimit -s`
        if _limits.has_memory_limit():
            supervisor.share_one_arena()
        witness: Witness | None = None
        ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.awaited_signals())
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._witness = witness = Witness(command)
            self.started_unix_s, self.started_s = time.time(), time.monotonic()
            try:
                self.pid: int = supervisor.start(
                    _paths_to_try(command[0], environment),
                    [os.fsencode(word) for word in command],
                    [os.fsencode(f"{name}={value}") for name, value in variables],
                    stdout_to_stderr,
                    bytes(mask),
                    ignores_children,
                    _limits.given_limits,
                    witness.handles,
                    sys.stderr is not None,
                    reaps_all,
                )
            except OSError as error:
                raise UsageError(cannot_start(command[0], error)) from None
        except BaseException:
            if not supervisor.has_started():  # the job may yet be run in the launcher's place
                if witness:
                    witness.close()
                signal.signal(
                    signal.SIGCHLD, signal.SIG_IGN if ignores_children else signal.SIG_DFL
                )
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        threading.excepthook = sys.unraisablehook = supervisor.note_fault
        self._warden = Warden(self.pid, environment, supervisor.keep_warden)

    def wait(self) -> Ending:
        ending = Ending(*self._supervisor.await_end())
        self._warden.dismiss()
        self._witness.close()
        return ending


def _paths_to_try(program: str, environment: dict[str, str]) -> list[bytes]:
    folders = [""] if os.sep in program else os.get_exec_path(environment)
    return [os.fsencode(os.path.join(folder, program)) for folder in folders]
