"""The profile: plain values between the recorder and the reports.

Field names are the JSON's keys, which docs/profile-format.md defines. None means unknown.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter

from scaleprof._permissions import Restrictions


class _Value:
    """Compares and prints by field. Generating that for each class would slow every start."""

    __slots__ = ()

    def _by_name(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._by_name() == other._by_name()

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._by_name().items())
        return f"{type(self).__name__}({shown})"


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Cost(_Value):
    """The time and memory of a line or a stack."""

    python_s: float = 0.0
    native_s: float = 0.0
    system_s: float = 0.0
    wait_s: float = 0.0
    parked_s: float = 0.0  # the part of wait_s in which the thread had nothing to do
    samples: int = 0
    helper_s: float = 0.0  # the part of native_s that threads with no Python frames used
    import_cpu_s: float = 0.0  # the part of cpu_s spent importing modules
    import_wait_s: float = 0.0  # and of blocked_s
    # The rest of blocked_s by kind of wait, as far as the kind is known.
    waits_s: dict[str, float] = field(default_factory=dict)
    await_s: float | None = None  # summed over the asyncio tasks that stood suspended here
    loop_blocked_s: float | None = None  # in stretches that kept an event loop from its tasks
    long_blocks_s: float | None = None  # the part of loop_blocked_s in stretches of 15 ms or more
    longest_block_s: float | None = None  # the longest of those stretches
    memory_growth_bytes: int | None = None  # the net change of private resident memory
    memory_rising_bytes: int | None = None  # that, if it came bit by bit until near the end
    mapped_growth_bytes: int | None = None  # the net change of mapped files and shared memory
    memory_at_peak_bytes: int | None = None  # allocated here and live at its process's peak
    memory_piled_bytes: int | None = None  # gained, if what it allocates keeps piling up
    memory_untracked_bytes: int | None = None  # growth that no tracked allocation accounts for

    @property
    def cpu_s(self) -> float:
        return self.python_s + self.native_s + self.system_s

    @property
    def blocked_s(self) -> float:
        """The waiting that counts in rankings."""
        return max(0.0, self.wait_s - self.parked_s)

    @property
    def ranked_s(self) -> float:
        return self.cpu_s + self.blocked_s

    @property
    def steady_cpu_s(self) -> float:
        return _remainder(self.cpu_s, self.import_cpu_s)

    @property
    def steady_wait_s(self) -> float:
        return _remainder(self.blocked_s, self.import_wait_s)

    @property
    def steady_s(self) -> float:
        return self.steady_cpu_s + self.steady_wait_s

    @property
    def import_s(self) -> float:
        return self.import_cpu_s + self.import_wait_s

    @property
    def is_mostly_import(self) -> bool:
        return self.import_s > self.steady_s

    @property
    def wall_s(self) -> float:
        """The time that passed for the threads themselves."""
        return _remainder(self.cpu_s, self.helper_s) + self.wait_s

    @property
    def is_blank(self) -> bool:
        return not (self.cpu_s or self.wait_s or any(getattr(self, n) for n in OPTIONAL_COSTS))

    def add(self, other: "Cost") -> None:
        self.python_s += other.python_s
        self.native_s += other.native_s
        self.system_s += other.system_s
        self.wait_s += other.wait_s
        self.parked_s += other.parked_s
        self.samples += other.samples
        self.helper_s += other.helper_s
        self.import_cpu_s += other.import_cpu_s
        self.import_wait_s += other.import_wait_s
        for kind, seconds in other.waits_s.items():
            self.waits_s[kind] = self.waits_s.get(kind, 0.0) + seconds
        if (amounts := _optional_costs(other)) != _UNMEASURED:
            for name, amount in zip(OPTIONAL_COSTS, amounts, strict=True):
                if amount is not None:
                    own = getattr(self, name) or 0
                    joint = max(own, amount) if name == "longest_block_s" else own + amount
                    setattr(self, name, joint)


# The figures of a Cost that are None unless they were measured.
OPTIONAL_COSTS = (
    "await_s",
    "loop_blocked_s",
    "long_blocks_s",
    "longest_block_s",
    "memory_growth_bytes",
    "memory_rising_bytes",
    "mapped_growth_bytes",
    "memory_at_peak_bytes",
    "memory_piled_bytes",
    "memory_untracked_bytes",
)
_optional_costs = attrgetter(*OPTIONAL_COSTS)
_UNMEASURED = (None,) * len(OPTIONAL_COSTS)


def _remainder(whole_s: float, part_s: float) -> float:
    """Saved figures are rounded, so a few microseconds are nothing."""
    return whole_s - part_s if not part_s or whole_s - part_s > 1e-5 else 0.0


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class LineDevice(_Value):
    """A device's state while one line ran or waited."""

    utilization_pct: float | None = None
    error_pct: float | None = None  # the line's own utilization is within this many points
    busy_s: float | None = None
    idle_s: float | None = None
    peak_memory_bytes: int | None = None
    energy_j: float | None = None
    resolved: bool = False  # if false, utilization_pct is the average around the line
    group: int | None = None  # shared by unresolved lines whose joint figure is known
    memory_growth_bytes: int | None = None
    kernel_count: int | None = None  # from a trace: the kernels that this line launched
    kernel_s: float | None = None


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Line(Cost):
    """One line of source, over all processes."""

    file: str
    line: int
    function: str | None = None
    source: str | None = None
    is_user_code: bool = True
    stands_for_function: bool = False  # a trace gave only the first line of the function
    devices: dict[str, LineDevice] = field(default_factory=dict)


