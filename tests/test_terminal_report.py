import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from profiles import (
    GIB,
    LONG_SOURCE,
    TEXT_FIELDS,
    TRAIN,
    busy,
    idling_profile,
    job_with_text,
    make_device,
    make_line,
    make_profile,
    profile_with_text,
    ranks_profile,
    training_profile,
    unknown_profile,
)
from rich.cells import cell_len

from scaleprof._delivery import deliver
from scaleprof._model import Device, Finding, Kernel, LineDevice, Moment, Place, Process, Step
from scaleprof._profile_json import to_json
from scaleprof._reports import figures
from scaleprof._reports.narrowing import narrowed
from scaleprof._reports.terminal import print_report
from scaleprof._reports.text import printable


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def report(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")

    def printed(profile, width=80, stream=None, top=None):
        monkeypatch.setenv("COLUMNS", str(width))
        stream = stream or io.StringIO()
        print_report(profile, stream, top=top)
        stream.seek(0)
        return stream.read()

    return printed


def section(text, title):
    return next(block for block in text.split("\n\n") if block.startswith(title))


def locations(text):
    return re.findall(r"^(\S+\.py:\d+)", text, re.MULTILINE)


def words(text, start):
    return next(row for row in text.splitlines() if row.startswith(start)).split()


def test_header_sums_up_the_run(report):
    assert report(training_profile()).splitlines()[:3] == [
        "scaleprof: python train.py --epochs 3",
        "elapsed 10.0 s   CPU 8.00 s (0.80 cores)   processes 3 (1 not profiled)",
        "exit status 0   CPU on no line 0.800 s (10.0% of job CPU)",
    ]


def test_header_omits_a_single_process_and_slight_unattributed_time(report):
    profile = make_profile(processes=[Process(pid=1)], unattributed_cpu_s=0.2)
    assert report(profile).splitlines()[1:3] == [
        "elapsed 10.0 s   CPU 8.00 s (0.80 cores)   exit status 0",
        "No accelerator was found.",
    ]


@pytest.mark.parametrize(
    ("exit_code", "ending"),
    [(3, "exit status 3"), (-9, "ended by SIGKILL"), (-200, "ended by signal 200")],
)
def test_ending_is_named(report, exit_code, ending):
    assert report(make_profile(exit_code=exit_code)).splitlines()[1].endswith(ending)


def test_the_rate_that_was_reached(report):
    assert "   sampled at 998 Hz\n" in report(make_profile(sample_rate_hz=997.6))
    assert "250 Hz (on the kernel's tick" in report(
        make_profile(sample_rate_hz=250, sampled_on_ticks=True)
    )


def test_checkpoint_and_warnings_are_shown(report):
    rows = report(make_profile(complete=False, warnings=["Samples were lost."])).splitlines()
    assert rows[2].startswith("Incomplete")
    assert rows[3] == "warning: Samples were lost."


def test_no_accelerator_takes_exactly_one_line(report):
    rows = report(training_profile()).splitlines()
    about_devices = [row for row in rows if re.search("accelerator|^device|busy|~", row)]
    assert about_devices == ["No accelerator was found."]


def test_device_table(report):
    text = report(make_profile(devices=[make_device(0), make_device(1, used_by_job=False)]))
    assert " ".join(words(text, "nvidia:0")) == (
        "nvidia:0 NVIDIA H100 80GB HBM3 62% 61.0 / 80.0 GiB 412 W 4.12 kJ = 1.14 Wh"
    )
    assert "Not used by the job: nvidia:1\n" in text
    assert "accelerator" not in text


def test_hottest_lines_are_ranked_by_cpu_alone(report):
    hottest = section(report(training_profile()), "Hottest")
    assert locations(hottest) == [
        "data.py:31",
        "train.py:52",
        "train.py:70",
        "utils/pin_memory.py:88",
    ]
    assert " ".join(words(hottest, "train.py:52")) == "train.py:52 step 2.00 s 25.0% 10% 85% 5%"


def test_waits_leave_out_parked_time_and_anything_under_one_percent(report):
    lines = [
        make_line(1, wait_s=9.0, parked_s=9.0),
        make_line(2, wait_s=9.0, parked_s=7.0),
        make_line(3, wait_s=3.0),
        make_line(4, wait_s=0.1),
        make_line(5, wait_s=0.09),
    ]
    waits = section(report(make_profile(lines)), "Longest waits")
    assert locations(waits) == ["train.py:3", "train.py:2", "train.py:4"]
    assert words(waits, "train.py:2")[1:] == ["2.00", "s", "20.0%"]


def test_a_flat_profile_shows_its_top_and_counts_the_rest(report):
    text = report(make_profile(make_line(n, "x += 1", python_s=n / 1e5) for n in range(1, 1201)))
    assert locations(text) == [f"train.py:{n}" for n in range(1200, 1192, -1)]
    assert text.endswith("1,192 more lines left out; --top N or --all shows more.\n")


def test_resolved_lines_are_shown_however_little_cpu_they_use(report):
    hot = [make_line(n, python_s=1.0, devices=busy(100.0)) for n in range(1, 9)]
    brief = [make_line(n, wait_s=0.001, devices=busy(n)) for n in (60, 70, 80, 90)]
    blurred = make_line(99, wait_s=0.001, devices=busy(99.0, resolved=False))
    text = report(make_profile([*hot, *brief, blurred], devices=[make_device()]))
    others = section(text, "Other lines")
    assert locations(others) == ["train.py:90", "train.py:80", "train.py:70"]
    assert words(others, "train.py:90")[-1] == "90%"
    assert "~" not in text
    assert "2 more lines left out" in text


def test_imports_and_figures_within_their_error_of_idle_are_no_other_lines(report):
    hot = [make_line(n, python_s=1.0) for n in range(1, 9)]
    brief = {n: make_line(n, python_s=0.001, devices=busy(n)) for n in (10, 20, 90)}
    for line in brief.values():
        line.devices["nvidia:0"].error_pct = 12.0
    brief[90].import_cpu_s = 0.001
    text = report(make_profile([*hot, *brief.values()], devices=[make_device()]))
    assert locations(section(text, "Other lines")) == ["train.py:20"]


def test_a_line_that_mostly_waits_for_a_core_is_listed_only_for_another_known_wait(report):
    lines = [
        make_line(1, wait_s=5.0, waits_s={"core": 4.5}),
        make_line(2, wait_s=4.0, waits_s={"core": 3.0, "io": 1.0}),
        make_line(3, wait_s=2.0, waits_s={"core": 0.5}),
    ]
    text = report(make_profile(lines))
    assert locations(section(text, "Longest waits")) == ["train.py:2", "train.py:3"]


@pytest.mark.parametrize(("pct", "shown"), [(1e-12, "0%"), (1e-6, "<1%")])
def test_a_figure_that_is_saved_as_zero_is_shown_as_zero(report, pct, shown):
    profile = make_profile([make_line(1, python_s=1.0, devices=busy(pct))], devices=[make_device()])
    assert words(report(profile), "train.py:1")[-1] == shown


def test_a_parked_line_is_not_listed_for_its_device_figure(report):
    parked = make_line(7, wait_s=9.0, parked_s=9.0, devices=busy(90.0))
    brief = make_line(8, wait_s=0.001, devices=busy(80.0))
    text = report(make_profile([parked, brief], devices=[make_device()]))
    assert locations(section(text, "Other lines")) == ["train.py:8"]


def test_unresolved_figures_are_marked_and_explained(report):
    text = report(training_profile(1))
    assert words(text, "train.py:52")[-1] == "~43%"
    assert words(text, "train.py:55")[-1] == "100%"
    assert words(text, "utils/pin_memory.py:88")[-1] == "unknown"
    assert text.count("\n~ marks the average around a line") == 1


def test_eight_devices_become_a_range_until_there_is_room(report):
    narrow, wide = report(training_profile(8)), report(training_profile(8), width=200)
    assert words(narrow, "train.py:55")[-1] == "86-100%"
    assert words(narrow, "train.py:52")[-1] == "~29-43%"
    assert "least and most busy of 8" in narrow
    assert words(wide, "train.py:55")[-8:] == [f"{pct}%" for pct in range(100, 84, -2)]


@pytest.mark.parametrize("device_count", [0, 1, 2, 8])
def test_source_gets_a_row_of_its_own_at_80_columns(report, device_count):
    rows = report(training_profile(device_count)).splitlines()
    figures_row = rows[rows.index(f"  {LONG_SOURCE}") - 1]
    assert re.match(r"train\.py:52 step +2\.00 s +25\.0%", figures_row)


def test_source_shares_the_row_in_a_wide_terminal(report):
    text = report(training_profile(1), width=200)
    assert re.search(rf"^train\.py:52 .* ~43%  {re.escape(LONG_SOURCE)}$", text, re.MULTILINE)


@pytest.mark.parametrize("char", ["x", "語"])
def test_huge_source_is_cut_after_two_rows(report, char):
    text = report(make_profile([make_line(1, char * 100_000, python_s=1.0)]))
    first, second = (row for row in text.splitlines() if char * 3 in row)
    assert cell_len(first) == 80
    assert second.endswith(f"{char}...")


def test_file_names_are_as_short_as_stays_unambiguous(report):
    long_name = "a_very_long_name_" * 3 + ".py"
    files = ["/p/a/util.py", "/p/b/util.py", "/p/main.py", "/p/pkg/__init__.py", f"/p/{long_name}"]
    text = report(make_profile(make_line(1, file=file, python_s=1.0) for file in files))
    short = ["a/util.py", "b/util.py", "main.py", "pkg/__init__.py", long_name]
    assert locations(text) == [f"{name}:1" for name in short]


def test_a_path_that_ends_another_is_shown_whole(report):
    lines = [make_line(1, file=file, python_s=1.0) for file in ("/a/x.py", "/b/a/x.py")]
    assert locations(report(make_profile(lines))) == ["/a/x.py:1", "b/a/x.py:1"]


def test_unknown_is_never_zero(report):
    text = report(unknown_profile())
    assert "elapsed unknown   CPU unknown   device energy unknown" in text
    assert "exit status unknown" in report(make_profile(exit_code=None, complete=False))
    assert words(text, "nvidia:0")[1:] == ["unknown"] * 5
    assert words(section(text, "Hottest"), "train.py:1")[1:4] == ["1.00", "s", "unknown"]


def test_a_run_of_no_length(report):
    text = report(make_profile(elapsed_s=0.0, cpu_s=0.0))
    assert "elapsed 0 s   CPU 0 s   exit status 0" in text
    assert "No line was sampled" in text
    text = report(make_profile([make_line(1, wait_s=0.001)], elapsed_s=0.0))
    assert words(text, "train.py:1")[1:] == ["0.001", "s", "unknown"]


def test_a_run_in_which_every_thread_was_parked(report):
    text = report(make_profile([make_line(1, wait_s=5.0, parked_s=5.0)]))
    assert "No accelerator was found.\n\n1 more line left out" in text


def test_markup_and_escapes_stay_text(report):
    text = report(profile_with_text("[/red]:smile:\x1b[2J\u202e\udcff\n"), width=300)
    for field in TEXT_FIELDS:
        assert field + r"[/red]:smile:\x1b[2J\u202e\udcff" in text
    assert "\x1b" not in text


def test_ascii_stream_gets_escapes(report):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    text = report(profile_with_text("é語"), stream=stream)
    assert r"source\xe9\u8a9e" in text
    assert r"name\xe9\u8a9e" in text


def test_colour_only_on_a_terminal_that_wants_it(report, monkeypatch):
    plain = report(training_profile(1))
    coloured = report(training_profile(1), stream=Terminal())
    assert "\x1b[36mdata.py:31" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert report(training_profile(1), stream=Terminal()) == plain


def test_an_empty_force_color_changes_nothing(report, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "")
    assert "\x1b" not in report(training_profile())
    assert "\x1b[36mdata.py:31" in report(training_profile(), stream=Terminal())


def test_a_tiny_terminal_keeps_the_figures(report):
    text = report(training_profile(8), width=30)
    assert max(map(len, text.splitlines())) <= 30
    assert "86-100%" in text


def test_broken_pipe_is_left_to_the_caller():
    read_end, write_end = os.pipe()
    os.close(read_end)
    stdout_before = os.fstat(1)
    with open(write_end, "wb", buffering=0) as pipe, pytest.raises(BrokenPipeError):
        print_report(training_profile(), io.TextIOWrapper(pipe, encoding="utf-8"))
    assert os.path.samestat(os.fstat(1), stdout_before)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("naïve 語 \\n\u00a0", "naïve 語 \\n\u00a0"),
        ("a\tb\r\n\0", r"a\tb\r\n\x00"),
        ("\x1b]0;title\x07\x9b\x7f", r"\x1b]0;title\x07\x9b\x7f"),
        ("\u202egnp.exe\u2066\u2028", r"\u202egnp.exe\u2066\u2028"),
        ("caf\udce9", r"caf\udce9"),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0645\u06cc\u200c\u0631\u0648\u0645"),
    ],
)
def test_printable(text, shown):
    assert printable(text) == shown


