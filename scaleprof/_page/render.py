"""The HTML report: one file that needs no script and no network."""

from scaleprof._job import process_name
from scaleprof._model import Profile
from scaleprof._page.environment import template
from scaleprof._reports import labels, selection
from scaleprof._reports.by_process import ByProcess, rank_cells, time_split

_RANKED_LINES = 10
_RANK_LINES = 12
_MOST_RANKS = 16


def render_html(profile: Profile) -> str:
    lines = selection.page_lines(profile)
    by_process = ByProcess(profile)
    rank_rows = by_process.rank_rows(_RANK_LINES)
    return template("report.html").render(
        profile=profile,
        process_name=process_name,
        rank_cells=rank_cells,
        time_split=time_split,
        lines=lines,
        anchors={(line.file, line.line): f"line-{index}" for index, line in enumerate(lines, 1)},
        file_names=labels.short_file_names(profile.lines),
        device_ids=selection.device_columns(profile, lines),
        has_unresolved=selection.any_unresolved(lines),
        has_error_bar=selection.any_error_bar(lines),
        group_letters=labels.group_letters(lines),
        wastes=selection.most_wasteful(profile, _RANKED_LINES),
        imports=selection.slowest_imports(profile, _RANKED_LINES),
        import_s=selection.import_s(profile),
        by_process=by_process,
        roles=by_process.roles(_MOST_RANKS),
        rank_rows=rank_rows,
        sums_up_ranks=bool(rank_rows) and len(rank_rows[0].pct_by_rank) > _MOST_RANKS,
    )
