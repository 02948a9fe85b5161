"""Reads the JSON of a saved profile, and says what a file is if it is something else."""

import io
import json
import re
import zlib

from scaleprof._errors import NotAProfile, UsageError
from scaleprof._exports import split_ending

_START_BYTES = 4096
_GZIP_START = b"\x1f"

_ONE_WAY = "it cannot be loaded again, so give the run's .json or .json.gz"
_PYTORCH_TRACE = ("a PyTorch or Chrome trace", "make a profile of it with `scaleprof import`")
_PERFETTO_EXPORT = ("an export for Perfetto", _ONE_WAY)
_SPEEDSCOPE_EXPORT = ("an export for speedscope", _ONE_WAY)
_PAGE = ("a page for a browser", _ONE_WAY)
# What a file is and what to do with it, by the first pattern that its start matches.
_BY_CONTENT = {
    r'\{\s*"otherData"\s*:\s*\{\s*"exporter"\s*:\s*"scaleprof': _PERFETTO_EXPORT,
    r'\{\s*"\$schema"\s*:\s*"https://www\.speedscope\.app/': _SPEEDSCOPE_EXPORT,
    r'\{.*"(traceEvents|deviceProperties|distributedInfo)"\s*:': _PYTORCH_TRACE,
    r'\[.*"ph"\s*:': _PYTORCH_TRACE,
    r"(?i)<!doctype html": _PAGE,
}
_BY_ENDING = {
    ".txt": ("a report in plain text", _ONE_WAY),
    ".md": ("a report in Markdown", _ONE_WAY),
    ".csv": ("a table for a spreadsheet", _ONE_WAY),
    ".folded": ("a list of collapsed stacks", _ONE_WAY),
    ".pb.gz": ("an export for pprof", _ONE_WAY),
}


def read_document(path: str) -> object:
    """Plain or gzipped, in any encoding of JSON. A pipe will do."""
    data: bytes | str
    try:
        with open(path, "rb") as stream:
            if stream.peek(1).startswith(_GZIP_START):
                data = _unpacked(path, stream)
            elif stream.seekable():  # read again whole, which spares two copies
                start = stream.tell()
                _checked_start(path, stream)
                with open(stream.fileno(), "rb", buffering=0, closefd=False) as raw:
                    raw.seek(start)
                    data = raw.read()
            else:
                data = _checked_start(path, stream) + stream.read()
    except OSError as error:
        raise UsageError(
            f"cannot read {path} ({error.strerror}); give the path of a saved .json profile"
        ) from None
    if not data:
        raise damaged(path, "it is empty")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        problem = f"its JSON stops making sense at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        problem = "it is not JSON text"
    raise damaged(path, problem)


def _checked_start(path: str, stream: io.BufferedIOBase) -> bytes:
    """Refuses a checkpoint, a data set or a trace before gigabytes of it are read."""
    start = stream.read(_START_BYTES)
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    if not re.match(r'\{\s*"format"\s*:\s*"scaleprof"', text):
        for pattern, kind in _BY_CONTENT.items():
            if re.match(pattern, text, re.DOTALL):
                raise _mistaken(path, *kind)
    if text[:1] not in ("", "{"):
        other = _BY_ENDING.get(split_ending(path)[1].lower())
        raise _mistaken(path, *other) if other else foreign(path, is_json=text[0] == "[")
    return start


def _unpacked(path: str, packed: io.BufferedReader) -> str:
    import gzip

    from scaleprof._expansion import Expansion

    expansion = Expansion(path, packed)
    try:
        with gzip.GzipFile(fileobj=expansion) as stream:
            return "".join(expansion.texts(_checked_start(path, stream), stream))
    except EOFError:
        raise damaged(path, "its gzip data ends early") from None
    except (gzip.BadGzipFile, zlib.error):
        raise damaged(path, "it cannot be unpacked as gzip") from None
    except UnicodeError:
        raise damaged(path, "it is not JSON text") from None


def foreign(path: str, document: object = None, *, is_json: bool = True) -> UsageError:
    if isinstance(document, dict) and "traceEvents" in document:
        return _mistaken(path, *_PYTORCH_TRACE)
    kind = NotAProfile if is_json else UsageError  # other bytes may be what is left of a profile
    return kind(f"{path} is not a scaleprof profile; give a .json file that scaleprof wrote")


def _mistaken(path: str, what: str, remedy: str) -> UsageError:
    return NotAProfile(f"{path} is not a scaleprof profile but {what}; {remedy}")


def damaged(path: str, problem: str) -> UsageError:
    return UsageError(f"{path} is cut off or damaged ({problem}); copy it or record it again")
