"""Checks that jobs of many processes are accounted for, and that long runs cost no more.

Each worker notes its own CPU time, which the profile is compared with. The launcher's memory is
its peak resident size, and the spools' size is what they hold in memory on average.
Exits 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEAST_CPU_IN_PROCESSES = 0.98
LEAST_CPU_ON_LINES = 0.95
MOST_GROWTH = 1.2
LONGER = 10
LOOK_PERIOD_S = 0.02

WORKLOAD = """\
import multiprocessing, sys, time

def work(seconds):
    began = time.thread_time()
    while time.thread_time() < began + seconds: sum(range(2000))
    with spent.get_lock():
        spent[0] += time.process_time()
        spent[1] += time.thread_time() - began

if __name__ == "__main__":
    rounds, workers, seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    context = multiprocessing.get_context("fork")
    spent = context.Array("d", 2)
    if sys.argv[4] == "pool":
        with context.Pool(workers, maxtasksperchild=1) as pool:
            pool.map(work, [seconds] * rounds * workers, 1)
    else:
        for _ in range(rounds):
            started = [context.Process(target=work, args=[seconds]) for _ in range(workers)]
            for worker in started: worker.start()
            for worker in started: worker.join()
    print(*spent)
"""


@dataclass(frozen=True)
class Job:
    rounds: int
    workers: int  # at once
    cpu_s: float  # of each
    way: str = "processes"  # or "pool", which replaces a worker after each task


@dataclass(frozen=True)
class Outcome:
    profile: dict[str, Any]
    workers_cpu_s: float  # with their start-up, and the sampler's own thread
    work_cpu_s: float
    sizes: dict[str, float]


def spool_bytes(launcher_pid: int) -> int:
    """The launcher maps every spool and reads each page that is written."""
    return status_bytes(launcher_pid, "RssShmem")


def status_bytes(pid: int, field: str) -> int:
    with contextlib.suppress(OSError, IndexError):  # it has ended
        text = Path(f"/proc/{pid}/status").read_text()
        return int(text.split(f"\n{field}:")[1].split()[0]) * 1024
    return 0


def run(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(WORKLOAD)
        arguments = map(str, (job.rounds, job.workers, job.cpu_s, job.way))
        command = [sys.executable, "-m", "scaleprof", "--quiet", "job.py", *arguments]
        memory_bytes, spools = 0, []
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as launcher:
            while launcher.poll() is None:
                memory_bytes = max(memory_bytes, status_bytes(launcher.pid, "VmHWM"))
                spools.append(spool_bytes(launcher.pid))
                time.sleep(LOOK_PERIOD_S)
            workers_cpu_s, work_cpu_s = map(float, launcher.communicate()[0].split())
        saved = Path(folder, "scaleprof.json")
        sizes = {
            "launcher memory": memory_bytes,
            "spools": statistics.mean(filter(None, spools)),
            "profile": saved.stat().st_size,
        }
        return Outcome(json.loads(saved.read_text()), workers_cpu_s, work_cpu_s, sizes)


def verdict(is_met: bool, text: str) -> bool:
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def check_accounts(job: Job) -> Iterator[bool]:
    total = job.rounds * job.workers
    print(f"{total} workers of {job.cpu_s} s, {job.workers} at once")
    outcome = run(job)
    profile, workers = outcome.profile, outcome.profile["processes"][1:]
    listed = sum(worker.get("count", 1) for worker in workers if worker["profiled"])
    yield verdict(listed == total, f"{listed} listed as profiled, in {len(workers)} entries")
    in_processes_s = sum(worker["cpu_s"] or 0.0 for worker in workers)
    on_lines_s = sum(
        line["python_s"] + line["native_s"] + line["system_s"]
        for line in profile["lines"]
        if line["function"] == "work"
    )
    for what, seconds, true_s, least in (
        (
            "CPU time in their entries",
            in_processes_s,
            outcome.workers_cpu_s,
            LEAST_CPU_IN_PROCESSES,
        ),
        ("work on its lines", on_lines_s, outcome.work_cpu_s, LEAST_CPU_ON_LINES),
    ):
        text = f"{seconds / true_s:.1%} of {true_s:.1f} s of {what} (target {least:.0%})"
        yield verdict(seconds >= least * true_s, text)


def check_growth(name: str, short: Job, long: Job) -> Iterator[bool]:
    before, after = run(short), run(long)
    print(f"{name}, {before.profile['elapsed_s']:.0f} s against {after.profile['elapsed_s']:.0f} s")
    for what, size in before.sizes.items():
        growth = after.sizes[what] / size
        text = f"{what} {size / 1e3:,.0f} kB to {after.sizes[what] / 1e3:,.0f} kB, {growth:.2f}x"
        yield verdict(growth <= MOST_GROWTH, f"{text} (target {MOST_GROWTH})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=6.0, help="length of the shorter runs (default: 6)"
    )
    seconds = parser.parse_args().seconds
    rounds = round(seconds / 0.05)
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    verdicts = [
        *check_accounts(Job(1, 64, 0.25)),
        *check_accounts(Job(250, 8, 0.01)),
        *check_growth("Lasting workers", Job(1, 2, seconds), Job(1, 2, seconds * LONGER)),
        *check_growth(
            "Workers that come and go", Job(rounds, 2, 0.05), Job(rounds * LONGER, 2, 0.05)
        ),
        *check_growth(
            "A pool that replaces its workers",
            Job(rounds, 2, 0.05, "pool"),
            Job(rounds * LONGER, 2, 0.05, "pool"),
        ),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
