"""The benchmark's workload: small Python calls, 40 frames deep.

Each line of input is a number of calls to make. The answer is the seconds that they took.
It allocates nothing, so that the state in which start-up leaves the heap cannot sway the result.
PARKED_THREADS is a number of threads that wait beside it.
"""

import os
import threading
from itertools import repeat

from turn_taker import requests


def leaf(number):
    return (number * number + 1) % 13


def work(calls):
    number = 0
    for _ in repeat(None, calls):
        number = leaf(number)
    return number


def descend(depth, calls):
    return descend(depth - 1, calls) if depth else work(calls)


if __name__ == "__main__":
    never = threading.Event()
    for _ in range(int(os.environ.get("PARKED_THREADS", 0))):
        threading.Thread(target=never.wait, daemon=True).start()
    for calls in requests():
        descend(37, calls)
