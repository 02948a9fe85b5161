"""The HTML report: one file that needs no network, and whose main findings need no script."""

import base64
import gc
import hashlib

from markupsafe import Markup

from scaleprof._job import Job, process_name
from scaleprof._model import Profile
from scaleprof._page import data, overview
from scaleprof._page.environment import file_text, template
from scaleprof._page.lines import MOST_DEVICE_COLUMNS, PageLines
from scaleprof._page.stacks import PageStacks
from scaleprof._page.timeline import has_timeline
from scaleprof._reports import figures, selection
from scaleprof._reports.by_process import ByProcess, rank_cells, time_split
from scaleprof._reports.device_rows import busy_table, idle_table
from scaleprof._reports.shares import Shares, kernel_share

_RANKED_LINES = 10
_BUSY_LINES = 3
_RANK_LINES = 12
_MOST_RANKS = 8
_HUGE = 50_000

# They share one scope, in this order.
_SCRIPTS = (
    "figures.js",
    "elements.js",
    "profile.js",
    "shares.js",
    "filter.js",
    "cells.js",
    "tables.js",
    "lines.js",
    "functions.js",
    "source.js",
    "flame_tree.js",
    "flame.js",
    "timeline_lanes.js",
    "timeline.js",
    "report.js",
)


def render_html(profile: Profile) -> str:
    # Rendering makes no cycles, and a huge profile would be scanned for them again and again.
    pauses_collector = len(profile.stacks) + len(profile.lines) > _HUGE and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        return _render(profile)
    finally:
        if pauses_collector:
            gc.enable()


def _render(profile: Profile) -> str:
    stacks = PageStacks(profile)
    idle, busy = idle_table(profile, _RANKED_LINES), busy_table(profile, _BUSY_LINES)
    busy_lines = [line for row in busy.rows for line in row.quoted or row.members]
    lines = PageLines(profile, stacks.frames, [*busy_lines, *selection.launchers(profile)])
    job = Job(profile)
    by_process, shares = ByProcess(job), Shares(job)
    rank_rows = by_process.rank_rows(_RANK_LINES)
    has_roles = bool(profile.threads) and sum(each.count for each in profile.processes) > 1
    script = _script()
    return template("report.html").render(
        profile=profile,
        lines=lines,
        duration=figures.seconds_of(profile),
        data=data,
        overview=overview,
        process_name=process_name,
        rank_cells=rank_cells,
        time_split=time_split,
        has_unresolved=selection.any_unresolved(lines.ranked),
        has_error_bar=selection.any_error_bar(lines.ranked),
        has_whole_functions=any(line.stands_for_function for line in profile.lines),
        has_cpu=any(line.steady_cpu_s for line in profile.lines),
        has_wait=any(line.wait_s and line.steady_wait_s for line in profile.lines),
        has_timeline=has_timeline(profile),
        has_source=any(line.line in lines.listings[line.file] for line in lines.all),
        has_many_devices=len(profile.devices) > MOST_DEVICE_COLUMNS,
        idle=idle,
        busy=busy,
        imports=selection.slowest_imports(profile, _RANKED_LINES),
        import_s=selection.import_s(profile),
        memory=overview.memory_ranking(lines),
        tasks=overview.task_ranking(lines),
        shares=shares,
        kernel_share=kernel_share,
        roles=by_process.roles(_MOST_RANKS) if has_roles else [],
        rank_rows=rank_rows,
        sums_up_ranks=bool(rank_rows) and len(rank_rows[0].pct_by_rank) > _MOST_RANKS,
        page_data=data.page_data(job, lines, stacks, shares),
        script=script,
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _script() -> Markup:
    return Markup('(() => {\n"use strict";\n' + "\n".join(map(file_text, _SCRIPTS)) + "})();")
