"""Checks that a run ten times longer costs the launcher no more, on jobs that keep changing.

The memory is the launcher's peak resident size. The exit is the CPU time that it uses after the
program has ended, which unlike wall time holds on a busy machine.
Exits 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MOST_GROWTH = 1.2
MOST_MEMORY_MB = 300
LONGER = 10
LOOK_PERIOD_S = 0.01
# The program's end is seen up to a look late, and the launcher may be in a round of its own then.
EXIT_ERROR_S = 0.03

WORKLOADS = Path(__file__).resolve().with_name("growth_workloads.py")
JOBS = {
    "search": ["search"],
    "search_at_2000_hz": ["search", "--rate", "2000"],
    "shallow_search": ["shallow_search"],
    "deep_search": ["deep_search", "--rate", "2000"],
    "backtracking": ["backtracking"],
    "many_searches": ["many_searches"],
    "waiting_search": ["waiting_search"],
    "allocating_search": ["allocating_search", "--memory"],
    "no_recursion": ["no_recursion"],
    "through_a_library": ["through_a_library"],
    "generated_code": ["generated_code"],
    "thread_names": ["thread_names"],
    "new_coroutines": ["new_coroutines"],
}
# It tells when the program has ended, without relying on how the launcher's processes are laid out.
DRIVER = """\
import runpy, sys
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
open("ended", "w").close()
"""


class Figures(NamedTuple):
    memory_mb: float
    json_kb: float
    page_kb: float
    exit_s: float
    cpu_s: float


def cpu_s_of(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid gives


def peak_mb_of(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return max((int(line.split()[1]) * 1024e-6 for line in lines if "VmHWM" in line), default=0)


def measure(job: str, seconds: float) -> Figures:
    workload, *options = JOBS[job]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "driver.py").write_text(DRIVER)
        (folder / "job.py").write_text(WORKLOADS.read_text())
        command = [sys.executable, "-m", "scaleprof", "-q", *options, "driver.py", "job.py"]
        launcher = subprocess.Popen([*command, workload, str(seconds)], cwd=folder)
        peak_mb = before_exit_s = 0.0
        while not os.waitid(os.P_PID, launcher.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            peak_mb = max(peak_mb, peak_mb_of(launcher.pid))
            if not (folder / "ended").exists():
                before_exit_s = cpu_s_of(launcher.pid)
            time.sleep(LOOK_PERIOD_S)
        cpu_s = cpu_s_of(launcher.pid)
        if launcher.wait():
            sys.exit(f"{job} failed")
        sizes = ((folder / f"scaleprof.{ending}").stat().st_size for ending in ("json", "html"))
        json_kb, page_kb = (size / 1e3 for size in sizes)
    return Figures(peak_mb, json_kb, page_kb, cpu_s - before_exit_s, cpu_s)


def misses(short: Figures, long: Figures) -> list[str]:
    checks = {
        "memory": long.memory_mb <= min(MOST_GROWTH * short.memory_mb, MOST_MEMORY_MB),
        "JSON": long.json_kb <= MOST_GROWTH * short.json_kb,
        "page": long.page_kb <= MOST_GROWTH * short.page_kb,
        "exit": long.exit_s <= MOST_GROWTH * short.exit_s + EXIT_ERROR_S,
    }
    return [name for name, holds in checks.items() if not holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=6, help="of the short run (default: 6)")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    headings = "memory MB", "JSON kB", "page kB", "exit s", "launcher's CPU s"
    print(f"{options.seconds:g} s against {LONGER * options.seconds:g} s")
    print(f"{'':18}", *(f"{heading:>16}" for heading in headings))
    status = 0
    for job in options.jobs or JOBS:
        short, long = measure(job, options.seconds), measure(job, LONGER * options.seconds)
        cells = (f"{f'{a:.3g}, {b:.3g}':>16}" for a, b in zip(short, long, strict=True))
        missed = misses(short, long)
        print(f"{job:18}", *cells, f"MISSED: {', '.join(missed)}" if missed else "", flush=True)
        status |= bool(missed)
    return status


if __name__ == "__main__":
    sys.exit(main())
