"""Picks the one thread of each process whose lines answer for a device's time and energy."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from scaleprof._activity import Span, ThreadKey

SpansByThread = dict[ThreadKey, list[Span]]

# A main thread that waits for less, as on a data loader's queue, still drives the device.
_HANDOVER_S = 1.0
_FORGET_AFTER_S = 60.0


@dataclass(slots=True)
class _Process:
    driver: ThreadKey | None = None
    main_worked_until_s: float = -math.inf
    seen_s: float = -math.inf


class DrivingThreads:
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}  # in the order first seen

    def choose(
        self,
        start_s: float,
        end_s: float,
        batch: SpansByThread,
        later_batches: Collection[SpansByThread],
    ) -> dict[int, ThreadKey]:
        """The driving thread of each process in the batch, oldest process first."""
        by_pid: defaultdict[int, SpansByThread] = defaultdict(dict)
        for thread, spans in batch.items():
            by_pid[thread.pid][thread] = spans
        newcomers = [pid for pid in by_pid if pid not in self._processes]
        for pid in sorted(newcomers, key=lambda pid: min(map(min, by_pid[pid].values()))):
            self._processes[pid] = _Process()
        drivers = {}
        for pid, process in list(self._processes.items()):
            if pid in by_pid:
                process.seen_s = end_s
                process.driver = _driver(process, start_s, end_s, by_pid[pid], later_batches)
                drivers[pid] = process.driver
            elif process.seen_s < start_s - _FORGET_AFTER_S:
                del self._processes[pid]
        return drivers


def _driver(
    process: _Process,
    start_s: float,
    end_s: float,
    threads: SpansByThread,
    later_batches: Collection[SpansByThread],
) -> ThreadKey:
    main = next((thread for thread in threads if thread.is_main), None)
    work_s = {
        thread: seconds
        for thread, spans in threads.items()
        if (seconds := _work_s(spans, start_s, end_s))
    }
    if main is not None:
        if main in work_s:
            process.main_worked_until_s = end_s
            return main
        handover_s = process.main_worked_until_s + _HANDOVER_S
        if not work_s or _works_between(main, end_s, handover_s, later_batches):
            return main
    if process.driver is not None and process.driver in work_s:
        return process.driver
    return max(threads, key=lambda thread: (work_s.get(thread, 0.0), -thread.number))


def _work_s(spans: list[Span], start_s: float, end_s: float) -> float:
    return sum(
        max(0.0, min(span.end_s, end_s) - max(span.start_s, start_s))
        for span in spans
        if not span.waits_for_others
    )


def _works_between(
    thread: ThreadKey, start_s: float, end_s: float, batches: Collection[SpansByThread]
) -> bool:
    return start_s < end_s and any(
        _work_s(batch.get(thread, []), start_s, end_s) for batch in batches
    )
