"""Lets go of the descriptors that the launcher was given for the program.

Whoever holds the other end of a pipe, or waits for a lock, must see the program close it.
"""

import contextlib
import os


def inherited_descriptors() -> list[int]:
    """Those beyond the standard three. What Python opens itself is never inheritable."""
    found = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # that of the listing
                if descriptor > 2 and os.get_inheritable(descriptor):
                    found.append(descriptor)
    return found


def let_go(descriptors: list[int]) -> None:
    """The numbers stay in use. A terminal is kept, since the tables take its size."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):  # it was closed from the start
                if os.get_inheritable(descriptor) and not os.isatty(descriptor):
                    os.dup2(nothing.fileno(), descriptor)
