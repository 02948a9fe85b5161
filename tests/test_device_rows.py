"""Unresolved lines are one row, and the line that keeps a device busy is always shown."""

import csv
import io
import re
from dataclasses import replace

import pytest
from browser import browser_fixture, open_html_fixture  # noqa: F401
from profiles import TRAIN, JobBuilder, make_device, make_line, make_profile
from readers import Rendered
from test_shares import rows, table, terminal

from scaleprof._exports import render
from scaleprof._model import Finding, LineDevice
from scaleprof._page.render import render_html
from scaleprof._reports.device_rows import busy_table, idle_table
from scaleprof._reports.narrowing import narrowed


def figure(seconds, pct, **fields):
    """The device draws 100 W."""
    busy_s = seconds * pct / 100
    amounts = {"busy_s": busy_s, "idle_s": seconds - busy_s, "energy_j": 100 * seconds}
    return LineDevice(utilization_pct=pct, **amounts, **fields)


def own(seconds, pct):
    return figure(seconds, pct, resolved=True, error_pct=3.0)


def line(number, *on_devices, source=None, **fields):
    seconds = on_devices[0].busy_s + on_devices[0].idle_s
    devices = {f"nvidia:{index}": each for index, each in enumerate(on_devices)}
    return make_line(number, source, devices=devices, **({"wait_s": seconds} | fields))


def job_of(lines, **fields):
    """With the devices that the lines add up to."""
    devices = []
    for index, id_ in enumerate(lines[0].devices):
        busy_s = sum(each.devices[id_].busy_s for each in lines)
        idle_s = sum(each.devices[id_].idle_s for each in lines)
        devices.append(make_device(index, follows_job=True, busy_s=busy_s, idle_s=idle_s))
    return make_profile(lines, devices=devices, **fields)


def fast_steps(group=0):
    """`train` keeps the device 95% busy, but the readings show only the loop's 47%."""
    loop = {"load": (1, 2.3), "train": (2, 4.1), "log": (3, 1.6)}
    lines = [
        line(number, figure(seconds, 47.0, group=group), source=f"{name}()", function=name)
        for name, (number, seconds) in loop.items()
    ]
    return job_of([*lines, line(9, own(2.0, 0.0), source="save()", function="save")])


def summary(ranking):
    return [
        ([each.line for each in row.members], row.device_ids, pytest.approx(ranking.seconds(row)))
        for row in ranking.rows
    ]


def test_a_group_is_one_row_of_the_terminal():
    assert rows(terminal(fast_steps(), width=80), "Device time wasted") == [
        "line idle of device time nvidia:0",
        "3 unresolved lines ~4.24 s 42.4% ~47% (a)",
        "train.py:1 load()",
        "train.py:2 train()",
        "train.py:3 log()",
        "train.py:9 save 2.00 s 20.0% 0% ±3 save()",
    ]


@pytest.mark.parametrize("group", [0, None])
def test_no_report_shows_a_figure_that_was_shared_out(open_html, group):
    profile = fast_steps(group)
    page = open_html(render_html(profile))
    exported = [render(profile, ending, 100).decode() for ending in (".txt", ".md", ".csv")]
    for text in (terminal(profile, width=80), *exported, page.inner_text("main")):
        assert "3 unresolved lines" in text
        assert "4.24" in text  # the group's idle time
        assert not re.search(r"2\.17|1\.9[23]|\b410(\.0| J)", text)  # train's idle, busy and energy


def test_lines_of_no_group_come_after_the_ranked_rows():
    assert summary(idle_table(fast_steps(None), 4)) == [
        ([9], ["nvidia:0"], 2.0),
        ([1, 2, 3], ["nvidia:0"], 4.24),
    ]


def test_a_lone_unresolved_line_is_named_without_a_figure():
    profile = job_of([line(1, figure(8.0, 60.0)), line(2, own(2.0, 0.0))])
    assert rows(terminal(profile), "Device time wasted")[1:] == [
        "train.py:2 2.00 s 20.0% 0% ±3",
        "1 unresolved line unknown unknown ~60%",
        "train.py:1",
    ]


def test_devices_whose_groups_differ_never_split_one():
    profile = job_of(
        [
            line(1, own(3.0, 0.0), figure(3.0, 50.0, group=4)),
            line(2, figure(4.0, 60.0, group=0), figure(4.0, 50.0, group=4)),
            line(3, figure(1.0, 60.0, group=0), figure(1.0, 50.0, group=4)),
            line(4, figure(1.0, 10.0, group=4), figure(1.0, 10.0, group=0)),
            line(5, figure(1.0, 10.0, group=4), figure(1.0, 10.0, group=0)),
            line(6, figure(0.01, 60.0, group=0), figure(0.01, 10.0, group=0)),
        ]
    )
    both = ["nvidia:0", "nvidia:1"]
    assert summary(idle_table(profile, 4)) == [
        ([1, 2, 3, 6], both, 6.004),
        ([4, 5, 6], both, 3.609),
        ([1], ["nvidia:0"], 3.0),
    ]
    assert "on nvidia:0 only" in table(terminal(profile), "Device time wasted")


