"""Saved profiles open whole, and files that are not whole profiles are refused."""

import gzip
import json
import random
import subprocess
from pathlib import Path

import pytest
from fuzzing import capped
from helpers import SPIN, assert_refused
from profiles import ranks_profile

from scaleprof._errors import UsageError
from scaleprof._exports import PROFILE_FORMATS, render
from scaleprof._merge.reading import load_profiles
from scaleprof._profile_file import read_document
from scaleprof._profile_json import load_profile, to_json

VERSION_1 = Path(__file__).parent / "saved_profiles" / "version_1.json"


def changed(path, value):
    """The saved profile with one value replaced."""
    document = place = json.loads(VERSION_1.read_text())
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return json.dumps(document).encode()


def assert_holds(whole, part):
    """Every value of `part` is in `whole`, whose objects may have gained keys."""
    if isinstance(part, dict):
        for key in part:
            assert_holds(whole[key], part[key])
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == part


@pytest.mark.parametrize("saved", sorted(VERSION_1.parent.iterdir()), ids=lambda path: path.stem)
def test_a_saved_profile_opens_whole(scaleprof, saved):
    run = scaleprof("view", saved, "--json", "-o", "page.html")
    assert_holds(json.loads(run.stdout), json.loads(saved.read_text()))


def test_view_repeats_the_run_without_its_sources(profile_source, scaleprof, tmp_path):
    run = profile_source(SPIN + "spin(0.1)")
    (tmp_path / "script.py").unlink()
    view = scaleprof("view", "scaleprof.json", "-o", "again.html", "-o", "again.json")
    assert view.returncode == 0
    assert "# spinning" in view.stdout
    assert "# spinning" in (tmp_path / "again.html").read_text()
    assert json.loads((tmp_path / "again.json").read_text()) == run.profile


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_profile_that_was_saved_again_is_the_same(tmp_path, encoding, pack):
    document = json.loads(VERSION_1.read_text())
    text = "\n" + json.dumps(document, indent=2, sort_keys=True) + "\n"
    (tmp_path / "copy.json").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    assert load_profile(str(tmp_path / "copy.json")) == load_profile(str(VERSION_1))
    ((for_merge, _),) = load_profiles([str(tmp_path / "copy.json")])
    assert for_merge.cpu_s == document["cpu_s"]


def test_a_gzipped_profile_comes_through_a_pipe(scaleprof, tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(VERSION_1.read_bytes()))
    with subprocess.Popen(["cat", tmp_path / "in.gz"], stdout=subprocess.PIPE) as cat:
        run = scaleprof("view", "/dev/stdin", "--json", stdin=cat.stdout)
    assert_holds(json.loads(run.stdout), json.loads(VERSION_1.read_text()))


@pytest.mark.parametrize("ending", PROFILE_FORMATS[2:])
def test_an_export_in_place_of_a_profile_is_named_for_what_it_is(tmp_path, ending):
    words = {".html": "page", ".txt": "text", ".md": "Markdown", ".csv": "spreadsheet"}
    words |= {
        ".folded": "stacks",
        ".pb": "pprof",
        ".speedscope": "speedscope",
        ".trace": "Perfetto",
    }
    (tmp_path / f"out{ending}").write_bytes(render(ranks_profile(2), ending))
    word = words["." + ending.split(".")[1]]
    with pytest.raises(UsageError, match=rf"profile but .*{word}.*give the run's \.json"):
        load_profile(str(tmp_path / f"out{ending}"))


@pytest.mark.parametrize(
    "data",
    [
        b'{"schemaVersion": 1, "deviceProperties": [], "traceEvents": [{"ph": "X"}]}',
        gzip.compress(b'\n{\n  "schemaVersion": 1,\n  "traceEvents": [ and gigabytes more'),
        b'{"roctracer_version": "' + b"4" * 5000 + b'", "traceEvents": []}',
        b'[{"name": "aten::add", "ph": "X"}]',
    ],
    ids=["plain", "gzipped", "long header", "bare list"],
)
def test_a_pytorch_trace_is_sent_to_import(tmp_path, data):
    (tmp_path / "trace.json").write_bytes(data)
    with pytest.raises(UsageError, match=r"PyTorch .* `scaleprof import`"):
        load_profile(str(tmp_path / "trace.json"))


def test_a_profile_that_mentions_a_trace_is_still_a_profile(tmp_path):
    profile = ranks_profile(2)
    profile.command = ['{"traceEvents": []}']
    text = json.dumps(json.loads(to_json(profile)), sort_keys=True)
    (tmp_path / "out.txt").write_text(text)
    assert load_profile(str(tmp_path / "out.txt")).command == profile.command


def test_unknown_keys_are_ignored(tmp_path):
    (tmp_path / "copy.json").write_bytes(changed(["lines", 0, "from_the_future"], [1]))
    assert load_profile(str(tmp_path / "copy.json")) == load_profile(str(VERSION_1))


