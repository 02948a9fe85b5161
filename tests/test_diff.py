"""`diff`: what it takes for a real change, what fails a build, and what it writes."""

import io
import json
import random
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from diff_profiles import SAMPLE_S, changed, compared, job, traced
from helpers import SPIN, assert_refused, script
from profiles import (
    GIB,
    TRAIN,
    idling_profile,
    make_device,
    make_profile,
    profile_with_text,
    unknown_profile,
)
from rich.cells import cell_len

from scaleprof._diff import change
from scaleprof._diff.comparison import compare
from scaleprof._diff.documents import RENDERERS
from scaleprof._diff.run import Run
from scaleprof._diff.terminal import print_comparison
from scaleprof._diff.verdict import judge
from scaleprof._model import LineDevice, Process, ThreadGroup
from scaleprof._profile_json import to_json


def printed(old, new, top=None, width=80, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    comparison = compared(old, new)
    print_comparison(comparison, judge(comparison, None), top, stream, width)
    return stream.buffer.getvalue().decode()


def row(text, start):
    return " ".join(next(each for each in text.splitlines() if each.startswith(start)).split())


@pytest.mark.parametrize(
    ("old", "new", "slowdown_pct"),
    [
        pytest.param(job(5, 5), job(5, 5), 0, id="the same"),
        pytest.param(job(5, 5), job(5, 10), 50, id="one line doubled"),
        pytest.param(job(10), job(15), 50, id="the only line"),
        pytest.param(job(50, 40, 10), job(50, 40, 13), 3, id="a small line stands out"),
        pytest.param(job(50, 50), job(50, 62), 12, id="less than a machine varies, on one line"),
        pytest.param(job(500, 500), job(600, 600), 0, id="a slower machine, in a long run"),
        pytest.param(job(500, 500), job(700, 700), 40, id="more than a machine varies"),
        pytest.param(job(0.02, 0.02), job(0.02, 0.05), 0, id="too few samples"),
        pytest.param(job(1, sleep_s=9), job(1, sleep_s=10), 10, id="a longer wait"),
        pytest.param(job(0.1, sleep_s=9.9), job(0.3, sleep_s=9.9), 2, id="CPU that hardly counts"),
        pytest.param(job(5, 5), job(5, 5, core_s=20), 0, id="a busy machine"),
        pytest.param(job(5, 5), job(5, 10, core_s=30), 50, id="slower on a busy machine"),
        pytest.param(job(5, 5, core_s=20), job(5, 10), 50, id="the old machine was busy"),
        pytest.param(job(5, 5), job(5, 10, workers=4), 0, id="more CPU for a shorter run"),
        pytest.param(job(5, 5, workers=4), job(5, 5), 300, id="no longer parallel"),
        pytest.param(
            job(5, 5, core_s=30, workers=8),
            job(5, 10, core_s=45, workers=8),
            50,
            id="more workers than cores",
        ),
        pytest.param(job(5, 5, core_s=30, workers=8), job(5, 5, workers=2), 0, id="fewer workers"),
        pytest.param(job(5, 5), job(8, 2), 0, id="lines that trade time"),
        pytest.param(job(5, 10), job(5, 5), 0, id="faster"),
    ],
)
def test_what_the_gate_measures(old, new, slowdown_pct):
    comparison = compared(old, new)
    assert judge(comparison, None).slowdown_pct == pytest.approx(slowdown_pct)
    assert not judge(comparison, slowdown_pct).fails
    assert judge(comparison, 0.9 * slowdown_pct).fails == (slowdown_pct > 0)


def test_a_doubtful_rise_is_undecided_and_fails_on_a_steady_machine():
    old, new = job(500, 500), job(600, 600)
    assert re.match(r"Undecided .* rose 20%.* lower --noise", judge(compared(old, new), 10).text)
    assert judge(compared(old, new, noise_pct=5), 10).fails


def test_a_line_is_found_on_a_machine_that_also_slowed_the_others():
    assert changed(compared(job(50, 30, 20), job(60, 36, 40))).keys() == {3}
    assert changed(compared(job(50, 30, 20), job(40, 24, 40))).keys() == {3}


@pytest.mark.parametrize("line_count", [3, 300])
def test_sampling_alone_flags_no_line_however_many_there_are(line_count):
    chance = random.Random(0)
    weights = [1 / n for n in range(1, line_count + 1)]

    def sampled():
        hits = chance.choices(range(line_count), weights, k=2000)
        return job(*(hits.count(index) * SAMPLE_S for index in range(line_count)))

    assert [changed(compared(sampled(), sampled(), noise_pct=0)) for _ in range(20)] == [{}] * 20


def test_a_busy_machine_is_noted_and_changes_no_wait():
    comparison = compared(job(5, 5, sleep_s=1), job(5, 5, sleep_s=1, core_s=20))
    assert changed(comparison, change.WAIT) == {}
    assert comparison.notes == [
        "new.json lost about 20.0 s more to a busy machine, which counts as noise."
    ]


def test_waking_late_on_a_busy_machine_is_no_change():
    quiet, busy = job(0.3, 0.4, sleep_s=0.33), job(0.37, 0.46, sleep_s=0.75, core_s=0.48)
    comparison = compared(quiet, busy)
    assert (judge(comparison, 0).fails, changed(comparison, change.WAIT)) == (False, {})
    assert judge(compared(quiet, job(0.37, 0.46, sleep_s=0.75)), 10).fails


def test_the_verdict_says_when_its_base_is_not_the_elapsed_time_in_the_table():
    def verdict(core_s):
        old, new = job(1, sleep_s=8, core_s=core_s), job(3, sleep_s=8, core_s=core_s)
        return judge(compared(old, new), None).text

    assert verdict(0).endswith("which is 22% of the old elapsed time.")
    assert verdict(1).endswith("of the old elapsed time without waits for a busy machine.")


def on_device(idle_s, error_pct=2.0, **fields):
    """The device is busy for the 8 s of line 1, and idle for the whole of line 2."""
    busy = LineDevice(busy_s=8.0, idle_s=0.0, energy_j=4000.0, resolved=True, error_pct=2.0)
    idle = LineDevice(busy_s=0.0, idle_s=idle_s, energy_j=100 * idle_s, error_pct=error_pct)
    idle.resolved = True
    totals = {"busy_s": 8.0, "idle_s": idle_s, "energy_j": 4000 + 100 * idle_s}
    device = make_device(utilization_pct=800 / (8 + idle_s), **totals, **fields)
    profile = job(8.0, idle_s, devices=[device, make_device(1, used_by_job=False)])
    for line in profile.lines:
        line.devices = {"nvidia:0": busy if line.line == 1 else idle, "nvidia:1": idle}
    return profile


def test_devices_that_the_job_uses():
    text = printed(on_device(2.0), on_device(8.0, peak_memory_bytes=40 * GIB), width=200)
    assert row(text, "device utilization") == "device utilization 80% 50% -30 points down"
    assert row(text, "device idle") == "device idle time 2.00 s 8.00 s +6.00 s +300% more"
    assert row(text, "device peak").endswith("61.0 GiB 40.0 GiB -21.0 GiB -34% less")
    idle, energy = (text.partition(title)[2] for title in ("Device idle time", "Device energy"))
    assert row(idle, "train.py") == "train.py:2 2.00 s 8.00 s +6.00 s +300% more 0% to 0% work_2()"
    assert row(energy, "train.py").startswith("train.py:2 200 J 800 J")


def test_a_device_with_a_gap_is_not_taken_for_less_idle():
    comparison = compared(on_device(8.0), on_device(2.0, gap_s=6.0))
    of_devices = {change.IDLE, change.ENERGY, change.UTILIZATION}
    assert not of_devices & {*comparison.totals, *comparison.lines}
    assert any("new.json was not read for 6.00 s" in note for note in comparison.notes)
    assert change.IDLE in compared(on_device(8.0), on_device(2.0, gap_s=0.1)).totals


def test_idle_time_within_its_error_bars_is_noise():
    assert changed(compared(on_device(2.0), on_device(4.0)), change.IDLE) == {2: 2.0}
    assert changed(compared(on_device(2.0, 80.0), on_device(4.0, 80.0)), change.IDLE) == {}


def in_a_fast_loop(*wall_s, busy_s=4.0):
    """The device's time and energy are shared out over unresolved lines by their wall time."""
    whole_s = sum(wall_s)
    totals = {"busy_s": busy_s, "idle_s": whole_s - busy_s, "energy_j": 200.0 * whole_s}
    profile = job(*wall_s, devices=[make_device(**totals)])
    for line in profile.lines:
        parts = {key: total * line.cpu_s / whole_s for key, total in totals.items()}
        line.devices = {"nvidia:0": LineDevice(group=0, error_pct=5.0, **parts)}
    return profile


@pytest.mark.parametrize("repeats", [1, 3])
def test_unresolved_lines_are_one_joint_row(repeats):
    old, new = [in_a_fast_loop(4, 1)] * repeats, [in_a_fast_loop(4, 8)] * repeats
    comparison = compared(old, new)
    assert changed(comparison, change.IDLE) == changed(comparison, change.ENERGY) == {}
    on_devices = printed(old, new, top=9, width=200).partition("Device idle time")[2]
    joint = "2 unresolved lines 1.00 s 8.00 s +7.00 s +700% more 80% to 33%"
    assert (row(on_devices, "2 unresolved"), "train.py" in on_devices) == (joint, False)
    document = json.loads(RENDERERS[".json"](comparison, judge(comparison, None), None))
    assert [(each["unresolved"], list(each["changes"])) for each in document["lines"]] == [
        (True, ["cpu_s"])
    ] * 2
    assert {key: each["new"] for key, each in document["unresolved"].items()} == {
        "idle_s": 8,
        "energy_j": 2400,
    }


def test_a_line_that_is_unresolved_in_one_run_has_no_idle_time_of_its_own():
    new = [on_device(8.0) for _ in range(3)]
    assert changed(compared(on_device(2.0), new), change.IDLE) == {2: pytest.approx(6.0)}
    next(line for line in new[1].lines if line.line == 2).devices["nvidia:0"].resolved = False
    comparison = compared(on_device(2.0), new)
    assert (changed(comparison, change.IDLE), comparison.joint) == ({}, {})


def test_memory_is_compared_only_where_both_have_it():
    old, new = job(5, 5, peak_memory_bytes=GIB), job(5, 5, peak_memory_bytes=3 * GIB)
    for profile, growths in ((old, (-GIB, 1000)), (new, (GIB, 1 << 20))):
        for line, growth in zip(profile.lines, growths, strict=True):
            line.memory_growth_bytes = growth
    new.lines[0].memory_at_peak_bytes = GIB
    text = printed(old, new)
    assert row(text, "peak memory") == "peak memory 1.00 GiB 3.00 GiB +2.00 GiB +200% more"
    assert row(text, "train.py") == "train.py:1 -1.00 GiB 1.00 GiB +2.00 GiB more work_1()"
    assert ("train.py:2" in text, "at the peak" in text, "device" in text) == (False,) * 3


def test_memory_that_is_unknown_for_a_line_is_not_taken_for_zero():
    old, new = job(5, 4), job(5, 4)
    for line in (*old.lines, *new.lines):
        line.memory_at_peak_bytes = GIB
    new.lines[0].memory_at_peak_bytes, new.lines[1].memory_at_peak_bytes = None, 0
    assert changed(compared(old, new), change.AT_PEAK) == {2: -GIB}


def test_mapped_pages_count_as_growth_only_beside_a_profile_that_has_them_in_it():
    older, old, new = job(5), job(5), job(5)
    older.lines[0].memory_growth_bytes = GIB
    old.lines[0].memory_growth_bytes, old.lines[0].mapped_growth_bytes = GIB, 0
    new.lines[0].memory_growth_bytes, new.lines[0].mapped_growth_bytes = 0, GIB
    assert changed(compared(older, new), change.GROWTH) == {}
    assert changed(compared(old, new), change.GROWTH) == {1: -GIB}


def test_a_trace_is_not_called_faster_than_a_sampled_profile():
    assert "do not tell" in judge(compared(job(50), traced(0.01, 5)), None).text


def test_traces_are_judged_by_their_steps_however_many_were_traced():
    longer = compared(traced(0.01, 5), traced(0.01, 20))
    assert not judge(longer, 5).fails
    assert longer.notes == [
        "The times of old.json are scaled from its 5 steps to the 20 of new.json."
    ]
    assert (changed(longer), longer.totals[change.ELAPSED][:2]) == ({}, (0.2, 0.2))
    slower = compared(traced(0.01, 5), traced(0.02, 5))
    assert "median step rose 100%" in judge(slower, 5).text
    assert changed(slower) == {1: 0.05}


@pytest.mark.parametrize(("role", "fails"), [("rank", False), ("Ray worker", True)])
def test_a_merged_profile_is_not_slower_for_a_part_that_started_late(role, fails):
    def merged(span_s):
        processes = [Process(pid=1, host=host, role=role) for host in "ab"]
        threads = [ThreadGroup(process=n, name="main", is_main=True, wall_s=10.0) for n in (0, 1)]
        return job(10, 10, elapsed_s=span_s, processes=processes, threads=threads)

    assert judge(compared(merged(10.1), merged(60.0)), 10).fails == fails


def test_a_slow_shutdown_of_a_merged_profile_is_not_taken_for_a_late_start():
    def merged(life_s):
        timeline = {"time_s": [0.1, life_s]}
        processes = [Process(pid=1, host=host, role="rank", timeline=timeline) for host in "ab"]
        threads = [ThreadGroup(process=n, name="main", is_main=True, wall_s=10.0) for n in (0, 1)]
        return job(10, 10, elapsed_s=life_s, processes=processes, threads=threads)

    assert judge(compared(merged(10.1), merged(60.0)), 10).fails


def test_the_screen_has_real_changes_and_top_adds_the_rest():
    old, new = job(*[1.0] * 20, 9, 9), job(*[2.0 + n for n in range(20)], 9.1, 3)
    text = printed(old, new)
    assert re.findall(r"train\.py:(\d+)", text) == [str(n) for n in range(20, 12, -1)]
    assert "13 more real changes left out" in text
    text = printed(old, new, top=30)
    assert row(text, "train.py:22") == "train.py:22 9.00 s 3.00 s -6.00 s -67% faster work_22()"
    assert row(text, "train.py:21").endswith("+1% noise work_21()")
    assert "No line changed by more than noise." in printed(old, old)


def test_an_edited_line_shows_where_and_what_it_was():
    old, new = job(5), job(0, 10)
    old.sources, new.sources = {TRAIN: "work_1()"}, {TRAIN: "\nwork_2()"}
    del new.lines[1]
    assert "(edited, was train.py:1, from: work_1())" in printed(old, new)


@pytest.mark.parametrize("width", [40, 80, 200])
def test_rows_fit_the_terminal(width):
    text = printed(on_device(2.0), on_device(8.0), width=width, encoding="ascii")
    assert max(map(cell_len, text.splitlines())) <= width


@pytest.mark.parametrize("ending", RENDERERS)
def test_any_two_profiles_can_be_compared(ending):
    bare = make_profile(elapsed_s=0.0, cpu_s=0.0)
    monitor = make_profile(sampled_lines=False, cpu_s=None, devices=[make_device()])
    profiles = [bare, monitor, unknown_profile(), idling_profile(), traced(0.01, 1)]
    for old in profiles:
        for new in profiles:
            comparison = compared(old, new)
            text = RENDERERS[ending](comparison, judge(comparison, None), 5)
            assert "old.json" in text
            assert not re.search(r"\b(nan|inf|None)\b", text)


HOSTILE = '</td></style><script>alert(1)</script>[/red]:smile:\x1b[2J\u202e|`"=1+1\udcff\n# é'


@pytest.fixture
def hostile():
    old, new = profile_with_text(HOSTILE), profile_with_text(HOSTILE)
    new.lines[0].python_s, new.devices[0].name = 9.0, f"other{HOSTILE}"
    old.devices[0].used_by_job = new.devices[0].used_by_job = True
    comparison = compare(Run(f"old{HOSTILE}", old), Run("new", replace(new, exit_code=1)))
    return comparison, judge(comparison, None)


def test_hostile_text_stays_text_in_the_terminal(hostile):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_comparison(*hostile, None, stream, 1000)
    text = stream.buffer.getvalue().decode()
    for field in ("old", "command", "file", "function", "source", "name"):
        assert field + HOSTILE.encode("unicode_escape").decode() in text


def test_hostile_text_stays_text_in_the_page(hostile):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(RENDERERS[".html"](*hostile, None).encode().decode())
    assert [tag for tag, _ in tags if tag in ("script", "link", "img", "a")] == []
    assert [each["title"][:5] for tag, each in tags if tag == "span"] == ["<file"]
    for field in ("old", "command", "file", "function", "source", "name"):
        assert f"{field}</td></style><script>alert(1)</script>[/red]:smile:\\x1b" in "".join(texts)


def test_hostile_text_stays_code_in_markdown(hostile):
    text = RENDERERS[".md"](*hostile, None).encode().decode()
    assert "source</td>" in text
    outside = re.sub(r"(`+)(?!`).*?(?<!`)\1(?!`)", "", text)
    assert not re.search(r"[<\[\x1b]|:smile:|^# ", outside, re.MULTILINE)


@pytest.fixture
def saved(tmp_path):
    def save(**profiles):
        for name, profile in profiles.items():
            (tmp_path / f"{name}.json").write_text(to_json(profile))

    save(old=job(5, 5), new=job(5, 10))
    return save


def test_the_command_fails_a_build_and_still_writes_its_files(scaleprof, saved, tmp_path):
    run = scaleprof("diff", "old.json", "--fail-above", "10%", "new.json", "-o", "d.html", "-od.md")
    assert (run.returncode, run.stderr) == (1, "scaleprof: wrote d.html and d.md\n")
    for text in (run.stdout, *(each.read_text() for each in tmp_path.glob("d.*"))):
        assert "elapsed time rose 50%" in text
        assert ("work_2()" in text, "work_1()" in text) == (True, False)
    assert scaleprof("diff", "old.json", "new.json").returncode == 0
    run = scaleprof("diff", "old.json", "new.json", "--fail-above", "60", "--quiet")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_json_and_no_source(scaleprof, saved, tmp_path):
    saved(old=job(5, 5, command=["python", "-c", "work_1()"]))
    outputs = ["-o", "d.html", "-o", "d.txt", "-o", "d.md", "--json", "--no-source"]
    run = scaleprof("diff", "old.json", "new.json", "--fail-above=10", *outputs)
    document = json.loads(run.stdout)
    assert (run.returncode, document["failed"], document["slowdown_pct"]) == (1, True, 50)
    assert run.stderr == f"scaleprof: {document['verdict']}\n"
    assert document["totals"]["elapsed_s"] == {"old": 10, "new": 15, "noise": 3.05, "real": True}
    assert [
        (each["new"]["line"], each["changes"]["cpu_s"]["real"]) for each in document["lines"]
    ] == [
        (2, True),
        (1, False),
    ]
    for text in (run.stdout, *(each.read_text() for each in tmp_path.glob("d.*"))):
        assert ("train.py" in text, "work_" in text) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("old.json", "NEW"),
        ("old.json missing.json", "cannot read missing.json"),
        ("old.json new.json -o new.json", "would replace new.json"),
        ("old.json new.json -o d.folded", "names no format"),
        ("old.json new.json --fail-above nan", "not a percentage"),
        ("old.json new.json --noise=-1", "not a percentage"),
        ("old.json early.json --fail-above 5", "before its job ended"),
        ("old.json trace.json --fail-above 5", "comes from a trace"),
        ("old.json unknown.json --fail-above 5", "elapsed time or a CPU time"),
    ],
)
def test_bad_input_is_refused(scaleprof, saved, arguments, cause):
    saved(early=job(5, complete=False), trace=traced(1, 2), unknown=unknown_profile())
    assert_refused(scaleprof("diff", *arguments.split()), cause)


def test_a_real_program_in_two_checkouts(scaleprof, write_script):
    body = "spin(0.1)\ntime.sleep({})  # resting\n"
    write_script(script(SPIN, body.format(0.05)), "before/job.py")
    write_script(script("import os\n\n", SPIN, body.format(2.5)), "after/job.py")
    for name in ("before", "after"):
        scaleprof("-q", "-o", f"{name}.json", f"{name}/job.py")
    run = scaleprof("diff", "before.json", "after.json", "--json")
    lines = {each["new"]["source"]: each for each in json.loads(run.stdout)["lines"] if each["new"]}
    resting = lines["time.sleep(2.5)  # resting"]
    assert (resting["match"], resting["changes"]["wait_s"]["real"]) == ("edited", True)
    (spinning,) = (each for text, each in lines.items() if "# spinning" in (text or ""))
    assert (spinning["match"], spinning["changes"]["cpu_s"]["real"]) == ("moved", False)