def test_printable_loads_no_report_library():
    code = "import sys, scaleprof._reports.text; print({'rich', 'jinja2'} & set(sys.modules))"
    root = Path(__file__).parent.parent
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("write", "value", "written"),
    [
        (figures.seconds, 0.0001, "<0.001 s"),
        (figures.seconds, 0.9999, "1.00 s"),
        (figures.seconds, 86400.0, "86,400 s"),
        (figures.fine_seconds, 0.9996, "1.00 s"),
        (figures.fine_seconds, 0.0009996, "1.00 ms"),
        (figures.fine_seconds, 0.000306, "306 us"),
        (figures.fine_seconds, 1e-8, "<1 us"),
        (figures.size_change, -2048, "-2.00 KiB"),
        (figures.size_change, None, "unknown"),
        (figures.percent, 0.0, "0%"),
        (figures.percent, 0.3, "<1%"),
        (figures.percent_range, [0.0, 0.3], "<1%"),
        (figures.size, 1024**2 - 1, "1.00 MiB"),
        (figures.size, 512, "512 B"),
        (figures.size, 8, "8 B"),
        (figures.energy, 3.6e6, "3.60 MJ"),
        (figures.watt_hours, 3.6e6, "1.00 kWh"),
        (figures.watt_hours, 36, "0.010 Wh"),
        (figures.watt_hours, 1, "<0.001 Wh"),
        (figures.energy_both_ways, None, "unknown"),
    ],
)
def test_figures_at_their_edges(write, value, written):
    assert write(value) == written


