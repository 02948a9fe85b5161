"""`scaleprof.profile`: a block or a function that profiles itself."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from scaleprof._api.devices import choice_words
from scaleprof._api.exits import Leave, SureExit, sure_call
from scaleprof._api.forks import no_fork
from scaleprof._api.paths import Path, Paths, names_in
from scaleprof._errors import UsageError
from scaleprof._record.extension import load_extension
from scaleprof._record.settings import Settings, checked_rate

if TYPE_CHECKING:
    from scaleprof._api.blocks import Block
    from scaleprof._api.devices import Choice
    from scaleprof._api.profiles import Profile

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Held while a block begins or ends. A signal handler or a finalizer may enter it again.
_lock = _thread.RLock()
_recording_run: Run | None = None


class _Departure:
    """How far one use of a run has got with leaving."""

    is_counted = is_over = False
    block: Block | None = None  # if it is the last use, and so ends this


class Run:
    """What `scaleprof.profile(...)` returns: a context manager and a decorator.

    It can be used again, and then holds the latest profile. Uses that overlap, as in a recursive
    function, make one profile together.
    """

    def __init__(
        self,
        device_words: list[str] | None,
        memory: bool,
        include: list[str],
        exclude: list[str],
        output_names: list[str],
        rate: int | None = None,
    ) -> None:
        settings = Settings(memory=bool(memory), rate_hz=checked_rate(rate))
        is_none = device_words is not None and set(device_words) == {"none"}
        self._options = [] if is_none else device_words, settings, include, exclude, output_names
        self._has_outputs = bool(output_names)
        self._depth = 0
        self._block: Block | None = None  # while it runs
        self._ended: Block | None = None
        self._earlier_error: BaseException | None = None  # the block may stand in an `except`

    @property
    def profile(self) -> Profile:
        """Raises UsageError until the block or the call has ended."""
        if self._ended is None:
            raise UsageError("there is no profile yet; ask for it after the block or the call ends")
        return self._ended.profile()

    def save(self, path: Path, *, source: bool = True) -> None:
        """As `Profile.save`."""
        self.profile.save(path, source=source)

    def __enter__(self) -> Run:
        self._enter(shows_tables=False)
        return self

    __exit__ = SureExit(lambda run: run._way_out())

    def __call__(self, function: _Function) -> _Function:
        """With no `output`, the tables are printed after each call."""
        with no_fork:
            import inspect

        if isinstance(function, (staticmethod, classmethod)):
            return cast(_Function, type(function)(self(function.__func__)))
        if inspect.isasyncgenfunction(function) or inspect.isclass(function):
            raise UsageError(f"{function!r} cannot be decorated; use `with scaleprof.profile():`")

        def enter() -> Callable[[], None]:
            leave = sure_call(self._way_out())
            self._enter(shows_tables=not self._has_outputs)
            return leave

        def call(*arguments: Any, **keywords: Any) -> Any:
            leave = enter()
            try:
                return function(*arguments, **keywords)
            finally:
                leave()

        async def await_call(*arguments: Any, **keywords: Any) -> Any:
            leave = enter()
            try:
                return await function(*arguments, **keywords)
            finally:
                leave()

        def iterate(*arguments: Any, **keywords: Any) -> Any:
            leave = enter()
            try:
                return (yield from function(*arguments, **keywords))
            finally:
                leave()

        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = await_call
        elif inspect.isgeneratorfunction(function):
            wrapper = iterate
        return cast(_Function, functools.wraps(function)(wrapper))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str] | None:
        return self.profile._repr_mimebundle_() if self._ended else None

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a child that was forked inside the block, whose parent records it."""
        block = self._block
        return block is not None and block.pid != os.getpid()

    def _enter(self, shows_tables: bool) -> None:
        if self._is_inherited or sys.is_finalizing():  # by then nothing can be imported
            return
        if _recording_run not in (None, self) and gc.isenabled():
            gc.collect()  # the other block may be that of a generator that has been dropped
        is_counted = False
        try:
            with _lock:
                self._depth += 1
                is_counted = True
                if self._depth == 1:
                    try:
                        self._begin(shows_tables)
                    except BaseException:
                        is_counted = False
                        self._depth -= 1
                        self._cancel()
                        raise
        except BaseException:
            if is_counted:  # by Ctrl-C, once all was done
                self._way_out()()
            raise

    def _begin(self, shows_tables: bool) -> None:
        global _recording_run
        if sys.platform != "linux":
            load_extension()  # says why, where the module below would fail to import
        with no_fork:
            from scaleprof._api.blocks import Block, Options, refuse_a_second

        if _recording_run:
            refuse_a_second("another scaleprof.profile()")
        _recording_run = self
        self._earlier_error = sys.exc_info()[1]
        self._block = Block(Options(*self._options), shows_tables)
        _follow_forks_and_exit()
        self._block.begin()
        self._ended = None

    def _cancel(self) -> None:
        block, self._block, self._earlier_error = self._block, None, None
        try:
            if block:
                block.stop()
        finally:
            self._release()
        if block:
            block.cancel()

    def _release(self) -> None:
        global _recording_run
        if _recording_run is self and self._block is None:
            _recording_run = None

    def _way_out(self) -> Leave:
        return functools.partial(self._leave, _Departure())

    def _leave(self, departure: _Departure) -> None:
        # A block that the program's exit has ended may be left when our modules are gone.
        if departure.is_over or (self._block is None and departure.block is None):
            self._depth -= not departure.is_counted and self._depth > 0
            departure.is_counted = True
        elif not self._is_inherited:
            error = sys.exc_info()[1]
            with _lock:
                if not departure.is_counted:  # no signal is handled between these lines
                    departure.is_counted = True
                    self._depth -= 1
                    departure.block = None if self._depth else self._block
                if departure.block:
                    self._end(departure.block, error)
            departure.is_over = True
            if departure.block:
                _print(departure.block.take_text())

    def _end(self, block: Block, error: BaseException | None) -> None:
        if block is self._block:
            block.stop()
            block.exit_code = None if error is self._earlier_error else _exit_code(error)
            self._block, self._ended, self._earlier_error = None, block, None
        self._release()
        block.fetch()


