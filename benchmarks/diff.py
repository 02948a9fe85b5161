"""Measures how well `scaleprof diff` tells change from noise, and how fast it is.

Each small job runs several times as it is, and several times from another folder with one line
computing three times or sleeping eight times as long, and with new lines above it. Every ordered
pair of runs is compared. So are folders of four runs, recorded in turn, of the job as it is and
with a quarter more steps, and profiles of 50,000 lines.
Exits 1 if a figure misses its target. Run it on an otherwise idle machine.
"""

import argparse
import itertools
import random
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from scaleprof._diff.comparison import Comparison, compare
from scaleprof._diff.repeats import Repeats
from scaleprof._diff.run import Run
from scaleprof._diff.verdict import judge
from scaleprof._model import Line, Profile
from scaleprof._profile_json import load_profile, to_json
from scaleprof._reports.no_source import without_source

LIMIT_PCT = 10
MOST_FALSE_ALARMS = 0.05
LEAST_FOUND = 0.9
TARGET_CPU_S = 5.0
RUNS_A_SIDE = 4

SCALEPROF = [sys.executable, "-m", "scaleprof"]
JOB = """\
import hashlib, json, multiprocessing, time
from concurrent.futures import ThreadPoolExecutor

def step(_):
    [json.loads('{{"a": [1, 2, 3]}}') for _ in range(4000)]
    sum(i * i % 7 for i in range(100_000 * {cpu}))
    hashlib.sha256(bytes(2_000_000)).digest()
    time.sleep(0.008 * {wait})

list({mapper}(step, range({steps})))
"""
MAPPERS = {
    "one thread": "map",
    "two threads": "ThreadPoolExecutor(2).map",
    "two processes": "multiprocessing.get_context('fork').Pool(2).map",
}
# The factors, and how the changed line begins.
VERSIONS = {"same": (1, 1, None), "more CPU": (3, 1, "sum("), "more waiting": (1, 8, "time.sleep")}


def profile_of(script: Path, text: str) -> Run:
    script.parent.mkdir(exist_ok=True)
    script.write_text(text)
    saved = str(script.with_suffix(".json"))
    subprocess.run([*SCALEPROF, "-q", "--device", "none", "-o", saved, script], check=True)
    return Run(script.parent.name, load_profile(saved))


