"""The program's side of one profiled block: the sampler, and a word to the collector at each end.

Nothing here starts a Python thread, imports once the block has begun, or calls what gevent and
eventlet patch.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from scaleprof._api import wire
from scaleprof._api.cells import cells_in_memory, notebook
from scaleprof._api.forks import no_fork
from scaleprof._errors import DeviceError, UsageError
from scaleprof._limits import shortage
from scaleprof._record import procfs
from scaleprof._record.detached import start_detached
from scaleprof._record.extension import load_extension
from scaleprof._record.settings import BOOTSTRAP_FOLDER, Settings
from scaleprof._variables import set_variables

if TYPE_CHECKING:
    from scaleprof._api.profiles import Profile
    from scaleprof._api.wire import Answer, Beginning, Cells, Ending, Request, Screen

# How long to wait for a collector that uses no CPU. A driver may take 50 s to open, and 5 s more
# at the end.
_IDLE_S, _IDLE_FOR_DEVICES_S = 20, 60
_LONGEST_WAIT_S = 600
_LEAST_BUSY_SHARE = 0.02
_LONGEST_EXIT_MS = 1000

# A collector inherits these, so one that has stayed is of no use once they have changed.
_RIGHTS = "Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Seccomp_filters"
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class Options(NamedTuple):
    device_words: list[str] | None
    settings: Settings
    include: list[str]
    exclude: list[str]
    output_names: list[str]


class _Collector(NamedTuple):
    pid: int
    address: bytes
    surroundings: object  # what it has inherited from the program

    def patience(self, most_idle_s: int) -> Callable[[], None]:
        """To be called after each second of waiting. In the end it kills it, and raises."""
        waited_s, idle_s, cpu_s = 0, 0, 0.0

        def when_slow() -> None:
            nonlocal waited_s, idle_s, cpu_s
            earlier_s, cpu_s = cpu_s, stat.cpu_s if (stat := procfs.stat(self.pid)) else cpu_s
            waited_s, idle_s = waited_s + 1, idle_s + (cpu_s - earlier_s < _LEAST_BUSY_SHARE)
            is_lost = idle_s >= most_idle_s or waited_s >= _LONGEST_WAIT_S
            with contextlib.suppress(OSError):  # the program may have changed its user
                os.kill(self.pid, _signal.SIGKILL if is_lost else _signal.SIGCONT)
            if is_lost:
                raise TimeoutError(f"no answer in {waited_s} s")

        return when_slow


class Block:
    """A fault of the collector's costs the profile, and is told. It raises nothing."""

    # A collector takes 0.3 s to start, so in a quick series of blocks one serves them all.
    _staying: _Collector | None = None
    _last_ended_s = -wire.LINGER_S
    _filter_flags: tuple[str | None, str] = None, ""  # by the number of seccomp filters

    def __init__(self, options: Options, shows_tables: bool) -> None:
        self.pid = os.getpid()
        self._answer: Answer | None = None
        self.exit_code: int | None = None
        self._options = options
        self._shows_tables = shows_tables
        self._collector: _Collector | None = None
        self._address = b""
        self._stays = _now_s() < Block._last_ended_s + wire.LINGER_S
        self._cells: Cells = {}
        self._replaced_variables: dict[str, str | None] = {}
        self._owns_sampler = False
        self._earlier_cpu_s: float | None = None
        self._stopped: tuple[float, float] | None = None  # the time, and the CPU time
        self._has_told = False
        self._profile: Profile | None = None

    def begin(self) -> None:
        """Raises UsageError for a wrong choice or moment. Then call `stop` and `cancel`."""
        outputs = _checked_outputs(self._options.output_names)
        with self._faults_as_answer("the collector did not start"):
            if why := shortage():
                self._answer = {"profile": None, "text": f"{why} to profile it safely"}
                return
            if _sampler().is_sampling():
                refuse_a_second("scaleprof, as part of a job")
            self._cells = cells_in_memory({})
            with contextlib.ExitStack() as sockets:
                start_sampler = self._hand_over(outputs, sockets)
            start_sampler()

    def stop(self) -> None:
        """Leaves the program as it was. If this or `fetch` is interrupted, call it again."""
        if self._owns_sampler:
            _sampler().stop()
            self._owns_sampler = False
        self._stopped = self._stopped or (_now_s(), _family_cpu_s())
        self._restore_variables()

    def fetch(self) -> None:
        """Waits until the collector has made the profile and written its files."""
        if self._answer or not (self._collector and self._stopped):
            return
        ended_s, cpu_s = self._stopped
        with self._faults_as_answer("the collector was lost"):
            self._fetch_answer(
                self._collector,
                {
                    "time_s": ended_s,
                    "cpu_s": None if self._earlier_cpu_s is None else cpu_s - self._earlier_cpu_s,
                    "exit_code": self.exit_code,
                    "umask": _umask(),
                    "cells": cells_in_memory(self._cells),
                    "screen": _screen() if self._shows_tables else None,
                },
            )
        if self._answer and not self._answer["profile"]:  # as with no descriptor left
            with contextlib.suppress(OSError):
                os.kill(self._collector.pid, wire.GIVE_UP_SIGNAL)
        self._cells, Block._last_ended_s = {}, _now_s()
        _sampler().reap_keepers(0 if self._stays else _LONGEST_EXIT_MS)

    def cancel(self) -> None:
        """In place of `fetch`, for a block that has not quite begun."""
        if self._address and self._collector:
            patience = self._collector.patience(_IDLE_S)
            with self._faults_as_answer("cancelled"), wire.connect(self._address, patience) as link:
                link.send(None)

    def take_text(self) -> str:
        """What is to be printed on stderr, once."""
        if self._has_told or not self._answer:
            return ""
        self._has_told, text = True, self._answer["text"]
        return (
            text if self._answer["profile"] else f"scaleprof: there is no profile, since {text}.\n"
        )

    def profile(self) -> Profile:
        """Made only when it is asked for, so that leaving a block imports nothing."""
        if self._profile is None:
            with no_fork:
                import pickle

                from scaleprof._api.profiles import empty_profile

            answer = self._answer or {"profile": None, "text": "the wait for it was interrupted"}
            if answer["profile"]:
                self._profile = pickle.loads(answer["profile"])
            else:
                self._profile = empty_profile(answer["text"], self.exit_code)
        return self._profile

    def _hand_over(
        self, outputs: bytes | None, sockets: contextlib.ExitStack
    ) -> Callable[[], None]:
        """Returns what starts the sampler."""
        options, secret = self._options, os.urandom(16).hex()
        doorway = sockets.enter_context(contextlib.closing(wire.listen(_socket.SOCK_SEQPACKET)))
        own = sockets.enter_context(contextlib.closing(wire.listen()))
        status = _own_status()
        link = sockets.enter_context(self._reach_collector(status))
        filters = status.get("Seccomp_filters", "") if status.get("Seccomp") == "2" else None
        request: Request = {
            "secret": secret,
            "command": [sys.executable, *sys.orig_argv[1:]],
            "folder": _working_folder(),
            "script": None if notebook() else _script(),
            "include": options.include,
            "exclude": options.exclude,
            "memory": options.settings.memory,
            "rate_hz": options.settings.rate_hz,
            "device_words": options.device_words,
            "wants_filter_flags": filters != Block._filter_flags[0],
            "outputs": outputs,
            "cells": self._cells,
            "stays": self._stays,
        }
        link.send(request, [doorway, own])
        if request["wants_filter_flags"]:  # a probe by a fork of the program could take seconds
            Block._filter_flags = filters, link.receive()
        if options.device_words and (mistake := link.receive()):
            raise DeviceError(mistake)

        settings = options.settings._replace(filter_flags=Block._filter_flags[1])
        address = doorway.getsockname()[1:].decode()
        variables = settings.joining_variables(address, secret, os.environ)
        self._replaced_variables = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        libraries = os.path.dirname(os.__file__), os.path.join(sys.prefix, "bin")
        fields = [secret, request["folder"], *libraries, *request["command"]]
        arguments = (
            address,
            b"\0".join(map(os.fsencode, fields)),
            settings.for_sampler(),
            _threads(),
        )
        self._address = own.getsockname()
        link.send(self._beginning())

        def start_sampler() -> None:
            self._owns_sampler = True
            _sampler().start_here(*arguments)

        return start_sampler

    def _reach_collector(self, status: dict[str, str]) -> wire.Link:
        idle_s = _IDLE_FOR_DEVICES_S if self._options.device_words else _IDLE_S
        limits = [resource.getrlimit(kind) for kind in _LIMITS]
        surroundings = dict(os.environ), [status.get(name) for name in _RIGHTS], limits
        collector, Block._staying = Block._staying, None
        if collector and collector.surroundings == surroundings:
            with contextlib.suppress(ConnectionRefusedError):  # it has stopped waiting
                self._collector = collector
                return wire.connect(collector.address, collector.patience(idle_s))
        with contextlib.closing(wire.listen()) as listener:
            pid = start_detached("scaleprof._api.collector", [str(self.pid)], listener.fileno())
            self._collector = collector = _Collector(pid, listener.getsockname(), surroundings)
            return wire.connect(collector.address, collector.patience(idle_s))

    def _beginning(self) -> Beginning:
        pids, umask, peak_bytes = procfs.all_pids(), _umask(), procfs.peak_rss_bytes(self.pid)
        # The kernel's count for children would take in the whole life of an earlier one.
        self._earlier_cpu_s = None if _has_children() else _family_cpu_s()
        return {
            "time_s": _now_s(),
            "parent_pid": os.getppid(),
            "cpu_s": time.clock_gettime(time.CLOCK_PROCESS_CPUTIME_ID),
            "peak_bytes": peak_bytes or 0,
            "pids": pids,
            "umask": umask,
        }

    def _fetch_answer(self, collector: _Collector, ending: Ending) -> None:
        with wire.connect(self._address, collector.patience(_IDLE_S)) as link:
            link.send(ending)
            self._answer = answer = link.receive()
            link.send(True)
            if self._stays and answer["profile"]:
                Block._staying = collector
            elif not self._stays:
                link.socket.recv(1)  # until it has exited

    def _restore_variables(self) -> None:
        """The program may have added to PYTHONPATH meanwhile."""
        if variables := self._replaced_variables:
            paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            if any(paths := [path for path in paths if path != BOOTSTRAP_FOLDER]):
                variables["PYTHONPATH"] = os.pathsep.join(paths)
            set_variables(os.environ, variables)
            self._replaced_variables = {}

    @contextlib.contextmanager
    def _faults_as_answer(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, UsageError) or wire.is_the_programs(error):
                raise
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._answer = self._answer or {"profile": None, "text": f"{what} ({reason})"}


