"""A profile in each format that `-o` can name. A format's module loads only when it is used."""

import os
from collections.abc import Callable

from scaleprof._model import Profile

PROFILE_FORMATS = (".json", ".json.gz", ".html", ".txt")
WHOLE_PROFILE_FORMATS = (".json", ".json.gz")
_KNOWN = (*PROFILE_FORMATS, ".speedscope.json", ".trace.json")


def split_ending(name: str) -> tuple[str, str]:
    """As os.path.splitext, but an ending such as `.trace.json` stays whole, in any letter case."""
    lengths = [len(ending) for ending in _KNOWN if name[-len(ending) :].lower() == ending]
    if not lengths:
        return os.path.splitext(name)
    stem, ending = name[: -max(lengths)], name[-max(lengths) :]
    return (stem, ending) if os.path.basename(stem) else (name, "")


def render(profile: Profile, ending: str) -> bytes:
    made = _writer(ending.removesuffix(".gz"))(profile)
    data = made.encode() if isinstance(made, str) else made
    if ending.endswith(".gz"):
        import gzip

        return gzip.compress(data, compresslevel=6, mtime=0)
    return data


def _writer(ending: str) -> Callable[[Profile], str | bytes]:
    write: Callable[[Profile], str | bytes]
    match ending:
        case ".json":
            from scaleprof._profile_json import to_json as write
        case ".html":
            from scaleprof._page.render import render_html as write
        case ".txt":
            from scaleprof._exports.plain_text import to_text as write
        case _:
            raise ValueError(f"a profile has no {ending} form")
    return write
