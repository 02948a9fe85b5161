"""How busy each process keeps an NVIDIA GPU."""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import pynvml

from scaleprof._devices.nvml_calls import ask

# The driver takes a sample at least once a second.
_FRESH_US = 1_500_000


class ProcessUtilization:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._newest_us = 0
        self._pct_by_pid: dict[int, float] = {}

    def read(self, listed_pids: Collection[int], is_idle: bool) -> dict[int, float]:
        """The utilization of those listed processes for which the driver tells it."""
        now_us = time.time_ns() // 1000
        # The lower bound also recovers from a clock that was set back.
        since_us = self._newest_us if 0 <= now_us - self._newest_us < _FRESH_US else 0
        since_us = since_us or now_us - _FRESH_US
        # With nothing new the driver raises NotFound, and it may repeat old samples instead.
        samples = ask(pynvml.nvmlDeviceGetProcessUtilization, self._handle, since_us) or []
        if fresh := [sample for sample in samples if sample.timeStamp > since_us]:
            self._newest_us = max(sample.timeStamp for sample in fresh)
            self._pct_by_pid = _means_by_pid(fresh)
        elif is_idle or since_us != self._newest_us:
            self._pct_by_pid = {}
        # In a container the samples may be under host pids and the list under the container's.
        if not any(pid in self._pct_by_pid for pid in listed_pids):
            return {}
        return {pid: self._pct_by_pid.get(pid, 0.0) for pid in listed_pids}  # idle ones have none


def _means_by_pid(samples: list[Any]) -> dict[int, float]:
    by_pid: defaultdict[int, list[int]] = defaultdict(list)
    for sample in samples:
        by_pid[sample.pid].append(sample.smUtil)
    means = {}
    for pid, values in by_pid.items():
        # Where all are impossible they are passed on, so that the run warns of them.
        possible = [value for value in values if value <= 100] or values
        means[pid] = sum(possible) / len(possible)
    return means
