"""Takes the events that have no believable times out of a trace, and tells what that costs."""

from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from scaleprof._reports.figures import counted
from scaleprof._trace.host import find_launches
from scaleprof._trace.period import Flags, Period, find_period, is_blank
from scaleprof._trace.tables import COPY, NO_ID, Ints, Kind, Thread, Trace, Work, columns

_EARLIEST, _LATEST = -4 * 10**18, 4 * 10**18
# With more of the calls missing, too much of their time would go to their callers.
_MOST_LOST_CALLS_SHARE = 0.01
_NOUNS = {
    Kind.STEP: "step",
    Kind.PYTHON: "Python call",
    Kind.ANNOTATION: "annotation",
    Kind.OPERATOR: "operator",
    Kind.RUNTIME: "runtime call",
}


class Untimed:
    def __init__(self, trace: Trace) -> None:
        self._counts: Counter[str] = Counter()
        period = find_period(trace)
        kinds = np.array([label.kind for label in trace.labels], np.int8)
        lost_calls = all_calls = 0
        for thread in trace.threads:
            all_calls += int((kinds[columns(thread.spans, 4)[2]] != Kind.RUNTIME).sum())
            for kind, count in enumerate(np.bincount(kinds[self._sift_spans(thread, period)])):
                self._counts[_NOUNS[Kind(kind)]] += int(count)
                lost_calls += int(count) * (kind != Kind.RUNTIME)
        self.lacks_calls = lost_calls > _MOST_LOST_CALLS_SHARE * all_calls
        trace.threads = [thread for thread in trace.threads if thread.spans]
        trace.steps = [
            (start, end, number)
            for start, end, number in trace.steps
            if max(0, period.start) <= start <= end <= period.end and end
        ]
        self._sift_work(trace, period)
        self.reserved_bytes = self._peaks(trace, period)
        for noun, times in trace.other_times.items():
            self._counts[noun] += int((~period.holds_instants(columns(times, 1)[0])).sum())

    @property
    def devices(self) -> set[int]:
        return set(self._work.device.tolist())

    def lacks_copies(self, device: int) -> bool:
        return bool(((self._work.device == device) & (self._work.name == COPY)).any())

    def lost_kernel_times(self, device: int, timed: Work) -> tuple[Ints, Ints]:
        """For each of the device's kernels without times, the earliest start and the latest end.

        A stream runs its kernels in the order of their launches, which the correlations have.
        """
        is_lost = (self._work.device == device) & (self._work.name >= 0)
        lost, starts = self._work.where(is_lost), self._launch_times[is_lost]
        ends = np.full(len(starts), _LATEST)
        for stream in np.unique(lost.stream):
            rows = np.flatnonzero((lost.stream == stream) & (lost.correlation != NO_ID))
            others = timed.where((timed.stream == stream) & (timed.correlation != NO_ID))
            others = others.where(np.argsort(others.correlation, kind="stable"))
            before = np.searchsorted(others.correlation, lost.correlation[rows], "left")
            after = np.searchsorted(others.correlation, lost.correlation[rows], "right")
            starts[rows] = np.maximum(starts[rows], np.append(_EARLIEST, others.end)[before])
            ends[rows] = np.append(others.start, _LATEST)[after]
        # Where the order is at odds with the times, it proves nothing.
        is_odd = starts > ends
        return np.where(is_odd, _EARLIEST, starts), np.where(is_odd, _LATEST, ends)

    def warnings(self) -> Iterator[str]:
        if counts := +self._counts:
            parts = ", ".join(counted(count, noun) for noun, count in counts.most_common())
            text = (
                f"Some events have no times, or times far from the rest, and are left out: {parts}."
            )
            if self.lacks_calls:
                text += " So the lines have no busy or idle time of a GPU."
            yield text

    def _sift_spans(self, thread: Thread, period: Period) -> Ints:
        """Gives the labels of those that it drops."""
        starts, ends, labels, _ = columns(thread.spans, 4)
        is_timed = period.holds_spans(starts, ends) & ~is_blank(starts, ends)
        if not is_timed.all():
            thread.spans = _rows(thread.spans, 4, is_timed)
            for name in ("forward", "backward"):
                rows = getattr(thread, name)
                setattr(
                    thread, name, _rows(rows, 2, np.isin(columns(rows, 2)[0], starts[is_timed]))
                )
        for name in ("flow_starts", "flow_ends"):
            rows = getattr(thread, name)
            setattr(thread, name, _rows(rows, 2, period.holds_instants(columns(rows, 2)[0])))
        lost: Ints = labels[~is_timed]
        return lost

    def _sift_work(self, trace: Trace, period: Period) -> None:
        work = trace.work
        is_timed = period.holds_spans(work.start, work.end)
        launch_times = np.full(len(is_timed), _EARLIEST)
        if not is_timed.all() or len(period.burst_starts) > 1 or period.start <= 0:
            launches = find_launches(trace)
            is_launched = launches.thread != NO_ID
            launch_times[is_launched] = launches.start[is_launched]
            is_early = (work.start <= 0) & (work.start < launches.start)
            is_timed &= ~(is_launched & (is_early | period.are_apart(work.start, launches.start)))
            # In a trace that starts at 0, only a lost launch gives such a kernel away.
            is_timed &= ~(is_blank(work.start, work.end) & (work.correlation != NO_ID))
        self._work, self._launch_times = work.where(~is_timed), launch_times[~is_timed]
        if len(self._launch_times):
            trace.work = work.where(is_timed)
        self._counts["kernel"] += int((self._work.name >= 0).sum())
        self._counts["device memory operation"] += int((self._work.name < 0).sum())

    def _peaks(self, trace: Trace, period: Period) -> dict[int, int | None]:
        """The most that the allocator reserved on each device. None if that event has no time."""
        times, devices, sizes = columns(trace.memory, 3)
        is_timed = period.holds_instants(times)
        self._counts["memory event"] += int((~is_timed).sum())
        peaks: dict[int, int | None] = {}
        for device in np.unique(devices[(devices != NO_ID) & (sizes > 0)]).tolist():
            is_here = devices == device
            peak = int(sizes[is_here].max())
            peaks[device] = peak if (is_here & is_timed & (sizes == peak)).any() else None
        return peaks


def _rows(rows: "array[int]", width: int, chosen: Flags) -> "array[int]":
    return array("q", columns(rows, width).T[chosen].tobytes())
