"""Puts two profiles on one footing, where their lengths differ for reasons beside the program."""

from dataclasses import replace
from typing import TypeVar

from scaleprof._diff.run import Run
from scaleprof._job import Job
from scaleprof._landmarks import AGENT, MAIN, RANK
from scaleprof._model import Device, Line, LineDevice, Profile
from scaleprof._reports import figures

_START_UP_S = 0.05
_LEAST_STAGGER_SHARE = 0.05
_LINE_TIMES = ("python_s", "native_s", "system_s", "wait_s", "parked_s")
_DEVICE_TIMES = ("busy_s", "idle_s", "kernel_s")

_Timed = TypeVar("_Timed", Line, LineDevice, Device, Profile)


def on_one_footing(old: Run, new: Run) -> tuple[Run, Run, list[str]]:
    """Also returns a sentence for each thing that was done."""
    notes = []
    runs = []
    for run in (old, new):
        if (longest_s := _longest_part_s(run.profile)) is not None:
            notes.append(
                f"The parts of {run.name} did not start together, so its elapsed time is taken "
                f"to be the longest one's, {figures.seconds(longest_s)}."
            )
        runs.append(
            run if longest_s is None else Run(run.name, replace(run.profile, elapsed_s=longest_s))
        )
    old, new = runs
    before, after = _step_count(old.profile), _step_count(new.profile)
    if before and after and before != after:
        notes.append(
            f"The times of {old.name} are scaled from its {figures.counted(before, 'step')} to "
            f"the {after:,} of {new.name}."
        )
        old = Run(old.name, _stretched(old.profile, after / before))
    return old, new, notes


def _longest_part_s(profile: Profile) -> float | None:
    """For a merged profile that spans clearly more than that. Otherwise None."""
    job = Job(profile)
    children = {child for of_one in job.children_of.values() for child in of_one}
    roots = [index for index in range(len(profile.processes)) if index not in children]
    if profile.from_trace or len(roots) < 2 or not profile.elapsed_s:
        return None
    walls = []
    for root in roots:
        wall_s = sum(profile.threads[each].wall_s or 0.0 for each in job.main_threads([root]))
        # A Ray worker's life, or a shell's that was not sampled, tells nothing of the job's.
        if not wall_s or profile.processes[root].role not in (MAIN, RANK, AGENT):
            return None
        walls.append(wall_s)
    longest_s = max(walls) + _START_UP_S
    return longest_s if longest_s < (1 - _LEAST_STAGGER_SHARE) * profile.elapsed_s else None


def _step_count(profile: Profile) -> int:
    return len({step.number for step in profile.steps})


def _stretched(profile: Profile, factor: float) -> Profile:
    def scaled(timed: _Timed, names: tuple[str, ...]) -> _Timed:
        copy = replace(timed)
        for name in names:
            if value := getattr(timed, name):
                setattr(copy, name, value * factor)
        return copy

    stretched = scaled(profile, ("elapsed_s", "cpu_s"))
    stretched.devices = [scaled(device, _DEVICE_TIMES) for device in profile.devices]
    stretched.lines = [scaled(line, _LINE_TIMES) for line in profile.lines]
    for line in stretched.lines:
        line.waits_s = {kind: seconds * factor for kind, seconds in line.waits_s.items()}
        line.devices = {id_: scaled(each, _DEVICE_TIMES) for id_, each in line.devices.items()}
    return stretched
