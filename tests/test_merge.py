"""`scaleprof merge`, on profiles whose figures are known."""

import copy
import dataclasses
import json
import os
import subprocess
import sys
import typing

import pytest
from conftest import SCALEPROF
from helpers import assert_refused
from profiles import GIB, TRAIN, make_device, make_line, make_profile
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof._errors import UsageError
from scaleprof._merge import Merger
from scaleprof._merge.moments import MOST_MOMENTS
from scaleprof._merge.reading import load_profiles
from scaleprof._model import (
    Frame,
    Gap,
    LineDevice,
    Moment,
    Process,
    Profile,
    Stack,
    StackCost,
    ThreadGroup,
)
from scaleprof._profile_json import load_profile, to_json

NOON = 1_800_000_000.0


def gpu(index=0, host="a", watts=(400.0,) * 10, pct=60.0, **fields):
    """Watched for a second for each of `watts`."""
    seconds = len(watts)
    timeline = {
        "time_s": [float(second + 1) for second in range(seconds)],
        "utilization_pct": [pct] * seconds,
        "power_w": list(watts),
    }
    figures = {
        "uuid": f"GPU-{index}",
        "utilization_pct": pct,
        "busy_s": seconds * pct / 100,
        "idle_s": seconds * (1 - pct / 100),
        "energy_j": sum(watts),
        "mean_power_w": sum(watts) / seconds,
        "follows_job": fields.get("used_by_job", True) is True,
    }
    return make_device(index, host=host, timeline=timeline, **(figures | fields))


def figure(pct=60.0, **fields):
    amounts = {"busy_s": pct / 10, "idle_s": 10 - pct / 10, "energy_j": 4000.0, "resolved": True}
    return LineDevice(utilization_pct=pct, **(amounts | fields))


def rank(number, host="a", start_s=0.0, figures=None, **fields):
    """Spends 8 s on line 1, called from a line of its own."""
    defaults = {
        "lines": [make_line(1, python_s=8.0, samples=5, devices=figures or {})],
        "started_unix_s": NOON + start_s,
        "processes": [Process(pid=100 + number, parent_pid=9, host=host, rank=number)],
        "threads": [ThreadGroup(process=0, name="MainThread", is_main=True)],
        "frames": [
            Frame(file=TRAIN, line=50 + number, function="<module>"),
            Frame(file=TRAIN, line=1, function="step"),
        ],
        "stacks": [Stack(frame=0), Stack(frame=1, caller=0)],
        "stack_costs": [StackCost(thread=0, stack=1, python_s=8.0, samples=5)],
        "moments": [Moment(start_s=0.0, end_s=10.0, thread=0, stack=1, cpu_s=8.0)],
    }
    return make_profile(**(defaults | fields))


def merged(*profiles):
    merger = Merger()
    for number, profile in enumerate(profiles):
        merger.add(f"{number}.json", copy.deepcopy(profile))
    return merger.finish()


def test_lines_add_up_and_each_rank_keeps_its_stacks():
    profile = merged(rank(2), rank(0), rank(1))
    assert [(line.line, line.python_s, line.samples) for line in profile.lines] == [(1, 24, 15)]
    assert (profile.cpu_s, profile.elapsed_s, profile.exit_code) == (24, 10, 0)
    assert (profile.warnings, len(profile.frames)) == ([], 4)
    callers = {
        profile.processes[profile.threads[cost.thread].process].rank: profile.frames[
            profile.stacks[profile.stacks[cost.stack].caller].frame
        ].line
        for cost in profile.stack_costs
    }
    assert list(callers.items()) == [(0, 50), (1, 51), (2, 52)]


def test_what_no_part_knows_stays_unknown():
    unknown = dict.fromkeys(["energy_j", "busy_s", "idle_s", "utilization_pct", "mean_power_w"])
    parts = [rank(number, cpu_s=None, devices=[gpu(**unknown)]) for number in range(2)]
    profile = merged(*parts)
    assert (profile.cpu_s, profile.energy_j, profile.lines[0].await_s) == (None, None, None)
    assert {name: getattr(profile.devices[0], name) for name in unknown} == unknown
    assert profile.devices[0].job_utilization_pct is None


