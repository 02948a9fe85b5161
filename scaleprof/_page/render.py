"""The HTML report: one file that needs no script and no network."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from scaleprof import __version__
from scaleprof._job import process_name
from scaleprof._model import Profile
from scaleprof._page import pie
from scaleprof._reports import figures, labels, selection, summary
from scaleprof._reports.by_process import ByProcess, rank_cells, time_split
from scaleprof._reports.text import printable

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed package holds the templates; a checkout has them beside the package.
_TEMPLATE_FOLDERS = (_PACKAGE / "templates", _PACKAGE.parent / "templates")

_RANKED_LINES = 10
_RANK_LINES = 12
_MOST_RANKS = 16


def render_html(profile: Profile) -> str:
    lines = selection.page_lines(profile)
    by_process = ByProcess(profile)
    rank_rows = by_process.rank_rows(_RANK_LINES)
    template = _environment().get_template("report.html")
    return template.render(
        profile=profile,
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


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_FOLDERS),
        autoescape=True,
        finalize=_printable_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        figures=figures,
        labels=labels,
        summary=summary,
        process_name=process_name,
        rank_cells=rank_cells,
        time_split=time_split,
        slice_path=pie.slice_path,
        version=__version__,
    )
    return environment


def _printable_value(value: object) -> object:
    """Applied to all that a template prints, so that no field can be forgotten."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value
