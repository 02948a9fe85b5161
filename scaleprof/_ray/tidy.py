"""Turns a collector's recording into a profile of the job's workers."""

import linecache
import os
import re
import time
from collections.abc import Mapping

from scaleprof._model import Cost, Frame, Profile
from scaleprof._permissions import Restrictions, restrictions_of

_Source = tuple[list[str], Restrictions]
_UNKNOWN: _Source = [], frozenset()

_COMMAND = ["ray::worker"]

_RAYS_OWN = re.compile(r"/ray/(_private|_common|util/tracing)/")
_PYTHONS_OWN = re.compile(r"^<frozen |/lib[^/]*/python3[^/]*/(?!(site|dist)-packages/)")


def name_workers(profile: Profile, actors: Mapping[int, str], node_tag: str) -> None:
    """Takes the class of each actor by its pid."""
    workers = [
        process
        for process in profile.processes
        if any(word.endswith("default_worker.py") for word in process.command)
    ]
    pids = {process.pid for process in profile.processes}
    for process in workers:
        # Ray's command line is long, and can hold the password of its store.
        process.command = list(_COMMAND)
        if process.parent_pid not in pids:  # or else it is a worker's fork, with a role of its own
            actor = actors.get(process.pid) if process.count == 1 else None
            process.role = (f"{actor} actor" if actor else "Ray worker") + node_tag


def park_idle_waits(profile: Profile) -> None:
    """A thread that waits with only Ray's plumbing on its stack has no task."""
    is_plumbing = [_is_plumbing(frame) for frame in profile.frames]
    is_idle: list[bool] = []
    for stack in profile.stacks:
        is_idle.append(is_plumbing[stack.frame] and (stack.caller is None or is_idle[stack.caller]))
    lines = {(line.file, line.line): line for line in profile.lines}
    in_workers = [profile.processes[each.process].command == _COMMAND for each in profile.threads]
    for cost in profile.stack_costs:
        if is_idle[cost.stack] and in_workers[cost.thread]:
            frame = profile.frames[profile.stacks[cost.stack].frame]
            if line := lines.get((frame.file, frame.line)):
                _park(line, cost)
            _park(cost, cost)
            cost.waits_for = None


def _is_plumbing(frame: Frame) -> bool:
    return not frame.is_user_code and bool(
        _RAYS_OWN.search(frame.file) or _PYTHONS_OWN.search(frame.file)
    )


def _park(whole: Cost, part: Cost) -> None:
    left_s = {kind: s - part.waits_s.get(kind, 0.0) for kind, s in whole.waits_s.items()}
    whole.waits_s = {kind: seconds for kind, seconds in left_s.items() if seconds > 1e-5}
    whole.import_wait_s = max(0.0, whole.import_wait_s - part.import_wait_s)
    whole.parked_s = min(whole.wait_s, whole.parked_s + part.blocked_s)


class DriverSources:
    """A function that was sent by value names a file of the driver's machine.

    A node may lack that file or, if it is the script, have an older one under its name.
    """

    def __init__(self, script: str | None) -> None:
        self._began_unix_s = time.time()
        self._script = script
        # Taken now, since the file may be edited or deleted during the run.
        self._of_script = _with_restrictions(script) if script else _UNKNOWN

    def add_to(self, profile: Profile) -> None:
        found = {}
        for file in {frame.file for frame in profile.frames if frame.is_user_code}:
            if file == self._script:
                found[file] = self._of_script
            elif file not in profile.sources:
                found[file] = self._if_unchanged(file)
        for file, (text, restrictions) in found.items():
            if text:
                profile.sources[file] = "".join(text)
                profile.restrictions |= restrictions
        for line in profile.lines:
            if text := found.get(line.file, _UNKNOWN)[0]:
                line.source = "".join(text[line.line - 1 : line.line]).rstrip("\n")[:1000] or None

    def _if_unchanged(self, file: str) -> _Source:
        """A file that was written later may hold text that never ran."""
        if not (os.path.isabs(file) and os.path.isfile(file)):  # as for a notebook's cell
            return _with_restrictions(file) if file in linecache.cache else _UNKNOWN
        return _with_restrictions(file) if os.path.getmtime(file) < self._began_unix_s else _UNKNOWN


def _with_restrictions(file: str) -> _Source:
    restrictions = restrictions_of(file) if os.path.isabs(file) else frozenset()
    return linecache.getlines(file), restrictions
