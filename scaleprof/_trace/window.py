"""The stretch of a trace that its figures cover, and the steps in it, as TensorBoard chose them."""

from typing import NamedTuple

import numpy as np

from scaleprof._model import Step
from scaleprof._trace.host import Host, Origins
from scaleprof._trace.tables import NO_ID, Trace, Work

_LEAST_SHARE_IN_LAST_STEP = 0.8  # with less of the work of the one before, tracing missed some


class Span(NamedTuple):
    start: int
    end: int
    number: int = 0


class Window(NamedTuple):
    start: int
    end: int
    steps: list[Span]
    dropped_steps: list[Span]

    def seconds(self, time: int) -> float:
        return (time - self.start) / 1e9

    def step(self, span: Span) -> Step:
        duration_s = (span.end - span.start) / 1e9
        return Step(
            process=0, number=span.number, start_s=self.seconds(span.start), duration_s=duration_s
        )


def choose_window(trace: Trace, host: Host) -> Window:
    steps = [Span(*step) for step in trace.steps]
    if steps:
        kept = _following_the_device(steps, trace.work, host.launches)
        window = Window(kept[0].start, kept[-1].end, kept, steps[len(kept) :])
    elif host.operator_extent and len(trace.work.start):
        (whole,) = _following_the_device([Span(*host.operator_extent)], trace.work, host.launches)
        window = Window(whole.start, whole.end, [], [])
    else:
        return _everything(trace, host)
    return window if window.end > window.start else _everything(trace, host)


def _everything(trace: Trace, host: Host) -> Window:
    times = [trace.work.start, trace.work.end, *(track.times[[0, -1]] for track in host.tracks)]
    known = np.concatenate(times)
    return (
        Window(int(known.min()), int(known.max()), [], []) if len(known) else Window(0, 0, [], [])
    )


def _following_the_device(steps: list[Span], work: Work, launches: Origins) -> list[Span]:
    """Each step lasts until the work that it launched is done, and then the next one starts."""
    starts, ends, _ = np.array(steps).T
    step_of = np.searchsorted(starts, launches.start, side="right") - 1
    is_launched = (launches.thread != NO_ID) & (step_of >= 0) & (launches.end <= ends[step_of])
    if not is_launched.any():
        return steps
    np.maximum.at(ends, step_of[is_launched], work.end[is_launched])
    counts = np.bincount(step_of[is_launched])  # it ends at the last step with any work
    reached = steps[0].start
    if counts[0]:
        first_start = work.start[is_launched & (step_of == 0)].min()
        reached = int(work.end[~is_launched & (work.end < first_start)].max(initial=reached))
    kept = []
    for step, end in zip(steps[: len(counts)], ends.tolist(), strict=False):
        start = max(reached, step.start)
        reached = max(start, end)
        kept.append(Span(start, reached, step.number))
    is_last_short = len(counts) > 1 and counts[-1] < _LEAST_SHARE_IN_LAST_STEP * counts[-2]
    return kept[:-1] if is_last_short else kept
