"""Watches a block for as long as its collector is still importing.

Samples wait in the spools. What cannot be had afterwards is how each process's resident memory
moved.
"""

import _socket
import _thread
import contextlib
import os
import select
import time

from scaleprof import _native
from scaleprof._api import wire
from scaleprof._record import procfs

_ROUND_NS = 200_000_000
_MOST_LINKS = 512  # the rest stay in the socket's queue


class HeadStart:
    def __init__(self, doorway: wire.Socket, own: wire.Socket, pid: int) -> None:
        """The program, which has `pid`, connects to `own` when the block ends."""
        self.links: list[wire.Socket] = []  # whose greetings are still to be read
        self.readings: dict[int, list[tuple[int, int, int]]] = {}  # time_ns, resident, shared
        self.has_ended = False  # whether the block is over already
        self._doorway, self._own, self._pid = doorway, own, pid
        self._stop_signal = os.eventfd(0)
        self._is_watching = _thread.allocate_lock()
        self._is_watching.acquire()
        try:
            _thread.start_new_thread(self._watch, ())
        except RuntimeError:  # the recording will say that it has no threads
            self._is_watching.release()

    def stop(self) -> None:
        os.eventfd_write(self._stop_signal, 1)
        self._is_watching.acquire()
        os.close(self._stop_signal)

    def _watch(self) -> None:
        try:
            with select.epoll() as events:
                for each in (self._doorway.fileno(), self._own.fileno(), self._stop_signal):
                    events.register(each, select.EPOLLIN)
                self._read(self._pid)
                while self._take_round(events):
                    pass
        finally:
            self._is_watching.release()

    def _take_round(self, events: select.epoll) -> bool:
        until_ns = time.monotonic_ns() + _ROUND_NS
        readings = _native.follow_resident(list(self.readings), events.fileno(), until_ns)
        for pid, time_ns, total_bytes, shared_bytes in readings:
            if total_bytes:
                self.readings[pid].append((time_ns, total_bytes, shared_bytes))
        ready = dict(events.poll(0))
        if self._doorway.fileno() in ready:
            self.links.append(wire.accept(self._doorway))
            self._read(wire.peer_pid(self.links[-1]))
            if len(self.links) >= _MOST_LINKS:
                events.unregister(self._doorway.fileno())
        elif self._own.fileno() in ready:
            self.has_ended = True
            self._stop_samplers()
        return not self.has_ended and self._stop_signal not in ready

    def _read(self, pid: int) -> None:
        if size := procfs.resident(pid):
            reading = time.monotonic_ns(), size.total_bytes, size.shared_bytes
            self.readings.setdefault(pid, []).append(reading)

    def _stop_samplers(self) -> None:
        """Of children that outlive the block. A reader that is dropped tells a sampler to stop."""
        self._doorway.shutdown(_socket.SHUT_RD)
        for link in self.links:
            with contextlib.suppress(OSError, ValueError):
                flags = _socket.MSG_PEEK | _socket.MSG_DONTWAIT
                for _, _, numbers in link.recvmsg(1, _socket.CMSG_LEN(4), flags)[1]:
                    with open(memoryview(numbers).cast("i")[0], "rb") as spool:
                        _native.SpoolReader(spool.fileno())
