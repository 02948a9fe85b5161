"""Measures how much scaleprof slows a program, beside plain Python in alternating runs.

A shared machine's speed drifts by more than the cost to be measured. So a plain and a profiled
job take turns of about 0.1 s, and the one that waits is stopped whole, launcher included.
Each process also has a speed of its own, from where its memory lies, so it takes many pairs.
Exits 1 if the slowdown is above the target. Run it on an otherwise idle machine.
"""

import argparse
import compileall
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

TARGET_SLOWDOWN = 1.02
CALLS_PER_TURN = 1_000_000
# Continuing a job wakes all its threads on one core, and gives the launcher a signal to handle.
SETTLING_S = 0.015
WORKLOAD = str(Path(__file__).resolve().with_name("call_heavy.py"))
PLAIN = [sys.executable]
PROFILED = [sys.executable, "-m", "scaleprof"]


@contextmanager
def job(python: list[str], folder: str) -> Iterator[Callable[[], float]]:
    """Yields a function that lets the job take one turn, and returns its seconds."""
    with subprocess.Popen(
        [*python, WORKLOAD],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as process:

        def take_turn() -> float:
            assert process.stdin is not None
            assert process.stdout is not None
            os.killpg(process.pid, signal.SIGCONT)
            time.sleep(SETTLING_S)
            process.stdin.write(b"%d\n" % CALLS_PER_TURN)
            seconds = float(process.stdout.readline())
            os.killpg(process.pid, signal.SIGSTOP)
            return seconds

        try:
            take_turn()  # gets start-up out of the way
            yield take_turn
        finally:
            os.killpg(process.pid, signal.SIGCONT)
            process.communicate()


def measure_slowdown(measured: list[str], turns: int, folder: str) -> float:
    plain_s = measured_s = 0.0
    with job(PLAIN, folder) as plain_turn, job(measured, folder) as measured_turn:
        for _ in range(turns // 2):  # in the order ABBA, which cancels a steady drift
            plain_s += plain_turn()
            measured_s += measured_turn() + measured_turn()
            plain_s += plain_turn()
    return measured_s / plain_s


def time_empty_run(python: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([*python, WORKLOAD], cwd=folder, input=b"", check=True, capture_output=True)
    return time.perf_counter() - start


def median_with_interval(values: list[float]) -> str:
    rng = random.Random(0)
    medians = [statistics.median(rng.choices(values, k=len(values))) for _ in range(2000)]
    cuts = statistics.quantiles(medians, n=40)
    return f"{statistics.median(values):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=250, help="pairs of jobs (default: 250)")
    parser.add_argument("--turns", type=int, default=4, help="turns for each job (default: 4)")
    parser.add_argument("--control", action="store_true", help="compare plain Python with itself")
    options = parser.parse_args()
    # An installed copy has its bytecode, even where Python is told to write none.
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "scaleprof", quiet=1)
    measured = PLAIN if options.control else PROFILED

    with tempfile.TemporaryDirectory() as folder:
        added_s = [
            time_empty_run(measured, folder) - time_empty_run(PLAIN, folder) for _ in range(15)
        ]
        slowdowns = [
            measure_slowdown(measured, options.turns, folder) for _ in range(options.pairs)
        ]

    is_met = statistics.median(slowdowns) <= TARGET_SLOWDOWN
    print(f"Python {sys.version.split()[0]}, {options.pairs} pairs; medians with 95% intervals")
    print(f"slowdown of the work: {median_with_interval(slowdowns)}")
    print(f"seconds added by start-up and reports: {median_with_interval(added_s)}")
    print(f"target of {TARGET_SLOWDOWN}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
