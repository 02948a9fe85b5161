"""What the page's script reads: the profile in columns, with every text made printable."""

import json
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from markupsafe import Markup

from scaleprof._job import Job, process_name, role_of
from scaleprof._landmarks import (
    BRIEF_CALLS,
    RARE_CALLS,
    RARE_GENERATED_CODE,
    RECURSIVE_CALLS,
    TRUNCATED_FILE,
)
from scaleprof._model import Cost, Line, Profile
from scaleprof._page.lines import MOST_DEVICE_COLUMNS, PageLines
from scaleprof._page.stacks import PageStacks
from scaleprof._page.timeline import timeline_data
from scaleprof._reports import figures, labels
from scaleprof._reports.selection import tracks_allocations
from scaleprof._reports.shares import CPU_FIELDS, Shares, cpu_heading, without_imports
from scaleprof._reports.text import printable

_COST_FIELDS = (
    *CPU_FIELDS,
    *("wait_s", "import_cpu_s", "import_wait_s", "await_s", "loop_blocked_s"),
    *("memory_at_peak_bytes", "memory_growth_bytes", "mapped_growth_bytes"),
)
_LINES_WITH_OWNERS = 1000
LONGEST_NAME = 40

Column = Sequence[float | None]
_Cost = TypeVar("_Cost", bound=Cost)


