"""pprof's profile.proto. The few wire types that it needs take less code than a binding would."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from scaleprof._exports.call_paths import CallPaths, unmeasured
from scaleprof._model import Profile
from scaleprof._reports import labels
from scaleprof._reports.text import printable

# By pprof's name for each kind of sample: its unit, and the figure of a Cost.
_SAMPLE_TYPES = {
    "cpu": ("nanoseconds", "cpu_s"),
    "samples": ("count", "samples"),
    "python": ("nanoseconds", "python_s"),
    "native": ("nanoseconds", "native_s"),
    "system": ("nanoseconds", "system_s"),
    "wait": ("nanoseconds", "blocked_s"),
    "parked": ("nanoseconds", "parked_s"),
    "cpu_and_wait": ("nanoseconds", "ranked_s"),
    "await": ("nanoseconds", "await_s"),
    "loop_blocked": ("nanoseconds", "loop_blocked_s"),
    "memory_growth": ("bytes", "memory_growth_bytes"),
    "mapped_growth": ("bytes", "mapped_growth_bytes"),
    "memory_at_peak": ("bytes", "memory_at_peak_bytes"),
    "memory_piled": ("bytes", "memory_piled_bytes"),
}

# The numbers of the fields of the message Profile.
_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_TIME, _DURATION, _COMMENT, _DEFAULT_SAMPLE_TYPE = 9, 10, 13, 14

_LARGEST = 2**63 - 1


def to_pprof(profile: Profile) -> bytes:
    return b"".join(_Writer(profile).fields())


class _Writer:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._paths = CallPaths(profile)
        self._strings = {"": 0}

    def fields(self) -> Iterator[bytes]:
        yield from self._samples()
        yield from self._places()
        profile = self._profile
        yield _number(_TIME, round((profile.started_unix_s or 0) * 1e9))  # 0 is its unknown
        yield _number(_DURATION, round((profile.elapsed_s or 0) * 1e9))
        yield _number(_DEFAULT_SAMPLE_TYPE, self._string("cpu"))
        yield _number(_COMMENT, self._string(f"scaleprof: {labels.title(profile)}"))
        for warning in profile.warnings:
            yield _number(_COMMENT, self._string(f"warning: {warning}"))
        for text in self._strings:
            yield _nested(_STRING, printable(text).encode())

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))

    def _samples(self) -> Iterator[bytes]:
        samples = self._paths.samples
        costs, columns = [sample.cost for sample in samples], []
        for name, (unit, figure) in _SAMPLE_TYPES.items():
            if figure in unmeasured(self._profile):
                continue
            amounts = list(map(attrgetter(figure), costs))
            # A figure that was not measured gets no type, where it would read as 0.
            if name == "cpu" or any(amount is not None for amount in amounts):
                yield _nested(_SAMPLE_TYPE, _numbers(self._string(name), self._string(unit)))
                scale = 1e9 if unit == "nanoseconds" else 1
                columns.append([_varint(round(x * scale)) if x else b"\0" for x in amounts])
        locations = [_varint(index + 1) for index in range(len(self._paths.frames))]
        tags: dict[tuple[int | None, str | None], bytes] = {}
        for (thread, path, cost), values in zip(samples, zip(*columns, strict=True), strict=True):
            key = thread, getattr(cost, "waits_for", None)
            if key not in tags:
                tags[key] = self._tags(*key)
            stack = b"".join([locations[frame] for frame in reversed(path)])
            yield _nested(_SAMPLE, _nested(1, stack) + _nested(2, b"".join(values)) + tags[key])

    def _tags(self, index: int | None, waits_for: str | None) -> bytes:
        if index is None:
            return b""
        thread = self._profile.threads[index]
        process = self._profile.processes[thread.process]
        rank = process.owner_rank if process.rank is None else process.rank
        tags = {
            "process": self._paths.process_names[thread.process],
            "thread": thread.name,
            "host": process.host,
            "pid": str(process.pid),
            "rank": None if rank is None else f"rank{rank}",  # -tagfocus takes digits for a range
            "waits_for": waits_for,
        }
        pairs = ((self._string(key), self._string(text)) for key, text in tags.items() if text)
        return b"".join(_nested(3, _numbers(*pair)) for pair in pairs)

    def _places(self) -> Iterator[bytes]:
        # One mapping that has functions, files and lines, so that pprof looks for no binary.
        yield _nested(_MAPPING, _numbers(1, 0, 0, 0, 0, 0, 1, 1, 1))
        frames = self._paths.frames
        distinct = dict.fromkeys((frame.function, frame.file) for frame in frames)
        ids = {function: id_ for id_, function in enumerate(distinct, 1)}
        for id_, frame in enumerate(frames, 1):
            line = _numbers(ids[frame.function, frame.file], frame.line)
            yield _nested(_LOCATION, _numbers(id_, 1) + _nested(4, line))
        namesakes = Counter(function for function, _ in ids)
        for (function, file), id_ in ids.items():
            if namesakes[function] > 1:  # pprof would take them for one
                function = f"{function} ({self._paths.short_files[file]})"
            # With a system name, it would drop `<module>` as the argument of a C++ template.
            yield _nested(_FUNCTION, _numbers(id_, self._string(function), 0, self._string(file)))


def _varint(value: int) -> bytes:
    """Of an int64."""
    if not 0 <= value <= _LARGEST:
        value = max(-_LARGEST, min(value, _LARGEST)) % 2**64
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _numbers(*values: int) -> bytes:
    """As the fields numbered from 1, of which 0 is the default."""
    return b"".join(_number(field, value) for field, value in enumerate(values, 1) if value)


def _nested(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body
