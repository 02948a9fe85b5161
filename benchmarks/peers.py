"""Measures scaleprof beside other profilers: slowdown, start-up and time on a wrong line.

Each tool is compared with plain runs of the same Python, in alternating runs (see turns.py).
Figures are medians with 95% intervals. Exits 1 where scaleprof misses a target.
A slowdown is that of the work itself, without start-up, its first 0.4 s, or reports.
The first run installs the peers in a cache folder; CPython 3.15 comes through micromamba.
Run it on an otherwise idle machine with two cores or more. It takes about 20 minutes.
"""

import argparse
import importlib.util
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from peer_programs import PROGRAMS
from peer_tools import CHECKOUT, CONTROL, TOOLS, Tool, UnavailableError, pyperformance_folder
from turns import NoAnswerError, job, median_with_interval, slowdown_in_turns

TARGET_SLOWDOWN = 1.01
TARGET_SHARE_OF_BEST_MEAN = 0.5
TARGET_WORST_PCT = 3.0
SCORER = CHECKOUT.parent / "shared/accuracy/score.py"
HERE = Path(__file__).resolve().parent

_CALLS = 125_000
_STEPS = 8
_FEWEST_PAIRS = 3
_WARM_UP_S = 0.4  # a thread's first samples include a trial of the fine timer
_ACCURACY_RUNS = {"scaleprof": 3, "tachyon": 3}  # those that the target is about


class Result(NamedTuple):
    text: str
    figures: tuple[float, ...] = ()
    rows: Sequence[str] = ()  # one for each of pyperformance's programs


