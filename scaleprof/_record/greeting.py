"""The socket at which each process of the job hands over its spool."""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Outcome, parent pid, time_ns, resident and shared pages; see src/native/sampler.c.
_MESSAGE_START = struct.Struct("<iiqqq")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PEER = struct.Struct("iII")
_LONGEST_MESSAGE = 1 << 16
_LONGEST_QUEUE = 4096
_LONGEST_UNREAD_QUEUE = 32  # each greeting holds a spool of up to 2 MiB
_LONGEST_SILENCE_S = 30.0

_REFUSALS = {
    ord("R"): "the kernel refuses process_vm_readv and /proc/self/mem, and the sampler needs one",
    ord("M"): "it could not map memory for its samples (see `ulimit -f`, `-n` and `-v`)",
}


Reading = tuple[int, int, int]  # time_ns, and resident and shared bytes


class Greeting(NamedTuple):
    pid: int
    parent_pid: int
    folder: str
    standard_library: str
    scripts_folder: str
    command: list[str]
    spool_descriptor: int | None  # for the receiver to close
    refusal: str | None  # why there is no spool
    was_running: bool = False  # before its sampling began, as under the Python API
    knocked_s: float | None = None  # if it had to wait for the collector to start
    early_readings: Sequence[Reading] = ()  # from that wait


class Doorway:
    """Listens in the abstract namespace, so that there is no file to protect or remove.

    Anyone on the machine can connect there, so a greeting must carry the job's secret.
    """

    def __init__(self, listener: socket.socket | None = None, secret: str | None = None) -> None:
        """Takes a socket that the job has been told of already, or else makes one."""
        if listener is None:
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listener.bind(f"\0scaleprof-{os.urandom(8).hex()}")
            listener.listen(_LONGEST_QUEUE)
        self.address: str = listener.getsockname()[1:].decode()
        self.secret = secret or os.urandom(16).hex()
        self._running_pid: int | None = None
        self._readings: dict[int, list[Reading]] | None = None  # if it has been taken over
        self._is_shut = False
        self._listener = listener
        self._listener.setblocking(False)
        self._silent: dict[socket.socket, float] = {}

    @property
    def descriptor(self) -> int:
        """It is readable when a process knocks. One that is shut would be readable all along."""
        return -1 if self._is_shut else self._listener.fileno()

    def take_over(
        self, links: Iterable[socket.socket], running_pid: int, readings: dict[int, list[Reading]]
    ) -> None:
        """From whoever has watched the socket so far: unread connections, and readings by pid."""
        self._silent |= dict.fromkeys(links, time.monotonic())
        self._running_pid, self._readings = running_pid, readings

    def refuse_newcomers(self) -> None:
        """For any thread. Processes that start from now on run unsampled."""
        self._is_shut = True
        self._listener.shutdown(socket.SHUT_RD)

    def shorten_queue(self) -> None:
        """For when nobody will read it until the end. Later processes then run unsampled."""
        self._listener.listen(_LONGEST_UNREAD_QUEUE)

    def interrupt_wait(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.setblocking(False)
            link.connect_ex("\0" + self.address)

    def receive(self) -> Iterator[Greeting]:
        """One at a time, since a crowd at the door could use up the launcher's descriptors."""
        for link in list(self._silent):
            yield from self._hear(link)
        for _ in range(_LONGEST_QUEUE):
            try:
                link = self._listener.accept()[0]
            except OSError:
                return
            self._silent[link] = time.monotonic()
            yield from self._hear(link)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.refuse_newcomers()  # a fork of the program may hold a copy of the socket
        for link in (self._listener, *self._silent):
            link.close()

    def _hear(self, link: socket.socket) -> list[Greeting]:
        greeting = None
        try:
            greeting = self._read(link)
        except OSError as error:
            silence_s = time.monotonic() - self._silent[link]
            if isinstance(error, BlockingIOError) and silence_s < _LONGEST_SILENCE_S:
                return []
        del self._silent[link]
        link.close()
        return [greeting] if greeting else []

    def _read(self, link: socket.socket) -> Greeting | None:
        link.setblocking(False)
        pid = _PEER.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[0]
        message, descriptors, _, _ = socket.recv_fds(link, _LONGEST_MESSAGE, 1)
        fields = [os.fsdecode(field) for field in message[_MESSAGE_START.size :].split(b"\0")]
        is_genuine = len(fields) >= 4 and fields[0] == self.secret
        spool = descriptors.pop() if descriptors and is_genuine else None
        for descriptor in descriptors:
            os.close(descriptor)
        if not is_genuine:
            return None
        outcome, parent_pid, time_ns, *pages = _MESSAGE_START.unpack_from(message)
        refusal = _REFUSALS.get(outcome, "its spool did not arrive") if spool is None else None
        _, folder, standard_library, scripts, *command = fields
        facts = pid, parent_pid, folder, standard_library, scripts, command, spool, refusal
        if self._readings is None:
            return Greeting(*facts)
        if was_running := pid == self._running_pid:
            self._running_pid = None  # a later greeting is from after an exec
        first = [(time_ns, pages[0] * _PAGE_BYTES, pages[1] * _PAGE_BYTES)] if pages[0] > 0 else []
        later = [reading for reading in self._readings.pop(pid, []) if reading[0] > time_ns]
        return Greeting(*facts, was_running, time_ns / 1e9, first + later)
