"""speedscope's own format: one sampled profile for each measure, then one for each thread."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

import scaleprof
from scaleprof._exports.call_paths import CallPaths, frame_name, timed_parts
from scaleprof._model import Cost, Profile
from scaleprof._reports import labels
from scaleprof._reports.text import printable

# A stack is the text of its frames' indexes, which is quick to compare and is written only once.
_Sample = tuple[str, Cost]
_Weight = tuple[str, float]

_OPTIONAL_MEASURES = (
    ("Time that tasks awaited", "seconds", "await_s"),
    ("Memory at the peak", "bytes", "memory_at_peak_bytes"),
    ("Resident memory gained", "bytes", "memory_growth_bytes"),
    ("Mapped pages gained", "bytes", "mapped_growth_bytes"),
)


def to_speedscope(profile: Profile) -> str:
    paths = CallPaths(profile)
    frames = _Frames(paths)
    # It refuses a file with no profile.
    profiles = list(_profiles(paths, frames)) or [_sampled("CPU time", "seconds", [])]
    heading = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"scaleprof@{scaleprof.__version__}",
        "name": printable(labels.title(profile)),
        "activeProfileIndex": 0,
        "shared": {"frames": frames.listed},
    }
    return _with_list(heading, "profiles", profiles) + "\n"


class _Frames:
    """The profile's frames under their own indexes, and then one for each kind of wait."""

    def __init__(self, paths: CallPaths) -> None:
        self._waits: dict[str, int] = {}
        self.listed: list[dict[str, object]] = [
            {
                "name": frame_name(frame, paths.short_files),
                "file": printable(frame.file),
                "line": frame.line,
            }
            for frame in paths.frames
        ]

    def with_waits(self, samples: list[_Sample]) -> Iterator[_Weight]:
        for stack, cost in samples:
            for wait, seconds in timed_parts(cost):
                yield f"{stack},{self._wait(wait)}" if wait else stack, seconds

    def _wait(self, name: str) -> int:
        if name not in self._waits:
            self._waits[name] = len(self.listed)
            self.listed.append({"name": name})
        return self._waits[name]


def _profiles(paths: CallPaths, frames: _Frames) -> Iterator[str]:
    numbers = list(map(str, range(len(paths.frames))))
    samples: list[_Sample] = []
    by_thread: defaultdict[int, list[_Sample]] = defaultdict(list)
    for owner, path, cost in paths.samples:
        samples.append((",".join([numbers[frame] for frame in path]), cost))
        if owner is not None and cost.ranked_s > 0:
            by_thread[owner].append(samples[-1])

    if weights := _positive(samples, "cpu_s"):
        yield _sampled("CPU time", "seconds", weights)
    if any(cost.blocked_s for _, cost in samples):
        yield _sampled("CPU time and waiting", "seconds", frames.with_waits(samples))
    for name, unit, figure in _OPTIONAL_MEASURES:
        if weights := _positive(samples, figure):
            yield _sampled(name, unit, weights)
    for index in sorted(by_thread) if len(by_thread) > 1 else ():
        thread = paths.profile.threads[index]
        name = f"{paths.process_titles[thread.process]}: {printable(thread.name)}"
        yield _sampled(name, "seconds", frames.with_waits(by_thread[index]))


def _positive(samples: list[_Sample], figure: str) -> list[_Weight]:
    """It has no negative weights, so the stacks that gave memory back are left out."""
    amounts = ((stack, getattr(cost, figure)) for stack, cost in samples)
    return [(stack, amount) for stack, amount in amounts if amount and amount > 0]


def _sampled(name: str, unit: str, weights: Iterable[_Weight]) -> str:
    totals: defaultdict[str, float] = defaultdict(int)
    for stack, weight in weights:
        totals[stack] += weight
    stacks = sorted(totals)  # so that its first view, which keeps this order, is a flame graph
    amounts = [round(totals[stack], 6) for stack in stacks]
    heading = {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": round(sum(amounts), 6),
        "weights": amounts,
    }
    return _with_list(heading, "samples", [f"[{stack}]" for stack in stacks])


def _with_list(heading: dict[str, object], key: str, items: list[str]) -> str:
    """An object whose last key holds items that are JSON already."""
    return f'{json.dumps(heading, separators=(",", ":"))[:-1]},"{key}":[{",".join(items)}]}}'
