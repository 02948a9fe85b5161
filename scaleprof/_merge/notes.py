"""The warnings of a merged profile: those of its parts, and those about how they fit."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from scaleprof._merge.parts import Part

_MOST_NAMED = 3
# These are worked out again when a merged profile is merged with the rest of its job.
_MISSING_RANKS = "Ranks without a profile here: "
_REPEATED_RANKS = "Ranks that appear more than once, as after a restart or from two jobs: "


def carried_warnings(parts: list[Part]) -> Iterator[str]:
    """Those that differ only in their numbers are told once."""
    alike: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for part in parts:
        for text in part.profile.warnings:
            if not text.startswith((_MISSING_RANKS, _REPEATED_RANKS)):
                shape = re.sub(r"\d+", "0", text)
                # One part's own warnings all stay.
                alike[text if part.name in alike[shape] else shape][part.name] = text
    for texts in filter(None, alike.values()):
        (name, text), *others = texts.items()
        if set(texts.values()) != {text}:
            yield f"{text} (In {name}; likewise in {_listed([other for other, _ in others])}.)"
        elif len(texts) < len(parts):
            yield f"{text} (In {_listed(list(texts))}.)"
        else:
            yield text


def warnings_about_fit(parts: list[Part]) -> Iterator[str]:
    yield from _about_time(parts)
    yield from _about_endings(parts)
    yield from _about_ranks(parts)


def about_sources(differing: dict[str, tuple[str, str]]) -> Iterator[str]:
    """Takes, for each file, the part that came first and one that has another."""
    if differing:
        first, other = next(iter(differing.values()))
        yield (
            f"The text of {_listed(list(differing))} differs between the profiles, as in {first} "
            f"and {other}, so each text is listed as a version of its own."
        )


def about_unfinished(parts: list[Part]) -> Iterator[str]:
    if unfinished := [part.name for part in parts if not part.profile.complete]:
        yield f"The run had not ended in {_listed(unfinished)}, so its last part is missing."


def _runs(parts: list[Part]) -> list[list[Part]]:
    """The profiling cycles of one traced process are one run."""
    runs = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.offset_s):
        runs[part.traced or part].append(part)
    return list(runs.values())


def _about_time(parts: list[Part]) -> Iterator[str]:
    if untimed := [part.name for part in parts if part.profile.started_unix_s is None]:
        yield f"There is no start time in {_listed(untimed)}, so the common start is assumed."
    timed = [part for part in parts if part.name not in untimed]
    if runs := _runs(timed):
        first = min((cycles[-1] for cycles in runs), key=lambda part: part.end_s)
        last = max((cycles[0] for cycles in runs), key=lambda part: part.offset_s)
        if last.offset_s > first.end_s and first.profile.complete:
            yield (
                f"The runs do not overlap: {last.name} starts {last.offset_s - first.end_s:.1f} s "
                f"after {first.name} ends. They are not one job, or the hosts' clocks differ."
            )


def _about_endings(parts: list[Part]) -> Iterator[str]:
    by_code: defaultdict[int, list[str]] = defaultdict(list)
    for part in parts:
        if part.profile.exit_code is not None:
            by_code[part.profile.exit_code].append(part.name)
    if len(by_code) > 1:
        endings = (
            f"{f'signal {-code}' if code < 0 else f'status {code}'} in {_listed(names)}"
            for code, names in sorted(by_code.items(), reverse=True)
        )
        yield f"The runs ended differently: {'; '.join(endings)}."


def _about_ranks(parts: list[Part]) -> Iterator[str]:
    ranks = Counter(
        rank
        for part, *_ in _runs(parts)
        for rank in {process.rank for process in part.profile.processes}
        if rank is not None and rank >= 0
    )
    if (missing_count := max(ranks, default=-1) + 1 - len(ranks)) > 0:
        first_few = range(min(max(ranks), len(ranks) + _MOST_NAMED))
        missing = [str(rank) for rank in first_few if rank not in ranks]
        yield f"{_MISSING_RANKS}{_listed(missing, missing_count)}."
    if repeated := [str(rank) for rank, count in sorted(ranks.items()) if count > 1]:
        yield f"{_REPEATED_RANKS}{_listed(repeated)}."


def _listed(names: Sequence[str], count: int | None = None) -> str:
    count = count or len(names)
    if count > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{count - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