def test_narrowing_keeps_a_group_whole():
    job = JobBuilder()
    job.spend(job.process("main"), 1, waits=("sleep", 6.0))
    job.spend(job.process("server"), 2, waits=("sleep", 4.0))
    profile = job.finished()
    for each in profile.lines:
        each.devices = {"nvidia:0": figure(each.wait_s, 50.0, group=0)}
    profile.devices = [make_device(follows_job=True)]
    part = narrowed(replace(profile, focus=["server"]))
    assert summary(idle_table(part, 4)) == [([1, 2], ["nvidia:0"], 5.0)]
    assert "2 unresolved lines" in render_html(part)


def test_the_columns_of_the_csv_add_up_with_the_joint_row():
    found = list(csv.DictReader(io.StringIO(render(fast_steps(), ".csv").decode())))
    assert [(row["line"], row["nvidia:0 idle_s"], row["nvidia:0 energy_j"]) for row in found] == [
        ("2", "", ""),
        ("1", "", ""),
        ("9", "2.0", "200.0"),
        ("3", "", ""),
        ("0", "4.24", "800.0"),
    ]
    assert (found[-1]["source"], found[-1]["cpu_s"]) == ("train.py:1, train.py:2, train.py:3", "")


def test_the_page_sorts_lines_and_functions_only_by_their_own_energy(open_html):
    page = open_html(render_html(fast_steps()))
    for part in ("#lines", "#functions"):
        page.locator(part).get_by_role("button", name="Energy").click()
        shown = page.locator(f"{part} [data-label=Energy]").all_inner_texts()
        assert shown == ["200 J", "unknown", "unknown", "unknown"]


def crowd():
    """Lines that outrank a busy one by CPU time, waits, idle time and utilization."""
    return [
        *(line(100 + n, own(0.5, 0.0), python_s=50.0) for n in range(60)),
        *(line(200 + n, own(0.5, 0.0), wait_s=50.0) for n in range(60)),
        *(line(300 + n, own(0.002, 100.0), wait_s=20.0) for n in range(60)),
    ]


@pytest.mark.parametrize(
    "busy",
    [
        [line(7, own(3.0, 90.0))],
        [line(7, own(3.0, 90.0), parked_s=3.0)],
        [line(7, own(3.0, 90.0), import_wait_s=3.0)],
        [line(7, own(3.0, 90.0), waits_s={"core": 3.0})],
        [line(7, figure(3.0, 60.0))],
        [line(number, figure(1.0 - number / 100, 3.0, group=1)) for number in range(-20, 8)],
        [line(7, figure(0.5, 80.0)), *(line(400 + n, figure(1.0, 0.1)) for n in range(100))],
    ],
    ids=[
        "brief",
        "parked",
        "importing",
        "waiting for a core",
        "unresolved",
        "last of its group",
        "among many",
    ],
)
def test_the_line_that_keeps_a_device_busy_is_never_hidden(open_html, busy):
    profile = job_of([*crowd(), *busy])
    markdown = Rendered(render(profile, ".md").decode()).text.partition("Devices kept busy")[2]
    page = open_html(render_html(profile))
    for text in (
        table(terminal(profile, width=80), "Devices kept busy"),
        markdown.partition("Hottest")[0],
        page.inner_text("#busy"),
    ):
        assert re.search(r"train\.py:7\b", text)


def test_the_busy_line_has_a_row_among_the_pages_first_lines(open_html):
    page = open_html(render_html(job_of([*crowd(), line(7, own(3.0, 90.0))])))
    assert "train.py:7" in page.locator("#lines .location").all_inner_texts()


def test_each_devices_busiest_line_is_shown():
    lines = [line(number, own(5.0, 90.0), own(5.0, 0.0)) for number in range(1, 7)]
    profile = job_of([*lines, line(7, own(0.2, 0.0), own(0.2, 90.0))])
    assert [row.line.line for row in busy_table(profile, 3).rows] == [1, 2, 3, 7]


def test_the_names_in_a_joint_row_stay_text(open_html):
    profile = fast_steps()
    for each in profile.lines:
        each.file = each.source = "<img src=x>[/red]\x1b[2J"
    shown = r"<img src=x>[/red]\x1b[2J:2"
    assert shown in table(terminal(profile), "Device time wasted")
    assert shown in open_html(render_html(profile)).inner_text("#waste")
    markdown = Rendered(render(profile, ".md").decode())
    assert shown in markdown.text
    assert "img" not in markdown.tags


def test_a_finding_with_no_line_is_in_every_report(open_html):
    profile = fast_steps()
    profile.findings = [Finding(kind="device_underused", text="It is idle, on no known line.")]
    # An older profile gives such a finding the longest of the lines that it cannot tell apart.
    profile.findings.append(Finding(kind="device_underused", file=TRAIN, line=2, text="Older."))
    page = open_html(render_html(profile))
    for text in (terminal(profile), render(profile, ".md").decode(), page.inner_text("#findings")):
        assert "It is idle, on no known line." in text
    assert page.locator("#findings .where").count() == 0


@pytest.mark.parametrize(
    ("sampled_lines", "fact"), [(True, "920 J = 0.256 Wh (1 of 2 devices)"), (False, "5.42 kJ")]
)
def test_only_monitor_counts_the_energy_of_unused_devices(sampled_lines, fact):
    devices = [make_device(0, energy_j=920.0), make_device(1, energy_j=4500.0, used_by_job=False)]
    profile = make_profile(devices=devices, sampled_lines=sampled_lines)
    assert f"device energy {fact}" in terminal(profile)
