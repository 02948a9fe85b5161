"""The run over time in the Trace Event Format, which Perfetto and Chrome read."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator

import scaleprof
from scaleprof._exports.call_paths import CallPaths, frame_name, wait_name
from scaleprof._exports.trace_counters import Counter, counters, shortest_step_us
from scaleprof._exports.trace_slices import WAITING, flame_chart, microseconds, outline
from scaleprof._model import Moment, Profile, Step
from scaleprof._reports import labels
from scaleprof._reports.text import printable

_Event = dict[str, object]

_STEP_FIGURES = ("utilization_pct", "kernel_s", "copy_s")
_FIRST_FREE_ID = 1 << 22  # Linux gives no larger pid


def to_chrome_trace(profile: Profile) -> str:
    about = {
        "exporter": f"scaleprof@{scaleprof.__version__}",
        "command": printable(labels.title(profile)),
    }
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    events = ",\n".join(map(encode, _Trace(profile).events()))
    return f'{{"otherData":{encode(about)},"displayTimeUnit":"ms","traceEvents":[\n{events}\n]}}\n'


class _Trace:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._paths = CallPaths(profile)
        self._free_ids = itertools.count(_FIRST_FREE_ID)
        self._pids: list[int] = []
        taken = set()
        for process in profile.processes:  # a pid is unique only on its host, and at one time
            is_usable = 0 < process.pid < _FIRST_FREE_ID and process.pid not in taken
            self._pids.append(process.pid if is_usable else next(self._free_ids))
            taken.add(process.pid)

    def events(self) -> Iterator[_Event]:
        profile = self._profile
        for place, device in enumerate(profile.devices):
            pid = next(self._free_ids)
            name = printable(f"{device.id} ({device.name})" if device.name else device.id)
            yield from _named_process(pid, name, place)
            yield from self._counters(pid, counters(device.timeline))
        step_us = shortest_step_us(process.timeline for process in profile.processes)
        for index, (pid, process) in enumerate(zip(self._pids, profile.processes, strict=True)):
            title = self._paths.process_titles[index]
            yield from _named_process(pid, title, len(profile.devices) + index)
            yield from self._counters(pid, counters(process.timeline, step_us, profile.elapsed_s))
        yield from self._steps()
        yield from self._threads()

    def _track(self, pid: int, name: str, slices: list[_Event]) -> Iterator[_Event]:
        if slices:
            place = {"pid": pid, "tid": next(self._free_ids)}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": printable(name)}}
            yield from (each | place for each in slices)

    def _counters(self, pid: int, found: Iterator[Counter]) -> Iterator[_Event]:
        for counter in found:
            common = {"ph": "C", "name": counter.name, "pid": pid}
            for time_us, value in counter.points:
                yield common | {"ts": time_us, "args": {counter.unit: value}}
            marks = [_slice("no reading", "unknown", *gap) for gap in counter.gaps]
            yield from self._track(pid, f"{counter.name} unknown", marks)

    def _steps(self) -> Iterator[_Event]:
        tracks: defaultdict[tuple[int, str | None], list[Step]] = defaultdict(list)
        for step in sorted(self._profile.steps, key=lambda step: step.start_s):
            tracks[step.process, step.device].append(step)
        for (process, device), steps in tracks.items():
            slices, end_us = [], 0
            for step in steps:
                start_us = max(end_us, microseconds(step.start_s))
                end_us = max(start_us, microseconds(step.start_s + step.duration_s))
                figures = ((key, getattr(step, key)) for key in _STEP_FIGURES)
                known = {key: round(value, 6) for key, value in figures if value is not None}
                slices.append(_slice(f"step {step.number}", "step", start_us, end_us, **known))
            name = f"steps on {device}" if device else "steps"
            yield from self._track(self._pids[process], name, slices)

    def _threads(self) -> Iterator[_Event]:
        frames = self._profile.frames
        short_files = labels.short_file_names(frames)
        path_of = functools.cache(lambda stack: outline(self._paths.path(stack), frames))

        @functools.cache
        def looks(index: int) -> tuple[str, str]:
            if index == WAITING:
                return wait_name(), "wait"
            frame = frames[index]
            return frame_name(frame, short_files), "user" if frame.is_user_code else "library"

        by_thread: defaultdict[int, list[Moment]] = defaultdict(list)
        for moment in self._profile.moments:
            by_thread[moment.thread].append(moment)
        for index, moments in sorted(by_thread.items()):
            thread = self._profile.threads[index]
            boxes = flame_chart(moments, path_of)
            slices = [_slice(*looks(box.frame), box.start_us, box.end_us) for box in boxes]
            yield from self._track(self._pids[thread.process], thread.name, slices)


def _named_process(pid: int, name: str, place: int) -> Iterator[_Event]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": place}}


def _slice(name: str, category: str, start_us: int, end_us: int, **figures: float) -> _Event:
    event: _Event = {"ph": "X", "name": name, "cat": category, "ts": start_us}
    return event | {"dur": end_us - start_us} | ({"args": figures} if figures else {})
