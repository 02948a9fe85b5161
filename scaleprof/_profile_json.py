"""Writes a profile as JSON, and reads one back with every value checked."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Iterable
from itertools import chain, count, repeat
from operator import attrgetter, itemgetter
from typing import Any

from scaleprof._errors import UsageError
from scaleprof._masking.profiles import Masker
from scaleprof._model import OPTIONAL_COSTS, Profile, StackCost
from scaleprof._profile_file import damaged, foreign
from scaleprof._profile_file import read_document as read_document

FORMAT = "scaleprof"
VERSION = 1

_LARGEST_NUMBER = 2**63
_SMALLEST_AMOUNT = 1e-12  # less is read as 0, so that no ratio of two amounts overflows
_BATCH = 200
_COUNTS = (
    *(("lines", "samples"), ("stack_costs", "samples"), ("devices", "kernel_count")),
    *(("processes", "count"), ("threads", "count"), ("kernels", "count")),
)
_ALREADY_PLAIN = {int, str, bool, types.NoneType}
_NUMBERS = {float, int, types.NoneType}
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


class WrittenAhead(list[Any]):
    """A list of a profile that no longer changes, and whose JSON is being made elsewhere."""

    text: Callable[[], str]


def to_json(profile: Profile) -> str:
    pieces = [f'{{"format":"{FORMAT}","version":{VERSION}']  # joined once, since they can be huge
    for name in _key_order(Profile):
        value = getattr(profile, name)
        text = value.text() if isinstance(value, WrittenAhead) else json_text(value)
        pieces += [f',"{name}":', text]
    return "".join([*pieces, "}\n"])


def json_text(value: Any) -> str:
    """Objects go in batches, so that a plain copy of a long list is never in memory whole."""
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        batches = (value[start : start + _BATCH] for start in range(0, len(value), _BATCH))
        return f"[{','.join(map(_objects_text, batches))}]"
    return _encode(_plain(value))


def _objects_text(objects: list[Any]) -> str:
    """A column at a time, which saves a call for each value and a dict for each object."""
    model, slots = type(objects[0]), []
    columns: list[list[str]] = []
    for name in _key_order(model):  # type: ignore[arg-type]
        values = list(map(attrgetter(name), objects))
        if columns and not values[0] and values.count(values[0]) == len(values):
            # The unmeasured figures of stacks would be a fifth of a large file.
            if not (values[0] is None and model is StackCost and name in OPTIONAL_COSTS):
                slots.append(f'"{name}":{_encode(values[0])}')
            continue
        slots.append(f'"{name}":%s')
        if set(map(type, values)) <= _NUMBERS:
            columns.append(_encode(_plain_list(values))[1:-1].split(","))
        else:
            columns.append(["{}" if each == {} else _encode(_plain(each)) for each in values])
    return ",".join(map(f"{{{','.join(slots)}}}".__mod__, zip(*columns, strict=True)))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, list):
        return _plain_list(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return {name: _plain(getattr(value, name)) for name in _key_order(type(value))}  # type: ignore[arg-type]


def _plain_list(values: list[Any]) -> list[Any]:
    """Numbers go all at once, which saves a call for each."""
    kinds = set(map(type, values))
    if kinds <= _ALREADY_PLAIN:
        return values
    if kinds <= _NUMBERS and math.isfinite(sum(filter(None, values)) * 1e6):
        # Several times faster than round(x, 6).
        return [round(x * 1e6) / 1e6 if x and type(x) is float else x for x in values]
    return [value and _plain(value) for value in values]


@functools.cache
def _key_order(model: type) -> list[str]:
    """What a thing is comes before what it cost, for people who read the file."""
    saved = [field.name for field in dataclasses.fields(model) if field.compare]
    return sorted(saved, key=lambda name: name not in model.__annotations__)


def load_profile(path: str) -> Profile:
    """With credentials masked, since the file may be of a release that did not mask them."""
    document = read_document(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise foreign(path, document)
    try:
        version = _read_part(_read_integer, document.get("version"), "version")
        if version > VERSION:
            raise UsageError(
                f"{path} is a version {version} profile and this scaleprof reads up to version "
                f"{VERSION}; upgrade scaleprof"
            )
        if version < 1:
            raise BadValue("is not a known version", ".version")
        profile: Profile = reader_of(Profile)(document)
        _check_references(profile)
        check_counts(profile)
    except BadValue as error:
        raise damaged(path, f"{error.place.lstrip('.')} {error.problem}") from None
    profile.lines.sort(key=lambda line: -line.ranked_s)
    return Masker().masked(profile)


class BadValue(Exception):
    def __init__(self, problem: str, place: str = "") -> None:
        self.problem = problem
        self.place = place


_Reader = Callable[[Any], Any]


@functools.cache
def reader_of(expected: Any) -> _Reader:
    """Returns a function that checks a JSON value against a type of the model, and converts it."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if origin in (types.UnionType, typing.Union):
        read_known = reader_of(arguments[0])
        return lambda value: None if value is None else read_known(value)
    if origin is list:
        return _list_reader(arguments[0])
    if origin is dict:
        read_value = reader_of(arguments[1])
        return lambda value: {
            key: _read_part(read_value, item, key)
            for key, item in _expect(value, dict, "an object").items()
        }
    if dataclasses.is_dataclass(expected):
        return _object_reader(expected)
    return _SCALAR_READERS[expected]


