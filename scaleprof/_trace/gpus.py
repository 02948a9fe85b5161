"""One GPU's figures, its timeline, and its rows in the tables of kernels and steps."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from scaleprof._devices.timeline import MAX_POINTS
from scaleprof._model import Device, Kernel, Step
from scaleprof._trace.intervals import Coverage, clipped_lengths
from scaleprof._trace.tables import COPY, Floats, Ints, Trace
from scaleprof._trace.values import whole_or_none
from scaleprof._trace.window import Window

_FINEST_STEP_US = 20  # a saved time has whole microseconds
_AMD_NAMES = ("AMD", "Radeon", "Instinct")


class Gpu:
    def __init__(self, trace: Trace, number: int, window: Window) -> None:
        self._trace, self._number, self._window = trace, number, window
        self._properties = _properties(trace.metadata, number)
        self.id = f"{_vendor(trace, self._properties)}:{number}"
        is_here = trace.work.device == number
        self.work_rows = np.flatnonzero(is_here)
        self.kernel_rows = np.flatnonzero(is_here & (trace.work.name >= 0))
        self.kernels = trace.work.where(self.kernel_rows)
        self.kernel_ns = (self.kernels.end - self.kernels.start).astype(float)
        self._copies = trace.work.where(is_here & (trace.work.name == COPY))
        self.busy = Coverage(self.kernels.start, self.kernels.end)

    def device(self, host: str | None) -> Device:
        start, end = self._window.start, self._window.end
        busy_ns = self.busy.within(start, end)
        name, memory_bytes = self._properties.get("name"), self._properties.get("totalGlobalMem")
        device = Device(
            id=self.id,
            host=host,
            name=name if name and isinstance(name, str) else None,
            used_by_job=True,
            follows_job=len(self.kernel_rows) > 0,
            utilization_pct=_pct(busy_ns, end - start),
            busy_s=busy_ns / 1e9,
            idle_s=max(0.0, end - start - busy_ns) / 1e9,
            total_memory_bytes=whole_or_none(memory_bytes) or None,
            job_peak_memory_bytes=self._trace.reserved_bytes.get(self._number),
            kernel_count=len(self.kernel_rows),
            kernel_s=float(self.kernel_ns.sum()) / 1e9,
            copy_s=float((self._copies.end - self._copies.start).sum(dtype=float)) / 1e9,
            timeline=self._timeline(),
        )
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
        shares = np.minimum(100.0, 100 * self.busy.between(edges) / np.diff(edges))
        return {
            "time_s": ((edges[1:] - start) / 1e9).tolist(),
            "utilization_pct": shares.round(2).tolist(),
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
            yield dataclasses.replace(
                self._window.step(span),
                device=self.id,
                utilization_pct=_pct(self.busy.within(start, end), end - start),
                kernel_s=kernel_time.within(start, end) / 1e9,
                copy_s=copy_time.within(start, end) / 1e9,
            )


def _properties(metadata: dict[str, Any], number: int) -> dict[str, Any]:
    listed = metadata.get("deviceProperties") or metadata.get("computeProperties")
    for position, entry in enumerate(listed if isinstance(listed, list) else ()):
        if isinstance(entry, dict) and whole_or_none(entry.get("id", position)) == number:
            return entry
    return {}


def _vendor(trace: Trace, properties: dict[str, Any]) -> str:
    name = str(properties.get("name"))
    if properties.get("warpSize") == 64 or any(mark in name for mark in _AMD_NAMES):
        return "amd"
    return trace.vendor_hint or "nvidia"


def _pct(part: float, whole: float) -> float | None:
    return min(100.0, float(100 * part / whole)) if whole else None


def _mean(values: Floats, weights: Floats) -> float | None:
    known = ~np.isnan(values)
    total = weights[known].sum()
    return float((values[known] * weights[known]).sum() / total) if total else None
