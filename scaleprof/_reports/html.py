"""The HTML report: one file that needs no script and no network."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from scaleprof import __version__
from scaleprof._model import Profile
from scaleprof._reports import figures, labels, pie, selection, summary
from scaleprof._reports.text import printable

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed package holds the templates; a checkout has them beside the package.
_TEMPLATE_FOLDERS = (_PACKAGE / "templates", _PACKAGE.parent / "templates")


def render_html(profile: Profile) -> str:
    lines = selection.page_lines(profile)
    template = _environment().get_template("report.html")
    return template.render(
        profile=profile,
        lines=lines,
        file_names=labels.short_file_names(profile.lines),
        device_ids=selection.device_columns(profile, lines),
        has_unresolved=selection.any_unresolved(lines),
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
        slice_path=pie.slice_path,
        version=__version__,
    )
    return environment


def _printable_value(value: object) -> object:
    """Applied to all that a template prints, so that no field can be forgotten."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value