class Trial(NamedTuple):
    tool: Tool
    seconds: float
    folder: str
    options: argparse.Namespace

    def repeats(self) -> Iterator[int]:
        deadline_s, count = time.monotonic() + self.seconds, 0
        while count < _FEWEST_PAIRS or time.monotonic() < deadline_s:
            yield count
            count += 1

    def slowdowns(
        self, script: str, requests: Sequence[int], rounds: int = 1, **variables: str
    ) -> list[float]:
        """Starts a pair of jobs, and returns the slowdown of each request."""
        path, tool = str(HERE / script), self.tool
        start = partial(
            job,
            folder=self.folder,
            environment=os.environ | variables,
            first_request=requests[0],
            threads=1 + int(variables.get("PARKED_THREADS", 0)),
        )
        with start([tool.python(), path]) as plain:
            if tool.may_stop:
                with start(tool.command(path)) as profiled:
                    warmed_s = 0.0
                    while warmed_s < _WARM_UP_S:
                        plain(requests[0])  # or their heaps and caches would differ
                        warmed_s += profiled(requests[0])
                    return [
                        slowdown_in_turns(partial(plain, each), partial(profiled, each), rounds)
                        for each in requests
                    ]
            # A profiler that goes on sampling would slow the plain turns too.
            requests = [each * max(1, rounds // 16) for each in requests]
            before = [plain(each) for each in requests]
            with start(tool.command(path), may_stop=False) as profiled:
                during = [profiled(each) + profiled(each) for each in requests]
            times = zip(requests, before, during, strict=True)
            return [both_s / (first_s + plain(each)) for each, first_s, both_s in times]


def summary(values: list[float]) -> Result:
    return Result(f"{median_with_interval(values)}, n={len(values)}", (statistics.median(values),))


def call_heavy(trial: Trial, parked: int = 0) -> Result:
    pair = partial(trial.slowdowns, "call_heavy.py", [_CALLS], 80, PARKED_THREADS=str(parked))
    return summary([pair()[0] for _ in trial.repeats()])


def pyperformance(trial: Trial) -> Result:
    indexes, folder = range(len(PROGRAMS)), pyperformance_folder()
    pairs = [
        trial.slowdowns("peer_programs.py", indexes, PYPERFORMANCE=folder) for _ in trial.repeats()
    ]
    rows = [median_with_interval(list(column)) for column in zip(*pairs, strict=True)]
    return summary([statistics.geometric_mean(pair) for pair in pairs])._replace(rows=rows)


def training(trial: Trial) -> Result:
    """The running Python's torch serves every environment, since it is too large to copy."""
    torch = importlib.util.find_spec("torch")
    if torch is None:
        raise UnavailableError("torch is not installed")
    version = subprocess.check_output([trial.tool.python(), "-V"], text=True).split()[1]
    if version.split(".")[:2] != sys.version.split(".")[:2]:
        raise UnavailableError(f"no torch for {version}")
    folder = str(Path(torch.origin).parents[1])
    pair = partial(trial.slowdowns, "peer_training.py", [_STEPS], 40, TORCH_FOLDER=folder)
    return summary([pair()[0] for _ in trial.repeats()])


def start_up(trial: Trial) -> Result:
    def seconds(command: list[str]) -> float:
        start_s = time.perf_counter()
        # py-spy ends with status 1 when the script is over before it can attach.
        subprocess.run(command, cwd=trial.folder, capture_output=True, check=trial.tool.may_stop)
        return time.perf_counter() - start_s

    Path(trial.folder, "empty.py").touch()
    plain, profiled = [trial.tool.python(), "empty.py"], trial.tool.command("empty.py")
    seconds(profiled)  # fills the caches
    return summary([seconds(profiled) - seconds(plain) for _ in trial.repeats()])


def _output_leaving_no_process(command: list[str]) -> str:
    """A peer that hangs would leave its workers running beside the later trials."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # so its group's id stays
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return output.read()


def accuracy(trial: Trial) -> Result:
    tool, scorer = trial.tool, trial.options.scorer
    if tool.scorer_name is None:
        return Result("no lines")
    if not scorer.exists():
        raise UnavailableError(f"there is no {scorer}")
    command = [sys.executable, scorer, "--tool", tool.scorer_name, "--python", tool.python()]
    runs = []
    for _ in range(trial.options.accuracy_runs or _ACCURACY_RUNS.get(tool.scorer_name, 1)):
        printed = _output_leaving_no_process(command)
        # A run that failed counts as all wrong, which the reader must be able to tell.
        print(*re.findall(r".*no usable profile.*\n", printed), sep="", end="")
        if not (found := re.search(r"mean ([\d.]+)%, worst ([\d.]+)%", printed)):
            raise UnavailableError(f"{scorer} gave no score")
        runs.append((float(found[1]), float(found[2])))
    columns = list(zip(*runs, strict=True))
    mean, worst = (
        f"{statistics.median(each):.1f}% ({min(each)} to {max(each)})" for each in columns
    )
    return Result(f"{mean} / {worst}, n={len(runs)}", tuple(map(statistics.median, columns)))


class Part(NamedTuple):
    title: str
    measure: Callable[[Trial], Result]
    seconds: dict[str, float]  # a tool that is far from any target gets the fewest pairs


PARTS = {
    "start": Part(
        "seconds added to an empty script", start_up, {"scaleprof": 8, "profiling.sampling": 8}
    ),
    "calls": Part("slowdown", call_heavy, {"scaleprof": 180, "profiling.sampling": 40}),
    "threads": Part(
        "with 200 parked threads",
        partial(call_heavy, parked=200),
        {"scaleprof": 180, "profiling.sampling": 40},
    ),
    "accuracy": Part("CPU time on a wrong line, mean / worst (range of runs)", accuracy, {}),
    "pyperformance": Part(
        "pyperformance, geometric mean", pyperformance, {"scaleprof": 30, "profiling.sampling": 12}
    ),
    "training": Part("PyTorch training", training, {"scaleprof": 60}),
}


def measure(part: Part, name: str, tool: Tool, options: argparse.Namespace) -> Result:
    seconds = part.seconds.get("scaleprof" if tool is CONTROL else name, 0) * options.effort
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            tool.python()  # making an environment is no part of the trial's time
            return part.measure(Trial(tool, seconds, folder, options))
        except UnavailableError as error:
            return Result(f"skipped: {error}")
        except (NoAnswerError, subprocess.CalledProcessError) as error:
            return Result(f"failed: {error}")


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def print_tables(results: dict[str, dict[str, Result]], tools: dict[str, Tool]) -> None:
    print_table(
        ["", *(PARTS[part].title for part in results)],
        [[tools[name].title, *(each[name].text for each in results.values())] for name in tools],
    )
    columns = {name: each.rows for name, each in results.get("pyperformance", {}).items()}
    if columns := {name: rows for name, rows in columns.items() if rows}:
        print_table(["", *columns], list(map(list, zip(PROGRAMS, *columns.values(), strict=True))))


def targets(part: str, results: dict[str, Result]) -> Iterator[tuple[str, float, float | None]]:
    """What is judged, scaleprof's figure, and its limit where that was measured."""
    peers = {name: each.figures for name, each in results.items() if each.figures and name in TOOLS}
    own = peers.pop("scaleprof", None)
    if own is None:
        return
    if part in ("calls", "threads"):
        yield PARTS[part].title, own[0], TARGET_SLOWDOWN
    elif part == "start":
        yield PARTS[part].title, own[0], peers.get("profiling.sampling", [None])[0]
    elif part == "accuracy":
        limits = [figures[0] * TARGET_SHARE_OF_BEST_MEAN for figures in peers.values()]
        yield "mean % on a wrong line", own[0], min(limits, default=None)
        yield "worst % on a wrong line", own[1], TARGET_WORST_PCT


def meets_targets(results: dict[str, dict[str, Result]]) -> bool:
    print()
    own_results = [each["scaleprof"] for each in results.values() if "scaleprof" in each]
    is_met = not any(each.text.startswith("failed") for each in own_results)
    for part, by_tool in results.items():
        for title, figure, limit in targets(part, by_tool):
            if limit is None:
                print(f"{title}: {figure:.3f}, not judged without the peer's figure")
            else:
                verdict = "met" if figure <= limit else "MISSED"
                print(f"{title}: {figure:.3f}, target {limit:.3f}: {verdict}")
                is_met &= figure <= limit
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = {**TOOLS, "control": CONTROL}
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tools", nargs="+", choices=known, default=list(TOOLS))
    parser.add_argument("--effort", type=float, default=1, help="scales the time spent on pairs")
    parser.add_argument("--accuracy-runs", type=int, help="for every tool (default: 3 or 1)")
    parser.add_argument("--scorer", type=Path, default=SCORER, help="the accuracy script")
    options = parser.parse_args()
    tools = {name: known[name] for name in options.tools}

    print(f"Python {sys.version.split()[0]}; medians with 95% intervals, over n pairs")
    print("With n under 6 the interval is only the range of the pairs.")
    results: dict[str, dict[str, Result]] = {part: {} for part in options.only}
    for part, by_tool in results.items():
        for name, tool in tools.items():
            start_s = time.monotonic()
            by_tool[name] = result = measure(PARTS[part], name, tool, options)
            print(f"{part}, {name}: {result.text} [{time.monotonic() - start_s:.0f} s]", flush=True)
    print_tables(results, tools)
    return 0 if meets_targets(results) else 1


if __name__ == "__main__":
    sys.exit(main())