class _Names:
    """Numbers each distinct text, since most come many times."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {"": 0}

    def __call__(self, text: str) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def listed(self) -> list[str]:
        return [printable(labels.shortened(text, 300)) for text in self._numbers]


def page_data(job: Job, lines: PageLines, stacks: PageStacks, shares: Shares) -> Markup:
    profile, name = job.profile, _Names()
    files = {file: number for number, file in enumerate(lines.file_names)}
    costs = profile.stack_costs
    data = {
        "elapsed_s": profile.elapsed_s,
        "from_trace": profile.from_trace,
        "stand_ins": {
            "brief": BRIEF_CALLS,
            "recursive": RECURSIVE_CALLS,
            "rare": RARE_CALLS,
            "generated": RARE_GENERATED_CODE,
        },
        "truncated": TRUNCATED_FILE,
        "cpu_s": profile.cpu_s,
        "cpu_heading": cpu_heading(profile),
        "longest_name": LONGEST_NAME,
        "running_label": lines.running_label,
        "files": [
            {
                "path": printable(file),
                "name": printable(short),
                "rows": lines.listings.get(file, {}),
            }
            for file, short in lines.file_names.items()
        ],
        "lines": _lines(profile, lines, shares, files, name) | {"runners": _runners(lines, shares)},
        "frames": {
            "file": [files[each.file] for each in stacks.frames],
            "number": [each.line for each in stacks.frames],
            "function": [name(each.function) for each in stacks.frames],
            "is_user": [int(each.is_user_code) for each in stacks.frames],
            "line": [lines.index.get((each.file, each.line), -1) for each in stacks.frames],
        },
        "stacks": {"frame": stacks.frame_of, "caller": stacks.caller_of},
        "costs": {
            "thread": [each.thread for each in costs],
            "stack": [stacks.number[each.stack] for each in costs],
            "line": [lines.index.get(job.charged_line(each.stack), -1) for each in costs],
            "figures": _cost_columns(costs, without_imports),
        },
        **_job(job),
        "device_ids": [printable(each.id) for each in profile.devices],
        "device_columns": [printable(id_) for id_ in lines.device_ids],
        "most_device_columns": MOST_DEVICE_COLUMNS,
        "timeline": timeline_data(profile, job, lines, stacks),
        "names": name.listed(),
    }
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))  # nothing can then end the script element


def _lines(
    profile: Profile, lines: PageLines, shares: Shares, files: dict[str, int], name: _Names
) -> dict[str, object]:
    every = lines.all
    totals = dict(lines.device_totals)
    totals["device_growth_bytes"] = totals.pop("memory_growth_bytes")
    totals["energy_j"], totals["shared_energy_j"] = lines.energies_j()  # the second is not shown
    if tracks_allocations(profile):
        totals["unknown_peaks"] = [
            int(line.memory_at_peak_bytes is None and not line.is_blank) for line in every
        ]
    return {
        "file": [files[line.file] for line in every],
        "number": [line.line for line in every],
        "function": [name(labels.function_beside(line)) for line in every],
        "is_user": [int(line.is_user_code) for line in every],
        "wait_kind": [name(wait_kind(line)) if line.waits_s else 0 for line in every],
        "whole_functions": [i for i, line in enumerate(every) if line.stands_for_function],
        "pinned": [lines.index[line.file, line.line] for line in lines.pinned],
        "kept": [lines.index[line.file, line.line] for line in lines.kept],
        "figures": _cost_columns(every, shares.cpu),
        "totals": _packed(totals),
        "devices": [_on_devices(line, lines) for line in every] if lines.device_ids else [],
    }


def wait_kind(line: Line) -> str:
    """Empty if it is unknown."""
    kind = figures.wait_kind(line)
    return "" if kind == figures.UNKNOWN else kind


def _runners(lines: PageLines, shares: Shares) -> dict[int, str]:
    """Who runs each of the first lines."""
    return {
        lines.index[line.file, line.line]: printable(labels.shortened(runner, LONGEST_NAME))
        for line in (*lines.ranked[:_LINES_WITH_OWNERS], *lines.in_html)
        if (runner := shares.runner(line))
    }


def _on_devices(line: Line, lines: PageLines) -> list[object] | None:
    """For each device column: null, a bare unresolved figure, or [figure, resolved, remark].

    The figure is in hundredths of a point.
    """
    if not line.devices:
        return None
    cells: list[object] = []
    for id_ in lines.device_ids:
        figure = line.devices.get(id_)
        if figure is None or figure.utilization_pct is None:
            cells.append(None)
        elif figure.resolved or figure.group is not None:
            pct = round(figure.utilization_pct * 100)
            cells.append([pct, int(figure.resolved), lines.remark(id_, figure)])
        else:
            cells.append(round(figure.utilization_pct * 100))
    return cells


def _cost_columns(costs: Sequence[_Cost], cpu_of: Callable[[_Cost], Cost]) -> dict[str, Column]:
    """The kinds of CPU time and the waiting are without imports, as in the rankings."""
    rows = map(attrgetter(*_COST_FIELDS), costs)
    columns = dict(zip(_COST_FIELDS, map(list, zip(*rows, strict=True)), strict=False))
    for index, cost in enumerate(costs):
        if cost.parked_s or cost.import_wait_s:
            columns["wait_s"][index] = cost.steady_wait_s
        if cost.import_cpu_s:
            steady = cpu_of(cost)
            for field in CPU_FIELDS:
                columns[field][index] = getattr(steady, field)
    return _packed(columns)


def _packed(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Without the empty columns, and with seconds and joules as whole millionths."""
    return {
        key: [None if value is None else round(value * 1e6) for value in values]
        if key.endswith(("_s", "_j"))
        else values
        for key, values in columns.items()
        if any(values)
    }


def _job(job: Job) -> dict[str, object]:
    profile = job.profile
    processes = [
        {
            "name": printable(process_name([each])),
            "role": printable(role_of(each)),
            "rank": each.owner_rank if each.rank is None else each.rank,
            "is_rank": each.rank is not None,
            "cpu_s": each.cpu_s,
            "pid": each.pid,
            "host": each.host and printable(each.host),
        }
        for each in profile.processes
    ]
    threads = [
        {
            "process": each.process,
            "name": printable(each.name),
            "is_main": each.is_main,
            "wall_s": round(wall_s, 6),
        }
        for each, wall_s in zip(profile.threads, job.wall_of, strict=True)
    ]
    return {"processes": processes, "threads": threads}
