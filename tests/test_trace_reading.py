"""Traces as they really come: malformed, packed, cut off, or not traces at all."""

import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trace_builder import BLOCKS, OCCUPANCY, TraceBuilder, imported, one_step

from scaleprof._errors import UsageError
from scaleprof._trace import events
from scaleprof._trace.mending import Mender
from scaleprof._trace.source import MOST_EVENT_BYTES, MOST_NESTING, Source

repeatable = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\{}[],: \n\u00e9', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "a", '"', "]"]), inner, max_size=3)
    ),
    max_leaves=10,
)


@pytest.fixture(params=[1, 1 << 16], ids=["an event a batch", "one batch"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_BATCH_BYTES", request.param)

    def read(content):
        path = tmp_path / "t.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return imported(path)

    return read


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"stream": 7', '"a": "b", "\\"": inf, "c": "d", "": 1'),
        lambda text: json.dumps(json.loads(text, parse_int=float)),
        lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))),
        lambda text: gzip.compress(text[:500].encode()) + gzip.compress(text[500:].encode()),
        lambda text: text.replace('"stream": 7', '"bandwidth (GB/s)": inf, "x": N/A, "p": 0x7f3a'),
        lambda text: text.replace('"stream": 7', '"grid": [nan, 1,], "x": , "y": ' + "9" * 5000),
        lambda text: text.replace('"stream": 7', '"x": 1e99999999999999999999, "y": "\\udc00"'),
        lambda text: text.replace(
            '"stream": 7', '"x": [{"name": 1}, {"name": [{"a": 1}, {"a": 2}]}]'
        ),
        lambda text: text.replace('"stream": 7', '"file": "C:\\Users\\me\\"'),
        lambda text: text.replace("\n],", ",\n],"),
        lambda text: text.replace('"schemaVersion"', '"INFO": ["a "b"\n[c"], "schemaVersion"'),
        lambda text: text.replace("\n],", '\n], "ERROR": ["a "b\n\\c"],'),
    ],
)
def test_other_spellings_give_the_same_profile(read, change):
    text = one_step().text()
    assert change(text) != text
    assert read(change(text)) == read(text)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b"a\x01b\tc\nd", "a\x01b\tc\nd"),
        (b'say "hi", then "bye"', 'say "hi", then "bye"'),
        (b'{"a": "b", "c": 1}', '{"a": "b", "c": 1}'),
        (b"C:\\Users\\new\\k.cu", "C:\\Users\\new\\k.cu"),
        (b"dir\\", "dir\\"),
        (b"k\xff", "k\ufffd"),
        (b'N/A: inf, \\"\\u00e9\\" ]]', 'N/A: inf, "\u00e9" ]]'),
    ],
)
def test_a_name_that_was_not_escaped_keeps_its_text(read, written, name):
    profile = read(one_step().text().encode().replace(b"gemm", written))
    assert ([kernel.name for kernel in profile.kernels], profile.warnings) == ([name, "relu"], [])


def test_a_windows_path_that_happens_to_be_valid_json_keeps_its_backslashes(read):
    trace = TraceBuilder()
    trace.python("NAME(3): f", 0, 10)
    assert (
        read(trace.text().replace("NAME", "src\\new\\train.py")).lines[0].file
        == "src\\new\\train.py"
    )


def test_a_bare_list_from_a_build_without_kineto(read):
    operator = {
        "name": "aten::add",
        "ph": "X",
        "ts": 5.5,
        "dur": 10,
        "tid": 1,
        "pid": "CPU functions",
    }
    profile = read(json.dumps([operator, operator | {"ts": 25.5}]))
    assert [(line.function, line.native_s) for line in profile.lines] == [("aten::add", 2e-5)]
    assert (profile.devices, profile.warnings, profile.started_unix_s) == ([], [], None)


@pytest.mark.parametrize(
    "broken",
    [
        '{"ph": "X", "args": {"a": {}',
        '{"ph" "X" 1}',
        '{"ph": ' + "1\n" * 5000 + "}",
        '{"ph": "X", "cat": [1]}',
    ],
    ids=["unclosed", "no colons", "many numbers", "wrong type"],
)
def test_an_event_beyond_repair_costs_only_itself(read, broken):
    gemm = '{"ph": "X", "cat": "kernel", "name": "gemm"'
    profile = read(one_step().text().replace(gemm, f"{broken},\n{gemm}"))
    assert profile.devices[0].utilization_pct == 40
    assert profile.warnings == ["Left out 1 event that could not be read."]