def test_hosts_keep_their_devices_apart_on_one_clock():
    profile = merged(
        rank(0, "a", devices=[gpu(host="a")], figures={"nvidia:0": figure(60)}),
        rank(1, "b", 2.5, devices=[gpu(host="b", pct=20)], figures={"nvidia:0": figure(20)}),
    )
    assert [device.id for device in profile.devices] == ["a/nvidia:0", "b/nvidia:0"]
    assert profile.lines[0].devices == {"a/nvidia:0": figure(60), "b/nvidia:0": figure(20)}
    assert (profile.started_unix_s, profile.elapsed_s, profile.energy_j) == (NOON, 12.5, 8000)
    late = profile.devices[1].timeline
    assert (late["time_s"][:3], late["power_w"][:3]) == ([2.5, 3.5, 4.5], [None, 400, 400])
    assert {name for finding in profile.findings for name in finding.devices} == {
        "a/nvidia:0",
        "b/nvidia:0",
    }


def test_optional_costs_add_up_once():
    parts = [rank(n, lines=[make_line(1, await_s=2.0, memory_growth_bytes=-5)]) for n in range(2)]
    (line,) = merged(*parts).lines
    assert (line.await_s, line.memory_growth_bytes, line.memory_at_peak_bytes) == (4, -10, None)


def test_what_processes_did_when_moves_to_the_common_clock():
    parts = [rank(0), rank(1, start_s=2.5)]
    for part in parts:
        part.processes[0].timeline = {"time_s": [5.0, 10.0], "cpu_pct": [100.0, 60.0]}
    profile = merged(*parts)
    assert [process.timeline for process in profile.processes] == [
        {"time_s": [5, 10], "cpu_pct": [100, 60]},
        {"time_s": [7.5, 12.5], "cpu_pct": [100, 60]},
    ]
    assert [(each.start_s, each.end_s, each.thread, each.stack) for each in profile.moments] == [
        (0, 10, 0, profile.stack_costs[0].stack),
        (2.5, 12.5, 1, profile.stack_costs[1].stack),
    ]


def test_a_very_large_merge_has_longer_slices_with_the_same_time_in_them():
    count = MOST_MOMENTS // 2 + 1000
    moments = [
        Moment(start_s=n, end_s=n + 1, thread=0, stack=n % 2, cpu_s=0.5, wait_s=0.25)
        for n in range(count)
    ]
    profile = merged(*(rank(number, moments=moments, elapsed_s=count) for number in range(2)))
    assert MOST_MOMENTS / 2 < len(profile.moments) <= MOST_MOMENTS
    for thread in range(2):
        own = [moment for moment in profile.moments if moment.thread == thread]
        assert (own[0].start_s, own[-1].end_s) == (0, count)
        assert sum(moment.cpu_s for moment in own) == count / 2
        assert sum(moment.wait_s for moment in own) == count / 4


def test_the_peak_of_memory_is_known_only_for_runs_that_do_not_overlap():
    first = rank(0, peak_memory_bytes=GIB)
    assert merged(first, rank(1, "a", 11, peak_memory_bytes=2 * GIB)).peak_memory_bytes == 2 * GIB
    assert merged(first, rank(1, "a", 9, peak_memory_bytes=2 * GIB)).peak_memory_bytes is None
    assert merged(first, rank(1, "a", 11)).peak_memory_bytes is None


def test_a_device_that_all_ranks_watched_counts_once_for_the_rank_that_holds_it():
    parts = [
        rank(
            number,
            devices=[gpu(index, used_by_job=index == number or None) for index in range(2)],
            figures={f"nvidia:{index}": figure(30.0 + number) for index in range(2)},
        )
        for number in range(2)
    ]
    profile = merged(*parts)
    assert [(each.id, each.busy_s, each.used_by_job) for each in profile.devices] == [
        ("nvidia:0", 6, True),
        ("nvidia:1", 6, True),
    ]
    assert profile.energy_j == 8000
    assert profile.devices[0].timeline == gpu().timeline
    assert profile.lines[0].devices == {"nvidia:0": figure(30), "nvidia:1": figure(31)}


