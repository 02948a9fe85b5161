"""Ends a block even if Ctrl-C comes just then.

A signal that arrives during the block's last operation, such as `c = a @ b`, is raised on entry to
the next Python function, before any `try` of that function can catch it. So the way out leads
through C alone, into a generator that is waiting inside its `try` already.
"""

import io
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., None])


class _Closer(io.IOBase):
    """Its `__exit__`, which is written in C, drops its arguments and calls `close`."""

    closed = True  # or its destructor would call that too


def sure_call(leave: Callable[[], None]) -> Callable[..., None]:
    """A function that calls `leave` once, even with a signal pending. It ignores arguments."""
    waiting = _when_resumed(leave)
    next(waiting)
    closer = _Closer()
    vars(closer)["close"] = partial(next, waiting, None)
    return closer.__exit__


def sure_exit(method: _Method) -> _Method:
    """For an `__exit__` that ignores the exception. A `with` looks it up before the block."""
    return cast(_Method, _SureExit(method))


class _SureExit:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._method if instance is None else sure_call(partial(self._method, instance))


def _when_resumed(leave: Callable[[], None]) -> Generator[None, None, None]:
    is_resumed = True
    try:
        yield
    except GeneratorExit:
        is_resumed = False
    finally:
        if is_resumed:
            leave()