def refuse_a_second(by: str) -> NoReturn:
    raise UsageError(f"this process is being profiled already, by {by}; use one of the two")


@functools.cache
def _sampler() -> Any:
    native = load_extension()
    os.register_at_fork(after_in_child=native.after_fork)
    atexit.register(native.before_finalization)
    return native


def _checked_outputs(names: list[str]) -> bytes | None:
    if not names:
        return None
    with no_fork:
        import pickle

        from scaleprof._outputs import Output

    return pickle.dumps([Output(name) for name in names])


def _now_s() -> float:
    """Not time.monotonic, which freezegun replaces in a program's tests."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _family_cpu_s() -> float:
    times = os.times()
    own_s = time.clock_gettime(time.CLOCK_PROCESS_CPUTIME_ID)
    return own_s + times.children_user + times.children_system


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _own_status() -> dict[str, str]:
    with open("/proc/self/status", "rb") as stream:
        rows = (row.partition(":") for row in stream.read().decode(errors="replace").split("\n"))
    return {name: value.strip() for name, _, value in rows}


def _umask() -> int | None:
    """os.umask cannot read it without changing it for a moment."""
    with contextlib.suppress(OSError, KeyError):  # as after a chroot
        return int(_own_status()["Umask"], 8)
    return None


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return "/"


def _script() -> str | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return str(file) if file else None


def _threads() -> list[tuple[int, int, bytes]]:
    """Green threads are listed too, after the thread that they run on and with its id."""
    threads: dict[int, tuple[int, int, bytes]] = {}
    for thread in getattr(sys.modules.get("threading"), "enumerate", list)():
        if (tid := getattr(thread, "native_id", None)) and thread.ident:
            threads.setdefault(tid, (tid, thread.ident, thread.name.encode(errors="replace")))
    return list(threads.values())


def _screen() -> Screen:
    screen: Screen = {"is_terminal": False, "encoding": "utf-8", "columns": None}
    with contextlib.suppress(AttributeError, OSError, ValueError):  # the program may replace it
        screen["encoding"] = str(sys.stderr.encoding or "utf-8")
        screen["is_terminal"] = bool(sys.stderr.isatty())
    for descriptor in range(3):  # as rich does
        with contextlib.suppress(OSError):
            screen["columns"] = screen["columns"] or os.get_terminal_size(descriptor).columns
    return screen
