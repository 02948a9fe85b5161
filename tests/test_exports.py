"""`-o` picks a format by its name, for every command that makes a profile."""

import csv
import gzip
import io
import json
import re
import sys

import pytest
from export_profiles import HOSTILE, full_profile_with_text, two_rank_profile
from helpers import SPIN, assert_refused, cpu, script
from profiles import JobBuilder, make_line, make_profile, unknown_profile

from scaleprof._exports import PROFILE_FORMATS, render
from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._outputs import Output
from scaleprof._profile_json import load_profile
from scaleprof._reports.text import printable

EVERY_FORMAT = [word for ending in PROFILE_FORMATS for word in ("-o", f"out{ending}")]
EXPORTS = [ending for ending in PROFILE_FORMATS if ending not in (".json", ".json.gz", ".html")]


def unpacked(data):
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def contents(folder):
    return {end: unpacked((folder / f"out{end}").read_bytes()) for end in PROFILE_FORMATS}


def folded(profile):
    rows = (row.rpartition(" ") for row in render(profile, ".folded").decode().splitlines())
    return {stack: int(count) for stack, _, count in rows}


def test_brief_calls_are_named_without_a_place():
    line = make_line(1, file=BRIEF_CALLS, function=BRIEF_CALLS, python_s=1.0)
    assert folded(make_profile([line])) == {BRIEF_CALLS: 1_000_000}


def csv_rows(profile):
    return list(csv.DictReader(io.StringIO(render(profile, ".csv").decode(), newline="")))


def test_a_run_saves_every_format_and_no_variable(profile_source, tmp_path):
    source = script(
        SPIN,
        """
        import os, subprocess, sys
        assert os.environ["API_TOKEN"]
        subprocess.run([sys.executable, "-c", "sum(range(10**6))"])
        spin(0.3)
        """,
    )
    secrets = {"API_TOKEN": "hunter2-value", "HUNTER2_NAME": "1", "SLURM_JOB_NAME": "hunter2"}
    assert profile_source(source, *EVERY_FORMAT, env=secrets).returncode == 0
    saved = contents(tmp_path)
    for ending, data in saved.items():
        assert b"script.py" in data, ending
        assert b"hunter2" not in data.lower(), ending

    assert saved[".json.gz"] == saved[".json"]
    cpu_s = pytest.approx(sum(map(cpu, json.loads(saved[".json"])["lines"])), abs=0.002)
    stacks = re.findall(rb"[^\]] (\d+)\n", saved[".folded"])
    rows = csv.DictReader(io.StringIO(saved[".csv"].decode()))
    assert sum(map(int, stacks)) / 1e6 == cpu_s
    assert sum(float(row["cpu_s"]) for row in rows) == cpu_s
    assert sum(json.loads(saved[".speedscope.json"])["profiles"][0]["weights"]) == cpu_s


@pytest.mark.parametrize("command", ["view", "merge"])
def test_a_saved_profile_converts_and_only_reports_are_narrowed(scaleprof, tmp_path, command):
    (tmp_path / "in.json.gz").write_bytes(render(two_rank_profile(), ".json.gz"))
    run = scaleprof(command, "in.json.gz", "--process", "rank 1", *EVERY_FORMAT)
    assert run.returncode == 0, run.stderr
    saved = contents(tmp_path)
    assert saved[".folded"] == b"train (train.py:1);train (train.py:2) 4000000\n"
    assert b"rank 0" not in saved[".trace.json"] + saved[".pb.gz"] + saved[".speedscope.json"]
    assert len(load_profile(str(tmp_path / "out.json.gz")).processes) == 2


def test_no_source_leaves_it_out_of_every_format(scaleprof, tmp_path):
    profile = two_rank_profile()
    profile.lines[0].source = profile.sources[profile.lines[0].file] = "secret_recipe()"
    (tmp_path / "in.json").write_bytes(render(profile, ".json"))

    def formats_with_source(*options):
        assert scaleprof("view", "in.json", *EVERY_FORMAT, *options).returncode == 0
        return {end for end, data in contents(tmp_path).items() if b"secret_recipe" in data}

    assert formats_with_source() == {".json", ".json.gz", ".html", ".txt", ".md", ".csv"}
    assert formats_with_source("--no-source") == set()


def test_an_ending_counts_in_any_letter_case(tmp_path):
    output = Output(str(tmp_path / "Run.Trace.JSON"))
    output.save(two_rank_profile())
    assert (output.extension, output.is_whole_profile) == (".trace.json", False)
    assert "traceEvents" in json.loads((tmp_path / "Run.Trace.JSON").read_text())


@pytest.mark.parametrize("name", ["out.gz", "out.pb", "out.html.gz", ".trace.json", "runs/.csv"])
def test_another_name_is_refused_with_those_that_work(scaleprof, name):
    assert_refused(scaleprof("view", "in.json", "-o", name), "names no format", *EXPORTS)