def test_ranks_that_share_a_device_split_it():
    shared = gpu(job_utilization_pct=25.0, job_peak_memory_bytes=GIB)
    profile = merged(
        rank(0, devices=[shared], figures={"nvidia:0": figure(50, error_pct=2.0)}),
        rank(1, devices=[shared], figures={"nvidia:0": figure(70, error_pct=6.0)}),
    )
    assert profile.lines[0].devices == {"nvidia:0": figure(60, error_pct=4.0)}
    (device,) = profile.devices
    assert (device.job_utilization_pct, device.job_peak_memory_bytes) == (50, 2 * GIB)


def test_the_jobs_peak_is_unknown_where_the_ranks_peaks_cannot_have_come_together():
    shared = gpu(job_peak_memory_bytes=3 * GIB, peak_memory_bytes=4 * GIB)
    (device,) = merged(rank(0, devices=[shared]), rank(1, devices=[shared])).devices
    assert (device.peak_memory_bytes, device.job_peak_memory_bytes) == (4 * GIB, None)


def test_watches_that_overlap_in_part_cover_the_whole_time_once():
    early = gpu(watts=[100.0] * 4 + [400.0] * 6)
    late = gpu(watts=[400.0] * 6 + [50.0] * 2)
    (device,) = merged(
        rank(0, devices=[early]), rank(1, "a", 4, devices=[late], elapsed_s=8)
    ).devices
    assert device.energy_j == pytest.approx(4 * 100 + 6 * 400 + 2 * 50)
    assert (device.busy_s, device.idle_s) == pytest.approx((7.2, 4.8))
    assert device.timeline["time_s"] == list(range(1, 13))


def test_a_gap_remains_only_where_no_other_launcher_read_the_device():
    def with_gap(start, end):
        gap = Gap(start_s=start, end_s=end, cause="crashed")
        device = gpu(gaps=[gap], gap_s=end - start)
        for name in ("utilization_pct", "power_w"):
            device.timeline[name][start:end] = [None] * (end - start)
        return device

    parts = rank(0, devices=[with_gap(2, 6)]), rank(1, "a", 1, devices=[with_gap(3, 8)])
    (device,) = merged(*parts).devices
    assert (device.gaps, device.gap_s) == ([Gap(start_s=4, end_s=6, cause="crashed")], 2)


def test_runs_one_after_another_add_up_and_get_a_warning():
    parts = [
        rank(number, "a", 15 * number, devices=[gpu()], figures={"nvidia:0": figure()})
        for number in range(2)
    ]
    profile = merged(*parts)
    assert profile.energy_j == profile.lines[0].devices["nvidia:0"].energy_j == 8000
    assert profile.devices[0].timeline["power_w"][9:12] == [400, None, 400]
    (warning,) = profile.warnings
    assert "1.json starts 5.0 s after 0.json ends" in warning


def test_a_monitor_beside_a_run_takes_nothing_from_its_lines():
    run = rank(0, devices=[gpu(used_by_job=None)], figures={"nvidia:0": figure()})
    readings = make_profile(started_unix_s=NOON, devices=run.devices, sampled_lines=False)
    assert merged(readings, run).lines[0].devices == {"nvidia:0": figure()}


@pytest.mark.timing
def test_real_launchers_on_one_host_count_each_gpu_once(scaleprof, write_script, gpus, tmp_path):
    write_script(
        """
        import os, time
        from standin_nvml import set_gpu
        rank = int(os.environ["RANK"])
        set_gpu(rank, held_by=os.getpid())
        open(f"ready{rank}", "w").close()
        while not os.path.exists(f"ready{1 - rank}"): time.sleep(0.01)
        if rank == 0: time.sleep(2)  # first
        if rank == 1: time.sleep(2)  # second
        """
    )
    env = {**os.environ, **gpus({"utilization": 100}, {"utilization": 25}), "WORLD_SIZE": "2"}
    launchers = [
        subprocess.Popen([*SCALEPROF, "-q", "script.py"], cwd=tmp_path, env=env | {"RANK": number})
        for number in "01"
    ]
    assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    run = scaleprof("merge", "scaleprof.rank0.json", "scaleprof.rank1.json", "-o", "scaleprof.json")
    assert run.profile["energy_j"] == pytest.approx(
        (250 + 100) * run.profile["elapsed_s"], rel=0.15
    )
    for marker, device, pct in (("# first", "nvidia:0", 100), ("# second", "nvidia:1", 25)):
        figures = run.line(marker)["devices"]
        assert list(figures) == [device]
        assert figures[device]["utilization_pct"] == pytest.approx(pct, abs=5)


