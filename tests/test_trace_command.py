"""`scaleprof import` as a user runs it, on files, folders and what PyTorch writes."""

import gzip
import importlib.util
import json
import os
import pty
import subprocess
import sys

import pytest
from conftest import SCALEPROF
from helpers import assert_refused
from trace_builder import BLOCKS, imported, one_step


def rank(number, pid=None, offset=0, device=0, host="a"):
    trace = one_step(
        pid=pid or 100 + number, offset=offset, distributedInfo={"rank": number}, host_name=host
    )
    for event in trace.events:
        if event["cat"] == "kernel":
            event["args"]["device"] = device
    return trace


def test_ranks_with_their_own_gpus_share_one_clock(tmp_path):
    for number in range(2):
        rank(number, offset=250 * number, device=number).save(
            tmp_path / "logs" / f"{1 - number}.json"
        )
    profile = imported(tmp_path / "logs")
    assert [(process.rank, process.host) for process in profile.processes] == [(0, "a"), (1, "a")]
    assert [(each.id, each.utilization_pct) for each in profile.devices] == [
        ("nvidia:0", 40),
        ("nvidia:1", 40),
    ]
    assert [(step.process, step.device) for step in profile.steps] == [
        (0, "nvidia:0"),
        (1, "nvidia:1"),
    ]
    assert [step.start_s for step in profile.steps] == pytest.approx([0, 250e-6], abs=1e-6)
    assert profile.warnings == []


@pytest.mark.parametrize(
    ("hosts", "ids"), [("aa", ["nvidia:0", "nvidia:0#2"]), ("ab", ["a/nvidia:0", "b/nvidia:0"])]
)
def test_ranks_with_the_same_device_number_stay_apart(tmp_path, hosts, ids):
    paths = [rank(n, pid=7, host=host).save(tmp_path / f"{n}.json") for n, host in enumerate(hosts)]
    profile = imported(*paths)
    assert [(each.id, each.kernel_count) for each in profile.devices] == [(ids[0], 2), (ids[1], 2)]
    assert [kernel.device for kernel in profile.kernels] == ids + ids
    assert any("each call their GPU nvidia:0" in text for text in profile.warnings) == (
        hosts == "aa"
    )


def test_the_cycles_of_one_rank_add_up(tmp_path):
    rank(0).save(tmp_path / "first.json")
    later = rank(0, offset=5000)
    later.kernel("gemm", 800, 200, launch=510, args={BLOCKS: 0.25})
    later.save(tmp_path / "later.json")
    profile = imported(tmp_path / "later.json", tmp_path / "first.json")
    (device,) = profile.devices
    assert (len(profile.processes), len(profile.threads), profile.warnings) == (1, 1, [])
    assert (device.kernel_count, len(profile.steps)) == (5, 2)
    figures = device.utilization_pct, device.sm_efficiency_pct, device.occupancy_pct
    assert figures == pytest.approx((50, 37.5, 42), rel=1e-3)
    assert None in device.timeline["utilization_pct"]
    gemm = profile.kernels[0]
    assert (gemm.count, gemm.total_s, gemm.longest_s) == pytest.approx((3, 800e-6, 300e-6))
    counts = {line.function: line.devices["nvidia:0"].kernel_count for line in profile.lines}
    assert counts == {"ProfilerStep": 0, "aten::mm": 2, "aten::relu": 3}


def test_a_file_name_gives_the_host_and_the_rank_that_the_trace_lacks(tmp_path):
    (by_handler,) = imported(one_step().save(tmp_path / "gpu_7_100.17.pt.trace.json")).processes
    (by_hand,) = imported(one_step().save(tmp_path / "trace_rank3.json")).processes
    assert (by_handler.host, by_handler.rank, by_hand.host, by_hand.rank) == (
        "gpu_7",
        None,
        None,
        3,
    )


def test_a_folder_may_hold_other_files_copies_and_cut_offs(scaleprof, tmp_path):
    text = rank(0).save(tmp_path / "0.json").read_text()
    (tmp_path / "0.json.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "more").mkdir()
    (tmp_path / "more/1.json.tmp").write_text(rank(1, device=1).text()[:-100])
    (tmp_path / "2.json.tmp").write_text(text[:100])
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "events.out.tfevents.1").write_bytes(b"\0")
    for _ in range(2):  # the second time, its own result is there too
        run = scaleprof("import", ".", "-o", "scaleprof.json")
        assert run.returncode == 0
        assert [device["kernel_count"] for device in run.profile["devices"]] == [2, 1]
        assert len(run.profile["warnings"]) == 4
        for words in ("cut off", "0.json.gz, which repeats", "2.json.tmp", "config.json"):
            assert words in run.stderr


