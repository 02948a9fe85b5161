"""The program that cost.py profiles. It prints what it has measured as JSON."""

import argparse
import json
import os
import sys
import threading
import time
from pathlib import Path

from call_heavy import work

# Shorter gaps are the loop's own, and longer ones another process's turn on the core.
SHORTEST_GAP_NS, LONGEST_GAP_NS = 3_000, 500_000


def process_cpu_s(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid() makes it


def keep_busy(seconds: float, gpus: int) -> None:
    until_s = time.monotonic() + seconds
    while time.monotonic() < until_s:
        set_gpus(gpus, utilization=0)
        work(1_000_000)  # loading
        set_gpus(gpus, utilization=95)
        work(2_000_000)  # a step on the devices


def set_gpus(count: int, **settings: float) -> None:
    if count:
        from standin_nvml import set_gpu

        for gpu in range(count):
            set_gpu(gpu, **settings)


def cpu(options: argparse.Namespace) -> dict[str, float]:
    """Parked threads use none, so all but this thread's is the profiler's."""

    def clocks() -> tuple[float, float, float]:
        others_s = time.process_time() - time.thread_time()
        return time.monotonic(), process_cpu_s(os.getppid()), others_s

    keep_busy(options.settling, options.gpus)
    before = clocks()
    keep_busy(options.seconds, options.gpus)
    wall_s, launcher_s, observer_s = (b - a for a, b in zip(before, clocks(), strict=True))
    return {
        "launcher_pct": 100 * launcher_s / wall_s,
        "observer_pct": 100 * observer_s / wall_s,
        "resident_bytes": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGE_SIZE"),
    }


def handler(options: argparse.Namespace) -> dict[str, float]:
    from scaleprof._record.extension import load_extension

    keep_busy(0.6, 0)
    before = load_extension().handler_totals()
    keep_busy(options.seconds, 0)
    samples, ns = (b - a for a, b in zip(before, load_extension().handler_totals(), strict=True))
    return {"handler_us": ns / samples / 1e3}


def interruptions(options: argparse.Namespace) -> dict[str, float]:
    now = time.monotonic_ns
    keep_busy(0.6, 0)
    lost_ns = away_ns = 0
    began = last = now()
    while (moment := now()) - began < options.seconds * 1e9:
        if (gap_ns := moment - last) > LONGEST_GAP_NS:
            away_ns += gap_ns
        elif gap_ns > SHORTEST_GAP_NS:
            lost_ns += gap_ns
        last = moment
    return {"lost_share": lost_ns / (last - began - away_ns)}


def descend(depth: int, options: argparse.Namespace) -> dict[str, float]:
    if depth:
        return descend(depth - 1, options)
    return {"cpu": cpu, "handler": handler, "interruptions": interruptions}[options.what](options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--settling", type=float, default=1)
    for name, default in (("--depth", 40), ("--parked", 0), ("--gpus", 0)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    sys.setrecursionlimit(given.depth + 100)
    never = threading.Event()
    for _ in range(given.parked):
        threading.Thread(target=never.wait, daemon=True).start()
    set_gpus(given.gpus, held_by=os.getpid())
    print(json.dumps(descend(given.depth - 6, given)))
