"""Measures how well lines' own utilization is recovered, and what the fit costs at exit.

The drivers are the tests' stand-ins and simulations. Exits 1 if a target is missed. Run it on an
otherwise idle machine.
"""

import argparse
import copy
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the launcher
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import scenarios
import simulation
import standin_loop
import standin_neuron
import standin_nvml

from scaleprof._devices.ledger import Ledger

TARGET_COVERED_PCT = 90
TARGET_EXIT_S = 0.5
# The vendor, the step, the run's length, the points allowed, and whether unresolved will do.
PRODUCT_CASES = (
    ("nvidia", 0.25, 20, 10, False),
    ("nvidia", 0.1, 20, 15, False),
    ("nvidia", 0.004, 20, 20, True),
    ("neuron", 0.25, 120, 10, False),
)
WAYS = (("waits",) * 3, ("runs",) * 3, ("waits", "runs", "waits"))


def profiled_figures(vendor: str, step_s: float, seconds: float, ways: tuple[str, ...]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        if vendor == "neuron":
            variables = standin_neuron.environment(folder)
        else:
            variables = standin_nvml.environment(standin_nvml.build(folder), f"{folder}/log", [{}])
        Path(folder, "loop.py").write_text(standin_loop.source(vendor, step_s, seconds, ways))
        command = [sys.executable, "-m", "scaleprof", "--quiet", "--json", "loop.py"]
        profile = json.loads(
            subprocess.check_output(command, cwd=folder, env=os.environ | variables)
        )
    return {
        name: line["devices"][f"{vendor}:0"]
        for name in standin_loop.TRUE_PCT
        for line in profile["lines"]
        if (line["source"] or "").endswith(f"# {name}")
    }


def product_is_within_target() -> bool:
    is_met = True
    for vendor, step_s, seconds, points, may_be_unresolved in PRODUCT_CASES:
        for ways in WAYS:
            figures, cells = profiled_figures(vendor, step_s, seconds, ways), []
            for name, true_pct in standin_loop.TRUE_PCT.items():
                pct, is_resolved = figures[name]["utilization_pct"], figures[name]["resolved"]
                is_good = abs(pct - true_pct) <= points or (may_be_unresolved and not is_resolved)
                cell = f"{'' if is_resolved else '~'}{pct:.1f} ±{figures[name]['error_pct']:.0f}"
                cells.append(cell + ("" if is_good else " MISSED"))
                is_met &= is_good
            print(
                f"{vendor}, {step_s * 1000:g} ms, {'/'.join(ways)}: {', '.join(cells)}", flush=True
            )
    return is_met


def simulations_are_within_target(seed_count: int) -> bool:
    print("| Case | Time resolved | Median error | Worst error | Median bar ", end="")
    print("| Covered | Covered if resolved |")
    print("|---" * 7 + "|")
    is_met = True
    # The tests and the fit's constants have seen the first seeds only.
    seeds = range(2000, 2000 + seed_count)
    for name in scenarios.SCENARIOS:
        score = scenarios.score(name, seeds)
        covered_pct, resolved = 100 * score.covered / score.lines, ["", "", "", ""]
        if errors := score.errors:
            points = statistics.median(errors), max(errors), statistics.median(score.bars)
            resolved = [f"{value:.1f}" for value in points]
            resolved.append(f"{100 * score.resolved_and_covered / len(errors):.0f}%")
        share = f"{100 * score.resolved_s / score.total_s:.0f}%"
        cells = [name, share, *resolved[:3], f"{covered_pct:.0f}%", resolved[3]]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_met &= covered_pct >= TARGET_COVERED_PCT
    return is_met


def exit_s(
    devices: int, ranks: int, driver: simulation.Driver, seconds: float, many: bool
) -> float:
    """What the fit adds to closing the books, with a whole stretch and the search still to do."""
    rng, jobs = random.Random(0), []
    for _ in range(ranks):
        body = scenarios.brief_and_long_lines(rng) if many else scenarios.three_lines(0.25, rng)
        jobs += [simulation.Job(simulation.loop(body, seconds, rng))] * (devices // ranks)
    with_fit, without = (
        simulation.record(jobs, driver, 0),
        simulation.record(jobs, driver, 0, sampled=False),
    )
    added_s = [
        closing_s(with_fit, seconds, True) - closing_s(without, seconds, False) for _ in range(5)
    ]
    return statistics.median(added_s)


def closing_s(recorded: Ledger, ended_s: float, is_fitted: bool) -> float:
    ledger = copy.deepcopy(recorded)
    began_s = time.perf_counter()
    ledger.finish(ended_s)
    report = ledger.report()
    seconds = time.perf_counter() - began_s
    if report.warnings or any(bool(device.window_s) != is_fitted for device in report.devices):
        sys.exit(f"The fit did not run as planned: {report.warnings}")
    return seconds


def exit_is_within_target() -> bool:
    gpu, is_met = simulation.Driver(power_window_s=1), True
    for label, *case in (
        ("1 GPU", 1, 1, gpu, 33),
        ("8 GPUs, a rank each", 8, 8, gpu, 33),
        ("32 NeuronCores, a rank each", 32, 32, simulation.NEURON, 150),
        ("128 NeuronCores, one process", 128, 1, simulation.NEURON, 150),
    ):
        few_s, many_s = exit_s(*case, many=False), exit_s(*case, many=True)
        print(f"{label}: {few_s:.2f} s for 3 lines, {many_s:.2f} s for 200", flush=True)
        is_met &= max(few_s, many_s) < TARGET_EXIT_S
    print(f"(target: under {TARGET_EXIT_S} s)")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["product", "simulations", "exit"])
    parser.add_argument("--seeds", type=int, default=100, help="for each simulated case")
    options = parser.parse_args()
    checks = {
        "simulations": lambda: simulations_are_within_target(options.seeds),
        "exit": exit_is_within_target,
        "product": product_is_within_target,
    }
    results = [check() for name, check in checks.items() if options.only in (None, name)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
