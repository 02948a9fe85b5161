"""A job's side of turns.py."""

import os
import sys
import time
from collections.abc import Callable, Iterator


def requests(clock: Callable[[], float] = time.perf_counter) -> Iterator[int]:
    """Yields the number on each line of input, and answers with the seconds spent on it."""
    # Cores differ in speed, so all jobs work on the same one. A profiler's own threads stay free.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for line in sys.stdin:
        start = clock()
        yield int(line)
        print(clock() - start, flush=True)
