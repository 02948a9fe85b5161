"""Ends a block even if Ctrl-C comes just then.

A signal that arrives during the block's last operation, such as `c = a @ b`, is raised on entry to
the next Python function, before any `try` of that function can catch it. So the way out leads
through C alone, into a generator that is waiting inside its `try` already.
"""

import io
from collections.abc import Callable, Generator
from functools import partial
from itertools import chain
from typing import Any

Leave = Callable[[], None]  # it can be called again, and then does only what is left to do


class _Closer(io.IOBase):
    """Its `__exit__`, which is written in C, drops its arguments and calls `close`."""

    closed = True  # or its destructor would call that too


def sure_call(leave: Leave) -> Callable[..., None]:
    """A function that calls `leave`, even with a signal pending. It ignores arguments."""
    waiting = _when_resumed(leave)
    next(waiting)
    closer = _Closer()
    # Where the block is in a generator that is garbage, ours may have been closed before it.
    vars(closer)["close"] = partial(next, chain(waiting, iter(leave, None)), None)
    return closer.__exit__


class SureExit:
    """An `__exit__` that ignores the exception. A `with` looks it up before the block."""

    def __init__(self, way_out: Callable[[Any], Leave]) -> None:
        self._way_out = way_out

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., None]:
        if instance is None:
            return lambda instance, *exception: self.__get__(instance)()
        return sure_call(self._way_out(instance))


def _when_resumed(leave: Leave) -> Generator[None, None, None]:
    is_resumed = True
    try:
        yield
    except GeneratorExit:
        is_resumed = False
    finally:
        if is_resumed:
            try:
                leave()
            except BaseException:  # Ctrl-C must neither cost the profile nor leave it running
                leave()
                raise
