"""The owner's handle on the process that holds one vendor's driver.

The owner may be the user's own program. So this starts no thread, does not fork, and calls
`posix` and `_socket`, which gevent and eventlet leave unpatched.
"""

import _socket
import fcntl
import os
import posix
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from scaleprof._devices import messages
from scaleprof._devices.messages import CHECK_PERIOD_S, Message
from scaleprof._devices.vendors import Vendor
from scaleprof._own_children import reaped_exit_code
from scaleprof._record import procfs
from scaleprof._record.inherited import inherited_descriptors

NO_ANSWER = "did not answer"

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "helper_main.py")
_CRASHES = {
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE),
    *(signal.SIGABRT, signal.SIGSYS, signal.SIGTRAP),
}
_MOST_PRIVATE_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 16
_LONGEST_ENDING_S = 0.5
_ENDING_POLL_PERIOD_S = 0.001


class Helper:
    """The kernel kills it when the thread that made this ends. It is for one thread at a time,
    but wait() may run beside the rest.
    """

    def __init__(self, vendor: Vendor, environment: Mapping[str, str] | None) -> None:
        """It opens the driver, narrowed to the slices that `environment` shows, if given."""
        self.pid: int | None = None
        self.quiet_s = 0.0  # spent in wait() since its last message
        self.fault: str | None = None  # as the rest of a clause about the driver
        self.exit_code: int | None = None  # if it has ended, and nobody else took its status
        self._has_ended = self._has_hung_up = False
        self._decoder = messages.Decoder()
        self._closing = ExitStack()
        try:
            self._start(vendor)
        except (OSError, ValueError) as error:
            self._has_ended = True
            self.fault = f"could not be given a process ({getattr(error, 'strerror', error)})"
        self.send((messages.OPEN, environment))

    def send(self, command: Message) -> None:
        """A helper that does not take it shows as ended or as silent."""
        if not self._has_ended:
            with suppress(OSError):
                self._socket.sendall(messages.encode(command), _socket.MSG_NOSIGNAL)

    def wait(self) -> None:
        """For a check period, or until it has urgent news or ends."""
        began_s = time.monotonic()
        if not (self._has_ended or self._has_hung_up):
            try:
                self._has_hung_up = not self._socket.recv(_CHUNK_BYTES)
            except TimeoutError:
                pass
            except OSError:  # it ended with a command unread
                self._has_hung_up = True
        if self._has_hung_up:
            self._wait_for_end(CHECK_PERIOD_S)
        # A longer wait means that the owner was suspended, which is no fault of the driver's.
        self.quiet_s += min(time.monotonic() - began_s, CHECK_PERIOD_S)

    def receive(self) -> list[Message]:
        """What it has sent so far, even if it has crashed since. It never blocks."""
        received: list[Message] = []
        if self.pid is None:
            return received
        try:
            for message in self._decoder.feed(os.read(self._pipe, _CHUNK_BYTES)):
                self.quiet_s = 0.0
                if message[0] == messages.FAULT:
                    self.fault = self.fault or message[1]
                else:
                    received.append(message)
        except BlockingIOError:
            pass
        except Exception:
            self.fault = self.fault or "garbled its readings"
        return received

    def check(self) -> list[Message]:
        """As receive(), and sets `fault` if it has ended or has grown too large."""
        has_ended = self.has_ended()
        received = self.receive()
        if has_ended:
            self.fault = self.fault or _describe_end(self.exit_code)
        elif self._has_leaked():
            self.fault = self.fault or f"took over {_MOST_PRIVATE_BYTES >> 20} MiB of memory"
        return received

    def has_ended(self) -> bool:
        if not self._has_ended:
            assert self.pid
            try:
                # Until it is reaped, no other session can have its number.
                if not posix.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return False
                self._kill_session()
                self.exit_code = os.waitstatus_to_exitcode(posix.waitpid(self.pid, 0)[1])
            except ChildProcessError:  # SIGCHLD is ignored, or another thread reaps every child
                self._kill_session()
                self.exit_code = reaped_exit_code(self.pid)
            self._has_ended = True
        return True

    def close(self) -> None:
        """Kills it. One that is stuck in the kernel is left behind, holding nothing of the job."""
        if not self.has_ended():
            assert self.pid
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
            self._kill_session()
            self._wait_for_end(_LONGEST_ENDING_S)
        self._closing.close()

    def _start(self, vendor: Vendor) -> None:
        with ExitStack() as far_ends:
            self._socket, far_socket = _socket.socketpair()
            self._closing.callback(self._socket.close)
            far_ends.callback(far_socket.close)
            self._socket.settimeout(CHECK_PERIOD_S)
            self._pipe, far_pipe = os.pipe()
            self._closing.callback(posix.close, self._pipe)
            far_ends.callback(posix.close, far_pipe)
            os.set_blocking(self._pipe, False)
            actions: list[tuple[object, ...]] = [
                (os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in inherited_descriptors()
            ]
            for far_end, number in (
                (far_socket.fileno(), messages.SOCKET_DESCRIPTOR),
                (far_pipe, messages.PIPE_DESCRIPTOR),
            ):
                # Above both numbers, so that moving one cannot close the other.
                copy = fcntl.fcntl(far_end, fcntl.F_DUPFD_CLOEXEC, messages.PIPE_DESCRIPTOR + 1)
                far_ends.callback(posix.close, copy)
                actions.append((os.POSIX_SPAWN_DUP2, copy, number))
            actions += [(os.POSIX_SPAWN_OPEN, each, os.devnull, os.O_RDWR, 0) for each in range(3)]
            self.pid = posix.posix_spawn(
                sys.executable,
                _command(vendor),
                {name: value for name, value in os.environ.items() if name != "SCALEPROF_LAUNCHER"},
                file_actions=actions,
                # A scheduler signals every process of a job, and the last readings come after that.
                setsigmask=signal.valid_signals() - _CRASHES,
                setsigdef={*_CRASHES, signal.SIGCHLD},
            )

    def _has_leaked(self) -> bool:
        assert self.pid
        size = procfs.resident(self.pid)
        if size is None or size.private_bytes <= _MOST_PRIVATE_BYTES:
            return False
        stat = procfs.stat(self.pid)  # /proc may be another namespace's
        return stat is not None and stat.parent_pid == os.getpid()

    def _wait_for_end(self, seconds: float) -> None:
        deadline_s = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < deadline_s:
            time.sleep(_ENDING_POLL_PERIOD_S)

    def _kill_session(self) -> None:
        """The vendor's tools are there, and whatever they or the driver have started."""
        for pid in procfs.all_pids():
            with suppress(OSError):
                if os.getsid(pid) == self.pid:
                    os.kill(pid, signal.SIGKILL)


def _command(vendor: Vendor) -> list[str]:
    options = ["-I", "-S", *["-B"] * sys.dont_write_bytecode]
    if sys.pycache_prefix:
        options += ["-X", f"pycache_prefix={sys.pycache_prefix}"]
    paths = [path for path in sys.path if isinstance(path, str)]
    return [sys.executable, *options, _SCRIPT, str(os.getpid()), vendor.backend, *paths]


def _describe_end(exit_code: int | None) -> str:
    if exit_code is None:
        return "crashed or was killed"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    return f"crashed with {name}" if -exit_code in _CRASHES else f"was cut off by {name}"
