"""Each export, as the tool that it is meant for reads it."""

import json
import re
from xml.etree import ElementTree

import jsonschema
import pytest
import readers
from export_profiles import HOSTILE, full_profile_with_text, two_rank_profile
from helpers import SPIN
from profiles import GIB, TRAIN, make_profile, unknown_profile

from scaleprof._exports import render
from scaleprof._model import Moment
from scaleprof._reports.text import printable

SHOWN = printable(HOSTILE)
PROFILES = {
    "two ranks": two_rank_profile,
    "hostile": lambda: full_profile_with_text(HOSTILE),
    "unknown": unknown_profile,
    "empty": make_profile,
}
each_profile = pytest.mark.parametrize("make", PROFILES.values(), ids=PROFILES)


@each_profile
def test_speedscope_s_schema_accepts_it(make):
    document = json.loads(render(make(), ".speedscope.json"))
    jsonschema.validate(document, readers.speedscope_schema())
    assert document["profiles"]


def test_speedscope_gets_a_profile_for_each_measure_and_thread():
    document = json.loads(render(two_rank_profile(), ".speedscope.json"))
    assert [(each["name"], each["endValue"], each["unit"]) for each in document["profiles"]] == [
        ("CPU time", 5.75, "seconds"),
        ("CPU time and waiting", 8.25, "seconds"),
        ("Time that tasks awaited", 30.0, "seconds"),
        ("Memory at the peak", 5 * GIB, "bytes"),
        ("Resident memory gained", GIB, "bytes"),
        ("rank 0 (pid 50 on a): MainThread", 3.75, "seconds"),
        ("rank 1 (pid 50 on b): MainThread", 4.0, "seconds"),
        ("rank 0 (pid 50 on a): fetch", 0.5, "seconds"),
    ]
    (stack,) = document["profiles"][-1]["samples"]
    assert [document["shared"]["frames"][index] for index in stack] == [
        {"name": "train (train.py:8)", "file": TRAIN, "line": 8},
        {"name": "[waiting]"},
    ]


def flame_titles(profile):
    svg = ElementTree.fromstring(readers.flamegraph_svg(render(profile, ".folded")))
    return [title.text for title in svg.findall(".//{*}title")]


def test_flamegraph_draws_every_stack():
    titles = flame_titles(two_rank_profile())
    assert "all (8,250,000 samples, 100%)" in titles
    assert "train (train.py:2) (4,000,000 samples, 48.48%)" in titles


def test_flamegraph_keeps_hostile_names_in_their_frames():
    titles = flame_titles(full_profile_with_text(HOSTILE))
    assert "all (2,000,000 samples, 100%)" in titles
    assert len(titles) == 1 + 3 + 4  # under `all`: process, thread and line twice, and one wait
    assert sum("/script" in title and "$z$ 7 8" in title for title in titles) == 5


@pytest.fixture
def pprof(tmp_path):
    def read(profile, *options):
        (tmp_path / "out.pb.gz").write_bytes(render(profile, ".pb.gz"))
        return readers.pprof(tmp_path / "out.pb.gz", *options)

    return read


def flat(top):
    """By line, from the output of `-top -lines`."""
    return {int(line): amount for amount, line in re.findall(r"^ *(\S+) .*:(\d+)$", top, re.M)}


@pytest.mark.parametrize(
    ("options", "line", "amount"),
    [
        ([], 2, "5.75s"),
        (["-sample_index=native"], 2, "500ms"),
        (["-sample_index=samples"], 2, "575"),
        (["-sample_index=wait"], 8, "500ms"),
        (["-sample_index=await"], 7, "30s"),
        (["-sample_index=memory_at_peak"], 7, "5GB"),
        (["-sample_index=memory_growth", "-unit=B", "-nodefraction=0"], 2, "-4096B"),
        (["-tagfocus=rank=rank1"], 2, "4s"),
    ],
)
def test_pprof_gives_each_line_its_figures(pprof, options, line, amount):
    assert flat(pprof(two_rank_profile(), "-top", "-lines", *options))[line] == amount


@each_profile
def test_pprof_offers_only_what_was_measured(pprof, make):
    raw = pprof(make(), "-raw")
    assert "cpu/nanoseconds[dflt]" in raw
    assert ("await/" in raw) == ("memory_at_peak/" in raw) == (make is two_rank_profile)


def test_pprof_shows_hostile_names_as_text(pprof):
    raw = pprof(full_profile_with_text(HOSTILE), "-raw")
    for field in ("function", "<file", "thread", "host", "role", "kind", "warning", "command"):
        assert field + SHOWN in raw


