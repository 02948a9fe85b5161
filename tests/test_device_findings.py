"""Which lines are blamed for an idle device, and in what words."""

import pytest

from scaleprof._findings import find_all
from scaleprof._model import Device, Finding, Line, LineDevice, Place, Profile


def findings(lines, device_count=1, follows_job=True, import_line=None):
    """Takes (file, line, busy seconds, idle seconds, group), with no group for a resolved line."""
    ids = [f"nvidia:{number}" for number in range(device_count)]
    busy_s, idle_s = (sum(line[place] for line in lines) for place in (2, 3))
    devices = [Device(id=id, follows_job=follows_job, busy_s=busy_s, idle_s=idle_s) for id in ids]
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
        ([("/a.py", 1, 0, 0.3, None)], True),
    ],
    ids=["another job's device", "a busy device", "the line that does the work", "a moment"],
)
def test_no_line_is_blamed(lines, follows_job):
    assert findings(lines, follows_job=follows_job) == []


def test_an_idle_group_is_blamed_as_one():
    [finding] = findings(
        [("/a.py", 1, 50, 0, None), ("/a.py", 2, 1, 19, 0), ("/a.py", 3, 1, 29, 0)]
    )
    assert (finding.kind, finding.line) == ("device_idle", 3)
    assert "48 of those points pass on a.py:3 and a.py:2, which the readings cannot" in finding.text


def test_lines_that_may_hold_the_busy_one_are_not_blamed():
    [finding] = findings([("/a.py", 1, 30, 30, 0), ("/a.py", 2, 20, 20, 0)])
    assert finding.kind == "device_underused"
    assert finding.text.endswith("the readings do not show which lines are to blame.")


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
