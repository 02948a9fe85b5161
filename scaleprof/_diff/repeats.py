"""Several runs of one job, as one side of a comparison."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from scaleprof._activity import LineKey
from scaleprof._diff.files import File, files_of, pair_files
from scaleprof._diff.run import DEVICE_SUMS, NO_LINE, Run, error_s, is_shared_out, scaled_line
from scaleprof._model import Line, LineDevice, Profile


class Repeats(Run):
    """Its profile is the mean run, with the samples of all, so that sampling error shrinks."""

    def __init__(self, name: str, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._lines: dict[LineKey, list[Line]] = {}
        files: dict[str, File] = {}
        for index, run in enumerate(runs):
            own = files_of(run.profile)
            twins = pair_files(own, files)
            for path, file in own.items():
                is_twin = path in twins and files[twins[path]].text == file.text
                known = files.setdefault(twins[path] if is_twin else path, file)
                for number, line in file.lines.items():
                    lines = self._lines.setdefault((known.path, number), [NO_LINE] * len(runs))
                    lines[index] = line
        profiles = [run.profile for run in runs]
        mean = replace(
            profiles[0],
            elapsed_s=_mean([profile.elapsed_s for profile in profiles]),
            cpu_s=_mean([profile.cpu_s for profile in profiles]),
            lines=[_mean_line(path, lines, runs) for (path, _), lines in self._lines.items()],
            sources={path: file.text for path, file in files.items() if file.text},
        )
        super().__init__(name, mean)
        self._unused = set()  # each run's are left out already

    @property
    def runs(self) -> Sequence[Run]:
        return self._runs

    def lines_of(self, line: Line | None) -> Sequence[Line]:
        absent = [NO_LINE] * len(self._runs)
        return self._lines.get((line.file, line.line), absent) if line else absent


def side_of(name: str, runs: Sequence[Run]) -> Run:
    return runs[0] if len(runs) == 1 else Repeats(name, runs)


def with_profiles(side: Run, change: Callable[[Run], Profile]) -> Run:
    """The side itself if `change` returns each run's own profile."""
    runs = [(run, change(run)) for run in side.runs]
    if all(profile is run.profile for run, profile in runs):
        return side
    return side_of(side.name, [Run(run.name, profile) for run, profile in runs])


def are_repeated(old: Run, new: Run) -> bool:
    return len(old.runs) > 1 or len(new.runs) > 1


def took_turns(old: Run, new: Run) -> bool:
    """Whether the sides' runs were recorded in among each other, and so met the same machine."""
    before, after = ([run.profile.started_unix_s or 0.0 for run in s.runs] for s in (old, new))
    is_known = min(len(before), len(after)) > 1 and all(before + after)
    return is_known and min(after) < max(before) and min(before) < max(after)


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def _mean_line(path: str, lines: list[Line], runs: Sequence[Run]) -> Line:
    first = next(line for line in lines if line is not NO_LINE)
    total = Line(
        file=path,
        line=first.line,
        function=first.function,
        source=first.source,
        is_user_code=first.is_user_code,
        stands_for_function=first.stands_for_function,
    )
    figures = []
    for run, line in zip(runs, lines, strict=True):
        total.add(line)
        figures += run.figures_of(line)
    if figures:  # a scheduler may give each run other devices
        total.devices = {"all": _summed(figures)}
    mean = scaled_line(total, 1 / len(lines))
    for name in ("memory_growth_bytes", "memory_at_peak_bytes"):
        if amount := getattr(total, name):
            setattr(mean, name, round(amount / len(lines)))
    return mean


def _summed(figures: list[LineDevice]) -> LineDevice:
    """Of several devices or runs. The error bar is their mean, weighted by time."""
    summed = LineDevice(resolved=not any(map(is_shared_out, figures)))
    for name in DEVICE_SUMS:
        known = [value for each in figures if (value := getattr(each, name)) is not None]
        setattr(summed, name, sum(known) if known else None)
    if watched_s := (summed.busy_s or 0.0) + (summed.idle_s or 0.0):
        summed.error_pct = 100 * sum(map(error_s, figures)) / watched_s
    return summed
