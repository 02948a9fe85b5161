"""One figure on the two sides of a comparison."""

from collections.abc import Callable
from typing import NamedTuple

from scaleprof._reports import figures

# How much two runs of one program differ on a shared machine, whose other tenants slow its cores.
DEFAULT_NOISE_PCT = 30.0
# Of that, what remains for a line against the other lines, or for a device's own work.
STEADY_PART = 1 / 3


class Measure(NamedTuple):
    key: str  # in the JSON
    label: str
    write: Callable[[float], str]
    up: str
    down: str


class Change(NamedTuple):
    old: float
    new: float
    noise: float  # the most that a second run of the old program could differ by
    is_explained: bool = False  # by lines that really changed, which makes a smaller one real

    @property
    def amount(self) -> float:
        return self.new - self.old

    @property
    def is_real(self) -> bool:
        return abs(self.amount) > self.noise or self.is_explained


def _bytes(count: float) -> str:
    return ("-" if count < 0 else "") + figures.size(round(abs(count)))


def _time(key: str, label: str, up: str = "slower", down: str = "faster") -> Measure:
    return Measure(key, label, figures.seconds, up, down)


ELAPSED = _time("elapsed_s", "elapsed time")
UNQUEUED = _time("unqueued_s", "elapsed time on a free machine")
STEP = _time("step_s", "median step")._replace(write=figures.fine_seconds)
MEAN_STEP = STEP._replace(key="mean_step_s", label="mean step")
CPU = _time("cpu_s", "CPU time")
WAIT = _time("wait_s", "waiting", "longer", "shorter")
AWAIT = _time("await_s", "awaiting", "longer", "shorter")
IDLE = _time("idle_s", "device idle time", "more", "less")
KERNEL = _time("kernel_s", "kernel time")
ENERGY = Measure("energy_j", "device energy", figures.energy, "more", "less")
UTILIZATION = Measure("utilization_pct", "device utilization", figures.percent, "up", "down")
GROWTH = Measure("memory_growth_bytes", "memory growth", _bytes, "more", "less")
AT_PEAK = Measure("memory_at_peak_bytes", "memory at the peak", _bytes, "more", "less")
PEAK = Measure("peak_memory_bytes", "peak memory", _bytes, "more", "less")
PRIVATE_PEAK = Measure("peak_private_bytes", "peak private memory", _bytes, "more", "less")
DEVICE_PEAK = Measure("device_peak_memory_bytes", "device peak memory", _bytes, "more", "less")
