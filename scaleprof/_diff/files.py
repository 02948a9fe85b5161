"""Which file of the old profile is which of the new, wherever each was checked out or installed."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from scaleprof._diff.likeness import pair_by_content
from scaleprof._model import Line, Profile

_LIBRARY_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/")


class File(NamedTuple):
    path: str
    text: str | None  # whole
    lines: dict[int, Line]  # those that were sampled, by number
    is_user_code: bool


def files_of(profile: Profile) -> dict[str, File]:
    """By path. Copies of a file on the hosts of a merged profile are summed under one."""
    by_path = defaultdict(list)
    for line in profile.lines:
        by_path[line.file].append(line)
    has_several_hosts = len({process.host for process in profile.processes}) > 1
    files: dict[tuple[str, str | None], File] = {}
    for path in sorted(by_path.keys() | profile.sources.keys()):
        text, lines = profile.sources.get(path), by_path[path]
        name = path.rpartition("/")[2] if text else _LIBRARY_FOLDER.sub("", path)
        name = name if has_several_hosts else path
        is_user_code = not lines or lines[0].is_user_code
        known = files.setdefault((name, text), File(path, text, {}, is_user_code)).lines
        for line in lines:
            known[line.line] = _joined(known[line.line], line) if line.line in known else line
    return {file.path: file for file in files.values()}


def _joined(first: Line, second: Line) -> Line:
    joined = replace(first, waits_s=dict(first.waits_s), devices=first.devices | second.devices)
    joined.add(second)
    return joined


def pair_files(old: dict[str, File], new: dict[str, File]) -> dict[str, str]:
    """From old path to new: by the longest shared ending, then by content, then by functions."""
    pairs = _by_ending(old, new)
    for traits in (_rows, _functions):
        taken = set(pairs.values())
        left = {path: file for path, file in old.items() if path not in pairs and file.is_user_code}
        right = {
            path: file for path, file in new.items() if path not in taken and file.is_user_code
        }
        pairs |= pair_by_content(
            {path: traits(file) for path, file in left.items()},
            {path: traits(file) for path, file in right.items()},
        )
    return pairs


def _by_ending(old: dict[str, File], new: dict[str, File]) -> dict[str, str]:
    left, right = _by_each_ending(old), _by_each_ending(new)
    pairs = {path: path for path in old if path in new}
    taken = set(pairs)
    for ending in sorted(left.keys() & right.keys(), key=lambda ending: (-len(ending), ending)):
        olds = [path for path in left[ending] if path not in pairs]
        news = [path for path in right[ending] if path not in taken]
        if len(olds) == len(news) == 1:
            pairs[olds[0]] = news[0]
            taken.add(news[0])
    return pairs


def _by_each_ending(files: dict[str, File]) -> dict[tuple[str, ...], list[str]]:
    endings = defaultdict(list)
    for path, file in files.items():
        inside = _LIBRARY_FOLDER.sub("", path)
        parts = tuple(re.split(r"[/\\]", inside))
        # One library's utils.py is not another's.
        is_whole_only = inside != path and not file.is_user_code
        for start in range(1 if is_whole_only else len(parts)):
            endings[parts[start:]].append(path)
    return endings


def _rows(file: File) -> set[str]:
    rows = file.text.split("\n") if file.text else [each.source for each in file.lines.values()]
    return {row.strip() for row in rows if row} - {""}


def _functions(file: File) -> set[str]:
    return {line.function or "" for line in file.lines.values()}
