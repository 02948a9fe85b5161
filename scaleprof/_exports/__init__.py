"""A profile in each format that `-o` can name. A format's module loads only when it is used."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # checking a name must not load the model, which takes 30 ms
    from scaleprof._model import Profile

WHOLE_PROFILE_FORMATS = (".json", ".json.gz")
PROFILE_FORMATS = (
    *WHOLE_PROFILE_FORMATS,
    *(".html", ".txt", ".md", ".csv", ".folded", ".pb.gz"),
    *(".speedscope.json", ".speedscope.json.gz", ".trace.json", ".trace.json.gz"),
)


def split_ending(name: str) -> tuple[str, str]:
    """As os.path.splitext, but an ending such as `.trace.json` stays whole, in any letter case."""
    lengths = [len(each) for each in PROFILE_FORMATS if name[-len(each) :].lower() == each]
    if not lengths:
        return os.path.splitext(name)
    stem, ending = name[: -max(lengths)], name[-max(lengths) :]
    return (stem, ending) if os.path.basename(stem) else (name, "")


def render(profile: Profile, ending: str, top: int | None = None) -> bytes:
    """`top` is the number of lines in each table of a short report."""
    made = _writer(ending.removesuffix(".gz"), top)(profile)
    data = made.encode() if isinstance(made, str) else made
    if ending.endswith(".gz"):
        import gzip

        return gzip.compress(data, compresslevel=6, mtime=0)
    return data


def _writer(ending: str, top: int | None) -> Callable[[Profile], str | bytes]:
    write: Callable[[Profile], str | bytes]
    match ending:
        case ".json":
            from scaleprof._profile_json import to_json as write
        case ".html":
            from scaleprof._page.render import render_html as write
        case ".txt":
            from scaleprof._exports.plain_text import to_text

            write = partial(to_text, top=top)
        case ".md":
            from scaleprof._exports.markdown import to_markdown

            write = partial(to_markdown, top=top)
        case ".csv":
            from scaleprof._exports.line_table import to_csv as write
        case ".folded":
            from scaleprof._exports.folded import to_folded as write
        case ".pb":
            from scaleprof._exports.pprof import to_pprof as write
        case ".speedscope.json":
            from scaleprof._exports.speedscope import to_speedscope as write
        case ".trace.json":
            from scaleprof._exports.chrome_trace import to_chrome_trace as write
        case _:
            raise ValueError(f"a profile has no {ending} form")
    return write
