"""What runs in a vendor's helper process: it opens the backend and sends on what that tells."""

import _socket
import gc
import os
import resource
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from scaleprof._devices import messages
from scaleprof._devices.backend import (
    Backend,
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    GatedBackend,
    Reading,
    ReportingBackend,
    SlicingBackend,
)
from scaleprof._devices.lifetime import end_with_starting_thread
from scaleprof._devices.messages import CHECK_PERIOD_S, Message
from scaleprof._devices.poller import Outcome, Poller
from scaleprof._devices.sysfs import read_text

_CHUNK_BYTES = 1 << 15  # half of what a pipe holds
_WAKING_POLL_PERIOD_S = 0.02
_LEAK_CHECK_PERIOD_S = 2.0
_MOST_NEW_HANDLES = 512  # descriptors and threads; a hung device takes one thread


def serve(owner_pid: int, backend_name: str) -> NoReturn:
    channel = Channel(messages.SOCKET_DESCRIPTOR, messages.PIPE_DESCRIPTOR)

    def give_up(error: BaseException | None) -> NoReturn:
        try:
            channel.send((messages.FAULT, f"could not be read ({error!r})"), is_urgent=True)
        finally:
            os._exit(1)

    threading.excepthook = lambda failure: give_up(failure.exc_value)
    try:
        _keep_out_of_the_way()
        end_with_starting_thread(owner_pid)
        gc.set_threshold(50_000)  # imports make many objects and no garbage
        module, _, name = backend_name.partition(":")
        backend = getattr(import_module(module), name)()
        Reader(backend, channel, lambda: _is_stopped(owner_pid)).run()
    except BaseException as error:
        give_up(error)
    os._exit(0)  # a thread may hang in the driver, and so may the driver's exit handlers


def _keep_out_of_the_way() -> None:
    """A crash leaves no core file, and a lack of memory ends this process before the job."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as stream:
        stream.write("1000")


def _is_stopped(pid: int) -> bool:
    return (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")[2].startswith("T")


def _count_handles() -> int:
    try:
        return len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))
    except FileNotFoundError:
        return 0


class Channel:
    """The helper's end. Any thread may send."""

    def __init__(self, socket: int, pipe: int) -> None:
        for descriptor in (socket, pipe):
            os.set_inheritable(descriptor, False)
        self._socket, self._pipe = _socket.socket(fileno=socket), pipe
        self._socket.settimeout(CHECK_PERIOD_S)
        self._decoder = messages.Decoder()
        self._lock = threading.Lock()
        self._unannounced_bytes = 0

    def commands(self) -> Iterator[Message | None]:
        """None after each check period without one. They end when the owner has gone."""
        while True:
            try:
                if not (chunk := self._socket.recv(_CHUNK_BYTES)):
                    return
            except TimeoutError:
                yield None
            else:
                yield from self._decoder.feed(chunk)

    def send(self, message: Message, is_urgent: bool = False) -> None:
        """Once it returns, the message outlives a crash. It waits while the pipe is full."""
        data = messages.encode(message)
        with self._lock:
            while data:
                count = os.write(self._pipe, data[:_CHUNK_BYTES])
                data = data[count:]
                self._unannounced_bytes += count
                if is_urgent or self._unannounced_bytes >= _CHUNK_BYTES:
                    self._unannounced_bytes = 0
                    with suppress(OSError):  # the owner has gone, or has many such bytes unread
                        self._socket.send(b"!")


class Reader:
    def __init__(
        self, backend: Backend, channel: Channel, is_owner_stopped: Callable[[], bool]
    ) -> None:
        self._backend = backend
        self._reporting = backend if isinstance(backend, ReportingBackend) else None
        self._channel = channel
        self._is_owner_stopped = is_owner_stopped
        self._may_read = threading.Event()
        self._may_read.set()
        self._poller: Poller | None = None
        self._found: list[DeviceIdentity] = []
        self._pids: dict[str, object] = {}  # of each device's last list
        self._first_handles, self._next_leak_check_s = 0, 0.0

    def run(self) -> None:
        for command in self._channel.commands():
            match command:
                case None:
                    self._check()
                case (messages.OPEN, environment):
                    self._open(environment)
                case (messages.READ, device_ids) if self._poller:
                    self._poller.add(device_ids)
                case (messages.READ, device_ids):
                    self._first_handles = _count_handles()
                    self._poller = Poller(self._backend, device_ids, self._deliver)
                    self._poller.start()
                case _:
                    silent_ids = self._poller.finish() if self._poller else []
                    self._channel.send((messages.DONE, silent_ids), is_urgent=True)
                    break
        with suppress(Exception):
            self._backend.close()

    def _open(self, environment: Mapping[str, str] | None) -> None:
        backend = self._backend
        try:
            identities = backend.open()
        except BackendError as error:
            self._channel.send((messages.ABSENT, str(error), error.is_routine), is_urgent=True)
            return
        if environment is not None and isinstance(backend, SlicingBackend):
            identities = backend.narrow_to(environment)
        self._tell_devices(identities)

    def _tell_devices(self, identities: list[DeviceIdentity]) -> None:
        backend, earlier = self._backend, None
        if self._reporting:
            earlier = {
                each.id: list(map(messages.pack, self._reporting.earlier_readings(each.id)))
                for each in identities
            }
        self._found = identities
        file_name = backend.driver_file_name if isinstance(backend, GatedBackend) else None
        discovery = messages.Discovery(
            identities, backend.visibility(), backend.poll_period_s, file_name, earlier
        )
        self._channel.send((messages.FOUND, discovery), is_urgent=True)

    def _check(self) -> None:
        if not self._poller:
            return
        self._wait_while_owner_is_stopped()
        self._channel.send((messages.ALIVE, self._poller.check()))
        if self._reporting and (identities := self._reporting.current_devices()) != self._found:
            self._tell_devices(identities)
        if (now_s := time.monotonic()) >= self._next_leak_check_s:
            self._next_leak_check_s = now_s + _LEAK_CHECK_PERIOD_S
            if _count_handles() - self._first_handles > _MOST_NEW_HANDLES:
                leak = "leaked file descriptors or threads"
                self._channel.send((messages.FAULT, leak), is_urgent=True)

    def _wait_while_owner_is_stopped(self) -> None:
        """Ctrl-Z does not reach this session, and a suspended job must not pass for an idle one."""
        while self._is_owner_stopped():
            self._may_read.clear()
            time.sleep(_WAKING_POLL_PERIOD_S)
        self._may_read.set()

    def _deliver(self, device_id: str, time_s: float, outcome: Outcome) -> None:
        told: object = None
        is_urgent = False
        if isinstance(outcome, Reading):
            told = messages.pack(outcome)
            if outcome.processes is not None:
                # Whose a new process is can be looked up only while it lives.
                pids = [use.pid for use in outcome.processes], outcome.unlisted_pids
                is_urgent, self._pids[device_id] = pids != self._pids.get(device_id), pids
        elif outcome is not None:
            told = str(outcome) if isinstance(outcome, DeviceLostError) else repr(outcome)
        self._channel.send((messages.OUTCOME, device_id, time_s, told), is_urgent)
        if not self._may_read.is_set():
            self._may_read.wait()
