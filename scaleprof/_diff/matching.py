"""Which line of the old profile is which of the new."""

from collections import defaultdict
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._diff.by_shape import follow_shapes
from scaleprof._diff.by_text import follow_text
from scaleprof._diff.files import File, files_of, pair_files
from scaleprof._model import Line, Profile

_SHORTEST_TELLING_TEXT = 12  # shorter lines are alike by chance


class Pair(NamedTuple):
    """A line that is known to exist but was not sampled is there, with no cost."""

    old: Line | None
    new: Line | None
    match: str  # "same", "moved", "edited", "added", "removed", or "" where that is not known

    @property
    def latest(self) -> Line:
        line = self.new or self.old
        assert line is not None
        return line


def pair_lines(old: Profile, new: Profile) -> list[Pair]:
    """Every sampled line of either is in exactly one pair."""
    before, after = _Side(old), _Side(new)
    files = pair_files(before.files, after.files)
    places = _follow(before, after, files)
    origins = {place: origin for origin, place in places.items()}
    removed_from = {path for path in files if before.has_text(path) and after.has_text(files[path])}
    added_to = {files[path] for path in removed_from}

    pairs = []
    for place, line in after.lines.items():
        if origin := origins.get(place):
            pairs.append(_pair(before.line_at(origin, line), line, files))
        else:
            pairs.append(Pair(None, line, "added" if place[0] in added_to else ""))
    for origin, line in before.lines.items():
        if origin not in places:
            pairs.append(Pair(line, None, "removed" if origin[0] in removed_from else ""))
        elif places[origin] not in after.lines:
            pairs.append(_pair(line, after.line_at(places[origin], line), files))
    return pairs


class _Side:
    def __init__(self, profile: Profile) -> None:
        self.files = files_of(profile)
        self.lines = {
            (path, number): line
            for path, file in self.files.items()
            for number, line in file.lines.items()
        }
        self._rows: dict[str, list[str]] = {}

    def has_text(self, path: str | None) -> bool:
        return path in self.files and bool(self.files[path].text)

    def line_at(self, place: LineKey, counterpart: Line) -> Line:
        if place in self.lines:
            return self.lines[place]
        path, number = place
        if path not in self._rows:
            self._rows[path] = (self.files[path].text or "").split("\n")
        rows = self._rows[path]
        source = rows[number - 1] if 0 < number <= len(rows) else None
        return Line(file=path, line=number, source=source, function=counterpart.function)

    def split(self, partners: dict[str, str], other: "_Side") -> tuple[list[File], list[File]]:
        """The files whose whole text can be compared with the other side's, and the rest."""
        any_text = any(file.text for file in other.files.values())
        whole: list[File] = []
        rest: list[File] = []
        for path, file in self.files.items():
            can_compare = other.has_text(partners[path]) if path in partners else any_text
            (whole if file.text and can_compare else rest).append(file)
        return whole, rest


def _follow(old: _Side, new: _Side, files: dict[str, str]) -> dict[LineKey, LineKey]:
    """From old place to new, one to one."""
    old_whole, old_rest = old.split(files, new)
    new_whole, new_rest = new.split({path: origin for origin, path in files.items()}, old)
    texts = ({file.path: file.text or "" for file in whole} for whole in (old_whole, new_whole))
    places = dict(follow_text(next(texts), next(texts), files))
    places.update(follow_shapes(old_rest, new_rest, files))

    taken = set(places.values())
    left = {place: line for place, line in old.lines.items() if place not in places}
    right = {place: line for place, line in new.lines.items() if place not in taken}
    # Blank rows, a line 0, and lines whose function has another name in another Python.
    for origin in list(left):
        place = files.get(origin[0], ""), origin[1]
        if place in right and _text(left[origin]) == _text(right[place]):
            places[origin] = place
            del left[origin], right[place]
    return _with_strays(places, left, right, old, new)


def _with_strays(
    places: dict[LineKey, LineKey],
    left: dict[LineKey, Line],
    right: dict[LineKey, Line],
    old: _Side,
    new: _Side,
) -> dict[LineKey, LineKey]:
    """Adds lines that went to another function, though a call may stand where they were."""
    for origin, place in places.items():
        before, after = old.lines.get(origin), new.lines.get(place)
        if before and not after and _text(before) != _text(new.line_at(place, before)):
            left[origin] = before
        elif after and not before and _text(after) != _text(old.line_at(origin, after)):
            right[place] = after
    olds, news = _by_own_text(left), _by_own_text(right)
    strays = {olds[text]: news[text] for text in olds if text in news}
    taken = set(strays.values())
    return {origin: place for origin, place in places.items() if place not in taken} | strays


def _by_own_text(lines: dict[LineKey, Line]) -> dict[tuple[str, str], LineKey]:
    """Those whose text no other has. A library's line stays in its file."""
    places = defaultdict(list)
    for place, line in lines.items():
        if len(text := _text(line)) >= _SHORTEST_TELLING_TEXT:
            places["" if line.is_user_code else line.file.rpartition("/")[2], text].append(place)
    return {key: found[0] for key, found in places.items() if len(found) == 1}


def _text(line: Line) -> str:
    return (line.source or "").strip()


def _pair(old: Line, new: Line, files: dict[str, str]) -> Pair:
    before, after = _text(old), _text(new)
    # A sampled line's text is cut off where it is very long.
    if before and after and before[:500] != after[:500]:
        return Pair(old, new, "edited")
    is_in_place = old.line == new.line and files.get(old.file) == new.file
    return Pair(old, new, "same" if is_in_place else "moved")