def test_findings_come_before_all_tables(report):
    blocks = report(idling_profile(), width=60).split("\n\n")
    assert blocks[1].splitlines() == [
        "Findings",
        "1. nvidia:0 is idle 38% of the run; 20 of those points pass",
        "   on train.py:11.",
    ]


def test_waste_is_ranked_over_the_devices_that_follow_the_job(report):
    text = report(idling_profile())
    waste = section(text, "Device time wasted")
    assert locations(waste) == ["train.py:11", "train.py:10"]
    assert words(waste, "train.py:11")[1:4] == ["2.00", "s", "20.0%"]
    assert words(waste, "2 unresolved lines")[3:6] == ["~1.50", "s", "15.0%"]
    assert text.index("Device time wasted") < text.index("Hottest")
    assert "wasted" not in report(training_profile(1))


def test_error_bars_and_groups(report):
    text = report(idling_profile())
    hottest = section(text, "Hottest")
    cells = [words(hottest, f"train.py:{number}")[7:] for number in (10, 12, 13, 14)]
    assert cells == [["95%", "±4"], ["~20%", "(a)"], ["~20%", "(a)"], ["~62%"]]
    assert "cannot be told apart" in text
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    assert "95% +-4" in report(idling_profile(), stream=stream)
    assert "±" not in report(idling_profile(), width=68)


