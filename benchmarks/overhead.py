"""Measures how much scaleprof slows a program, beside plain Python in alternating runs.

Exits 1 if the slowdown is above the target. Run it on an otherwise idle machine.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_SLOWDOWN = 1.02
WORKLOAD = str(Path(__file__).resolve().with_name("call_heavy.py"))
PLAIN = [sys.executable]
PROFILED = [sys.executable, "-m", "scaleprof"]


def time_run(python: list[str], calls: int, folder: str) -> tuple[float, float]:
    """Returns the seconds that the work took by its own clock, and those around it."""
    start = time.perf_counter()
    done = subprocess.run(
        [*python, WORKLOAD, str(calls)], cwd=folder, check=True, capture_output=True
    )
    work_s = float(done.stdout)
    return work_s, time.perf_counter() - start - work_s


def median_with_interval(values: list[float]) -> tuple[float, float, float]:
    """The median and its 95% bootstrap interval."""
    rng = random.Random(0)
    medians = [statistics.median(rng.choices(values, k=len(values))) for _ in range(2000)]
    cuts = statistics.quantiles(medians, n=40)
    return statistics.median(values), cuts[0], cuts[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60, help="pairs of runs (default: 60)")
    parser.add_argument("--calls", type=int, default=12_000_000, help="calls in each run")
    options = parser.parse_args()

    slowdowns, added_s = [], []
    with tempfile.TemporaryDirectory() as folder:
        time_run(PROFILED, 1, folder)  # fills the bytecode caches
        for pair in range(options.pairs):
            order = [PLAIN, PROFILED] if pair % 2 else [PROFILED, PLAIN]
            times = {
                python is PROFILED: time_run(python, options.calls, folder) for python in order
            }
            slowdowns.append(times[True][0] / times[False][0])
            added_s.append(times[True][1] - times[False][1])

    slowdown, low, high = median_with_interval(slowdowns)
    print(f"Python {sys.version.split()[0]}, {options.pairs} pairs; medians with 95% intervals")
    print(f"slowdown of the work: {slowdown:.3f}x ({low:.3f} to {high:.3f})")
    print(
        "start-up and reports: {:.2f} s ({:.2f} to {:.2f})".format(*median_with_interval(added_s))
    )
    is_met = slowdown <= TARGET_SLOWDOWN
    print(f"target of {TARGET_SLOWDOWN}x: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
