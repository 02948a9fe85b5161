"""Refuses a gzipped profile that would take far more memory than a real one of its size."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from scaleprof._errors import UsageError

_CHUNK_BYTES = 1 << 20
_MAX_CHARACTERS = 1 << 31


class _Limit(NamedTuple):
    what: str
    free: int
    per_packed_byte: int


# A parsed value takes up to 70 bytes and an object of the model 600, however short its text.
# The free amounts together take about 200 MB. For each packed byte, real profiles had up to
# 103 characters, 1.5 values and 0.3 lists and objects.
_LIMITS = (
    _Limit("characters", 16 << 20, 250),
    _Limit("values", 1_000_000, 8),
    _Limit("lists and objects", 100_000, 1),
)


class Expansion(io.RawIOBase):
    """Stands between the file and gzip, to count the packed bytes of a pipe as well."""

    def __init__(self, path: str, packed: io.BufferedReader) -> None:
        self._path = path
        self._packed = packed
        self._packed_bytes = 0

    def read(self, size: int = -1) -> bytes:
        data = self._packed.read(size)
        self._packed_bytes += len(data)
        return data

    def texts(self, start: bytes, rest: io.BufferedIOBase) -> Iterator[str]:
        """The unpacked JSON in pieces. Raises UsageError as soon as it passes a limit."""
        chunks = chain([start], iter(partial(rest.read, _CHUNK_BYTES), b""))
        characters = values = containers = 0
        unfinished = ""
        for text in codecs.iterdecode(chunks, json.detect_encoding(start), "surrogatepass"):
            structure, unfinished = _outside_strings(unfinished + text)
            characters += len(text)
            values += structure.count(",")
            containers += structure.count("[") + structure.count("{")
            self._check(characters, values, containers)
            yield text

    def _check(self, *counts: int) -> None:
        for count, limit in zip(counts, _LIMITS, strict=True):
            allowed = limit.free + limit.per_packed_byte * self._packed_bytes
            if count > min(allowed, _MAX_CHARACTERS):
                raise UsageError(
                    f"{self._path} unpacks to {count:,} {limit.what} from its first "
                    f"{self._packed_bytes:,} bytes, which could fill the memory; "
                    "if you trust it, unpack it with gunzip first"
                )


def _outside_strings(text: str) -> tuple[str, str]:
    """Source text has brackets too. Also returns the quote and the backslash that are open."""
    text = text.replace("\\\\", "").replace('\\"', "")
    pieces = text.split('"')
    open_quote = '"' if len(pieces) % 2 == 0 else ""
    return "".join(pieces[::2]), open_quote + "\\" * text.endswith("\\")
