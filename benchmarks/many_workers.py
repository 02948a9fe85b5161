"""Whether many workers are all accounted for, and what ten times as many add to the profile."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
import multiprocessing, os, resource, sys, time

def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass

way, count = sys.argv[1], int(sys.argv[2])
context = multiprocessing.get_context("fork")
if way == "pool":
    with context.Pool(2, maxtasksperchild=1) as pool:
        pool.map(work, [0.004] * count, 1)
else:
    width, seconds = (count, 0.05) if way == "at once" else (2, 0.004)
    for _ in range(count // width):
        workers = [context.Process(target=work, args=[seconds]) for _ in range(width)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
with open(f"/proc/{os.getppid()}/status") as status:
    launcher_kib = next(row.split()[1] for row in status if row.startswith("VmHWM"))
children = resource.getrusage(resource.RUSAGE_CHILDREN)
print(children.ru_utime + children.ru_stime, launcher_kib)
"""
CASES = [("at once", 64), ("in pairs", 200), ("in pairs", 2000), ("pool", 200), ("pool", 2000)]


def measure(folder: Path, way: str, count: int) -> str:
    saved = folder / "profile.json"
    command = [sys.executable, "-m", "scaleprof", "-q", "--device", "none", "-o", str(saved)]
    printed = subprocess.check_output([*command, "job.py", way, str(count)], cwd=folder, text=True)
    kernel_s, launcher_kib = map(float, printed.split())
    workers = json.loads(saved.read_text())["processes"][1:]
    cells = [
        f"{count:,} {way}",
        f"{sum(worker['count'] for worker in workers):,}",
        len(workers),
        f"{sum(worker['cpu_s'] or 0 for worker in workers) / kernel_s:.0%}",
        f"{saved.stat().st_size / 1000:.0f} kB",
        f"{launcher_kib / 1024:.1f} MiB",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print("| Workers | Counted | Entries | Their CPU time listed | Profile | Launcher's memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        Path(name, "job.py").write_text(JOB)
        for way, count in CASES:
            print(measure(Path(name), way, count), flush=True)


if __name__ == "__main__":
    main()