def sample_rate_hz(lines: list[Line]) -> float | None:
    samples = sum(line.samples for line in lines)
    sampled_s = sum(line.cpu_s - line.helper_s for line in lines if line.samples)
    return round(samples / sampled_s, 1) if sampled_s >= 0.05 else None  # less is chance


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Process(_Value):
    """One process, or `count` short-lived ones under the pid and command of the first."""

    pid: int
    parent_pid: int | None = None
    host: str | None = None
    role: str | None = None
    count: int = 1
    rank: int | None = None  # only of the rank itself
    owner_rank: int | None = None  # of the rank that it descends from
    command: list[str] = field(default_factory=list)
    cpu_s: float | None = None
    peak_rss_bytes: int | None = None
    peak_private_bytes: int | None = None  # the peak without mapped files and shared memory
    profiled: bool = True
    # Lists of equal length, with an entry for each slice of its life: time_s (when the slice
    # ends), cpu_pct (of one core), rss_bytes and private_bytes.
    timeline: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Statistics(_Value):
    """Of one kind of reading, as `monitor` recorded it."""

    count: int
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    lower_quartile: float | None = None
    median: float | None = None
    upper_quartile: float | None = None
    max: float | None = None


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Gap(_Value):
    """A stretch of the run in which a device was not read."""

    start_s: float
    end_s: float
    cause: str


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Device(_Value):
    """One accelerator, over the whole run."""

    id: str
    host: str | None = None
    uuid: str | None = None
    name: str | None = None
    used_by_job: bool | None = None
    follows_job: bool = False  # whether its idle time may be blamed on the job's lines
    utilization_pct: float | None = None
    busy_s: float | None = None
    idle_s: float | None = None
    peak_memory_bytes: int | None = None
    total_memory_bytes: int | None = None
    mean_power_w: float | None = None
    mean_voltage_v: float | None = None
    energy_j: float | None = None
    job_utilization_pct: float | None = None
    job_peak_memory_bytes: int | None = None
    window_s: float | None = None  # what the driver's utilization was found to average over
    delay_s: float | None = None  # and how long ago that window ends
    kernel_count: int | None = None  # this and the next six come from a trace
    kernel_s: float | None = None
    copy_s: float | None = None
    sm_efficiency_pct: float | None = None
    occupancy_pct: float | None = None
    known_occupancy_pct: float | None = None  # without the kernels for which Kineto writes 0
    unknown_occupancy_share_pct: float | None = None  # those kernels' share of kernel time
    # Lists of equal length: time_s, and one for each kind of reading.
    timeline: dict[str, list[float | None]] = field(default_factory=dict)
    statistics: dict[str, Statistics] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)  # by start_s; of very many, the longest
    gap_s: float | None = None  # the time in all gaps, listed or not