def _list_reader(expected: Any) -> _Reader:
    read_item = reader_of(expected)
    hints = typing.get_type_hints(expected) if dataclasses.is_dataclass(expected) else None

    def read(value: Any) -> Any:
        items = _expect(value, list, "a list")
        if hints is None and need_no_change(expected, items):
            return items
        if hints is not None and _are_whole_objects(hints, items):
            return [expected(**item) for item in items]
        # One by one, to convert them or to say which is wrong.
        return [_read_part(read_item, item, index) for index, item in enumerate(items)]

    return read


def _are_whole_objects(hints: dict[str, Any], items: list[Any]) -> bool:
    if set(map(type, items)) != {dict} or not hints.keys() >= set(chain.from_iterable(items)):
        return False
    try:
        return all(need_no_change(hint, column(items, name)) for name, hint in hints.items())
    except KeyError:
        return False


def column(items: list[Any], name: str) -> list[Any]:
    """Raises KeyError or TypeError unless each is an object with that key, or may lack it."""
    if name in OPTIONAL_COSTS:
        return list(map(dict.get, items, repeat(name)))
    return list(map(itemgetter(name), items))


def need_no_change(expected: Any, values: list[Any]) -> bool:
    """Whether all are right as they stand. Checking them at once is several times faster."""
    kinds = set(map(type, values))
    if typing.get_origin(expected) in (types.UnionType, typing.Union):
        expected = typing.get_args(expected)[0]
        if types.NoneType in kinds:
            kinds.remove(types.NoneType)
            values = [value for value in values if value is not None] if kinds else []
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if not kinds <= ({int, float} if expected is float else {origin or expected}):
        return False
    if origin in (list, dict):
        parts = map(dict.values, values) if origin is dict else values
        return need_no_change(arguments[-1], list(chain.from_iterable(parts)))
    # Without negative values the sum is a bound, far quicker than max, and shows any NaN.
    if expected is float:
        least = min(filter(None, values), default=1)
        try:
            return bool(least >= _SMALLEST_AMOUNT and sum(values) < _LARGEST_NUMBER)
        except OverflowError:  # a huge whole number among floats
            return False
    if expected is int and values:
        bound = sum if (least := min(values)) >= 0 else max
        return bool(least > -_LARGEST_NUMBER and bound(values) < _LARGEST_NUMBER)
    return True


def _object_reader(model: Any) -> _Reader:
    hints = typing.get_type_hints(model)
    readers = {name: reader_of(hints[name]) for name in _key_order(model)}
    required = [
        field.name
        for field in dataclasses.fields(model)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]

    def read(value: Any) -> Any:
        given = _expect(value, dict, "an object")
        for name in required:
            if name not in given:
                raise BadValue("is missing", f".{name}")
        known = (name for name in given if name in readers)
        return model(**{name: _read_part(readers[name], given[name], name) for name in known})

    return read


def _read_part(read: _Reader, value: Any, key: int | str) -> Any:
    try:
        return read(value)
    except BadValue as error:
        error.place = (f"[{key}]" if isinstance(key, int) else f".{key}") + error.place
        raise


def _expect(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise BadValue(f"should be {name}")
    return value


def _read_amount(value: Any) -> float:
    """Every float of the model is a time, a share or a reading."""
    if type(value) not in (int, float) or not 0 <= value < _LARGEST_NUMBER:
        raise BadValue("should be a number, 0 or more")
    return 0.0 if 0 < value < _SMALLEST_AMOUNT else value


def _read_integer(value: Any) -> int:
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER or value % 1:
        raise BadValue("should be a whole number")
    return int(value)


_SCALAR_READERS: dict[Any, _Reader] = {
    float: _read_amount,
    int: _read_integer,
    bool: lambda value: _expect(value, bool, "true or false"),
    str: lambda value: _expect(value, str, "text"),
}


def check_counts(profile: Profile) -> None:
    for name, key in _COUNTS:
        for number, value in enumerate(map(attrgetter(key), getattr(profile, name))):
            if value and value < 0:
                raise BadValue("should be a whole number, 0 or more", f"{name}[{number}].{key}")


def _check_references(profile: Profile) -> None:
    def check(name: str, key: str, limits: Iterable[int]) -> None:
        indexes = map(attrgetter(key), getattr(profile, name))
        for number, (index, limit) in enumerate(zip(indexes, limits, strict=False)):
            if index is not None and not 0 <= index < limit:
                raise BadValue("refers to nothing", f"{name}[{number}].{key}")

    check("threads", "process", repeat(len(profile.processes)))
    check("stacks", "frame", repeat(len(profile.frames)))
    check("stacks", "caller", count())
    check("stack_costs", "thread", repeat(len(profile.threads)))
    check("stack_costs", "stack", repeat(len(profile.stacks)))
    check("moments", "thread", repeat(len(profile.threads)))
    check("moments", "stack", repeat(len(profile.stacks)))
    check("steps", "process", repeat(len(profile.processes)))