def test_a_wait_is_a_share_of_its_threads_whole_time(report):
    waits = section(report(ranks_profile(2)), "Longest waits")
    assert " ".join(words(waits, "train.py:3")) == "train.py:3 6.00 s collective 38.5% rank 0"


def test_imports_stay_out_of_the_hottest_lines(report):
    text = report(ranks_profile(2))
    assert locations(section(text, "Hottest")) == ["train.py:1", "train.py:2", "train.py:20"]
    assert locations(section(text, "Imports (6.00 s")) == ["train.py:9"]


def test_ranks_side_by_side_and_summed_up_where_too_many(report):
    few, many = (section(report(ranks_profile(count)), "Ranks") for count in (3, 64))
    assert words(few, "train.py:3")[1:] == ["38%", "8%", "38%"]
    assert " ".join(words(many, "train.py:2")[1:]) == "0% (63 ranks) 0% 31% (rank 1)"


def test_processes_by_role(report):
    roles = section(report(ranks_profile(64)), "Processes")
    assert " ".join(words(roles, "DataLoader")[2:]) == "1,280 64.0 s 10% 0% 0% 90%"
    assert words(roles, "ranks")[1:3] == ["0-63", "64"]


@pytest.mark.parametrize("choice", ["1", "rank 1", "Rank1"])
def test_a_rank_is_narrowed_to_with_its_workers(report, choice):
    profile = ranks_profile(3)
    profile.focus = [choice]
    text = report(narrowed(profile))
    assert "processes 21" in text
    assert words(section(text, "Hottest"), "train.py:1")[1] == "5.00"
    assert "rank 1's DataLoader workers" in text
    assert "rank 0" not in text


