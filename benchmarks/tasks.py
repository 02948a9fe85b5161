"""Measures what the sampling of 10,000 asyncio tasks costs, and how true its figures are.

The cost is the CPU time of the observer thread and the launcher, less that in the same program
with no tasks. The slowdown is measured as in turns.py. It is also given for plain Python with an
idle second thread, which makes the C library's locks and the kernel's descriptor look-ups atomic.
Exits 1 on a miss. Run it on an otherwise idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import turns

TARGET_CPU_PCT = 1.0
TARGET_SLOWDOWN = 1.02
TARGET_ERROR = 0.10
TASKS = 10_000
WORKLOAD = [str(Path(__file__).resolve().with_name("tasks_workload.py")), str(TASKS)]

PROGRAM = """
import asyncio, collections, json, os, random, sys, time

count, kind, seconds = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
truth = collections.Counter()
now = time.perf_counter

def profiler_cpu_s():
    observer_s = time.process_time() - time.thread_time()
    return observer_s + time.clock_gettime(~os.getppid() << 3 | 2)

async def first(delay):
    start = now()
    await asyncio.sleep(delay)  # first
    truth["first"] += now() - start

async def second(delay):
    start = now()
    await asyncio.sleep(delay)  # second
    truth["second"] += now() - start

async def worker():
    while now() < end:
        await first(random.uniform(0.5, 1.5))
        await second(random.uniform(0.25, 0.75))

async def replaced():
    while now() < end:
        await asyncio.gather(*(each(0.05) for each in (first, second) * (count // 2)))

async def rare():
    start = now()
    await asyncio.sleep(seconds)  # rare
    truth["rare"] += now() - start

async def main():
    works = [replaced()] if kind == "churning" else [worker() for _ in range(count)]
    works.insert(len(works) // 2, rare())
    everything = asyncio.gather(*works)
    start = now()
    await everything  # main
    truth["main"] += now() - start

def stand_in():
    while now() < end:
        sum(range(20_000))
        time.sleep(0 if kind == "churning" else 0.002)

start, start_cpu_s = now(), profiler_cpu_s()
end = start + seconds
asyncio.run(main()) if count else stand_in()
print(json.dumps([100 * (profiler_cpu_s() - start_cpu_s) / (now() - start), truth]))
"""


def measure(count: int, kind: str, seconds: float) -> tuple[float, dict[str, float]]:
    """The profiler's share of a core in percent, and each await's relative error."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(PROGRAM)
        options = ["--quiet", "--device", "none", "-o", "out.json"]
        command = [sys.executable, "-m", "scaleprof", *options, "job.py"]
        output = subprocess.check_output([*command, str(count), kind, str(seconds)], cwd=folder)
        lines = json.loads(Path(folder, "out.json").read_text())["lines"]
    cpu_pct, truth = json.loads(output)
    found = {(line["source"] or "").rpartition("# ")[2]: line["await_s"] for line in lines}
    return cpu_pct, {name: (found.get(name) or 0) / true_s - 1 for name, true_s in truth.items()}


def is_within_targets(kind: str, seconds: float, rounds: int) -> bool:
    added_pcts, errors = [], []
    for _ in range(rounds):
        cpu_pct, error = measure(TASKS, kind, seconds)
        added_pcts.append(cpu_pct - measure(0, kind, seconds)[0])
        errors.append(error)
    added_pct = statistics.median(added_pcts)
    worst = {name: max((error[name] for error in errors), key=abs) for name in errors[0]}
    print(f"{TASKS} {kind} tasks: {added_pct:+.2f}% of a core (target: under {TARGET_CPU_PCT:g}%)")
    listed = ", ".join(f"{name} {error:+.1%}" for name, error in sorted(worst.items()))
    print(f"  worst error of await_s: {listed} (target: within {TARGET_ERROR:.0%})")
    return added_pct < TARGET_CPU_PCT and max(map(abs, worst.values())) <= TARGET_ERROR


def slowdown(command: list[str], folder: str) -> float:
    with (
        turns.job([*turns.PLAIN, *WORKLOAD], folder) as plain_turn,
        turns.job(command, folder) as measured_turn,
    ):
        return turns.warm_slowdown(plain_turn, measured_turn, rounds=4)


def slowdown_is_within_target(pairs: int) -> bool:
    commands = [*turns.PROFILED, *WORKLOAD], [*turns.PLAIN, *WORKLOAD, "idle thread"]
    with tempfile.TemporaryDirectory() as folder:
        rows = [[slowdown(command, folder) for command in commands] for _ in range(pairs)]
    profiled, threaded = map(list, zip(*rows, strict=True))
    figure, target = turns.median_with_interval(profiled), TARGET_SLOWDOWN
    print(f"slowdown with {TASKS} tasks, over {pairs} pairs: {figure} (target: {target})")
    print(f"  of an idle thread, with no profiler: {turns.median_with_interval(threaded)}")
    return statistics.median(profiled) <= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="of each run (default: 8)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind (default: 3)")
    parser.add_argument("--pairs", type=int, default=60, help="for the slowdown (default: 60)")
    options = parser.parse_args()
    kinds = "lasting", "churning"
    results = [is_within_targets(kind, options.seconds, options.rounds) for kind in kinds]
    results.append(slowdown_is_within_target(options.pairs))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
