"""`scaleprof.profile`: a block or a function that profiles itself."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from scaleprof._api.devices import Choice, choice_words
from scaleprof._api.exits import sure_call, sure_exit
from scaleprof._api.paths import Path, Paths, names_in
from scaleprof._api.profiles import Profile, public
from scaleprof._errors import UsageError
from scaleprof._record.settings import Settings, checked_rate

if TYPE_CHECKING:
    from scaleprof._outputs import Output
    from scaleprof._record.in_process import InProcess

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
        self._device_words = device_words
        self._settings = Settings(memory=memory, rate_hz=checked_rate(rate))
        self._include, self._exclude = include, exclude
        self._output_names = output_names
        self._lock = threading.RLock()
        self._depth = 0
        self._recording: InProcess | None = None
        self._outputs: list[Output] = []
        self._profile: Profile | None = None
        self._earlier_error: BaseException | None = None  # the block may stand in an `except`

    @property
    def profile(self) -> Profile:
        """Raises UsageError until the block or the call has ended."""
        if self._profile is None:
            raise UsageError("there is no profile yet; ask for it after the block or the call ends")
        return self._profile

    def save(self, path: Path, *, source: bool = True) -> None:
        """As `Profile.save`."""
        self.profile.save(path, source=source)

    def __enter__(self) -> "Run":
        if not self._is_inherited:
            with self._lock:
                if not self._depth:
                    self._start()
                self._depth += 1
        return self

    @sure_exit
    def __exit__(self, *exception: object) -> None:
        self._leave(shows=False)

    def __call__(self, function: _Function) -> _Function:
        """With no `output`, the tables are printed after each call."""
        if isinstance(function, (staticmethod, classmethod)):
            return cast(_Function, type(function)(self(function.__func__)))
        if inspect.isasyncgenfunction(function) or inspect.isclass(function):
            raise UsageError(f"{function!r} cannot be decorated; use `with scaleprof.profile():`")
        shows = not self._output_names

        def enter() -> Callable[[], None]:
            leave = sure_call(functools.partial(self._leave, shows))
            self.__enter__()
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
        return self._profile._repr_mimebundle_() if self._profile else None

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a child that was forked inside the block, whose parent records it."""
        return self._recording is not None and self._recording.pid != os.getpid()

    def _start(self) -> None:
        from scaleprof._outputs import Output
        from scaleprof._record.extension import load_extension

        self._outputs = [Output(name) for name in self._output_names]
        load_extension()  # says why, where the module below would fail to import
        from scaleprof._record.in_process import InProcess

        recording = InProcess(self._device_words, self._settings, self._include, self._exclude)
        recording.start(self._outputs)
        self._recording, self._profile = recording, None
        self._earlier_error = sys.exc_info()[1]

    def _leave(self, shows: bool) -> None:
        if self._is_inherited:
            return
        with self._lock:
            self._depth -= 1
            if self._depth or self._recording is None:
                return
            recording, self._recording = self._recording, None
            error = sys.exc_info()[1]
            exit_code = None if error is self._earlier_error else _exit_code(error)
            self._earlier_error = None
            try:
                self._profile = public(recording.stop())
            except BaseException:  # Ctrl-C must neither cost the profile nor leave it running
                self._profile = public(recording.stop())
                raise
            finally:
                if self._profile:
                    self._profile.exit_code = exit_code
                    self._deliver(self._profile, shows)

    def _deliver(self, profile: Profile, shows: bool) -> None:
        from scaleprof._delivery import deliver_in_program

        deliver_in_program(profile, self._outputs, tables_to=None)
        if shows and sys.stderr is not None:
            with contextlib.suppress(OSError, ValueError):
                profile.show()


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
