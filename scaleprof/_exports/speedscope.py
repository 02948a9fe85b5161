"""speedscope's own format: one sampled profile for each measure, then one for each thread."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

import scaleprof
from scaleprof._exports.call_paths import CallPaths, Path, Sample, frame_name, timed_parts
from scaleprof._model import Profile
from scaleprof._reports import labels
from scaleprof._reports.text import printable

_Weights = Iterable[tuple[Path, float]]

_OPTIONAL_MEASURES = (
    ("Time that tasks awaited", "seconds", "await_s"),
    ("Memory at the peak", "bytes", "memory_at_peak_bytes"),
    ("Resident memory gained", "bytes", "memory_growth_bytes"),
)


def to_speedscope(profile: Profile) -> str:
    paths = CallPaths(profile)
    frames = _Frames(paths)
    profiles = list(_profiles(paths, frames))
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"scaleprof@{scaleprof.__version__}",
        "name": printable(labels.title(profile)),
        "activeProfileIndex": 0,
        "shared": {"frames": frames.listed},
        # It refuses a file with no profile.
        "profiles": profiles or [_sampled("CPU time", "seconds", [])],
    }
    return json.dumps(document, separators=(",", ":"), check_circular=False) + "\n"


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

    def with_waits(self, samples: list[Sample]) -> _Weights:
        for _, path, cost in samples:
            for wait, seconds in timed_parts(cost):
                yield (*path, self._wait(wait)) if wait else path, seconds

    def _wait(self, name: str) -> int:
        if name not in self._waits:
            self._waits[name] = len(self.listed)
            self.listed.append({"name": name})
        return self._waits[name]


def _profiles(paths: CallPaths, frames: _Frames) -> Iterator[dict[str, object]]:
    samples = paths.samples
    if weights := _positive(samples, "cpu_s"):
        yield _sampled("CPU time", "seconds", weights)
    if any(cost.blocked_s for _, _, cost in samples):
        yield _sampled("CPU time and waiting", "seconds", frames.with_waits(samples))
    for name, unit, figure in _OPTIONAL_MEASURES:
        if weights := _positive(samples, figure):
            yield _sampled(name, unit, weights)

    by_thread: defaultdict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.thread is not None and sample.cost.ranked_s > 0:
            by_thread[sample.thread].append(sample)
    for index in sorted(by_thread) if len(by_thread) > 1 else ():
        thread = paths.profile.threads[index]
        name = f"{paths.process_titles[thread.process]}: {printable(thread.name)}"
        yield _sampled(name, "seconds", frames.with_waits(by_thread[index]))


def _positive(samples: list[Sample], figure: str) -> list[tuple[Path, float]]:
    """It has no negative weights, so the stacks that gave memory back are left out."""
    amounts = ((path, getattr(cost, figure)) for _, path, cost in samples)
    return [(path, amount) for path, amount in amounts if amount and amount > 0]


def _sampled(name: str, unit: str, weights: _Weights) -> dict[str, object]:
    totals: defaultdict[Path, float] = defaultdict(int)
    for path, weight in weights:
        totals[path] += weight
    stacks = sorted(totals)  # so that its first view, which keeps this order, is a flame graph
    amounts = [round(totals[path], 6) for path in stacks]
    return {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": round(sum(amounts), 6),
        "samples": stacks,
        "weights": amounts,
    }