def test_pprof_annotates_the_source_of_a_real_run(profile_source, tmp_path):
    profile_source(SPIN + "spin(0.2)", "-o", "out.pb.gz")
    assert re.search(
        r"\dms +\d+: .*# spinning", readers.pprof(tmp_path / "out.pb.gz", "-list=spin")
    )
    assert "<module>" in readers.pprof(tmp_path / "out.pb.gz", "-traces")


@pytest.fixture(scope="module")
def perfetto():
    with readers.perfetto() as query:
        yield lambda profile, *queries: query(render(profile, ".trace.json.gz"), *queries)


COUNTERS = """
    select process.name as owner, track.name, ts / 1e9, value from counter
    join process_counter_track track on track_id = track.id join process using (upid)
    order by 1, 2, 3"""
SLICES = """
    select process.name as owner, thread.name as thread, depth, slice.name, ts / 1e9, dur / 1e9
    from slice join thread_track on track_id = thread_track.id
    join thread using (utid) join process using (upid)
    order by 1, 2, 3, 5"""
GPU = "nvidia:0 (NVIDIA H100 80GB HBM3)"
RANK_0, RANK_1 = "rank 0 (pid 50 on a)", "rank 1 (pid 50 on b)"


def test_perfetto_reads_the_counters_slices_and_steps(perfetto):
    arguments = "select key, real_value from args where key like 'args.%'"
    counters, slices, figures = perfetto(two_rank_profile(), COUNTERS, SLICES, arguments)
    assert counters == [
        (GPU, "memory bytes", 0.0, 61 * GIB),
        (GPU, "memory bytes", 10.0, 61 * GIB),
        (GPU, "utilization %", 0.0, 80.0),
        (GPU, "utilization %", 5.0, 0.0),
        (GPU, "utilization %", 7.5, 40.0),
        (GPU, "utilization %", 10.0, 40.0),
        (RANK_0, "CPU %", 1.0, 98.0),
        (RANK_0, "CPU %", 2.0, 25.0),
        (RANK_0, "CPU %", 3.0, 0.0),  # it has ended
    ]
    assert slices == [
        (GPU, "utilization unknown", 0, "no reading", 2.5, 2.5),
        (RANK_0, "MainThread", 0, "train (train.py:1)", 1.0, 2.0),
        (RANK_0, "MainThread", 1, "train (train.py:2)", 1.0, 1.25),
        (RANK_0, "MainThread", 1, "train (train.py:3)", 2.25, 0.75),
        (RANK_0, "MainThread", 2, "all_reduce (torch/dist.py:1)", 2.25, 0.75),
        (RANK_0, "MainThread", 3, "[waiting]", 2.25, 0.75),
        (RANK_1, "steps on nvidia:0", 0, "step 6", 1.0, 2.0),
        (RANK_1, "steps on nvidia:0", 0, "step 7", 3.0, 2.0),
    ]
    assert figures == [("args.kernel_s", 1.5)]


def test_perfetto_shows_hostile_names_as_text(perfetto):
    names = " union ".join(f"select name from {t}" for t in ("process", "thread", "slice", "track"))
    (rows,) = perfetto(full_profile_with_text(HOSTILE), names)
    for field in ("id", "name", "role", "host", "thread", "function", "<file", "reading"):
        assert any(field + SHOWN in (name or "") for (name,) in rows), field


def test_a_thread_s_time_is_drawn_to_scale_unless_it_overfills_its_slice():
    profile = two_rank_profile()
    profile.moments = [
        Moment(start_s=0.0, end_s=1.0, thread=0, stack=0, cpu_s=0.25),
        Moment(start_s=1.0, end_s=2.0, thread=0, stack=0, cpu_s=6.0),
        Moment(start_s=1.5, end_s=2.5, thread=0, stack=0, cpu_s=1.0),
    ]
    events = json.loads(render(profile, ".trace.json"))["traceEvents"]
    assert [(each["ts"], each["dur"]) for each in events if each.get("cat") == "user"] == [
        (0, 250_000),
        (1_000_000, 1_500_000),
    ]


def test_a_brief_process_uses_the_cpu_only_while_it_lives():
    profile = two_rank_profile()
    profile.processes[1].timeline = {"time_s": [9.0], "cpu_pct": [50.0]}
    events = json.loads(render(profile, ".trace.json"))["traceEvents"]
    assert [(each["ts"], each["args"]["%"]) for each in events if each["name"] == "CPU"][-2:] == [
        (8_000_000, 50.0),
        (9_000_000, 0),
    ]
