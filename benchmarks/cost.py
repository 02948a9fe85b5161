"""Measures the profiler's own time and memory directly, which a noisy machine allows.

The handler times itself, and a loop that reads the clock finds all that interrupts it. The other
figures are the kernel's counts for the launcher and for our threads. Exits 1 on a miss.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
import standin_nvml  # noqa: E402

from scaleprof._record.checkpoints import FIRST_AFTER_S  # noqa: E402

WORKLOAD = str(Path(__file__).resolve().with_name("cost_workload.py"))
MOST_HANDLER_US = 10.0
MOST_ADDED_MB = 10.0


def run(*arguments: object, profiled: bool = True, gpus: int = 0) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = dict(os.environ)
        if gpus:
            settings = [{"memory_bytes": 1 << 30}] * gpus
            library = standin_nvml.build(folder)
            environment |= standin_nvml.environment(library, Path(folder, "log"), settings)
        python = [sys.executable, *(["-m", "scaleprof", "-q"] if profiled else [])]
        command = [*python, WORKLOAD, *map(str, arguments), f"--gpus={gpus}"]
        figures = json.loads(subprocess.check_output(command, cwd=folder, env=environment))
        if profiled:
            profile = json.loads(Path(folder, "scaleprof.json").read_text())
            figures["rate_hz"] = profile["sample_rate_hz"]
        return figures


def verdict(is_met: bool, text: str) -> bool:
    print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def interruptions(depth: int) -> tuple[float, float]:
    """Microseconds added for each sample, and the percentage of the thread's time that is."""
    costs = []
    for _ in range(5):
        plain = run("interruptions", f"--depth={depth}", "--seconds=1", profiled=False)
        profiled = run("interruptions", f"--depth={depth}", "--seconds=1")
        added = profiled["lost_share"] - plain["lost_share"]
        costs.append((1e6 * added / profiled["rate_hz"], 100 * added))
    return statistics.median_low(costs)


def handler_us() -> float:
    """Over long enough for the trials of the fine timer to have their usual share."""
    return statistics.median(run("handler", "--seconds=10")["handler_us"] for _ in range(3))


def share_of_a_core(name: str, most_pct: float, *arguments: object, gpus: int = 0) -> bool:
    figures = run("cpu", *arguments, gpus=gpus)
    launcher, observer = figures["launcher_pct"], figures["observer_pct"]
    return verdict(
        launcher + observer < most_pct,
        f"{name}: launcher {launcher:.2f}% + observer {observer:.2f}% = "
        f"{launcher + observer:.2f}% of a core (target {most_pct:g}%)",
    )


def check_handler(_: float) -> Iterator[bool]:
    own_us = handler_us()
    yield verdict(own_us < MOST_HANDLER_US, f"handler at 40 frames: {own_us:.1f} us")
    sample_us, shallow_pct = interruptions(40)
    print(f"  with the kernel's work for timers and signals: {sample_us:.1f} us a sample")
    _, deep_pct = interruptions(5000)
    text = f"the thread loses {shallow_pct:.2f}% at 40 frames and {deep_pct:.2f}% at 5,000"
    yield verdict(deep_pct < shallow_pct * 5000 / 40, text)


def check_cpu(seconds: float) -> Iterator[bool]:
    time = f"--seconds={seconds}", f"--settling={FIRST_AFTER_S + 1}"
    yield share_of_a_core("one busy thread", 1, *time)
    yield share_of_a_core("and 200 parked threads", 3, *time, "--parked=200")
    yield share_of_a_core("and 8 devices in use", 3, *time, gpus=8)
    longer = f"--seconds={4 * seconds}"  # the search for the driver's window ends early on
    yield share_of_a_core("  for four times as long", 3, *time, longer, gpus=8)
    yield share_of_a_core("and 2,000 parked threads", 30, *time, "--parked=2000")


def check_memory(_: float) -> Iterator[bool]:
    for name, option in (("one thread", "--parked=0"), ("2,000 threads", "--parked=2000")):
        plain, profiled = (
            run("cpu", option, "--seconds=2", profiled=each) for each in (False, True)
        )
        added_mb = (profiled["resident_bytes"] - plain["resident_bytes"]) / 1e6
        yield verdict(added_mb < MOST_ADDED_MB, f"memory added with {name}: {added_mb:.1f} MB")


def main() -> int:
    checks = {"handler": check_handler, "cpu": check_cpu, "memory": check_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks)
    parser.add_argument(
        "--seconds", type=float, default=30, help="for each CPU figure (default: 30, a checkpoint)"
    )
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "scaleprof", quiet=1)  # as an installed copy has it
    chosen = [checks[options.only]] if options.only else checks.values()
    verdicts = [is_met for check in chosen for is_met in check(options.seconds)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
