"""The benchmark's workload: small Python calls, 40 frames deep.

Each line of input is a number of calls to make. The answer is the seconds that they took.
"""

import os
import sys
import time


def leaf(number):
    return number * number % 7


def work(calls):
    total = 0
    for number in range(calls):
        total += leaf(number)
    return total


def descend(depth, calls):
    return descend(depth - 1, calls) if depth else work(calls)


if __name__ == "__main__":
    for request in sys.stdin:
        # How full the allocator's current pool is changes the speed by a few percent. Left alone,
        # that follows from what was imported at start-up, and would pass for the profiler's cost.
        ballast = [number + 1000 for number in range(int.from_bytes(os.urandom(2), "big") % 4096)]
        start = time.perf_counter()
        descend(37, int(request))
        print(time.perf_counter() - start, flush=True)
