"""Passes signals on, so that each reaches the program exactly once.

The program shares the launcher's process group, and so gets a signal for the group, or from the
terminal, by itself. One for the launcher alone must be passed on. Nothing in a signal tells the
two apart, so a witness process stands in the group: what it did not get, the program did not get.
"""

import contextlib
import os
import resource
import signal
import time
from collections import deque
from typing import NoReturn

from scaleprof._record.foreground import pass_foreground
from scaleprof._record.witness import Witness

_KEPT_BY_LAUNCHER = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU),
    # These are about the launcher's own faults and limits.
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGSYS),
    *(signal.SIGPIPE, signal.SIGXFSZ),
}
RELAYED = signal.valid_signals() - _KEPT_BY_LAUNCHER

_AWAITED = {*RELAYED, signal.SIGCHLD}

# A scheduler signals a job's processes one after another, so the witness is given a moment.
_WITNESS_DELAY_S = 0.05
_POLL_PERIOD_S = 0.001


class SignalRelay:
    """Made while the launcher has one thread, so that later ones inherit the blocked signals."""

    def __init__(self, command: list[str]) -> None:
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self._witness = Witness(command)
        self._undecided: deque[tuple[float, int]] = deque()  # when to ask again, and about what
        self._was_suspended = False

    def restore_in_child(self) -> None:
        """Between fork and exec: the program starts with what the launcher was given."""
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_mask)

    def relay_until_exit(self, pid: int) -> tuple[int, float]:
        """Returns the program's exit code, and its CPU seconds with those of its children."""
        while True:
            received = self._next_signal(pid)
            if received.si_signo != signal.SIGCHLD:
                self._receive(received, pid)
                continue
            changed, status, usage = os.wait4(pid, os.WNOHANG | os.WUNTRACED)
            if changed and os.WIFSTOPPED(status):
                self._follow_stop(pid, os.WSTOPSIG(status))
            elif changed:
                pass_foreground(pid, os.getpgrp())
                return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime

    def close(self) -> None:
        """Signals stay blocked, so that a second Ctrl-C cannot cost the profile."""
        self._witness.close()

    def _next_signal(self, pid: int) -> signal.struct_siginfo:
        """Keeps taking signals while earlier ones are undecided, or two alike would merge."""
        while self._undecided:
            if self._undecided[0][0] <= time.monotonic():
                number = self._undecided.popleft()[1]
                self._pass_on(number, pid, reached_group=self._witness.got(number))
            # With a timeout, sigtimedwait can return a made-up signal after a SIGSTOP.
            elif received := signal.sigtimedwait(_AWAITED, 0):
                return received
            else:
                time.sleep(_POLL_PERIOD_S)
        return signal.sigwaitinfo(_AWAITED)

    def _receive(self, received: signal.struct_siginfo, pid: int) -> None:
        number = received.si_signo
        reached_group = self._witness.got(number)
        self._was_suspended = self._was_suspended or number == signal.SIGTSTP
        if received.si_pid == pid:
            return
        if reached_group:
            self._pass_on(number, pid, reached_group=True)
        else:
            self._undecided.append((time.monotonic() + _WITNESS_DELAY_S, number))

    @staticmethod
    def _pass_on(number: int, pid: int, reached_group: bool) -> None:
        with contextlib.suppress(OSError):
            if reached_group and _leads_in_our_place(pid):
                os.killpg(pid, number)
            elif not reached_group or os.getpgid(pid) != os.getpgrp():
                os.kill(pid, number)

    def _follow_stop(self, pid: int, number: int) -> None:
        wants_terminal = number in (signal.SIGTTIN, signal.SIGTTOU) and _leads_in_our_place(pid)
        if wants_terminal and pass_foreground(os.getpgrp(), pid):
            os.killpg(pid, signal.SIGCONT)
        elif wants_terminal or self._was_suspended or number == signal.SIGTSTP:
            self._was_suspended = False
            self._suspend_too()

    @staticmethod
    def _suspend_too() -> None:
        """The shell watches the launcher, and takes the terminal back only when that stops."""
        signal.raise_signal(signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def _leads_in_our_place(pid: int) -> bool:
    """Whether the program's own group is what the job's group would have been without us."""
    return os.getpgrp() == os.getpid() and os.getpgid(pid) == pid


def die_by_signal(number: int) -> NoReturn:
    """Ends the launcher as the program ended, without a core dump to replace the program's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # a container's first process cannot be killed that way
