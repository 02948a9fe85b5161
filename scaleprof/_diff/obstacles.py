"""Why the times of two sides may not tell which job is slower.

A job that did not do all its work looks fast, so each of these would be a way to a false pass.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from scaleprof._diff.run import Run
from scaleprof._job import ranks_name
from scaleprof._reports.labels import is_bare_monitor

# Only its warnings say that a profile covers a part of its run.
_CUT_BY_DURATION = re.compile(r"This profile leaves out .*\(--duration\)")
_DELAY = re.compile(r"This profile leaves out the first (\S+) s \(--delay\)")
_CUT_OFF_TRACE = "The trace is cut off"
_UNTIMED_WORK = re.compile(r"Some events have no times.*\d (operator|Python call|step|kernel)")


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def first_obstacle(old: Run, new: Run) -> Obstacle | None:
    return next(_obstacles(old, new), None)


def _obstacles(old: Run, new: Run) -> Iterator[Obstacle]:
    first, *others = runs = [*old.runs, *new.runs]
    for run in runs:
        yield from _of_one_run(run)
    for run in others:
        if _kind(run) != _kind(first):
            yield Obstacle(
                f"{run.name} comes from {_kind(run)} and {first.name} from {_kind(first)}",
                "record both in the same way",
            )
        if _delays(run) != _delays(first):
            yield Obstacle(
                f"{first.name} and {run.name} leave out different parts of their runs",
                "record both with the same --delay",
            )
    for side in (old, new):
        yield from _of_mixed_versions(side)
    # A rank that is killed outright can leave no profile, and then no exit status either.
    before, after = old.runs[0], new.runs[0]
    is_same_job = (before.program, before.arguments) == (after.program, after.arguments)
    if is_same_job and after.ranks and after.ranks < before.ranks:
        yield Obstacle(
            f"{new.name} lacks {ranks_name(before.ranks - after.ranks)}, which {old.name} has",
            "give the profiles of the same ranks on both sides",
        )


def _of_one_run(run: Run) -> Iterator[Obstacle]:
    profile, whole = run.profile, "give the profile of a whole run"
    if code := profile.exit_code:
        ending = f"exit status {code}" if code > 0 else f"signal {-code}"
        yield Obstacle(f"the job of {run.name} failed with {ending}", "give a run that succeeded")
    if any(map(_CUT_BY_DURATION.match, profile.warnings)):
        yield Obstacle(f"{run.name} was cut short by --duration", whole)
    if not profile.complete:
        yield Obstacle(f"{run.name} was saved before its job ended", whole)
    if any(warning.startswith(_CUT_OFF_TRACE) for warning in profile.warnings):
        yield Obstacle(f"{run.name} comes from a trace that is cut off", "import a whole one")
    # Steps that are left keep their lengths, but a trace without any may have lost its end.
    if not profile.steps and any(map(_UNTIMED_WORK.match, profile.warnings)):
        yield Obstacle(
            f"{run.name} comes from a trace in which work has no times", "trace it again"
        )
    if not profile.elapsed_s:
        lacking = "an elapsed time" + " or a CPU time" * (not profile.cpu_s)
        yield Obstacle(f"{run.name} does not have {lacking}", "record it again")
    if is_bare_monitor(profile):
        yield Obstacle(f"{run.name} watched no job", "give `monitor` a command to run")
    if profile.sampled_lines and not profile.from_trace:
        if profile.processes and not any(process.profiled for process in profile.processes):
            yield Obstacle(
                f"the job of {run.name} was not profiled, as no Python process of it was sampled",
                "`scaleprof view` shows its warnings",
            )
        if not any(line.cpu_s or line.wait_s for line in profile.lines):
            yield Obstacle(
                f"the job of {run.name} was not profiled, as it left no samples",
                "check that it does its work",
            )


def _kind(run: Run) -> str:
    profile = run.profile
    if profile.from_trace:
        return "a trace with steps" if profile.steps else "a trace without steps"
    if not profile.sampled_lines:
        return "`monitor`"
    return "the Python API" if profile.exit_code is None else "a whole program"


def _delays(run: Run) -> set[str]:
    return {found[1] for found in map(_DELAY.match, run.profile.warnings) if found}


def _of_mixed_versions(side: Run) -> Iterator[Obstacle]:
    """Runs that are left over from before a change would outvote those from after it."""
    seen: dict[str, tuple[str, str]] = {}
    for run in side.runs:
        sources = run.profile.sources
        scripts = [path for path in sources if os.path.basename(path) == run.program]
        for path, text in sources.items():
            # The script is known in any checkout. A name such as <string> is no one file.
            if not path.startswith("<"):
                name, known = seen.setdefault("" if [path] == scripts else path, (run.name, text))
                if known != text:
                    yield Obstacle(
                        f"{name} and {run.name} ran different versions of {path}",
                        "keep only the repeats of one version in a folder",
                    )