def test_narrowing_keeps_the_chosen_processes_moments_steps_and_memory():
    profile = ranks_profile(3)
    profile.peak_memory_bytes, profile.focus = 900, ["rank 1"]
    for thread in range(6):
        profile.moments.append(Moment(start_s=thread, end_s=9.0, thread=thread, stack=0))
        profile.steps.append(Step(process=thread, number=thread, start_s=0.0, duration_s=1.0))
    for cost in profile.stack_costs:
        cost.memory_growth_bytes, cost.await_s = -cost.thread, 0.5
    part = narrowed(profile)
    assert [(each.start_s, each.thread) for each in part.moments] == [(2, 0), (3, 1)]
    assert [(each.number, each.process) for each in part.steps] == [(2, 0), (3, 1)]
    line = next(line for line in part.lines if line.line == 2)
    assert (line.memory_growth_bytes, line.await_s, line.memory_at_peak_bytes) == (-2, 0.5, None)
    assert part.peak_memory_bytes is None


def test_a_wrong_choice_at_the_end_of_a_run_still_gives_the_report(capsys):
    profile = ranks_profile(2)
    profile.focus = ["7"]
    assert deliver(profile, [], as_json=False, tables_to=sys.stdout) == []
    printed = capsys.readouterr()
    assert ("rank 0" in printed.out, "Narrowed" in printed.out) == (True, False)
    assert "showing the whole job" in printed.err
    assert "ranks 0-1" in printed.err


def test_names_of_roles_threads_and_kinds_stay_text(report):
    text = report(job_with_text("[/red]\x1b[2J"), width=300)
    for field in ("role", "thread", "kind", "focus"):
        assert field + r"[/red]\x1b[2J" in text
    assert "\x1b" not in text


def cells(text, start):
    return " ".join(words(text, start))


@pytest.mark.parametrize("top", [2, 30])
def test_top_sets_the_rows_of_each_table_however_little_they_cost(report, top):
    lines = [make_line(n, python_s=2.0**-n) for n in range(1, 41)]
    lines += [make_line(100 + n, wait_s=2.0**-n) for n in range(1, 41)]
    text = report(make_profile(lines), top=top)
    assert locations(section(text, "Hottest")) == [f"train.py:{n + 1}" for n in range(top)]
    assert locations(section(text, "Longest")) == [f"train.py:{n + 101}" for n in range(top)]
    assert text.endswith(f"\n{80 - 2 * top} more lines left out.\n")


def test_all_leaves_nothing_out(report):
    profile = training_profile(40)
    profile.lines.append(make_line(5, wait_s=1.0, waits_s={"core": 1.0}))
    profile.findings = [Finding(kind="any", text=f"Finding {n}.") for n in range(1, 13)]
    short, text = report(profile), report(profile, top=sys.maxsize)
    assert "4 more findings left out" in short
    assert "left out" not in text
    assert "\n 9. Finding 9.\n10. Finding 10.\n" in text
    assert len(set(locations(text))) == len(profile.lines)


def test_of_many_devices_the_jobs_least_busy_are_shown(report):
    devices = [make_device(n, utilization_pct=100 - n / 2, used_by_job=n < 100) for n in range(128)]
    text = report(make_profile(devices=devices))
    assert re.findall(r"^nvidia:(\d+)", text, re.MULTILINE) == [str(n) for n in range(92, 100)]
    assert "120 more devices left out; the job's are 54-100% busy." in text
    assert "Not used by the job: 28 devices\n" in text


