"""The sockets and messages between a program and the collector of its blocks.

The program makes every listening socket and hands it over, so it never waits for the collector to
start, and it holds no descriptor while a block runs. On the collector's own socket it sends a
`Request` and then a `Beginning`. On the block's socket it sends an `Ending`, gets an `Answer`, and
confirms that.

This uses `_socket`, which gevent and eventlet leave unpatched. Both sides wait for it to load, so
it imports nothing slow.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, TypedDict

    Cells = dict[str, tuple[str, str]]  # by file name in Python: the name to show, and the text

    class Request(TypedDict):
        """It comes with two sockets: the doorway for greetings, and the block's own."""

        secret: str
        command: list[str]
        folder: str
        script: str | None
        include: list[str]
        exclude: list[str]
        memory: bool
        rate_hz: int | None
        device_words: list[str] | None  # if there are any, the reply is None or what is wrong
        wants_filter_flags: bool  # if so, they are the first reply
        outputs: bytes | None  # pickled
        cells: Cells
        stays: bool  # for another block

    class Beginning(TypedDict):
        time_s: float
        parent_pid: int
        cpu_s: float
        peak_bytes: int
        pids: set[int]  # of the whole machine
        umask: int | None

    class Screen(TypedDict):
        """What the tables need to know of the program's stderr."""

        is_terminal: bool
        encoding: str
        columns: int | None

    class Ending(TypedDict):
        time_s: float
        cpu_s: float | None  # of the program and its children, within the block
        exit_code: int | None
        umask: int | None
        cells: Cells  # those that are new
        screen: Screen | None  # None for no tables

    class Answer(TypedDict):
        profile: bytes | None  # pickled
        text: str  # for stderr; with no profile, why there is none


Socket = _socket.socket

# From a program that cannot connect to end its block. It harms no process that it hits by mistake.
GIVE_UP_SIGNAL: int = _signal.SIGWINCH
LINGER_S = 1.0  # for so long a collector that stays waits for the next block

_LENGTH_BYTES, _INT_BYTES = 8, 4
_LONGEST_QUEUE = 4096


class Link:
    """A connection. `when_slow` is called after each second without progress, and may raise."""

    def __init__(self, socket: Socket, when_slow: Callable[[], None]) -> None:
        self.socket = socket
        self.descriptors: list[int] = []  # that have come with messages
        self._when_slow = when_slow
        socket.settimeout(1.0)

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def send(self, message: object, sockets: Sequence[Socket] = ()) -> None:
        data = marshal.dumps(message)  # type: ignore[arg-type]
        left = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        numbers = b"".join(each.fileno().to_bytes(_INT_BYTES, sys.byteorder) for each in sockets)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
        while left:
            sent = self._patiently(self.socket.sendmsg, [left], rights, _socket.MSG_NOSIGNAL)
            left, rights = left[sent:], []

    def receive(self) -> Any:
        return marshal.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))

    def _read(self, size: int) -> bytearray:
        data, room = bytearray(), _socket.CMSG_SPACE(2 * _INT_BYTES)
        while len(data) < size:
            part, rights, _, _ = self._patiently(
                self.socket.recvmsg, min(size - len(data), 1 << 18), room, _socket.MSG_CMSG_CLOEXEC
            )
            for _, _, numbers in rights:
                self.descriptors += memoryview(numbers).cast("i")
            if not part:
                raise ConnectionResetError("the other end has gone")
            data += part
        return data

    def _patiently(self, call: Callable[..., Any], *arguments: object) -> Any:
        while True:
            try:
                return call(*arguments)
            except TimeoutError as error:
                if is_the_programs(error):
                    raise
            self._when_slow()


def is_the_programs(error: BaseException) -> bool:
    """Whether one of its signal handlers raised this while our code ran, as for a timeout."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    module = place.tb_frame.f_globals.get("__name__") if place else None
    return not (isinstance(error, Exception) and str(module).startswith("scaleprof."))


def listen(kind: int = _socket.SOCK_STREAM) -> Socket:
    """In the abstract namespace, so that there is no file to protect or remove."""
    listener = Socket(_socket.AF_UNIX, kind)
    try:
        listener.bind(f"\0scaleprof-{os.urandom(8).hex()}")
        listener.listen(_LONGEST_QUEUE)
    except BaseException:
        listener.close()
        raise
    return listener


def connect(address: bytes, when_slow: Callable[[], None]) -> Link:
    """To a socket that this process has made. Once that has gone, anyone can take its address."""
    link = Link(Socket(_socket.AF_UNIX), when_slow)
    try:
        link.socket.connect(address)
        if peer_pid(link.socket) != os.getpid():  # the kernel names the caller of listen()
            raise ConnectionRefusedError("another process has the address")
    except BaseException:
        link.socket.close()
        raise
    return link


def accept(listener: Socket) -> Socket:
    return Socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def peer_pid(link: Socket) -> int:
    credentials = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 3 * _INT_BYTES)
    return memoryview(credentials).cast("i")[0]
