"""Adds up each line over the parts, with its figures from those that hold each device."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._merge.devices import JoinedDevice
from scaleprof._merge.parts import Part
from scaleprof._model import Line, LineDevice
from scaleprof._unknowns import largest, total, weighted_mean


class _Witness(NamedTuple):
    figure: LineDevice
    seconds: float  # that the line ran or waited
    holder: int


def join_lines(parts: list[Part], devices: list[JoinedDevice]) -> list[Line]:
    lines: dict[LineKey, Line] = {}
    for part in parts:
        for line in part.profile.lines:
            joined = lines.get((line.file, line.line))
            if joined is None:
                joined = lines[line.file, line.line] = Line(
                    file=line.file, line=line.line, is_user_code=False
                )
            _add(joined, line)
    for device in devices:
        for key, figure in _figures(device).items():
            lines[key].devices[device.device.id] = figure
    return sorted(lines.values(), key=lambda line: -line.ranked_s)


def _add(joined: Line, line: Line) -> None:
    joined.add(line)
    joined.function = joined.function or line.function
    joined.source = line.source if joined.source is None else joined.source
    joined.is_user_code = joined.is_user_code or line.is_user_code
    joined.stands_for_function = joined.stands_for_function or line.stands_for_function


def _figures(device: JoinedDevice) -> dict[LineKey, LineDevice]:
    witnesses: defaultdict[LineKey, list[_Witness]] = defaultdict(list)
    for holder, watch in enumerate(device.holders):
        for line in watch.part.profile.lines:
            if figure := line.devices.get(watch.device.id):
                witnesses[line.file, line.line].append(_Witness(figure, line.ranked_s, holder))
    if len(device.holders) == 1:
        return {key: alike[0].figure for key, alike in witnesses.items()}
    groups = _joined_groups(witnesses)
    return {
        key: _joined_figure(alike, device.holder_share, groups.get(key))
        for key, alike in witnesses.items()
    }


def _joined_figure(witnesses: list[_Witness], share: float, group: int | None) -> LineDevice:
    figures = [witness.figure for witness in witnesses]
    told = [witness for witness in witnesses if witness.figure.utilization_pct is not None]
    errors = [(witness.figure.error_pct, witness.seconds) for witness in told]

    def shared(name: str) -> float | None:
        amount: float | None = total(getattr(figure, name) for figure in figures)
        return None if amount is None else amount * share

    return dataclasses.replace(
        figures[0],
        utilization_pct=weighted_mean((each.figure.utilization_pct, each.seconds) for each in told),
        # The holders read the same device, so their errors need not cancel out.
        error_pct=None if any(error is None for error, _ in errors) else weighted_mean(errors),
        busy_s=shared("busy_s"),
        idle_s=shared("idle_s"),
        energy_j=shared("energy_j"),
        peak_memory_bytes=largest(figure.peak_memory_bytes for figure in figures),
        resolved=bool(told) and all(witness.figure.resolved for witness in told),
        group=group,
        kernel_count=total(figure.kernel_count for figure in figures),
        kernel_s=total(figure.kernel_s for figure in figures),
    )


def _joined_groups(witnesses: dict[LineKey, list[_Witness]]) -> dict[LineKey, int]:
    """Each holder numbers its own groups. Those that have a line in common become one."""
    leaders: dict[tuple[int, int], tuple[int, int]] = {}

    def leader(group: tuple[int, int]) -> tuple[int, int]:
        while (above := leaders.setdefault(group, group)) != group:
            group = above
        return group

    members = {}
    for key, alike in witnesses.items():
        unresolved = [witness for witness in alike if not witness.figure.resolved]
        groups = [(each.holder, each.figure.group) for each in unresolved]
        known = [(holder, number) for holder, number in groups if number is not None]
        for group in known:
            leaders[leader(group)] = leader(known[0])
        if known and len(known) == len(groups):
            members[key] = known[0]
    numbers: dict[tuple[int, int], int] = {}
    return {key: numbers.setdefault(leader(group), len(numbers)) for key, group in members.items()}
