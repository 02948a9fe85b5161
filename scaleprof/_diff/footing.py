"""Puts two profiles on one footing, where their figures differ for reasons beside the program."""

from dataclasses import replace

from scaleprof._diff.repeats import with_profiles
from scaleprof._diff.run import DEVICE_SUMS, Run, scaled, scaled_line
from scaleprof._job import Job
from scaleprof._landmarks import AGENT, MAIN, RANK
from scaleprof._model import Device, Line, Profile
from scaleprof._reports import figures

_START_UP_S = 0.05
_LEAST_STAGGER_SHARE = 0.05
_LEAST_GAP_SHARE = 0.02


def on_one_footing(old: Run, new: Run) -> tuple[Run, Run, list[str]]:
    """Also returns a sentence for each thing that was done."""
    notes = []
    after = _step_count(new.runs[0].profile)
    tell_mapped = {_tells_mapped_growth(run.profile) for run in (*old.runs, *new.runs)} - {None}
    if len(tell_mapped) > 1:
        notes.append(
            "Memory growth includes mapped files, since not every profile sets them apart."
        )

    def adjusted(run: Run) -> Profile:
        profile = run.profile
        if len(tell_mapped) > 1:
            profile = replace(profile, lines=list(map(_with_mapped_growth, profile.lines)))
        if (gap_s := _longest_gap_s(run)) > _LEAST_GAP_SHARE * (profile.elapsed_s or 0.0):
            notes.append(
                f"A device of {run.name} was not read for {figures.seconds(gap_s)}, so the "
                "devices' figures are not compared."
            )
            lines = [replace(line, devices={}) for line in profile.lines]
            profile = replace(profile, lines=lines, devices=list(map(_unread, profile.devices)))
        if (longest_s := _longest_part_s(profile)) is not None:
            notes.append(
                f"The parts of {run.name} did not start together, so its elapsed time is taken "
                f"to be the longest one's, {figures.seconds(longest_s)}."
            )
            profile = replace(profile, elapsed_s=longest_s)
        if after and (before := _step_count(profile)) and before != after:
            notes.append(
                f"The times of {run.name} are scaled from its {figures.counted(before, 'step')} to "
                f"the {after:,} of {new.runs[0].name}."
            )
            profile = _stretched(profile, after / before)
        return profile

    return with_profiles(old, adjusted), with_profiles(new, adjusted), notes


def _longest_gap_s(run: Run) -> float:
    return max((device.gap_s or 0.0 for device in run.devices), default=0.0)


def _unread(device: Device) -> Device:
    """Idle time and energy that leave out a gap would pass for an improvement."""
    return Device(id=device.id, name=device.name, used_by_job=device.used_by_job)


def _tells_mapped_growth(profile: Profile) -> bool | None:
    """None if it has no growth at all. That of an older profile has mapped pages in it."""
    measured = next((line for line in profile.lines if line.memory_growth_bytes is not None), None)
    return None if measured is None else measured.mapped_growth_bytes is not None


def _with_mapped_growth(line: Line) -> Line:
    if not line.mapped_growth_bytes:
        return line
    return replace(
        line, memory_growth_bytes=(line.memory_growth_bytes or 0) + line.mapped_growth_bytes
    )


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
        # The sampled time ends before the process does, by its shutdown or all after an exec.
        ends_s = [end_s for end_s in profile.processes[root].timeline.get("time_s", ()) if end_s]
        walls.append(max(wall_s, max(ends_s, default=0.0) - min(ends_s, default=0.0)))
    longest_s = max(walls) + _START_UP_S
    return longest_s if longest_s < (1 - _LEAST_STAGGER_SHARE) * profile.elapsed_s else None


def _step_count(profile: Profile) -> int:
    return len({step.number for step in profile.steps})


def _stretched(profile: Profile, factor: float) -> Profile:
    stretched = scaled(profile, ("elapsed_s", "cpu_s"), factor)
    stretched.devices = [scaled(device, DEVICE_SUMS, factor) for device in profile.devices]
    stretched.lines = [scaled_line(line, factor) for line in profile.lines]
    return stretched
