"""Passes signals on, so that each reaches the program exactly once.

The program shares the launcher's process group, and so gets a signal for the group, or from the
terminal, by itself. One for the launcher alone must be passed on. Nothing in a signal tells the
two apart, so a witness process stands in the group: what it did not get, the program did not get.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

_KEPT_BY_LAUNCHER = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU),
    # These are about the launcher's own faults and limits.
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGSYS),
    *(signal.SIGPIPE, signal.SIGXFSZ),
}
RELAYED = signal.valid_signals() - _KEPT_BY_LAUNCHER

# It waits a moment, because a scheduler signals a job's processes one after another.
_WITNESS = """\
import _signal, posix  # scaleprof's signal witness
while number := posix.read(0, 1):
    posix.write(1, b"y" if _signal.sigtimedwait(number, 0.05) else b"n")
"""


class SignalRelay:
    """Made while the launcher has one thread, so that later ones inherit the blocked signals."""

    def __init__(self, command: list[str]) -> None:
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*RELAYED, signal.SIGCHLD})
        self._ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        # With the command among its arguments, `pkill -f` picks it when it picks the program.
        self._witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def restore_in_child(self) -> None:
        """Between fork and exec: the program starts with what the launcher was given."""
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_mask)

    def relay_until_exit(self, pid: int) -> tuple[int, float]:
        """Returns the program's exit code, and its CPU seconds with those of its children."""
        was_suspended = False
        while True:
            received = signal.sigwaitinfo({*RELAYED, signal.SIGCHLD})
            if received.si_signo != signal.SIGCHLD:
                was_suspended = was_suspended or received.si_signo == signal.SIGTSTP
                self._relay(received, pid)
                continue
            changed, status, usage = os.wait4(pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
            if changed and (was_suspended or os.WSTOPSIG(status) == signal.SIGTSTP):
                was_suspended = False
                self._suspend_too()

    def close(self) -> None:
        """Signals stay blocked, so that a second Ctrl-C cannot cost the profile."""
        self._witness.kill()
        self._witness.communicate()

    def _relay(self, received: signal.struct_siginfo, pid: int) -> None:
        reached_group = self._witness_got(received.si_signo)
        with contextlib.suppress(OSError):
            has_it = reached_group and os.getpgid(pid) == os.getpgrp()
            if not has_it and received.si_pid != pid:
                os.kill(pid, received.si_signo)

    def _witness_got(self, number: int) -> bool:
        question, answer = self._witness.stdin, self._witness.stdout
        assert question is not None
        assert answer is not None
        try:
            question.write(bytes([number]))
            return answer.read(1) == b"y"
        except OSError:
            return False

    @staticmethod
    def _suspend_too() -> None:
        """The shell watches the launcher, and takes the terminal back only when that stops."""
        signal.raise_signal(signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def die_by_signal(number: int) -> NoReturn:
    """Ends the launcher as the program ended, without a core dump to replace the program's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # a container's first process cannot be killed that way
