"""Finds the files that may be traces, among those named and in folders."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scaleprof._errors import UsageError
from scaleprof._trace.source import PROFILE_START, Source

_ENDINGS = (".json", ".json.gz", ".json.tmp", ".json.gz.tmp")


class TraceFile(NamedTuple):
    path: str
    folder: str | None  # the one that was named in its place


def find_files(names: Sequence[str]) -> list[TraceFile]:
    files = []
    for name in names:
        if not os.path.isdir(name):
            files.append(TraceFile(name, None))
        elif found := [TraceFile(path, name) for path in _candidates(name)]:
            files += found
        else:
            raise no_traces(name)
    return files


def _candidates(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # A finished trace comes before its leftover .tmp, which is then the copy.
        for name in sorted(names, key=lambda name: (name.endswith(".tmp"), name)):
            path = os.path.join(parent, name)
            if name.lower().endswith(_ENDINGS) and name[0] != "." and os.path.isfile(path):
                yield from [] if _is_profile(path) else [path]


def _is_profile(path: str) -> bool:
    """Such as the result of the last import, which this one may replace."""
    return bool(PROFILE_START.match(next(Source(path).blocks(), b"")))


def no_traces(folder: str) -> UsageError:
    return UsageError(
        f"{folder} has no PyTorch trace named *.json or *.json.gz; give the folder that "
        "torch.profiler wrote to, or the files themselves"
    )
