"""Which lines are blamed for an idle device, and in what words."""

import random

import pytest
from scenarios import HELD
from simulation import Step, loop, simulate

from scaleprof._findings import find_all
from scaleprof._model import Device, Finding, Line, LineDevice, Place, Profile


def findings(lines, device_count=1, follows_job=True, import_line=None, lineless=(0, 0), gap_s=0):
    """Takes (file, line, busy seconds, idle seconds, group), with no group for a resolved line."""
    ids = [f"nvidia:{number}" for number in range(device_count)]
    busy_s, idle_s = (sum(line[2 + at] for line in lines) + lineless[at] for at in (0, 1))
    times = {"busy_s": busy_s, "idle_s": idle_s, "gap_s": gap_s}
    devices = [Device(id=id, follows_job=follows_job, **times) for id in ids]
    rows = [
        Line(
            file=file,
            line=number,
            import_cpu_s=idle if number == import_line else 0,
            devices=dict.fromkeys(
                ids, LineDevice(busy_s=busy, idle_s=idle, resolved=group is None, group=group)
            ),
        )
        for file, number, busy, idle, group in lines
    ]
    return find_all(Profile(command=[], elapsed_s=100, lines=rows, devices=devices))


LOOP = [
    ("/job/train.py", 90, 57, 2, None),
    ("/job/train.py", 95, 0, 10, None),
    ("/job/train.py", 88, 0, 31, None),
]


def test_lines_are_ranked_by_the_device_time_that_they_waste():
    first, second = findings(LOOP)
    assert (first.kind, first.file, first.line, first.cause) == (
        "device_idle",
        "/job/train.py",
        88,
        None,
    )
    assert first.text == "nvidia:0 is idle 43% of the run; 31 of those points pass on train.py:88."
    assert (second.line, second.lost_s) == (95, 10)


def test_a_share_that_leaves_out_a_gap_is_not_called_the_runs():
    first, _ = findings(LOOP, gap_s=30)
    assert first.text.startswith("nvidia:0 is idle 43% of the time with readings; ")


def test_devices_that_idle_on_one_line_share_a_finding():
    first, _ = findings(LOOP, device_count=8)
    assert first.text.startswith(
        "nvidia:0, nvidia:1 and 6 more devices are idle 43% of the run; 31 "
    )
    assert (first.lost_s, len(first.devices)) == (8 * 31, 8)


@pytest.mark.parametrize(
    ("lines", "follows_job"),
    [
        (LOOP, False),
        ([("/a.py", 1, 88, 2, None), ("/a.py", 2, 0, 10, None)], True),
        ([("/a.py", 1, 75, 25, None)], True),
        ([("/a.py", 1, 0.3, 0, None), ("/a.py", 2, 0, 0.3, None)], True),
        ([("/a.py", 1, 80, 0, None), *[("/a.py", 2 + n, 0, 1, None) for n in range(20)]], True),
        ([("/a.py", 1, 40, 10, 0), ("/a.py", 2, 40, 10, 0)], True),
    ],
    ids=[
        "another job's device",
        "a busy device",
        "the line that does the work",
        "a moment",
        "set-up",
        "a busy group",
    ],
)
def test_no_line_is_blamed(lines, follows_job):
    assert findings(lines, follows_job=follows_job) == []


def test_an_idle_group_is_blamed_as_one():
    [finding] = findings(
        [("/a.py", 1, 50, 0, None), ("/a.py", 2, 1, 19, 0), ("/a.py", 3, 1, 29, 0)]
    )
    assert (finding.kind, finding.file, finding.line) == ("device_idle", None, None)
    assert "48 of those points pass on a.py:2 and a.py:3, which the readings cannot" in finding.text


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize(("busy_share", "idle_pct"), [(0.5, 50), (0.05, 95)])
def test_lines_that_may_hold_the_busy_one_are_not_blamed(busy_share, idle_pct, group):
    shared = [(1, 60, 0), (2, 40, group)]
    [finding] = findings(
        [("/a.py", n, s * busy_share, s * (1 - busy_share), group) for n, s, group in shared]
    )
    assert (finding.kind, finding.file, finding.line) == ("device_underused", None, None)
    assert finding.text == (
        f"nvidia:0 is idle {idle_pct}% of the run; about {idle_pct} of those points pass around "
        "2 lines of a.py, where the readings do not show which lines are to blame."
    )


