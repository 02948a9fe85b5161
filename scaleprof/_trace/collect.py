"""Sorts a trace's events into its tables as they stream by."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from scaleprof._reports.figures import counted
from scaleprof._trace.events import EventStream
from scaleprof._trace.faults import Faults, shortened
from scaleprof._trace.source import NotATrace, Source
from scaleprof._trace.tables import (
    COPY,
    MEMSET,
    NO_ID,
    NO_TIME,
    Kind,
    Label,
    Thread,
    Trace,
    Work,
    columns,
)
from scaleprof._trace.values import nanoseconds, real_number, whole_number

Event = dict[str, Any]

_MOST_SHARED_BYTES = 48 << 10  # for which Kineto can work out the occupancy
_BLOCKS = "blocks per SM"
_OCCUPANCY = "est. achieved occupancy %"
_EARLY_OCCUPANCY = "theoretical occupancy %"
_STEP = re.compile(r"ProfilerStep#([0-9]{1,15})")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Early traces list these as operators.
_ANNOTATIONS = ("enumerate(Data", "Optimizer.", "DistributedDataParallel.", "DataParallel.")
# These repeat other events, or are the profiler's own.
_UNUSED_CATEGORIES = {
    *("gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range", "overhead"),
    *("xpu_scope_profiler", "external_correlation", "cpu_instant_event"),
}
_UNKNOWN_RUNTIMES = (
    *("privateuse1_runtime", "privateuse1_driver", "mtia_runtime", "glow_runtime", "hpu_op"),
)
_MOST_NAMED_CATEGORIES = 8
_FLOW, _OTHER = "flow event", "other event"


def read_trace(source: Source) -> Trace:
    stream, collector = EventStream(source), _Collector()
    for batch in stream.batches():
        collector.add(batch)
    is_cut_before_events = stream.is_cut_off and not collector.foreign_count
    if not (collector.is_kineto or stream.is_kineto or (is_cut_before_events and stream.has_key)):
        raise NotATrace(source.path, "it has no operators, Python calls or kernels")
    warnings = collector.faults.warnings()
    if count := stream.unreadable_count + collector.unreadable_count:
        warnings.append(f"Left out {counted(count, 'event')} that could not be read.")
    if collector.unread:
        warnings.append(_about_unread(collector.unread))
    if stream.is_cut_off:
        text = "The trace is cut off, so the figures cover only what it holds."
        if not stream.has_all_events:
            text += " Kernels may be missing at any time, so a GPU's utilization is unknown."
        warnings.insert(0, text)
    return collector.finish(stream.metadata, warnings, stream.has_all_events)


def _about_unread(counts: Counter[str]) -> str:
    named = counts.most_common(_MOST_NAMED_CATEGORIES)
    parts = [f"{count:,} of {shortened(category)}" for category, count in named]
    if rest := counts.total() - sum(count for _, count in named):
        parts.append(f"{rest:,} of others")
    return (
        f"Left out the events of categories that scaleprof does not know: {', '.join(parts)}. "
        "If they are an accelerator's work, no figure has it."
    )


class _Collector:
    def __init__(self) -> None:
        self.faults = Faults()
        self.unreadable_count = 0
        self.foreign_count = 0
        self.unread: Counter[str] = Counter()
        self.is_kineto = False
        self._threads: dict[tuple[str, str], Thread] = {}
        self._thread_names: dict[str, str] = {}
        self._labels: dict[tuple[Kind, str, str], int] = {}
        self._label_list: list[Label] = []
        self._kernel_names: dict[str, int] = {}
        self._work, self._blocking_copies = array("q"), array("q")
        self._work_figures = array("d")
        self._steps: list[tuple[int, int, int]] = []
        self._memory, self._unknown_launches = array("q"), array("q")
        self._recordings: list[tuple[int, int]] = []
        self._other_times = {_FLOW: array("q"), _OTHER: array("q")}
        self._unknown_runtimes: set[str] = set()
        self._without_duration: list[Callable[[], None]] = []
        self._count_without_duration = 0
        self._vendor_hint: str | None = None
        self._readers: dict[str, Callable[[Event, int, int], None]] = {
            "kernel": self._add_kernel,
            **dict.fromkeys(["gpu_memcpy", "memcpy"], partial(self._add_copy, COPY)),
            **dict.fromkeys(["gpu_memset", "memset"], partial(self._add_copy, MEMSET)),
            **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime"], self._add_cuda_call),
            **dict.fromkeys(_UNKNOWN_RUNTIMES, self._add_unknown_call),
            "collective_comm": self._add_runtime_call,
            **dict.fromkeys(["xpu_runtime", "xpu_driver"], self._add_xpu_call),
            **dict.fromkeys(["cpu_op", "operator"], partial(self._add_operator, Kind.OPERATOR)),
            "user_annotation": partial(self._add_operator, Kind.ANNOTATION),
            "python_function": self._add_python_call,
        }

    def add(self, events: list[Any]) -> None:
        for event in events:
            try:
                phase = event.get("ph")
                if phase == "X":
                    self._add_span(event)
                elif phase in ("s", "t", "f"):
                    self._add_flow(event)
                elif phase in ("i", "M"):
                    self._add_note(event)
            except (AttributeError, TypeError):  # a list where text or an object belongs
                self.unreadable_count += 1

    def finish(self, metadata: dict[str, Any], warnings: list[str], is_whole: bool) -> Trace:
        return Trace(
            threads=[thread for thread in self._threads.values() if thread.spans],
            thread_names=self._thread_names,
            labels=self._label_list,
            work=Work(*columns(self._work, 8), *columns(self._work_figures, 2)),
            kernel_names=list(self._kernel_names),
            blocking_copies=np.array(self._blocking_copies, np.int64),
            steps=sorted(set(self._steps)),
            memory=self._memory,
            recordings=self._recordings,
            other_times=self._other_times,
            unknown_runtimes=sorted(self._unknown_runtimes),
            unknown_launches=np.array(self._unknown_launches, np.int64),
            is_whole=is_whole,
            vendor_hint=self._vendor_hint,
            metadata=metadata,
            warnings=warnings,
        )

    def _add_span(self, event: Event) -> None:
        # Builds without Kineto give no category.
        category = event.get("cat") or ("cpu_op" if event.get("pid") == "CPU functions" else "")
        start, duration = nanoseconds(event.get("ts")), nanoseconds(event.get("dur"))
        if (read := self._readers.get(category.lower())) is None:
            self._add_unused(event, category, start, duration)
            return
        self.is_kineto = True
        if start is None:
            read(event, NO_TIME, NO_TIME)
        elif duration is None or duration < 0:
            what = "each event whose duration is negative, infinite or not a number"
            self.faults.note(what, event, event.get("dur"))
            self._add_without_duration(partial(read, event, NO_TIME, NO_TIME))
        else:
            read(event, start, start + duration)

    def _add_without_duration(self, add: Callable[[], None]) -> None:
        """A lone one is just left out. Several are a loss like that of events with no times."""
        self._without_duration.append(add)
        self._count_without_duration += 1
        if self._count_without_duration > 1:
            while self._without_duration:
                self._without_duration.pop()()

    def _add_unused(
        self, event: Event, category: str, start: int | None, duration: int | None
    ) -> None:
        self.foreign_count += 1
        if event.get("tid") == "PyTorch Profiler" or category == "Trace":
            self.is_kineto |= event.get("tid") == "PyTorch Profiler"
            if start and duration:
                self._recordings.append((start, start + duration))
        elif category.lower() in _UNUSED_CATEGORIES:
            self._other_times[_OTHER].append(NO_TIME if start is None else start)
        else:
            self.unread[category or "no category"] += 1

    def _thread(self, event: Event) -> Thread:
        key = str(event.get("pid")), str(event.get("tid"))  # early traces mix 7 and "7"
        return self._threads.get(key) or self._threads.setdefault(key, Thread(*key))

    def _label(self, kind: Kind, name: str, call_stack: str = "") -> int:
        if (number := self._labels.get((kind, name, call_stack))) is None:
            number = self._labels[kind, name, call_stack] = len(self._label_list)
            if name.startswith(_ANNOTATIONS):
                kind = Kind.ANNOTATION
            self._label_list.append(Label(kind, name, str(call_stack)))
        return number

    def _add_python_call(self, event: Event, start: int, end: int) -> None:
        name = event.get("name", "")
        label = self._label(Kind.PYTHON, _ADDRESS.sub("", name) if " at 0x" in name else name)
        self._thread(event).spans.extend((start, end, label, NO_ID))

    def _add_runtime_call(self, event: Event, start: int, end: int) -> None:
        name = event.get("name", "")
        label = self._label(Kind.RUNTIME, name)
        self._thread(event).spans.extend((start, end, label, _correlation(event)))

    def _add_cuda_call(self, event: Event, start: int, end: int) -> None:
        if event.get("name", "").startswith("hip"):
            self._vendor_hint = "amd"
        self._vendor_hint = self._vendor_hint or "nvidia"
        self._add_runtime_call(event, start, end)

    def _add_unknown_call(self, event: Event, start: int, end: int) -> None:
        self._unknown_runtimes.add(event["cat"].lower())
        if (correlation := _correlation(event)) != NO_ID:
            self._unknown_launches.append(correlation)
        self._add_runtime_call(event, start, end)

    def _add_xpu_call(self, event: Event, start: int, end: int) -> None:
        self._vendor_hint = "intel"
        self._add_runtime_call(event, start, end)

    def _add_operator(self, kind: Kind, event: Event, start: int, end: int) -> None:
        name, args, thread = event.get("name", ""), event.get("args") or {}, self._thread(event)
        if step := _STEP.fullmatch(name):
            self._steps.append((start, end, int(step[1])))
            label = self._label(Kind.STEP, "ProfilerStep")
        else:
            label = self._label(kind, name, args.get("Call stack") or "")
        thread.spans.extend((start, end, label, _external_id(args)))
        if "Sequence number" in args and (number := whole_number(args["Sequence number"])) != NO_ID:
            side = thread.backward if args.get("Fwd thread id") else thread.forward
            side.extend((start, number))

    def _add_flow(self, event: Event) -> None:
        time = _time(event)
        self._other_times[_FLOW].append(time)
        if event.get("cat") in ("fwdbwd", "forward_backward"):
            key, thread = whole_number(event.get("id")), self._thread(event)
            if key != NO_ID:
                (thread.flow_starts if event["ph"] == "s" else thread.flow_ends).extend((time, key))

    def _add_note(self, event: Event) -> None:
        name, args = event.get("name"), event.get("args") or {}
        if name == "thread_name":
            self._thread_names[str(event.get("tid"))] = str(args.get("name"))
        elif name == "[memory]":
            device = whole_number(args.get("Device Id")) if args.get("Device Type") else NO_ID
            self._memory.extend((_time(event), device, whole_number(args.get("Total Reserved"))))

    def _add_kernel(self, event: Event, start: int, end: int) -> None:
        args = event.get("args") or {}
        blocks = occupancy = math.nan
        if _BLOCKS in args:
            blocks = real_number(args[_BLOCKS])
            if not blocks > 0:
                what = f'each "{_BLOCKS}" that is not a finite number above 0'
                self.faults.note(what, event, args[_BLOCKS])
                blocks = math.nan
        if (key := _OCCUPANCY if _OCCUPANCY in args else _EARLY_OCCUPANCY) in args:
            occupancy = real_number(args[key])
            if not 0 <= occupancy <= 100:
                what = "each occupancy that is not a number from 0 to 100"
                self.faults.note(what, event, args[key])
                occupancy = math.nan
        lacks_occupancy = (
            occupancy == 0 and real_number(args.get("shared memory")) > _MOST_SHARED_BYTES
        )
        name = self._kernel_names.setdefault(str(event.get("name", "")), len(self._kernel_names))
        self._work.extend((start, end, name, *_place_of_work(event, args), lacks_occupancy))
        self._work_figures.extend((blocks, occupancy))

    def _add_copy(self, name: int, event: Event, start: int, end: int) -> None:
        args = event.get("args") or {}
        self._work.extend((start, end, name, *_place_of_work(event, args), False))
        self._work_figures.extend((math.nan, math.nan))
        if "-> Pageable" in str(event.get("name")):
            self._blocking_copies.append(whole_number(args.get("correlation")))


def _time(event: Event) -> int:
    return NO_TIME if (time := nanoseconds(event.get("ts"))) is None else time


def _correlation(event: Event) -> int:
    return whole_number((event.get("args") or {}).get("correlation"))


def _place_of_work(event: Event, args: Event) -> tuple[int, int, int, int]:
    """The device, the stream, the correlation and the external id."""
    device = max(0, whole_number(args.get("device", event.get("pid"))))
    stream = whole_number(args.get("stream", event.get("tid")))
    return device, stream, whole_number(args.get("correlation")), _external_id(args)


def _external_id(args: Event) -> int:
    return whole_number(args.get("External id") or args.get("external id") or None)
