"""Turns what was collected into the profile's lines, stacks and processes."""

import os

from scaleprof._activity import LineKey
from scaleprof._landmarks import SPINNING_KINDS
from scaleprof._model import (
    Cost,
    Frame,
    Line,
    LineDevice,
    Process,
    Profile,
    Stack,
    StackCost,
    ThreadGroup,
)
from scaleprof._record.frames import StackNode
from scaleprof._record.groups import Group, ThreadPlace
from scaleprof._record.line_memory import fill_in_peaks
from scaleprof._record.processes import JobProcess
from scaleprof._record.roles import Identity, identify
from scaleprof._record.settings import Settings
from scaleprof._record.sources import Sources
from scaleprof._record.thinning import Thinner
from scaleprof._record.timelines import moments, timeline
from scaleprof._record.wait_kinds import Setting, WaitKinds


class Assembler:
    """Fills a profile that has only its run's own facts so far. Changes nothing collected."""

    def __init__(self, profile: Profile, sources: Sources, settings: Settings) -> None:
        self._profile = profile
        self._sources = sources
        self._settings = settings
        self._listed: dict[Group, tuple[int, dict[StackNode, StackNode]]] = {}
        self._wait_kinds = WaitKinds()
        self._lines: dict[LineKey, Line] = {}
        self._stack_indexes: dict[StackNode, int] = {}
        self._link_indexes: dict[tuple[int, int | None], int] = {}  # by frame and caller
        self._frame_indexes: dict[tuple[str, int, str, bool], int] = {}

    def fill(
        self, processes: list[JobProcess], devices_by_line: dict[LineKey, dict[str, LineDevice]]
    ) -> None:
        profile = self._profile
        groups = {
            process: [group for fold in process.folds for group in fold.groups.values()]
            for process in processes
        }
        thinner = Thinner([each for own in groups.values() for each in own], devices_by_line)
        for process, identity in identify(processes).items():
            setting = Setting(identity.rank is not None, has_device=any(devices_by_line.values()))
            for group in groups[process]:
                stacks = thinner.thinned(group, groups[process], is_merged=process.count > 1)
                self._add_threads(group, stacks, setting)
            self._list(process, identity)
            if profile.elapsed_s:
                history, elapsed_s = process.history, profile.elapsed_s
                profile.processes[-1].timeline = timeline(history, elapsed_s)
                profile.moments += moments(history, elapsed_s, len(processes), self._indexes_of)
        self._fill_in_zeros(processes)
        for key, line in self._lines.items():
            line.devices = devices_by_line.get(key, {})
            line.source = self._sources.line(*key)
        if self._settings.memory:
            fill_in_peaks(self._lines.values())
        profile.lines = sorted(self._lines.values(), key=lambda line: -line.ranked_s)
        for file in sorted({frame.file for frame in profile.frames if frame.is_user_code}):
            if (source := self._sources.source(file)) and source.text is not None:
                profile.sources[file] = source.text

        # The kernel's count for the first process leaves out descendants that nobody waited for.
        attributed_s = sum(line.cpu_s for line in profile.lines)
        listed_s = sum(process.cpu_s or 0.0 for process in profile.processes)
        profile.cpu_s = max(profile.cpu_s or 0.0, listed_s, attributed_s)
        profile.unattributed_cpu_s = profile.cpu_s - attributed_s

    def _fill_in_zeros(self, processes: list[JobProcess]) -> None:
        """Where a figure was measured, a line that has none of it has 0."""
        lines = self._lines.values()
        has_growth = any(fold.growth.is_measured for each in processes for fold in each.folds)
        is_measured = {
            "memory_growth_bytes": has_growth,
            "mapped_growth_bytes": has_growth,
            "await_s": any(line.await_s is not None for line in lines),
        }
        for name in filter(is_measured.__getitem__, is_measured):
            for line in lines:
                setattr(line, name, getattr(line, name) or 0)

    def _indexes_of(self, place: ThreadPlace) -> tuple[int, int]:
        group, node = place
        thread, stacks = self._listed[group]
        return thread, self._stack_index(stacks.get(node, node))

    def _list(self, process: JobProcess, identity: Identity) -> None:
        parent = process.parent
        self._profile.processes.append(
            Process(
                pid=process.pid,
                parent_pid=parent.entry.pid
                if parent and parent.merged_into
                else process.parent_pid,
                host=os.uname().nodename,
                role=identity.role,
                count=process.count,
                rank=identity.rank,
                owner_rank=identity.owner_rank,
                command=process.command,
                cpu_s=process.cpu_s,
                peak_rss_bytes=process.peak_rss_bytes,
                peak_private_bytes=process.peak_private_bytes,
                profiled=bool(process.folds),
            )
        )

    def _add_threads(
        self, group: Group, stacks: dict[StackNode, StackNode], setting: Setting
    ) -> None:
        """For the process that is listed next."""
        threads = self._profile.threads
        self._listed[group] = len(threads), stacks
        parked_s = group.parked_s()
        entries: dict[tuple[int, str | None, bool], StackCost] = {}
        for node, cost in group.costs.items():
            if cost.is_blank:
                continue
            entry = StackCost(thread=len(threads), stack=self._stack_index(stacks[node]))
            entry.add(cost)
            entry.parked_s = parked_s[node]
            self._wait_kinds.explain(entry, node, setting)
            self._line(stacks[node]).add(entry)
            if stacks[node].function != node.function and entry.waits_for not in SPINNING_KINDS:
                entry.waits_for = None  # so that brief calls share an entry
            alike = entries.setdefault((entry.stack, entry.waits_for, node.is_importing), entry)
            if alike is not entry:
                alike.add(entry)
        self._profile.stack_costs += entries.values()
        threads.append(
            ThreadGroup(
                process=len(self._profile.processes),
                name=group.name,
                count=group.count,
                is_main=group.is_main,
                wall_s=sum(cost.wall_s for cost in group.costs.values()),
            )
        )

    def _line(self, node: StackNode) -> Cost:
        key, frame = node.charged_line, node.charged_frame
        if key not in self._lines:
            self._lines[key] = Line(
                file=key[0],
                line=key[1],
                function=frame.enclosing_function,
                is_user_code=frame.is_user_code,
            )
        return self._lines[key]

    def _stack_index(self, leaf: StackNode) -> int:
        unlisted = []
        node: StackNode | None = leaf
        while node and node not in self._stack_indexes:
            unlisted.append(node)
            node = node.caller
        for node in reversed(unlisted):
            caller = self._stack_indexes[node.caller] if node.caller else None
            frame, stacks = self._frame_index(node), self._profile.stacks
            self._stack_indexes[node] = self._link_indexes.setdefault((frame, caller), len(stacks))
            if self._stack_indexes[node] == len(stacks):
                stacks.append(Stack(frame=frame, caller=caller))
        return self._stack_indexes[leaf]

    def _frame_index(self, node: StackNode) -> int:
        key = node.function.file, node.line, node.function.name, node.is_user_code
        if key not in self._frame_indexes:
            self._frame_indexes[key] = len(self._profile.frames)
            frame = Frame(file=key[0], line=key[1], function=key[2], is_user_code=key[3])
            self._profile.frames.append(frame)
        return self._frame_indexes[key]
