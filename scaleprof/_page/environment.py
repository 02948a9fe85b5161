"""Loads the templates of every HTML page."""

import functools
import os

import jinja2
from markupsafe import Markup

from scaleprof import __version__
from scaleprof._page.template_cache import template_cache
from scaleprof._reports import figures, labels, summary
from scaleprof._reports.text import printable

_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
# An installed package holds the templates; a checkout has them beside the package.
_LOADER = jinja2.FileSystemLoader(
    [os.path.join(folder, "templates") for folder in (_PACKAGE, os.path.dirname(_PACKAGE))]
)


def template(name: str) -> jinja2.Template:
    """It escapes all that it prints, and can use the globals below."""
    return _environment().get_template(name)


def file_text(name: str) -> Markup:
    """A file of the templates' folder, as it is. That is quicker than to include it."""
    return Markup(_LOADER.get_source(_environment(), name)[0])


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_LOADER,
        bytecode_cache=template_cache(),
        autoescape=True,
        finalize=_printable_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        figures=figures,
        file_text=file_text,
        labels=labels,
        summary=summary,
        version=__version__,
    )
    return environment


def _printable_value(value: object) -> object:
    """Applied to all that a template prints, so that no field can be forgotten."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value