def charged_devices(devices: list[Device], with_unused: bool = False) -> list[Device]:
    """Those whose energy counts. On a shared machine, the unused ones work for other tenants."""
    return [device for device in devices if with_unused or device.used_by_job is not False]


def total_energy_j(devices: list[Device], with_unused: bool = False) -> float | None:
    """Over the charged devices that tell theirs. `monitor` charges the unused ones too."""
    charged = charged_devices(devices, with_unused)
    known = [device.energy_j for device in charged if device.energy_j is not None]
    return sum(known) if known else None


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Frame(_Value):
    """A line of a function, as stacks share it."""

    file: str
    line: int
    function: str
    is_user_code: bool = True


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Stack(_Value):
    """A frame on top of an earlier stack. Both are indexes into the profile's lists."""

    frame: int
    caller: int | None = None


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class ThreadGroup(_Value):
    """The threads of one process whose names differ only in their numbers."""

    process: int
    name: str
    count: int = 1
    is_main: bool = False
    wall_s: float | None = None  # summed over the threads


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class StackCost(Cost):
    """What one group of threads spent on one stack."""

    thread: int
    stack: int
    waits_for: str | None = None  # the kind of wait, whether the thread sleeps or spins in it


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Moment(_Value):
    """One of the few stacks on which a process spent most of a slice of time."""

    start_s: float
    end_s: float
    thread: int
    stack: int
    cpu_s: float = 0.0
    wait_s: float = 0.0


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Place(_Value):
    """A line, by name alone."""

    file: str
    line: int


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Kernel(_Value):
    """From a trace: all runs of one kernel on one device."""

    device: str
    name: str
    count: int
    total_s: float
    longest_s: float
    blocks_per_sm: float | None = None
    occupancy_pct: float | None = None
    launched_by: Place | None = None  # the line that launched most of its time


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Step(_Value):
    """From a trace: one training step of one process, on one device if it used any."""

    process: int
    number: int
    start_s: float
    duration_s: float
    device: str | None = None
    utilization_pct: float | None = None
    kernel_s: float | None = None
    copy_s: float | None = None


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Finding(_Value):
    """Something to fix, in a sentence."""

    kind: str
    file: str | None = None
    line: int | None = None
    cause: Place | None = None
    text: str
    lost_s: float | None = None
    devices: list[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Profile(_Value):
    """One run, or several that were merged."""

    command: list[str]
    exit_code: int | None = None
    complete: bool = True
    started_unix_s: float | None = None
    elapsed_s: float | None
    cpu_s: float | None = None
    unattributed_cpu_s: float | None = None
    energy_j: float | None = None
    sample_rate_hz: float | None = None  # as reached, in samples for each second on a CPU
    sampled_on_ticks: bool = False  # since perf_event_open was refused
    peak_memory_bytes: int | None = None  # of all processes at once, with shared pages once
    peak_private_bytes: int | None = None  # the same without mapped files and shared memory
    sampled_lines: bool = True  # false from `monitor`
    from_trace: bool = False
    watched_devices: bool = True  # false with `--device none`
    focus: list[str] = field(default_factory=list)  # `--process`; it narrows only the reports
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    lines: list[Line]  # by ranked_s, largest first
    processes: list[Process] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    threads: list[ThreadGroup] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    stack_costs: list[StackCost] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)  # by start_s within each process
    kernels: list[Kernel] = field(default_factory=list)  # by total_s, largest first
    steps: list[Step] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the user's files, whole
    # On who may read the files whose text it holds. Not saved: the saved file's mode tells it.
    restrictions: Restrictions = field(default=frozenset(), compare=False)