def test_tasks_get_tables_where_they_matter(report):
    lines = [
        make_line(1, "await fetch()", await_s=250.0),
        make_line(2, "time.sleep(1)", wait_s=4.0, loop_blocked_s=4.0, await_s=0.0),
        make_line(3, "await lock", await_s=1.0, loop_blocked_s=0.1),
        make_line(4, file="/venv/server.py", is_user_code=False, await_s=900.0),
    ]
    text = report(make_profile(lines))
    awaits, blocked = section(text, "Longest awaits"), section(text, "Event loop blocked")
    assert (locations(awaits), locations(blocked)) == (["train.py:1"], ["train.py:2"])
    assert cells(awaits, "train.py") == "train.py:1 250 s 25.0 await fetch()"
    assert cells(blocked, "train.py") == "train.py:2 4.00 s 40.0% time.sleep(1)"
    assert "\n2 more lines left out" in text
    assert "server.py:4" in report(make_profile(lines[3:]))
    brief = make_line(1, python_s=1.0, await_s=0.1, loop_blocked_s=0.1)
    assert not re.search("awaits|Event loop", report(make_profile([brief])))


def test_memory_is_shown_unasked_only_where_it_is_large(report):
    lines = [
        make_line(1, python_s=1.0, import_cpu_s=1.0, memory_growth_bytes=GIB),
        make_line(2, memory_growth_bytes=-2 * GIB),
        make_line(3, memory_growth_bytes=GIB // 10),
        make_line(4, devices={"nvidia:0": LineDevice(memory_growth_bytes=3 * GIB)}),
    ]
    text = report(make_profile(lines, peak_memory_bytes=4 * GIB))
    assert "   peak memory 4.00 GiB   " in text
    memory = section(text, "Memory")
    assert locations(memory) == ["train.py:4", "train.py:2"]
    assert cells(memory, "line") == "line growth on devices"
    assert cells(memory, "train.py:4") == "train.py:4 unknown +3.00 GiB"
    assert cells(memory, "train.py:2") == "train.py:2 -2.00 GiB unknown"
    small = make_line(1, python_s=1.0, memory_growth_bytes=20 << 20)
    assert "Memory" not in report(make_profile([small], peak_memory_bytes=40 << 20))


def test_what_holds_the_peak_and_what_piles_up(report):
    lines = [
        make_line(1, memory_at_peak_bytes=8 << 20, memory_piled_bytes=6 << 20),
        make_line(2, memory_at_peak_bytes=20 << 20),
        make_line(3, memory_at_peak_bytes=1000),
    ]
    assert [
        " ".join(row.split()) for row in section(report(make_profile(lines)), "Memory").split("\n")
    ][1:] == [
        "line at peak piled up",
        "train.py:2 20.0 MiB",
        "train.py:1 8.00 MiB +6.00 MiB",
    ]


def test_mapped_and_untracked_memory_are_told_apart(report):
    lines = [
        make_line(1, memory_growth_bytes=400 << 20, memory_untracked_bytes=400 << 20),
        make_line(2, memory_at_peak_bytes=0, memory_growth_bytes=0, mapped_growth_bytes=GIB),
    ]
    lines[0].mapped_growth_bytes = 0
    text = report(make_profile(lines, peak_memory_bytes=2 * GIB, peak_private_bytes=GIB))
    assert "peak memory 2.00 GiB (1.00 GiB without mapped files and shared memory)" in text
    memory = section(text, "Memory")
    assert cells(memory, "line") == "line at peak untracked growth mapped"
    assert cells(memory, "train.py:1") == "train.py:1 unknown +400 MiB +400 MiB 0 B"
    assert cells(memory, "train.py:2") == "train.py:2 0 B 0 B +1.00 GiB"


def test_narrowing_keeps_an_unknown_peak_unknown():
    profile = ranks_profile(2)
    profile.focus = ["rank 1"]
    for cost in profile.stack_costs:
        cost.memory_at_peak_bytes = 10
    next(line for line in profile.lines if line.line == 2).memory_at_peak_bytes = 10
    peaks = {line.line: line.memory_at_peak_bytes for line in narrowed(profile).lines}
    assert (peaks[2], peaks[3]) == (10, None)


def traced_profile(name="conv"):
    """Two ranks, each with a device and three steps."""
    launches = {f"nvidia:{n}": LineDevice(kernel_count=600, kernel_s=0.002) for n in range(2)}
    lines = [
        make_line(
            7, function="forward", python_s=0.004, stands_for_function=True, devices=launches
        ),
        make_line(0, file=f"<aten::{name}>", function=f"aten::{name}", native_s=0.0002),
    ]
    totals = {"kernel_count": 600, "kernel_s": 0.002, "copy_s": 0.00003, "sm_efficiency_pct": 15.0}
    totals |= {
        "occupancy_pct": 30.0,
        "known_occupancy_pct": 60.0,
        "unknown_occupancy_share_pct": 50.0,
    }
    profile = make_profile(lines, from_trace=True, elapsed_s=0.01, cpu_s=None, exit_code=None)
    for rank, id_ in enumerate(launches):
        profile.processes.append(Process(pid=rank, rank=rank))
        profile.devices.append(Device(id=id_, name="A100", utilization_pct=20.0, **totals))
        kernel = Kernel(
            device=id_, name=f"void {name}<float>()", count=600, total_s=0.002, longest_s=1e-5
        )
        kernel.launched_by = Place(file=TRAIN, line=7)
        profile.kernels.append(kernel)
        for number in range(3):
            step = Step(process=rank, number=number, start_s=0.0, duration_s=0.001 * (number + 1))
            step.device, step.utilization_pct, step.kernel_s = id_, 20.0, 0.0005
            profile.steps.append(step)
    return profile


def test_a_trace_says_nothing_of_what_it_cannot_know(report):
    text = report(traced_profile())
    assert text.splitlines()[1] == "traced 10.0 ms   processes 2"
    assert not re.search("CPU|exit status|energy|power|system", text)
    hottest = section(text, "Hottest lines (wall time")
    assert cells(hottest, "train.py") == "train.py:7* forward 4.00 ms 40.0% 100% 0%"
    assert cells(hottest, "aten") == "aten::conv 200 us 2.0% 0% 100%"
    assert "\n* stands for a whole function" in text


def test_a_traces_kernels_and_steps(report):
    text = report(traced_profile())
    devices = section(text, "device    kernels")
    assert cells(devices, "nvidia:1") == "nvidia:1 600 2.00 ms 30 us 15% 60% 50%"
    assert cells(section(text, "Kernel time"), "train").endswith("forward 4.00 ms 100.0% 1,200")
    kernels = section(text, "Kernels")
    assert " ".join(kernels.split()).endswith("4.00 ms 100.0% 1,200 10 us unknown conv<float>()")
    steps = section(text, "Steps (the 4 slowest of 6; the median takes 2.00 ms)")
    assert (
        " ".join(steps.splitlines()[-1].split()) == "2 rank 1 nvidia:1 3.00 ms 20% 500 us unknown"
    )


def test_names_from_a_trace_stay_text(report):
    text = report(traced_profile("[/red]\x1b[2J"), width=200, stream=Terminal())
    assert text.count(r"[/red]\x1b[2J") == 2
    assert "\x1b[2J" not in text


@pytest.mark.parametrize("width", [20, 80, 200])
@pytest.mark.parametrize("top", [None, sys.maxsize])
def test_every_table_fits_in_ascii(report, width, top):
    for profile in (traced_profile("語"), training_profile(8), idling_profile(), ranks_profile(64)):
        text = report(profile, width, io.TextIOWrapper(io.BytesIO(), encoding="ascii"), top)
        assert max(map(len, text.splitlines())) <= width


def test_a_pipe_in_an_ascii_locale(scaleprof, tmp_path):
    profile = profile_with_text("é\x1b[2J")
    profile.lines += [make_line(n, python_s=0.001) for n in range(1, 4)]
    (tmp_path / "in.json").write_text(to_json(profile))
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "FORCE_COLOR": ""}
    run = scaleprof("view", "in.json", "--top", "3", "-o", "out.txt", env=env)
    assert (run.returncode, run.stdout.isascii(), "\x1b" in run.stdout) == (0, True, False)
    assert r"source\xe9\x1b[2J" in run.stdout
    for text in (run.stdout, (tmp_path / "out.txt").read_text(encoding="utf-8")):
        assert locations(text) == ["train.py:1", "train.py:2"]
