"""Measures how much `scaleprof --memory` slows a program, beside plain Python.

The two take turns, as in turns.py. Exits 1 if a workload's slowdown is above the target.
Run it on an otherwise idle machine.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path

from memory_workloads import WORKLOADS
from turns import PLAIN, PROFILED, job, median_with_interval, warm_slowdown

TARGET_SLOWDOWN = 1.05
SCRIPT = str(Path(__file__).resolve().with_name("memory_workloads.py"))
NEEDS = {"arrays": "numpy", "training": "torch"}


def slowdown(measured: list[str], arguments: list[str], turns: int, folder: str) -> float:
    with (
        job([*PLAIN, SCRIPT, *arguments], folder) as plain_turn,
        job([*measured, SCRIPT, *arguments], folder) as measured_turn,
    ):
        return warm_slowdown(plain_turn, measured_turn, turns // 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--pairs", type=int, default=20, help="pairs of jobs (default: 20)")
    parser.add_argument("--turns", type=int, default=8, help="turns for each job (default: 8)")
    parser.add_argument("--control", action="store_true", help="leave --memory out")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    options = parser.parse_args()
    measured = PROFILED if options.control else [*PROFILED, "--memory"]
    clock = "thread_time" if options.cpu_time else "perf_counter"

    print(f"Python {sys.version.split()[0]}, {options.pairs} pairs; medians with 95% intervals")
    is_met = True
    for name in options.names or WORKLOADS:
        if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
            print(f"{name}: skipped, since {NEEDS[name]} is not installed")
            continue
        with tempfile.TemporaryDirectory() as folder:
            slowdowns = [
                slowdown(measured, [name, clock], options.turns, folder)
                for _ in range(options.pairs)
            ]
        print(f"{name}: slowdown {median_with_interval(slowdowns)}", flush=True)
        is_met &= statistics.median(slowdowns) <= TARGET_SLOWDOWN
    print(f"target of {TARGET_SLOWDOWN}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