def test_ranks_that_each_call_their_own_gpu_the_first_keep_them_apart():
    parts = [rank(number, devices=[gpu(uuid=f"GPU-{number}")]) for number in range(3)]
    ids = ["nvidia:0", "nvidia:0#2", "nvidia:0#3"]
    assert [device.id for device in merged(*parts).devices] == ids
    assert [device.id for device in merged(parts[0], merged(*parts[1:])).devices] == ids


def test_groups_of_two_holders_join_by_their_lines_and_not_by_their_numbers():
    def holder(number, groups):
        lines = [
            make_line(line, python_s=1.0, devices={"nvidia:0": figure(resolved=False, group=group)})
            for line, group in groups.items()
        ]
        return rank(number, lines=lines, devices=[gpu()])

    profile = merged(holder(0, {1: 0, 2: 0, 6: 1}), holder(1, {2: 1, 3: 1, 4: 0, 5: 0, 6: None}))
    group = {line.line: line.devices["nvidia:0"].group for line in profile.lines}
    assert None is not group[1] == group[2] == group[3] != group[4] == group[5] is not None
    assert group[6] is None


def test_merging_in_steps_gives_what_merging_at_once_does():
    parts = [
        rank(
            number,
            host,
            number / 2,
            devices=[gpu(index, host, used_by_job=index == number // 2) for index in range(2)],
            figures={f"nvidia:{number // 2}": figure(10.0 * number)},
        )
        for number, host in enumerate("abab")
    ]
    at_once = json.loads(to_json(merged(*parts)))
    in_steps = json.loads(to_json(merged(merged(*parts[:2]), merged(*parts[2:]))))
    assert in_steps == at_once
    assert merged(*parts[2:]).warnings == ["Ranks without a profile here: 0 and 1."]


def test_a_run_is_refused_the_second_time_in_any_form():
    checkpoint = rank(1, complete=False, exit_code=None, elapsed_s=3.0)
    readings = make_profile(started_unix_s=NOON, devices=[gpu()], sampled_lines=False)
    for pair in (
        (rank(1), rank(1)),
        (checkpoint, rank(1)),
        (merged(rank(0, start_s=-2), rank(1)), rank(1)),
        (merged(rank(0), rank(1)), merged(rank(1), rank(2))),
        (readings, readings),
    ):
        with pytest.raises(UsageError, match=r"0\.json and 1\.json hold the same run"):
            merged(*pair)


def test_containers_with_the_same_pids_are_different_runs():
    (warning,) = merged(rank(0), rank(0, start_s=0.01)).warnings
    assert "more than once" in warning


def test_the_rank_that_failed_gives_the_exit_code():
    profile = merged(rank(0, exit_code=-15, elapsed_s=9), rank(1, exit_code=3), rank(2))
    assert profile.exit_code == 3
    assert "status 3 in 1.json; status 0 in 2.json; signal 15 in 0.json" in profile.warnings[0]


def test_an_unfinished_part_leaves_the_whole_unfinished():
    profile = merged(rank(0), rank(1, complete=False, exit_code=None))
    assert (profile.complete, profile.exit_code) == (False, None)
    assert "had not ended in 1.json" in profile.warnings[0]


def test_each_text_of_a_file_keeps_its_own_lines_and_stacks():
    def parts():
        return [rank(n, sources={TRAIN: text}) for n, text in enumerate(["old", "new", "new"])]

    second = f"{TRAIN} (version 2)"
    profile, alone = merged(*parts()), parts()[0].lines[0].cpu_s
    assert profile.sources == {TRAIN: "old", second: "new"}
    assert {line.file: line.cpu_s for line in profile.lines} == {TRAIN: alone, second: 2 * alone}
    files = [profile.frames[profile.stacks[cost.stack].frame].file for cost in profile.stack_costs]
    assert files == [TRAIN, second, second]
    assert f"{TRAIN} differs" in profile.warnings[0]
    again = merged(parts()[2], merged(*parts()[:2]))
    assert again.sources == {TRAIN: "new", second: "old"}
    assert {line.file: line.cpu_s for line in again.lines} == {TRAIN: 2 * alone, second: alone}


def test_the_warnings_of_many_ranks_are_told_once():
    parts = [rank(n, warnings=["All.", f"Lost {n} s.", *["One."] * (n == 7)]) for n in range(9)]
    assert merged(*parts).warnings == [
        "All.",
        "Lost 0 s. (In 0.json; likewise in 1.json, 2.json and 6 more.)",
        "One. (In 7.json.)",
    ]


def filled(kind, default=None):
    """A value of a type of the model that differs from the default in every field."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return [filled(arguments[0])]
    if origin is dict:
        return {"x": filled(arguments[1])}
    if origin:
        return filled(arguments[0], default)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = [each for each in dataclasses.fields(kind) if each.compare]
        return kind(**{each.name: filled(hints[each.name], each.default) for each in fields})
    return {bool: not default, int: 2, float: 2.0, str: "x"}[kind]


def assert_carried(given, result, path):
    if dataclasses.is_dataclass(given):
        blank = {each.name: each.default for each in dataclasses.fields(given) if each.compare}
        for name, default in blank.items():
            assert getattr(result, name) != default, f"merge drops {path}.{name}"
            assert_carried(getattr(given, name), getattr(result, name), f"{path}.{name}")
    elif isinstance(given, (list, dict)):
        assert result, f"merge drops {path}"
        if isinstance(given, dict):
            assert_carried(given["x"], result["x"], path)
        else:
            assert_carried(given[0], result[-1], path)


@pytest.mark.parametrize("is_resolved", [True, False])
@pytest.mark.parametrize("pids", [(5, 6), (5, 5)])
def test_every_field_of_the_model_is_carried(is_resolved, pids):
    parts = []
    for number, pid in enumerate(pids):
        part = filled(Profile)
        part.started_unix_s += 2 * number
        part.processes[0].pid = pid
        part.processes[0].timeline["time_s"] = [2.0]
        part.moments[0].thread = part.steps[0].process = 0
        part.moments[0].stack = 1
        part.threads[0].process = part.stack_costs[0].thread = part.stacks[0].frame = 0
        part.stacks[:] = [Stack(frame=0), dataclasses.replace(part.stacks[0], caller=0)]
        part.stack_costs[0].stack = 1
        part.devices[0].timeline["time_s"] = [2.0]
        part.devices[0].gaps[0].end_s = 3.0
        part.lines[0].devices["x"].resolved = is_resolved
        parts.append(part)
    result = merged(*parts)
    result.findings = parts[0].findings  # they are found anew
    result.focus = parts[0].focus  # an option of the command
    if pids[0] == pids[1]:  # two cycles of one trace, whose quartiles cannot be joined
        result.devices[0].statistics = parts[0].devices[0].statistics
    joined = result.lines[0].devices["x"]
    # A line is either resolved or in a group.
    joined.resolved, joined.group = (joined.resolved, 0) if is_resolved else (True, joined.group)
    assert_carried(parts[0], result, "profile")


@pytest.fixture
def saved(tmp_path):
    for number, host in enumerate("ab"):
        part = rank(number, host, devices=[gpu(host=host)], figures={"nvidia:0": figure()})
        (tmp_path / f"{host}.json").write_text(to_json(part))
    (tmp_path / "copy.json").write_text(json.dumps(json.loads(to_json(part)), indent=2))
    (tmp_path / "cut.json").write_text(to_json(part)[:200])
    (tmp_path / "link.json").symlink_to("a.json")
    return tmp_path


def test_the_command_writes_each_form_under_the_name_given_even_as_a_rank(scaleprof, saved):
    arguments = ["a.json", "-o", "all.json", "b.json", "-o", "all.html"]
    run = scaleprof("merge", *arguments, env={"RANK": "3", "WORLD_SIZE": "4"})
    assert (run.returncode, run.stderr) == (0, "scaleprof: wrote all.json and all.html\n")
    assert "b/nvidia:0" in run.stdout
    assert "b/nvidia:0" in (saved / "all.html").read_text()
    assert load_profile(str(saved / "all.json")).cpu_s == 16
    assert scaleprof("merge", "b.json", "a.json", "--json").stdout.count('"rank":') == 2


def test_large_files_give_the_same_result_and_the_same_refusals(scaleprof, tmp_path):
    parts = [rank(number, devices=[gpu()]) for number in range(5)]
    names = [f"{number}.json" for number in range(5)]
    for name, part in zip(names, parts, strict=True):
        (tmp_path / name).write_text(to_json(part) + " " * 4_000_000)  # enough for several readers
    assert json.loads(scaleprof("merge", *names, "--json").stdout) == json.loads(
        to_json(merged(*parts))
    )
    assert_refused(scaleprof("merge", "0.json", *names), "0.json is given twice")
    (tmp_path / "2.json").write_text("{" + " " * 4_000_000)
    assert_refused(scaleprof("merge", *names), "2.json is cut off")


@pytest.mark.parametrize("mishap", ["", "os.fork = lambda: os.close(-1)", "pickle.dump = None"])
def test_the_json_is_the_same_if_forks_write_it_or_fail_to(run_in_folder, saved, mishap):
    code = f"""import os, pickle, sys; from scaleprof._cli import merge; {mishap}
merge._LEAST_COSTS_FOR_A_FORK, merge.usable_cores = 0, lambda: 2
sys.exit(merge.merge(["a.json", "b.json", "--json", "-o", "all.json"]))"""
    run = run_in_folder(sys.executable, "-c", code)
    expected = to_json(merged(*(load_profile(str(saved / f"{name}.json")) for name in "ab")))
    assert (run.returncode, run.stderr) == (0, "")
    assert json.loads(run.stdout) == json.loads(expected)
    assert (saved / "all.json").read_text() == run.stdout


def test_merge_accepts_and_refuses_the_same_files_as_view(tmp_path):
    def outcome(load):
        try:
            return load()
        except UsageError as error:
            return str(error)

    def as_merge_loads():
        merger = Merger()
        merger.add("0.json", *next(load_profiles([path])))
        return merger.finish()

    path, document = str(tmp_path / "0.json"), json.loads(to_json(rank(0)))
    tables = ("threads", "frames", "stacks", "stack_costs", "moments")
    places = [(document, key) for key in ("format", "version", *tables)]
    places += [(document[table][-1], key) for table in tables for key in document[table][-1]]
    for holder, key in places:
        right = holder[key]
        for value in (None, -1, 1, 1.0, 2, True, "x", [], [1], {}, float("nan"), right):
            holder[key] = value
            (tmp_path / "0.json").write_text(json.dumps(document))
            assert outcome(as_merge_loads) == outcome(lambda: merged(load_profile(path)))


def test_the_command_needs_no_sampler(run_in_folder, saved):
    code = "import sys; from scaleprof.__main__ import main; main(); print(*sys.modules)"
    run = run_in_folder(sys.executable, "-c", code, "merge", "a.json", "b.json", "-qo", "all.json")
    assert (saved / "all.json").exists()
    assert "scaleprof._record" not in run.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "PROFILE"),
        (["a.json", "a.json"], "a.json is given twice"),
        (["a.json", "b.json", "copy.json"], "b.json and copy.json hold the same run"),
        (["a.json", "cut.json"], "cut.json is cut off"),
        (["a.json", "rank*.json"], "cannot read rank*.json"),
        (["a.json", "."], "Is a directory"),
        (["a.json", "b.json", "-o", "link.json"], "would replace a.json"),
        (["a.json", "b.json", "--process", "rank 7"], "rank 7"),
        (["a.json", "-o", "all.xyz"], "names no format"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(scaleprof, saved, arguments, cause):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    assert_refused(scaleprof("merge", "-o", "all.json", *arguments), cause)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before
