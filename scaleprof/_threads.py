"""Threads that stay out of the way of signals."""

import _signal  # type: ignore[import-not-found]  # `signal` spends a millisecond on naming them
import functools
import threading
from collections.abc import Callable

from scaleprof import _supervision


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """Starts a daemon thread with all signals blocked, so that it never takes one.

    In a launcher it does take those of its own crashes, which the supervisor outlives.
    """
    if _supervision.supervisor is not None:
        if _supervision.supervisor.lacks_memory():  # start() would wait for ever if it died at once
            raise RuntimeError("there is no memory for a thread")
        target = functools.partial(_supervision.supervisor.call_guarded, target)
    thread = threading.Thread(target=target, name=name, daemon=True)
    if not hasattr(_signal, "pthread_sigmask"):
        thread.start()
        return thread
    # A thread inherits the mask. Blocking from inside it would leave a moment open.
    previous = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        thread.start()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)
    return thread
