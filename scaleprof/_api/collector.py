"""The process that records a program's blocks. It ends with its last block, or with the program.

The first block is running already when this starts, so slow imports wait until it is watched.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import time

from scaleprof import _native
from scaleprof._api import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from scaleprof._api.block_recording import BlockRecording
    from scaleprof._api.early_devices import EarlyDevices
    from scaleprof._api.wire import Answer, Beginning, Request

_POLL_PERIOD_S = 0.1
_LONGEST_FIRST_WAIT_S = 30.0
_LONGEST_RETURN_S = 5.0  # of a program that was interrupted while it waited for its profile


class _Program:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._started = self._start_time()

    def check(self) -> None:
        """Raises ProcessLookupError, with a warning for the profile, if it will not come again."""
        if wire.GIVE_UP_SIGNAL in _signal.sigpending():
            raise ProcessLookupError("The program could not reach the collector to end its block.")
        if self._started is None or self._start_time() != self._started:
            raise ProcessLookupError("The program ended inside the profiled block.")

    def accept(self, listener: wire.Socket, patience_s: float = float("inf")) -> wire.Link:
        """Raises OSError if it does not come. Anyone else who connects is turned away."""
        listener.settimeout(_POLL_PERIOD_S)
        deadline_s = time.monotonic() + patience_s
        while True:
            try:
                socket = wire.accept(listener)
            except TimeoutError:
                self.check()
                if time.monotonic() > deadline_s:
                    raise
                continue
            if wire.peer_pid(socket) == self.pid:
                return wire.Link(socket, self.check)
            socket.close()

    def _start_time(self) -> bytes | None:
        """None once it has ended, even if nobody has reaped it."""
        try:
            os.getpgid(self.pid)
            with open(f"/proc/{self.pid}/stat", "rb") as stream:
                fields = stream.read().rpartition(b")")[2].split()
        except ProcessLookupError:
            return None
        except OSError:  # /proc may hide it
            return b""
        return None if fields[0] in b"ZX" and fields[17] == b"1" else fields[19]


def main(descriptor: int, program_pid: str) -> None:
    program, listener = _Program(int(program_pid)), wire.Socket(fileno=descriptor)
    link = program.accept(listener, _LONGEST_FIRST_WAIT_S)
    while _serve(program, link):
        try:
            link = program.accept(listener, wire.LINGER_S)
        except TimeoutError:
            # From here on a program is refused, and starts another. One may have just got in.
            listener.shutdown(_socket.SHUT_RD)
            link = program.accept(listener, 0.0)


def _serve(program: _Program, link: wire.Link) -> bool:
    """Records one block. Returns whether to wait for another."""
    with link:
        request: Request = link.receive()
        doorway, own = (wire.Socket(fileno=each) for each in link.descriptors)
        if request["wants_filter_flags"]:
            link.send(_native.probe_filter())
        recording = None
        if request["device_words"]:
            recording = _new_recording(request, doorway)
            link.send(mistake := recording.open_devices())
            if mistake:
                return False
        beginning: Beginning = link.receive()

    from scaleprof._api.head_start import HeadStart

    head_start = HeadStart(doorway, own, program.pid)
    devices = None
    if request["device_words"] is None:
        from scaleprof._api.early_devices import EarlyDevices

        devices = EarlyDevices(beginning["time_s"])
    recording = recording or _new_recording(request, doorway, devices)
    head_start.stop()
    recording.begin(program.pid, beginning, head_start)

    try:
        link, ending = _await_ending(program, own)
    except ProcessLookupError as reason:
        recording.finish_alone(str(reason))
        return False
    if ending is None:  # the block was cancelled
        return False
    link = _give(recording.finish(ending), program, own, link)
    if not request["stays"]:
        os._exit(0)  # with the link open, so that the program can wait for this
    link.socket.close()
    own.close()
    return True


def _new_recording(
    request: Request, doorway: wire.Socket, devices: EarlyDevices | None = None
) -> BlockRecording:
    from scaleprof._api.block_recording import BlockRecording

    return BlockRecording(request, doorway, devices)


def _await_ending(program: _Program, own: wire.Socket) -> tuple[wire.Link, wire.Ending | None]:
    while True:
        link = program.accept(own)
        try:
            return link, link.receive()
        except ConnectionError:  # it was interrupted, and will come again
            link.socket.close()


def _give(answer: Answer, program: _Program, own: wire.Socket, link: wire.Link) -> wire.Link:
    """Returns the link on which the program has confirmed it."""
    while True:
        try:
            link.send(answer)
            while link.receive() is not True:  # a new link starts with the ending again
                pass
            return link
        except ConnectionError:
            link.socket.close()
            link = program.accept(own, _LONGEST_RETURN_S)