def record(folder: Path, mapper: str, repeats: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {version: [] for version in VERSIONS}
    for repeat, (version, (cpu, wait, changed)) in itertools.product(
        range(repeats), VERSIONS.items()
    ):
        if changed and repeat % 2:
            continue
        above = "import os\n\n" if changed else ""
        text = above + JOB.format(cpu=cpu, wait=wait, mapper=mapper, steps=40)
        runs[version].append(profile_of(folder / version / "job.py", text))
    return runs


def flagged(comparison: Comparison) -> list[str]:
    """The text of the lines whose time really changed."""
    return [
        (pair.latest.source or "").strip()
        for measure, changes in comparison.lines.items()
        for pair, change in zip(comparison.pairs, changes, strict=True)
        if change.is_real and measure.key.endswith("_s")
    ]


def measure_noise(folder: Path, repeats: int) -> bool:
    print(f"{'job':15}{'new version':14}{'pairs':>6}{'failed':>8}{'line flagged':>14}")
    is_met, alarms = True, []
    for job, mapper in MAPPERS.items():
        runs = record(folder, mapper, repeats)
        for version, (_, _, changed) in VERSIONS.items():
            pairs = itertools.product(runs["same"], runs[version])
            comparisons = [compare(old, new) for old, new in pairs if old is not new]
            count = len(comparisons)
            failed = sum(judge(each, LIMIT_PCT).fails for each in comparisons) / count
            lines = (flagged(each) for each in comparisons)
            found = (
                sum(any(text.startswith(changed or "") for text in each) for each in lines) / count
            )
            print(f"{job:15}{version:14}{count:6}{failed:8.1%}{found:14.1%}")
            if changed:
                is_met &= min(failed, found) >= LEAST_FOUND
            else:
                alarms.append(max(failed, found))
        times = [run.profile.cpu_s or 0.0 for run in runs["same"]]
        print(f"{'':15}the same job used {min(times):.2f} to {max(times):.2f} s of CPU")
    # Over all jobs, since one odd run is in a fifth of its own job's pairs.
    false_alarms = sum(alarms) / len(alarms)
    print(f"false alarms over all jobs: {false_alarms:.1%}")
    return is_met and false_alarms <= MOST_FALSE_ALARMS


def measure_repeats(folder: Path, repeats: int) -> bool:
    """The sides are drawn from one pool of runs, so the comparisons are not independent."""
    print(f"{'job, 4 runs':15}{'new version':14}{'pairs':>6}{'0':>8}{'1':>8}{'3':>8}  line flagged")
    chance, is_met, trials = random.Random(0), True, 200
    for job, mapper in MAPPERS.items():
        runs: dict[int, list[Run]] = {40: [], 50: []}
        for _, steps in itertools.product(range(repeats), runs):
            text = JOB.format(cpu=1, wait=1, mapper=mapper, steps=steps)
            runs[steps].append(profile_of(folder / str(steps) / "job.py", text))
        for version, steps in (("same", 40), ("a quarter", 50)):
            statuses, listed = Counter[int](), 0
            for _ in range(trials):
                rounds = chance.sample(range(repeats), 2 * RUNS_A_SIDE)
                before = rounds[:RUNS_A_SIDE]
                after = rounds[RUNS_A_SIDE:] if version == "same" else before
                comparison = compare(
                    Repeats("old", [runs[40][each] for each in before]),
                    Repeats("new", [runs[steps][each] for each in after]),
                )
                statuses[judge(comparison, LIMIT_PCT).status] += 1
                listed += bool(flagged(comparison))
            shares = "".join(f"{statuses[status] / trials:8.1%}" for status in (0, 1, 3))
            print(f"{job:15}{version:14}{trials:6}{shares}{listed / trials:14.1%}")
            if version == "same":
                is_met &= max(statuses[1], listed) <= MOST_FALSE_ALARMS * trials
            else:
                is_met &= statuses[1] >= LEAST_FOUND * trials
    return is_met


def large_profile(root: str, edit_share: float) -> Profile:
    """100 files of 25 functions of 20 lines. A quarter of the lines are alike."""
    costs, edits = random.Random(0), random.Random(1)
    profile = Profile(command=["python", "job.py"], elapsed_s=3600.0, cpu_s=3600.0, lines=[])
    for file in range(100):
        path, rows = f"{root}/package/module_{file}.py", []
        for function in range(25):
            rows.append(f"def function_{function}(x):")
            for number in range(20):
                if edits.random() < edit_share:
                    rows.append(f"    log({edits.random()})")
                rows.append(f"    x = work(x, {file}, {number})" if number % 4 else "    sync()")
                samples = round(costs.paretovariate(1.2) * edits.uniform(1, 1 + edit_share))
                line = Line(file=path, line=len(rows), function=f"function_{function}")
                line.source, line.samples, line.python_s = rows[-1], samples, samples * 0.004
                profile.lines.append(line)
        profile.sources[path] = "\n".join(rows)
    return profile


def measure_speed(folder: Path) -> bool:
    is_met = True
    profiles = large_profile("/ci/old", 0.0), large_profile("/ci/new", 0.05)
    paths = folder / "old.json", folder / "new.json"
    for label, pair in (("with", profiles), ("without", map(without_source, profiles))):
        for path, profile in zip(paths, pair, strict=True):
            path.write_text(to_json(profile))
        before_s = children_cpu_s()
        command = [*SCALEPROF, "diff", *map(str, paths), "-o", str(folder / "diff.html")]
        subprocess.run(command, check=True, capture_output=True)
        cpu_s = children_cpu_s() - before_s
        print(f"50,000 lines with 2,500 edits, {label} source: {cpu_s:.1f} s of CPU")
        is_met &= cpu_s <= TARGET_CPU_S
    return is_met


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="runs of each unchanged job")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        results = [measure_speed(Path(folder)), repeats < 2 or measure_noise(Path(folder), repeats)]
        results.append(repeats < 2 * RUNS_A_SIDE or measure_repeats(Path(folder), repeats))
    print("All targets were met." if all(results) else "A target was missed.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
