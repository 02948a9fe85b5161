"""One GPU's figures, its timeline, and its rows in the tables of kernels and steps."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from scaleprof._devices.timeline import MAX_POINTS
from scaleprof._model import Device, Kernel, Step
from scaleprof._trace.identity import Identity
from scaleprof._trace.intervals import Coverage, clipped_lengths
from scaleprof._trace.tables import COPY, Floats, Ints, Trace
from scaleprof._trace.untimed import Untimed
from scaleprof._trace.window import Window

_FINEST_STEP_US = 20  # a saved time has whole microseconds
# A utilization stands if the kernels that are left out could not raise it by more than this.
_MOST_DOUBT = 0.01


class Gpu:
    def __init__(
        self, trace: Trace, number: int, identity: Identity, window: Window, untimed: Untimed
    ) -> None:
        self._trace, self._identity, self._window = trace, identity, window
        self.id = identity.id
        is_here = trace.work.device == number
        self.work_rows = np.flatnonzero(is_here)
        self.kernel_rows = np.flatnonzero(is_here & (trace.work.name >= 0))
        self.kernels = trace.work.where(self.kernel_rows)
        self.kernel_ns = (self.kernels.end - self.kernels.start).astype(float)
        self._copies = trace.work.where(is_here & (trace.work.name == COPY))
        self.busy = Coverage(self.kernels.start, self.kernels.end)
        self._knows_copies = not untimed.lacks_copies(number)
        starts, ends = untimed.lost_kernel_times(number, self.kernels)
        self._knows_kernels = len(self.kernel_rows) > 0 or not len(starts)
        if not trace.is_whole:  # events are not in the order of time, so any kernel may be missing
            starts, ends = np.array([[window.start], [window.end]])
        self._busy_at_most = self.busy
        if len(starts):
            starts, ends = np.clip([starts, ends], window.start, window.end)
            self._busy_at_most = Coverage(
                np.append(self.kernels.start, starts), np.append(self.kernels.end, ends)
            )
        self.knows_utilization = self._is_known(window.start, window.end)

    def _is_known(self, start: int, end: int) -> bool:
        doubt_ns = self._busy_at_most.within(start, end) - self.busy.within(start, end)
        return self._knows_kernels and doubt_ns <= _MOST_DOUBT * (end - start)

    def device(self, host: str | None) -> Device:
        device = Device(
            id=self.id,
            host=host,
            name=self._identity.name,
            used_by_job=True,
            total_memory_bytes=self._identity.total_memory_bytes,
            job_peak_memory_bytes=self._identity.peak_memory_bytes,
            timeline=self._timeline(),
        )
        if self._knows_kernels:
            device.kernel_count = len(self.kernel_rows)
            device.kernel_s = float(self.kernel_ns.sum()) / 1e9
        if self._knows_copies:
            device.copy_s = float((self._copies.end - self._copies.start).sum(dtype=float)) / 1e9
        if self.knows_utilization:
            start, end = self._window.start, self._window.end
            busy_ns = self.busy.within(start, end)
            device.follows_job = len(self.kernel_rows) > 0
            device.utilization_pct = _pct(busy_ns, end - start)
            device.busy_s, device.idle_s = busy_ns / 1e9, max(0.0, end - start - busy_ns) / 1e9
            self._add_estimates(device)
        return device

    def _add_estimates(self, device: Device) -> None:
        kernels, start, end = self.kernels, self._window.start, self._window.end
        if (known := ~np.isnan(kernels.blocks_per_sm)).any():
            filled = Coverage(
                kernels.start[known], kernels.end[known], kernels.blocks_per_sm[known]
            )
            device.sm_efficiency_pct = _pct(filled.within(start, end), end - start)
        lengths = clipped_lengths(kernels.start, kernels.end, start, end)
        device.occupancy_pct = _mean(kernels.occupancy_pct, lengths)
        if device.occupancy_pct is not None:
            lacking = lengths * kernels.lacks_occupancy
            device.known_occupancy_pct = _mean(kernels.occupancy_pct, lengths - lacking)
            device.unknown_occupancy_share_pct = _pct(lacking.sum(), lengths.sum())

    def _timeline(self) -> dict[str, list[float | None]]:
        start, end = self._window.start, self._window.end
        step = 1000 * max(_FINEST_STEP_US, -((start - end) // (1000 * MAX_POINTS)))
        # A last step that is much shorter than the others joins the one before.
        edges = np.array([*range(start, max(end - step // 2, min(start + 1, end)), step), end])
        busy_ns, lengths = self.busy.between(edges), np.diff(edges)
        shares = np.minimum(100.0, 100 * busy_ns / lengths).round(2).tolist()
        in_doubt = self._busy_at_most.between(edges) - busy_ns > _MOST_DOUBT * lengths
        for index in np.flatnonzero(in_doubt | (not self._knows_kernels)):
            shares[index] = None
        return {
            "time_s": ((edges[1:] - start) / 1e9).tolist(),
            "utilization_pct": shares,
            "memory_bytes": [None] * len(shares),
            "power_w": [None] * len(shares),
        }

    def kernel_table(self) -> Iterator[tuple[Kernel, Ints]]:
        """Each with its runs, as indexes into `kernels`."""
        kernels = self.kernels
        order = np.argsort(kernels.name, kind="stable")
        for runs in np.split(order, np.flatnonzero(np.diff(kernels.name[order])) + 1):
            if len(runs):
                lengths = self.kernel_ns[runs]
                known_lengths = np.where(kernels.lacks_occupancy[runs], 0.0, lengths)
                kernel = Kernel(
                    device=self.id,
                    name=self._trace.kernel_names[kernels.name[runs[0]]],
                    count=len(runs),
                    total_s=float(lengths.sum()) / 1e9,
                    longest_s=float(lengths.max()) / 1e9,
                    blocks_per_sm=_mean(kernels.blocks_per_sm[runs], lengths),
                    occupancy_pct=_mean(kernels.occupancy_pct[runs], known_lengths),
                )
                yield kernel, runs

    def step_table(self) -> Iterator[Step]:
        kernel_time = Coverage(self.kernels.start, self.kernels.end, cap=math.inf)
        copy_time = Coverage(self._copies.start, self._copies.end, cap=math.inf)
        for span in self._window.steps:
            start, end = span.start, span.end
            step = dataclasses.replace(self._window.step(span), device=self.id)
            if self._is_known(start, end):
                step.utilization_pct = _pct(self.busy.within(start, end), end - start)
                step.kernel_s = kernel_time.within(start, end) / 1e9
            if self._knows_copies:
                step.copy_s = copy_time.within(start, end) / 1e9
            yield step


def _pct(part: float, whole: float) -> float | None:
    return min(100.0, float(100 * part / whole)) if whole else None


def _mean(values: Floats, weights: Floats) -> float | None:
    known = ~np.isnan(values)
    total = weights[known].sum()
    return float((values[known] * weights[known]).sum() / total) if total else None
