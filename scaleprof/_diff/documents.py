"""A comparison as a page, as text, as Markdown for a pull request, and as JSON."""

import io
import json
import re
from collections.abc import Iterator

from scaleprof._diff import tables
from scaleprof._diff.change import Change
from scaleprof._diff.comparison import Comparison
from scaleprof._diff.run import Run
from scaleprof._diff.verdict import Verdict
from scaleprof._exports.markdown_text import code, prose, table
from scaleprof._model import Line
from scaleprof._reports import figures, labels

_SCREENS_ON_A_PAGE = 25
_TEXT_WIDTH = 100
_LONGEST_CODE = 100


def to_html(comparison: Comparison, verdict: Verdict, top: int | None) -> str:
    from scaleprof._page.environment import template  # jinja2 is slow to import

    return template("diff.html").render(
        comparison=comparison,
        verdict=verdict,
        totals=tables.total_rows(comparison),
        line_tables=tables.line_tables(comparison, top, _SCREENS_ON_A_PAGE),
        runs_text=tables.runs_text,
        noise_text=tables.noise_text(comparison),
        no_real_change=tables.NO_REAL_CHANGE,
    )


def to_text(comparison: Comparison, verdict: Verdict, top: int | None) -> str:
    from scaleprof._diff.terminal import print_comparison  # as is rich

    text = io.StringIO()
    print_comparison(comparison, verdict, top, text, _TEXT_WIDTH)
    return text.getvalue()


def to_markdown(comparison: Comparison, verdict: Verdict, top: int | None) -> str:
    sides = ("Old", comparison.old), ("New", comparison.new)
    runs = [
        f"{side}: {_code(run.name)}, {prose(tables.runs_text(run))}, "
        + _code(labels.title(run.profile))
        for side, run in sides
    ]
    blocks = [f"**{prose(verdict.text)}**"]
    blocks.append("\n".join(f"- {text}" for text in [*runs, *map(prose, comparison.notes)]))
    if totals := tables.total_rows(comparison):
        blocks.append(table([("Whole job", [row.name for row in totals]), *_figures(totals)], 1))
    line_tables = tables.line_tables(comparison, top)
    for each in line_tables:
        blocks += _markdown_table(each)
    if comparison.lines and not line_tables:
        blocks.append(tables.NO_REAL_CHANGE)
    return "\n\n".join(blocks) + "\n"


def _markdown_table(lines: tables.Table) -> Iterator[str]:
    rows = lines.rows
    names = [_code(row.name) + (f" ({prose(row.history)})" if row.history else "") for row in rows]
    columns = [("Line", names)]
    if any(row.source for row in rows):
        columns.append(("Source", [_code(row.source) for row in rows]))
    yield f"#### {lines.title}"
    yield table([*columns, *_figures(rows)], len(columns))
    if lines.left_out:
        yield f"{figures.counted(lines.left_out, 'more real change')} left out."


def _figures(rows: list[tables.Row]) -> Iterator[tuple[str, list[str]]]:
    for heading in rows[0].cells:
        yield heading.capitalize(), [re.sub("[~<]", r"\\\g<0>", row.cells[heading]) for row in rows]
    yield "Verdict", [f"**{row.word}**" if row.change.is_real else row.word for row in rows]


def _code(text: str) -> str:
    return code(labels.shortened(text, _LONGEST_CODE))


def to_json(comparison: Comparison, verdict: Verdict, top: int | None) -> str:
    """Every line is in it, whatever `top` is."""
    lines = [
        {
            "old": _place(pair.old),
            "new": _place(pair.new),
            "match": pair.match or None,
            "unresolved": index in comparison.unresolved,
            "changes": {
                measure.key: _change(changes[index])
                for measure, changes in comparison.lines.items()
                if changes[index].old or changes[index].new
            },
        }
        for index, pair in enumerate(comparison.pairs)
    ]
    sides = {"old": comparison.old, "new": comparison.new}
    document = {
        "format": "scaleprof-diff",
        "version": 1,
        **{key: _side(side) for key, side in sides.items()},
        "verdict": verdict.text,
        "failed": verdict.fails,
        "status": verdict.status,
        "limit_pct": verdict.limit_pct,
        "slowdown_pct": round(verdict.slowdown_pct, 6),
        "rise_pct": verdict.rise_pct and round(verdict.rise_pct, 6),
        "noise_pct": comparison.noise_pct,
        "notes": comparison.notes,
        "totals": {measure.key: _change(each) for measure, each in comparison.totals.items()},
        "lines": lines,
        "unresolved": {measure.key: _change(each) for measure, each in comparison.joint.items()},
    }
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def _side(side: Run) -> dict[str, object]:
    return {
        "name": side.name,
        "command": side.profile.command,
        "runs": len(side.runs),
        "files": [run.name for run in side.runs],
    }


def _place(line: Line | None) -> dict[str, object] | None:
    if line is None:
        return None
    return {"file": line.file, "line": line.line, "function": line.function, "source": line.source}


def _change(each: Change) -> dict[str, object]:
    values = {"old": each.old, "new": each.new, "noise": each.noise}
    return {key: round(value, 6) for key, value in values.items()} | {"real": each.is_real}


RENDERERS = {".html": to_html, ".md": to_markdown, ".txt": to_text, ".json": to_json}