def test_tables_alone_write_nothing_and_json_stands_alone(scaleprof, tmp_path):
    trace = one_step()
    trace.kernel("odd", 900, -1)
    trace.save(tmp_path / "t.json")
    run = scaleprof("import", "t.json")
    assert (run.returncode, os.listdir(tmp_path)) == (0, ["t.json"])
    assert "aten::mm" in run.stdout
    run = scaleprof("import", "/dev/stdin", "--json", input=trace.text())
    (warning,) = json.loads(run.stdout)["warnings"]
    assert run.stderr == f"scaleprof: {warning}\n"


def test_a_trace_cut_off_before_its_events_still_gives_every_report(scaleprof, tmp_path):
    (tmp_path / "t.json.tmp").write_text(one_step().text()[:100])
    run = scaleprof("import", "t.json.tmp", "-o", "scaleprof.json", "-o", "scaleprof.html")
    assert (run.returncode, run.profile["lines"]) == (0, [])
    assert "cut off" in run.stderr


def test_imported_profiles_merge_as_their_traces_import(scaleprof, tmp_path):
    for number in range(2):
        rank(number, device=number).save(tmp_path / f"t{number}.json")
        scaleprof("import", f"t{number}.json", "-qo", f"p{number}.json")
    merged = json.loads(scaleprof("merge", "p0.json", "p1.json", "--json").stdout)
    at_once = json.loads(scaleprof("import", "t0.json", "t1.json", "--json").stdout)
    assert merged | {"command": []} == at_once | {"command": []}


def test_it_needs_neither_torch_nor_the_sampler(run_in_folder, tmp_path):
    one_step().save(tmp_path / "t.json")
    code = "import sys; from scaleprof.__main__ import main; main(); print(*sys.modules)"
    run = run_in_folder(sys.executable, "-c", code, "import", "t.json", "-qo", "p.json")
    assert (tmp_path / "p.json").exists()
    assert not {"torch", "scaleprof._native", "scaleprof._record"} & set(run.stdout.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "TRACE"),
        (["missing.json"], "cannot read missing.json"),
        (["t.json", "other/notes.json"], "notes.json is not a PyTorch trace"),
        (["other"], "other has no PyTorch trace"),
        (["t.json", "t.json"], "t.json is given twice"),
        (["t.json", "-o", "t.json"], "would replace t.json"),
        ([".", "-o", "t.json"], "would replace ./t.json"),
        (["t.json", "--max-unpacked-gb", "0.000001"], "more than the limit"),
        (["t.json", "--max-unpacked-gb", "nan"], "not a number above 0"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(scaleprof, tmp_path, arguments, cause):
    text = one_step().save(tmp_path / "t.json").read_text()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.json").write_text("{}")
    assert_refused(scaleprof("import", "-o", "p.json", *arguments), cause)
    assert sorted(os.listdir(tmp_path)) == ["other", "t.json"]
    assert (tmp_path / "t.json").read_text() == text


def test_a_large_trace_gets_a_progress_bar_on_a_terminal_only(scaleprof, tmp_path):
    trace = one_step()
    for _ in range(25):
        trace.operator("aten::cat", 30, 1, args={"Input Dims": "x" * 1_000_000})
    trace.save(tmp_path / "t.json")
    assert scaleprof("import", "t.json", "--json").stderr == ""
    ours, theirs = pty.openpty()
    command = [*SCALEPROF, "import", "t.json", "--json"]
    env = {"TERM": "xterm", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    subprocess.run(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=theirs, env=env, timeout=120
    )
    os.write(theirs, b"\n")
    assert b"Importing" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_traces_that_the_installed_pytorch_writes(scaleprof, run_in_folder, write_script):
    write_script(
        """
        import time, torch
        from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

        def load():
            time.sleep(0.05)
            return torch.ones(64, 64)

        def learn(batch):
            with torch.profiler.record_function("forward"):
                loss = model(batch).sum()
            loss.backward()

        model = torch.nn.Linear(64, 64)
        with profile(
            activities=[ProfilerActivity.CPU],
            with_stack=True,
            schedule=schedule(wait=0, warmup=1, active=2, repeat=2),
            on_trace_ready=tensorboard_trace_handler("logs", use_gzip=True),
        ) as profiler:
            for _ in range(6):
                learn(load())
                profiler.step()
        """
    )
    assert run_in_folder(sys.executable, "script.py").returncode == 0
    profile = scaleprof("import", "logs", "-o", "scaleprof.json", "-o", "scaleprof.html").profile
    assert [step["number"] for step in profile["steps"]] == [1, 2, 4, 5]
    assert (len(profile["processes"]), profile["devices"], profile["warnings"]) == (1, [], [])
    own = {
        line["function"]: line for line in profile["lines"] if line["file"].endswith("script.py")
    }
    assert (own["load"]["line"], own["load"]["stands_for_function"]) == (5, True)
    assert own["load"]["waits_s"]["sleep"] >= 0.19
    assert own["learn"]["native_s"] > 0
