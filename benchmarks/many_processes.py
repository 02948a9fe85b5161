"""Checks that jobs of many processes are accounted for, and that long runs cost no more.

Each worker notes its own CPU time, which the profile is compared with. The launcher's memory is
its peak resident size, and the spools' size is what they hold in memory on average.

Then it runs jobs that keep bringing new children, scripts or texts, at two lengths. There, memory
and CPU time are those of all the profiler's own processes together.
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

import many_processes_workload as endless

LEAST_CPU_IN_PROCESSES = 0.98
LEAST_CPU_ON_LINES = 0.95
MOST_GROWTH = 1.2
LONGER = 10
LOOK_PERIOD_S = 0.02
MOST_MEMORY_BYTES = 300e6
EXIT_NOISE_S = 0.05  # by which two runs of one length differ
MOST_CPU_ERROR = 0.03
KINDS = (*endless.STEPS, *endless.CHAINS)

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


def check_workers(seconds: float) -> list[bool]:
    rounds = round(seconds / 0.05)
    return [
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


def own_pids(pid: int, program_pid: int) -> Iterator[int]:
    """The launcher and its helpers."""
    if pid != program_pid:
        yield pid
        with contextlib.suppress(OSError):  # it has ended
            for task in os.listdir(f"/proc/{pid}/task"):
                for child in Path(f"/proc/{pid}/task/{task}/children").read_text().split():
                    yield from own_pids(int(child), program_pid)


def run_endless(kind: str, count: int) -> tuple[dict[str, float], dict[str, Any], float]:
    """The costs, the profile, and the job's CPU time by the kernel."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "scaleprof", "--quiet", endless.__file__, kind, str(count)]
        memory_bytes = 0
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as launcher:
            assert launcher.stdout
            program_pid = int(launcher.stdout.readline())
            while not (ending := os.wait4(launcher.pid, os.WNOHANG))[0]:
                pids = own_pids(launcher.pid, program_pid)
                memory_bytes = max(memory_bytes, sum(status_bytes(pid, "VmHWM") for pid in pids))
                time.sleep(LOOK_PERIOD_S)
            ended_s, usage = time.monotonic(), ending[2]
            job = json.loads(launcher.stdout.read())
        saved = Path(folder, "scaleprof.json")
        costs = {
            "memory, MB": memory_bytes / 1e6,
            "profile, kB": saved.stat().st_size / 1e3,
            "time to exit, s": ended_s - job["ended_s"],
            "CPU for each, ms": 1e3 * (usage.ru_utime + usage.ru_stime - job["cpu_s"]) / count,
        }
        return costs, json.loads(saved.read_text()), job["cpu_s"]


def check_endless(kind: str, count: int) -> Iterator[bool]:
    print(f"{kind.capitalize()}, {count} against {count * LONGER}")
    before, *_ = run_endless(kind, count)
    after, profile, cpu_s = run_endless(kind, count * LONGER)
    for what, cost in before.items():
        noise = EXIT_NOISE_S if what.startswith("time") else 0.0
        text = f"{what}: {cost:,.2f} to {after[what]:,.2f}, {after[what] / cost:.2f}x"
        target = f"{MOST_GROWTH}, plus {noise} s" if noise else MOST_GROWTH
        yield verdict(after[what] <= MOST_GROWTH * cost + noise, f"{text} (target {target})")
    is_small = after["memory, MB"] * 1e6 < MOST_MEMORY_BYTES
    yield verdict(is_small, f"memory under {MOST_MEMORY_BYTES / 1e6:.0f} MB")
    hot = [line for line in profile["lines"] if "# hot" in (line["source"] or "")]
    hot_s = sum(line["python_s"] + line["native_s"] + line["system_s"] for line in hot)
    for what, seconds, true_s in (
        ("the job's CPU time", profile["cpu_s"], cpu_s),
        ("the hot line, with its text", hot_s, endless.HOT_S),
    ):
        text = f"{what}: {seconds:.2f} s of {true_s:.2f} s (target {MOST_CPU_ERROR:.0%})"
        yield verdict(abs(seconds - true_s) <= MOST_CPU_ERROR * true_s, text)
    processes = profile["processes"]
    print(f"  {sum(each['count'] for each in processes)} processes in {len(processes)} entries")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=6.0, help="length of the shorter runs (default: 6)"
    )
    parser.add_argument(
        "--count", type=int, default=200, help="children or texts in a shorter run (default: 200)"
    )
    parser.add_argument(
        "--only", nargs="+", choices=KINDS, metavar="KIND", help=f"of: {', '.join(KINDS)}"
    )
    options = parser.parse_args()
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    verdicts = [] if options.only else check_workers(options.seconds)
    for kind in options.only or KINDS:
        verdicts += check_endless(kind, options.count)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