def test_a_checkpoint_replaces_its_own_csv(tmp_path):
    output = Output(str(tmp_path / "out.csv"))
    output.save(unknown_profile())
    output.save(two_rank_profile())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [
        render(two_rank_profile(), ".csv")
    ]


def test_an_exporter_loads_only_when_it_is_used(run_in_folder):
    source = (
        "import sys; from scaleprof._outputs import Output; Output('out.pb.gz');"
        "print([name for name in sys.modules if '_exports.' in name or name in ('gzip', 'rich')])"
    )
    assert run_in_folder(sys.executable, "-c", source).stdout == "[]\n"


@pytest.mark.parametrize("ending", EXPORTS)
def test_text_from_the_program_reaches_no_terminal_raw(ending):
    data = unpacked(render(full_profile_with_text(HOSTILE), ending))
    if ".json" in ending:  # as its reader would show it
        data = repr(json.loads(data)).encode().decode("unicode_escape").encode()
    assert b"</script>" in data
    assert not re.search(b"\x1b\\[|\xe2\x80\xae|\r\n=", data)


def test_collapsed_stacks_hold_cpu_time_and_unparked_waits():
    main, step = "[thread MainThread];train (train.py:1)", "train (train.py:2)"
    meeting = "train (train.py:3);all_reduce (torch/dist.py:1);[waiting: collective]"
    assert folded(two_rank_profile()) == {
        f"[rank 0];{main};{step}": 1_750_000,
        f"[rank 0];{main};{meeting}": 2_000_000,
        "[rank 0];[thread fetch];train (train.py:8);[waiting]": 500_000,
        f"[rank 1];{main};{step}": 4_000_000,
    }


def test_a_forked_process_leaves_its_parents_frames_behind():
    job = JobBuilder()
    job.spend(job.process("main"), 1, "multiprocessing/process.py:_bootstrap", 2, python_s=1.0)
    assert list(folded(job.finished())) == [
        "_bootstrap (multiprocessing/process.py:1);train (train.py:2)"
    ]


def test_a_profile_without_stacks_exports_its_lines():
    profile = make_profile([make_line(4, function="step", python_s=0.5)])
    assert folded(profile) == {"step (train.py:4)": 500_000}


def test_no_row_of_collapsed_stacks_is_a_comment():
    lines = [make_line(1, function=name, python_s=1.0) for name in ("# a#b", "#c")]
    assert list(folded(make_profile(lines))) == [r"\x23 a#b (train.py:1)", r"\x23c (train.py:1)"]


def test_what_a_trace_does_not_tell_is_not_zero():
    operator = make_line(0, file="<aten::mm>", function="aten::mm", native_s=0.5)
    profile = make_profile([operator], from_trace=True)
    (row,) = csv_rows(profile)
    assert (row["native_s"], row["system_s"], row["samples"]) == ("0.5", "", "")
    assert folded(profile) == {"aten::mm": 500_000}
    for ending in (".md", ".pb.gz"):
        data = unpacked(render(profile, ending))
        assert (b"native" in data, b"system" in data) == (True, False)


def test_a_very_deep_stack_is_exported_whole():
    job = JobBuilder()
    job.spend(job.process("main"), *[1] * 5000, python_s=1.0)
    assert [stack.count(";") for stack in folded(job.finished())] == [4999]


def test_the_table_has_each_lines_figures_and_leaves_unknowns_empty():
    rows = {row["line"]: row for row in csv_rows(two_rank_profile())}
    expected = {
        "file": "/job/project/train.py",
        "cpu_s": "5.75",
        "native_s": "0.5",
        "samples": "575",
        "await_s": "",
        "memory_growth_bytes": "-4096",
        "nvidia:0 utilization_pct": "0.0",
        "nvidia:0 resolved": "true",
        "nvidia:0 energy_j": "",
    }
    assert {key: rows["2"][key] for key in expected} == expected
    assert (rows["3"]["wait_collective_s"], rows["3"]["nvidia:0 utilization_pct"]) == ("2.0", "")
    assert (rows["7"]["await_s"], rows["7"]["memory_at_peak_bytes"]) == ("30.0", "5368709120")


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(1)", " =1", "\uff1d1", '"=1'])
def test_formulas_stay_text_in_every_cell(formula):
    profile = two_rank_profile()
    line = profile.lines[0]
    line.file = line.function = line.source = formula
    line.devices = {formula: line.devices["nvidia:0"]}
    row = csv_rows(profile)[0]
    assert row["file"] == row["function"] == f"'{formula}"
    assert row["source"] == f"'{formula.strip()}"
    assert row[f"'{formula} utilization_pct"] == "0.0"


def test_a_cell_is_one_row_and_no_formula_after_a_semicolon():
    (row,) = csv_rows(full_profile_with_text(HOSTILE))
    assert row["function"] == "function" + printable(HOSTILE).replace(";@", ";'@")
