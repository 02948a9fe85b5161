"""Reads one side of a comparison: a profile, or a folder of repeated runs."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from scaleprof._diff.repeats import side_of
from scaleprof._diff.run import Run
from scaleprof._errors import NotAProfile, UsageError
from scaleprof._exports import WHOLE_PROFILE_FORMATS, split_ending
from scaleprof._model import Profile
from scaleprof._profile_json import load_profile
from scaleprof._unknowns import largest


class Input(NamedTuple):
    side: Run
    files: list[str]  # every profile that was read
    notes: list[str]


def read_side(name: str) -> Input:
    """Raises UsageError for a damaged profile, which may be the very run that went wrong."""
    if not os.path.isdir(name):
        return Input(Run(name, load_profile(name)), [name], [])
    files, others, copies = [], [], []
    runs: dict[object, Run] = {}
    for path in _json_files(name):
        try:
            run = Run(path, _without_stacks(load_profile(path)))
        except NotAProfile:
            others.append(path)
            continue
        files.append(path)
        if runs.setdefault(run.identity, run) is not run:  # a copy would narrow the spread
            copies.append(path)
    if not runs:
        raise UsageError(
            f"{name} holds no scaleprof profile; save each run right in it as a .json or "
            f".json.gz, as with -o {os.path.join(name, 'run1.json')}"
        )
    whole = _with_ranks_merged(list(runs.values()))
    _check_one_program(whole)
    notes = [
        f"Passed over {what}: {_first_of(paths)}."
        for what, paths in (("what is no profile", others), ("what repeats another run", copies))
        if paths
    ]
    if len(whole) < len(runs):
        notes.append(f"The profiles in {name} are those of ranks, and each run's were merged.")
    if other := next((run for run in whole if run.arguments != whole[0].arguments), None):
        notes.append(f"{whole[0].name} and {other.name} count as repeats, but differ in arguments.")
    return Input(side_of(name, whole), files, notes)


def check_is_latest(run: Run) -> None:
    """A job that fails at its start leaves the earlier profile under the default name."""
    folder, name = os.path.split(run.name)
    path = os.path.join(folder, name.replace(".", "-failed.", 1))
    if path != run.name and os.path.isfile(path):
        failed_s, started_s = load_profile(path).started_unix_s, run.profile.started_unix_s
        if failed_s and started_s and failed_s > started_s:
            raise UsageError(
                f"--fail-above cannot judge, since the job failed after {run.name} was saved, as "
                f"{path} shows; run it again, or delete that file"
            )


def _json_files(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise UsageError(
            f"cannot read {folder} ({error.strerror}); give a folder that you can list"
        ) from None
    paths = (
        os.path.join(folder, name)
        for name in names
        if not name.startswith(".") and split_ending(name)[1].lower() in WHOLE_PROFILE_FORMATS
    )
    # A broken link is kept, to be reported.
    return [path for path in paths if os.path.isfile(path) or not os.path.exists(path)]


def _without_stacks(profile: Profile) -> Profile:
    """They are most of a profile's memory, and a comparison does not use them."""
    return replace(profile, frames=[], stacks=[], stack_costs=[], moments=[])


def _with_ranks_merged(parts: list[Run]) -> list[Run]:
    """With a launcher for each rank or node, the files of one run are no repeats of each other."""
    by_ranks = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.profile.started_unix_s or 0.0):
        by_ranks[part.ranks].append(part)
    if len(by_ranks) == 1:
        return parts
    groups = sorted(by_ranks.items(), key=lambda group: sorted(group[0]))
    (first_ranks, first), *others = groups
    seen = set(first_ranks)
    for ranks, group in others:
        if not first_ranks or seen & ranks:
            raise UsageError(
                f"{first[0].name} and {group[0].name} hold different sets of ranks, so they are "
                "not repeats of one job; keep either merged profiles or their parts in the folder"
            )
        if len(group) != len(first):
            raise UsageError(
                f"the folder of {first[0].name} has {len(first)} of rank {min(first_ranks)}'s "
                f"profiles but {len(group)} of rank {min(ranks)}'s, so a run is not whole; "
                "add what is missing, or take that run out"
            )
        seen |= ranks
    return [_merged(of_run) for of_run in zip(*(group for _, group in groups), strict=True)]


def _merged(parts: tuple[Run, ...]) -> Run:
    from scaleprof._merge import Merger

    merger = Merger()
    longest_s = largest(part.profile.elapsed_s for part in parts)  # however late some started
    for part in parts:
        merger.add(part.name, part.profile)
    name = _first_of([part.name for part in parts])
    return Run(name, replace(merger.finish(), elapsed_s=longest_s))


def _check_one_program(runs: list[Run]) -> None:
    first = runs[0]
    for run in runs:
        if run.program != first.program:
            raise UsageError(
                f"{first.name} and {run.name} are runs of different programs; "
                "give a folder that holds the repeats of one job"
            )


def _first_of(paths: list[str]) -> str:
    return paths[0] + f" and {len(paths) - 1:,} more" * (len(paths) > 1)
