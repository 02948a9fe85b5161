"""Ties a process's life to that of the thread that started it, however either of them hangs."""

import os

try:
    import ctypes
except ImportError:  # a Python built without libffi; such a process ends at its next write
    _prctl = None
else:
    _prctl = ctypes.CDLL(None).prctl

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def end_with_starting_thread(parent_pid: int) -> None:
    """It imports nothing and takes no lock, so it may run between fork and exec."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if os.getppid() != parent_pid:  # the parent ended before the request took hold
        os._exit(1)
