"""Compares a profiled job with a plain one, on a machine whose speed drifts.

A shared machine's speed drifts by more than the cost to be measured. So the two jobs take turns
of 0.01 to 0.1 s, and the one that waits is stopped whole, profiler included.
Each process also has a speed of its own, from where its memory lies, so it takes many pairs.
A job takes its turns through turn_taker.py.
"""

import os
import random
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

CALLS_PER_TURN = 1_000_000
# Continuing a job gives the launcher a signal to handle, and wakes all its threads on one core.
SETTLING_S, SETTLING_PER_THREAD_S = 0.004, 0.00005
LONGEST_TURN_S = 10
LONGEST_START_S = 40
PLAIN = [sys.executable]
PROFILED = [sys.executable, "-m", "scaleprof"]

_WARM_UP_ROUNDS = 6  # for the launcher's imports, a first census and a trial of the fine timer
_SECONDS = re.compile(rb"\d+\.\d+(e-\d+)?\n")


class NoAnswerError(Exception):
    pass


def _read_seconds(stream: IO[bytes], longest_s: float) -> float:
    while select.select([stream], [], [], longest_s)[0]:
        line = stream.readline()
        if not line:
            raise NoAnswerError("the job ended without an answer")
        if _SECONDS.fullmatch(line):  # profilers talk too
            return float(line)
    raise NoAnswerError(f"one turn took over {longest_s} s")


@contextmanager
def job(
    command: list[str],
    folder: str,
    environment: Mapping[str, str] | None = None,
    first_request: int = CALLS_PER_TURN,
    may_stop: bool = True,
    threads: int = 1,
) -> Iterator[Callable[..., float]]:
    """Yields a function that lets the job take one turn, and returns its seconds."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as process:

        def take_turn(request: int = CALLS_PER_TURN, longest_s: float = LONGEST_TURN_S) -> float:
            if may_stop:
                os.killpg(process.pid, signal.SIGCONT)
                time.sleep(SETTLING_S + threads * SETTLING_PER_THREAD_S)
            process.stdin.write(b"%d\n" % request)
            seconds = _read_seconds(process.stdout, longest_s)
            if may_stop:
                os.killpg(process.pid, signal.SIGSTOP)
            return seconds

        try:
            take_turn(first_request, LONGEST_START_S)  # gets start-up out of the way
            yield take_turn
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # its report would only take time


def slowdown_in_turns(
    plain_turn: Callable[[], float], profiled_turn: Callable[[], float], rounds: int
) -> float:
    plain_s = profiled_s = 0.0
    for _ in range(rounds):  # in the order ABBA, which cancels a steady drift
        plain_s += plain_turn()
        profiled_s += profiled_turn() + profiled_turn()
        plain_s += plain_turn()
    return profiled_s / plain_s


def warm_slowdown(
    plain_turn: Callable[[], float], profiled_turn: Callable[[], float], rounds: int
) -> float:
    slowdown_in_turns(plain_turn, profiled_turn, _WARM_UP_ROUNDS)
    return slowdown_in_turns(plain_turn, profiled_turn, rounds)


def median_with_interval(values: list[float]) -> str:
    """The interval is that of 95%, by the bootstrap."""
    rng = random.Random(0)
    medians = [statistics.median(rng.choices(values, k=len(values))) for _ in range(2000)]
    cuts = statistics.quantiles(medians, n=40)
    return f"{statistics.median(values):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"
