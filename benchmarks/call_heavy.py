"""The benchmark's workload: small Python calls, 40 frames deep. Prints the seconds they took."""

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
    start = time.perf_counter()
    descend(37, int(sys.argv[1]))
    print(time.perf_counter() - start)