def test_a_trace_cut_anywhere_gives_the_events_that_are_whole(read):
    text = one_step().text().rstrip()
    kernel_ends = [text.index("}}", text.index(name)) + 2 for name in ('"gemm"', '"relu"')]
    for length in [*range(20, len(text), 13), *kernel_ends, len(text) - 5, len(text) - 1]:
        profile = read(text[:length])
        assert len(profile.kernels) == sum(end <= length for end in kernel_ends), length
        assert "cut off" in profile.warnings[0]
        assert (profile.started_unix_s or 1.79e9) == 1.79e9


def test_cut_off_gzip_gives_what_it_holds(read):
    trace = TraceBuilder()
    for number in range(1000):
        trace.kernel("k", 10 * number, 5)
    packed = gzip.compress(trace.text().encode())
    profile = read(packed[: len(packed) // 2])
    assert 400 < profile.devices[0].kernel_count < 600
    assert "cut off" in profile.warnings[0]
    assert (profile.devices[0].utilization_pct, profile.findings) == (None, [])
    (device,) = read(packed[:-3]).devices
    assert (device.kernel_count, device.utilization_pct) == (1000, pytest.approx(50, abs=0.1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("step,loss\n1,0.5\n", "not a JSON object or list"),
        (b"\x1f\x8b\x08 not gzip after all", "gzip data is broken"),
        ('{"model": "bert"}', "no list of traceEvents"),
        ('{"schemaVersion": 2, "traceEvents": 5}', "no list of traceEvents"),
        ("[1, 2, 3]", "no operators"),
        ("[]", "no operators"),
        ('{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "no operators"),
        ('{"format":"scaleprof","version":1}', "scaleprof view"),
    ],
)
def test_what_is_not_a_trace_is_refused(read, content, cause):
    with pytest.raises(UsageError, match=rf"t\.json is not a PyTorch trace .*{cause}"):
        read(content)


def test_the_limit_on_nesting(read):
    def nested(depth, place='"stream": 7'):
        return one_step().text().replace(place, '"x": ' + '["]",' * depth + "1" + "]" * depth, 1)

    assert read(nested(MOST_NESTING - 2)).devices[0].kernel_count == 2
    for text in (nested(MOST_NESTING - 1), nested(10**5), nested(10**5, '"schemaVersion": 1')):
        with pytest.raises(UsageError, match=f"deeper than the limit of {MOST_NESTING} levels"):
            read(text)


def test_the_limit_on_an_events_size(read):
    text = one_step().text()
    assert len(read(text.replace("gemm", "g" * (MOST_EVENT_BYTES // 16))).kernels) == 2
    with pytest.raises(UsageError, match="an event larger than the limit of 16 MiB"):
        read(text.replace("gemm", "g" * (MOST_EVENT_BYTES + 100_000)))


@pytest.mark.parametrize("place", ['"stream": 7', '"schemaVersion": 1'])
def test_the_limit_on_the_values_of_an_event_or_the_metadata(read, place):
    def with_lists(count):
        return one_step().text().replace(place, f'"x": [{"[]," * count}[]], {place}', 1)

    assert len(read(with_lists(10_000)).kernels) == 2
    with pytest.raises(UsageError, match="larger than the limit of 500,000 values"):
        read(with_lists(10**6))


@repeatable
@given(st.lists(st.dictionaries(st.sampled_from(["name", "args"]), values), max_size=4))
def test_valid_json_keeps_its_value_whether_or_not_it_is_mended(tmp_path, monkeypatch, items):
    monkeypatch.setattr(events, "_BATCH_BYTES", 1)
    assert list(map(json.loads, Mender().feed(json.dumps(items)[1:]))) == items
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": items, "more": items}))
    stream = events.EventStream(Source(str(tmp_path / "t.json")))
    assert [event for batch in stream.batches() for event in batch] == items
    assert (stream.is_cut_off, stream.unreadable_count) == (False, 0)


EVENT_KEYS = ["ph", "cat", "name", "pid", "tid", "ts", "dur", "args"]
ARGUMENT_KEYS = ["device", "correlation", "External id", "Call stack", "Sequence number"]


@settings(repeatable, max_examples=300)
@given(
    st.integers(0, 6),
    st.sampled_from([*EVENT_KEYS, *ARGUMENT_KEYS, BLOCKS, OCCUPANCY]),
    values | st.floats() | st.sampled_from([-(10**15), 3 * 10**15, 2**63]),
)
def test_no_value_in_any_field_crashes_the_import(tmp_path, number, key, value):
    trace = one_step()
    (trace.events[number] if key in EVENT_KEYS else trace.events[number]["args"])[key] = value
    profile = imported(trace.save(tmp_path / "t.json"))
    assert sum(device.kernel_count for device in profile.devices) in (1, 2)