@functools.cache
def _follow_forks_and_exit() -> None:
    """Neither can be undone, and neither does anything between blocks."""
    os.register_at_fork(after_in_child=_forget_parent)
    atexit.register(_end_open_block)


def _forget_parent() -> None:
    global _lock, _recording_run
    _lock, _recording_run = _thread.RLock(), None


def _end_open_block() -> None:
    """That of a daemon thread or a suspended generator, while the interpreter is still whole."""
    with _lock:
        if (run := _recording_run) and (block := run._block):
            run._end(block, None)
            _print(block.take_text())


def _print(text: str) -> None:
    if text and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()


def _exit_code(error: BaseException | None) -> int | None:
    """The status that Python would exit with for a failure. A block that succeeds has none."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256 or None
    return None if error is None or isinstance(error, GeneratorExit) else 1


@overload
def profile(function: _Function, /) -> _Function: ...
@overload
def profile(
    *,
    device: Choice | Iterable[Choice] | None = None,
    memory: bool = False,
    rate: int | None = None,
    include: Paths | None = None,
    exclude: Paths | None = None,
    output: Paths | None = None,
) -> Run: ...
def profile(
    function: _Function | None = None,
    /,
    *,
    device: Choice | Iterable[Choice] | None = None,
    memory: bool = False,
    rate: int | None = None,
    include: Paths | None = None,
    exclude: Paths | None = None,
    output: Paths | None = None,
) -> Run | _Function:
    """Profiles a block, as `with scaleprof.profile() as run:`, or each call, as a decorator.

    The arguments are those of the command line. Files in `output` are written at the end, and
    from time to time before it. On entering, a wrong device raises DeviceError, and UsageError
    says why nothing can be recorded, as when the process is being profiled already.
    """
    if function is not None and not callable(getattr(function, "__func__", function)):
        raise TypeError(f"profile() takes its options by name, as in profile(device={function!r})")
    words = None if device is None else choice_words(device)
    run = Run(words, memory, names_in(include), names_in(exclude), names_in(output), rate)
    return run if function is None else run(function)
