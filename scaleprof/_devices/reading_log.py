"""A device's readings and holders, kept until the fit has taken them."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from scaleprof._devices.backend import Reading
from scaleprof._devices.series import Interval
from scaleprof._devices.stays import Stint


class Logged(NamedTuple):
    """The numbers that the log holds for each reading. NaN is unknown."""

    start_s: float
    end_s: float
    taken_s: float  # NaN if the reading only stands in for one that never came
    utilization_pct: float
    power_w: float
    memory_bytes: float


class Listing(NamedTuple):
    """The memory in one list of the device's processes. NaN is unknown."""

    time_s: float
    job_count: int  # of processes
    job_bytes: float
    tenant_count: int
    tenant_bytes: float


class ReadingLog:
    def __init__(self) -> None:
        self.numbers = array("d")
        self.stints: list[Stint] = []  # each with the processes that held the device
        self.listings: list[Listing] = []

    def add_reading(self, interval: Interval, taken_s: float) -> None:
        start_s, end_s, reading = interval
        pct, power_w, memory_bytes = reading.utilization_pct, reading.power_w, reading.memory_bytes
        self.numbers.extend(
            (
                start_s,
                end_s,
                taken_s,
                math.nan if pct is None else pct,
                math.nan if power_w is None else power_w,
                math.nan if memory_bytes is None else memory_bytes,
            )
        )

    def add_listing(
        self, time_s: float, reading: Reading, job_pids: Mapping[int, int | None]
    ) -> None:
        job: list[float] = []
        tenants: list[float] = []
        for use in reading.processes or ():
            # A driver that cannot tell a process's memory may give 0, as in a container.
            (job if job_pids.get(use.pid) else tenants).append(use.memory_bytes or math.nan)
        taken_s = reading.arrived_s or time_s
        self.listings.append(Listing(taken_s, len(job), sum(job), len(tenants), sum(tenants)))

    def add_holders(self, stint: Stint) -> None:
        if self.stints and self.stints[-1].pids == stint.pids:
            stint = self.stints.pop()._replace(end_s=stint.end_s)
        self.stints.append(stint)

    def forget_before(self, time_s: float) -> None:
        width = len(Logged._fields)
        ends_s = self.numbers[Logged._fields.index("end_s") :: width]
        # A change of memory is placed by the two readings before it.
        del self.numbers[: max(0, bisect_right(ends_s, time_s) - 2) * width]
        self.stints = [stint for stint in self.stints if stint.end_s > time_s]
        self.listings = [listing for listing in self.listings if listing.time_s > time_s]