@pytest.mark.parametrize("is_wait", [False, True])
@pytest.mark.parametrize("train_share", [0.05, 0.2, 0.6])
def test_a_fast_loop_gets_a_finding_that_spares_its_busy_line(train_share, is_wait):
    shares = {"load": 0.8 * (1 - train_share), "train": train_share, "log": 0.2 * (1 - train_share)}
    body = [Step(name, 0.04 * at, 95 * (name == "train"), is_wait) for name, at in shares.items()]
    for seed in range(4):
        device, figures = simulate(loop(body, 10, random.Random(seed)), HELD, seed)
        device.follows_job = True
        lines = [Line(file=name, line=1, devices={device.id: on}) for name, on in figures.items()]
        found = find_all(Profile(command=[], elapsed_s=10, lines=lines, devices=[device]))
        assert found
        assert not any(each.file == "train" or "train:1" in each.text for each in found)


WORK = ("/a.py", 1, 5, 0, None)


@pytest.mark.parametrize(
    ("lines", "options", "where"),
    [
        ([WORK, *[("/a.py", 2 + n, 0, 1, None) for n in range(95)]], {}, "on 95 lines of a.py"),
        ([WORK, ("/a.py", 2, 0, 95, None)], {"import_line": 2}, "in imports"),
        ([WORK], {"lineless": (0, 95)}, "outside the lines"),
        ([], {"lineless": (5, 95)}, "outside the lines"),
        ([("/a.py", 1, 0.01, 0.19, None)], {}, "on 1 line of a.py"),
    ],
    ids=["many lines", "imports", "unprofiled", "no fit", "a short run"],
)
def test_a_mostly_idle_device_gets_a_finding_with_no_line_to_name(lines, options, where):
    [finding] = findings(lines, **options)
    assert (finding.kind, finding.file, finding.devices) == ("device_underused", None, ["nvidia:0"])
    opening = "nvidia:0 is idle 95% of the run; about 95 of those points pass"
    assert finding.text.startswith(f"{opening} {where}")


def test_a_small_blame_does_not_stand_for_the_rest_of_the_idle_time():
    lines = [WORK, ("/a.py", 2, 0, 10, None), ("/a.py", 3, 0, 60, None)]
    rest, blame = findings(lines, import_line=3, lineless=(0, 25))
    assert (rest.lost_s, blame.line, blame.lost_s) == (85, 2, 10)
    assert "60 of those points pass in imports; 25 outside the lines" in rest.text


def test_imports_before_a_healthy_loop_are_no_finding():
    assert findings([("/a.py", 1, 58, 2, None), ("/a.py", 2, 0, 40, None)], import_line=2) == []


def test_each_of_many_idle_devices_is_in_a_finding():
    devices = [Device(id=f"nvidia:{n}", follows_job=True, busy_s=5, idle_s=95) for n in range(8)]
    figure = LineDevice(busy_s=0, idle_s=95, resolved=True)
    lines = [Line(file="/a.py", line=1 + n, devices={f"nvidia:{n}": figure}) for n in range(8)]
    found = find_all(Profile(command=[], elapsed_s=100, lines=lines, devices=devices))
    assert sorted(id for each in found for id in each.devices) == [each.id for each in devices]


def test_unresolved_lines_are_known_by_the_file_that_has_most_of_their_time():
    device = Device(id="nvidia:0", follows_job=True, busy_s=50, idle_s=50)
    on = {device.id: LineDevice(busy_s=25, idle_s=25)}
    lines = [Line(file=f"/{s}.py", line=1, wait_s=s, devices=on) for s in (10, 90)]
    [finding] = find_all(Profile(command=[], elapsed_s=100, lines=lines, devices=[device]))
    assert "around 2 lines, mostly of 90.py, where" in finding.text


def test_an_average_over_devices_does_not_hide_the_idlest():
    devices = [
        Device(id=f"nvidia:{n}", follows_job=True, busy_s=100 - idle_s, idle_s=idle_s)
        for n, idle_s in enumerate([35, 35, 95])
    ]
    [finding] = find_all(Profile(command=[], elapsed_s=100, lines=[], devices=devices))
    assert "are idle 55% of the run on average, and nvidia:2 95%;" in finding.text


def test_files_of_one_name_are_told_apart():
    [finding] = findings([("/job/a/util.py", 1, 50, 0, None), ("/job/b/util.py", 1, 0, 50, None)])
    assert finding.text.endswith(" b/util.py:1.")


def test_an_import_does_not_outrank_the_real_fault():
    assert [finding.line for finding in findings(LOOP, import_line=88)] == [95]


def test_an_idle_line_has_the_cause_of_its_wait(monkeypatch):
    cause = Place(file="/job/data.py", line=131)
    wait = Finding(kind="loader_wait", file="/job/train.py", line=88, cause=cause, text="")
    monkeypatch.setattr("scaleprof._findings.search.loader_waits", lambda *_: [wait])
    assert [finding.cause for finding in findings(LOOP)] == [cause, None, cause]