BAD_FILES = {
    "it is empty": lambda: b"",
    "cut off": lambda: VERSION_1.read_bytes()[:-200],
    "not a scaleprof profile": lambda: b'{"traceEvents": []}',
    "is not a scaleprof": lambda: b"\x89PNG\r\n",
    "gzip data ends early": lambda: gzip.compress(VERSION_1.read_bytes())[:-20],
    "cannot be unpacked": lambda: gzip.compress(VERSION_1.read_bytes())[:-8] + bytes(8),
    "could fill the memory": lambda: gzip.compress(b"{") + gzip.compress(b" " * 2**20) * 100,
    "not JSON text": lambda: b'{"a":' + b"[" * 1_000_000,
    "version 2 profile": lambda: changed(["version"], 2),
    "version is not a known": lambda: changed(["version"], 0),
    "version should be a whole number": lambda: changed(["version"], "1"),
    "lines should be a list": lambda: changed(["lines"], None),
    "lines[0].file is missing": lambda: changed(["lines", 0], {"line": 1}),
    "lines[1].python_s should be a number": lambda: changed(["lines", 1, "python_s"], "3"),
    "cpu_s should be a number": lambda: changed(["cpu_s"], float("nan")),
    "elapsed_s should be a number": lambda: changed(["elapsed_s"], -1),
    "stacks[0].caller refers to nothing": lambda: changed(["stacks", 0, "caller"], 0),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_profile_is_refused_and_no_file_is_touched(scaleprof, tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD_FILES[cause]())
    (tmp_path / "page.html").write_text("precious")
    assert_refused(scaleprof("view", "bad.json", "-o", "page.html"), "bad.json", cause)
    assert (tmp_path / "page.html").read_text() == "precious"


NOISE = b'"%b",' % random.Random(0).randbytes(100_000).hex().encode()


@pytest.mark.parametrize(
    ("start", "item", "what"),
    [
        (b"", b"[],", "lists and objects"),
        (NOISE, b"[],", "lists and objects"),
        (b'"\\"\\\\",', b"[[[[]]]],", "lists and objects"),
        (b"", b'{"file":"a","line":1,"function":"f"},', "lists and objects"),
        (NOISE, b'"ab",', "values"),
        (b'"\\ud83d\\ude00', b"a", "characters"),
    ],
    ids=["lists", "after noise", "after escapes", "lines", "texts", "one text"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path, start, item, what, encoding):
    head = (b'{"format":"scaleprof","version":1,"lines":[' + start).decode().encode(encoding)
    body = (item * (2**20 // len(item))).decode().encode(encoding.replace("16", "16-le"))
    path = tmp_path / "small.json.gz"
    path.write_bytes(gzip.compress(head) + gzip.compress(body) * 60 + bytes(10**6))
    with capped(cpu_s=2, more_bytes=200 << 20), pytest.raises(UsageError, match=what):
        load_profile(str(path))


def test_a_pipe_has_the_same_limit(scaleprof, tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(b'{"lines":[' + b"[]," * 10**6))
    with subprocess.Popen(["cat", tmp_path / "in.gz"], stdout=subprocess.PIPE) as cat:
        assert_refused(scaleprof("view", "/dev/stdin", stdin=cat.stdout), "could fill the memory")


@pytest.mark.parametrize("shift", range(9))
def test_brackets_in_source_text_do_not_count_wherever_it_is_cut(tmp_path, shift):
    source = "#" * shift + '["\\",' * 400_000
    path = tmp_path / "table.json.gz"
    path.write_bytes(gzip.compress(changed(["sources"], {"/table.txt": source})))
    assert read_document(str(path))["sources"] == {"/table.txt": source}


def test_a_large_and_regular_profile_opens(tmp_path):
    document = json.loads(VERSION_1.read_bytes())
    document["lines"] = [document["lines"][0] | {"line": n} for n in range(1, 60_001)]
    path = tmp_path / "large.json.gz"
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    assert read_document(str(path)) == document


def test_a_profile_cut_off_anywhere_is_refused(tmp_path):
    data = VERSION_1.read_bytes().rstrip()
    for length in range(0, len(data), 97):
        (tmp_path / "cut.json").write_bytes(data[:length])
        with pytest.raises(UsageError, match="cut off"):
            load_profile(str(tmp_path / "cut.json"))


def test_view_refuses_a_missing_file_and_to_replace_its_input(scaleprof, tmp_path):
    assert_refused(scaleprof("view", "missing.json"), "cannot read missing.json")
    assert_refused(scaleprof("view"), "PROFILE")
    (tmp_path / "mine.json").write_bytes(VERSION_1.read_bytes())
    assert_refused(scaleprof("view", "mine.json", "-o", "./mine.json"), "would replace")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("wait_s", float("nan")),
        ("wait_s", -1),
        ("wait_s", 10**400),
        ("wait_s", True),
        ("samples", 1.5),
        ("waits_s", {"io": "1"}),
        ("waits_for", 3),
    ],
)
def test_one_bad_value_in_a_long_list_is_found(tmp_path, key, value):
    document = json.loads(to_json(ranks_profile(4)))
    (tmp_path / "good.json").write_text(json.dumps(document))
    assert load_profile(str(tmp_path / "good.json")).stack_costs == ranks_profile(4).stack_costs
    document["stack_costs"][5][key] = value
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=rf"stack_costs\[5\]\.{key}"):
        load_profile(str(tmp_path / "bad.json"))


def test_view_inside_a_rank_keeps_the_name_that_it_is_given(scaleprof, tmp_path):
    scaleprof("view", VERSION_1, "-o", "page.html", env={"RANK": "3", "WORLD_SIZE": "8"})
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]
