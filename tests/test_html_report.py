"""What the HTML itself holds, for a reader without scripts."""

import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import pytest
from profiles import (
    GIB,
    LONG_SOURCE,
    TEXT_FIELDS,
    TRAIN,
    busy,
    idling_profile,
    job_with_text,
    loop_profile,
    make_device,
    make_line,
    make_profile,
    profile_with_text,
    ranks_profile,
    training_profile,
    unknown_profile,
)

from scaleprof._model import Finding, Kernel, Line, LineDevice, Place, Process, Step
from scaleprof._page import listings
from scaleprof._page.render import render_html

ROOT = Path(__file__).parent.parent
VOID_TAGS = {"meta", "wbr", "input"}


class PageParser(HTMLParser):
    """Builds an element tree, and fails on a tag that closes the wrong element."""

    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in VOID_TAGS:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)


def page_of(profile):
    parser = PageParser()
    parser.feed(render_html(profile).encode("utf-8").decode("utf-8"))
    return parser.builder.close()


def text_of(element):
    def pieces(each):
        if each.tag == "code":
            return ["".join(each.itertext())]
        inner = ([*pieces(child), child.tail or ""] for child in each if child.tag != "script")
        return [each.text or "", *(piece for of_child in inner for piece in of_child)]

    return " ".join(" ".join(pieces(element)).split())


def line_rows(page):
    rows = page.findall(".//section[@id='lines']//tbody/tr")
    return {text_of(row.find(".//a[@class='location']")): row for row in rows}


def pies(element):
    return element.findall(".//*[@data-pct]")


def percents(element):
    return [float(pie.get("data-pct")) for pie in pies(element)]


def test_the_page_forbids_the_network_and_every_script_but_its_own():
    page = page_of(loop_profile(2, 8))
    policy = page.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert re.fullmatch(
        "default-src 'none'; script-src 'sha256-[^ ']+'; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'",
        policy,
    )
    assert not {"link", "img", "iframe"} & {element.tag for element in page.iter()}
    assert not re.search(r"url\(|@import|https?:|\bsrc=", render_html(loop_profile(2, 8)))


def test_summary_and_warnings():
    profile = training_profile()
    profile.exit_code, profile.complete, profile.warnings = -15, False, ["Samples were lost."]
    assert text_of(page_of(profile).find(".//header")) == (
        "python train.py --epochs 3 elapsed 10.0 s CPU 8.00 s (0.80 cores) "
        "processes 3 (1 not profiled) ended by SIGTERM CPU on no line 0.800 s (10.0% of job CPU) "
        "Incomplete: this profile was saved before the job ended. Warning: Samples were lost."
    )


def test_no_accelerator_means_one_line_and_no_pie():
    page = page_of(training_profile())
    assert text_of(page.find("body")).count("No accelerator was found.") == 1
    assert page.find(".//section[@id='devices']") is None
    assert pies(page) == []


def test_each_device_has_a_card():
    devices = [
        make_device(0, job_utilization_pct=55.0),
        make_device(1, used_by_job=False, utilization_pct=0.0),
    ]
    used, unused = page_of(make_profile(devices=devices)).findall(".//article")
    assert (percents(used), percents(unused)) == ([62], [0])
    assert text_of(used.find("h3")) == "nvidia:0 NVIDIA H100 80GB HBM3"
    assert text_of(used.find("dl")) == (
        "peak memory 61.0 / 80.0 GiB mean power 412 W energy 4.12 kJ = 1.14 Wh "
        "idle 3.80 s busy for job 55%"
    )
    assert "Not used by the job" in text_of(unused)
    assert "Not used by the job" not in text_of(used)


def test_lines_come_hottest_first_without_parked_threads():
    page = page_of(training_profile())
    assert list(line_rows(page)) == [
        "data.py:31",
        "train.py:55",
        "train.py:52",
        "train.py:70",
        "utils/pin_memory.py:88",
        "train.py:61",
    ]
    assert "1 more line left out." in text_of(page)


def test_a_row_holds_source_seconds_and_shares():
    row = line_rows(page_of(training_profile()))["train.py:52"]
    assert [text_of(cell) for cell in row] == [
        f"train.py:52 step {LONG_SOURCE}",
        "2.00 s 25.0%",
        "0.050 s 0.5%",
        "Python 10% native 85% system 5%",
    ]


def test_bars_are_stacked_on_the_scale_of_the_hottest_line():
    lines = [
        make_line(1, python_s=4.0),
        make_line(2, python_s=0.2, native_s=0.4, system_s=0.6, wait_s=5.8, parked_s=5.0),
    ]
    bar = line_rows(page_of(make_profile(lines)))["train.py:2"].find(".//div[@class='bar']")
    assert [(part.get("class"), part.get("style")) for part in bar] == [
        ("python", "width:5.00%"),
        ("native", "width:10.00%"),
        ("system", "width:15.00%"),
        ("wait", "width:20.00%"),
    ]


@pytest.mark.parametrize("pct", [0, 0.4, 25, 50, 50.1, 90, 99.9, 100])
def test_a_pie_shows_the_utilization_whatever_the_share_of_time(pct):
    lines = [
        make_line(1, python_s=8.0, devices=busy(pct)),
        make_line(2, wait_s=0.001, devices=busy(pct)),
    ]
    page = page_of(make_profile(lines, devices=[make_device(utilization_pct=pct)]))
    assert percents(page) == [pct] * 3


def test_each_line_has_a_pie_per_device_in_the_order_of_the_headings():
    page = page_of(training_profile(8))
    headings = ["".join(cell.itertext()) for cell in page.findall(".//th[@class='device']")]
    assert headings == [f"nvidia:{index}" for index in range(8)]
    assert percents(line_rows(page)["train.py:61"]) == [90, 88, 86, 84, 82, 80, 78, 76]


def test_unresolved_pies_differ_and_are_explained():
    page = page_of(training_profile(1))
    rows = line_rows(page)
    assert pies(rows["train.py:52"])[0].get("class") == "pie unresolved"
    assert text_of(rows["train.py:52"][-1]) == "~43%"
    assert pies(rows["train.py:61"])[0].get("class") == "pie"
    assert "the average around a line" in text_of(page.find(".//ul"))
    all_resolved = page_of(make_profile([make_line(1, python_s=1.0, devices=busy(5.0))]))
    assert "average" not in text_of(all_resolved.find(".//ul"))


def test_unknown_gets_no_pie_and_is_never_zero():
    page = page_of(unknown_profile())
    assert pies(page) == []
    assert [cell.text for cell in page.findall(".//article//dd")] == ["unknown"] * 4
    assert "None" not in text_of(page.find("body"))
    half_known = make_line(1, python_s=1.0, devices=busy(None, 30.0))
    known = make_line(2, python_s=1.0, devices=busy(10.0, 20.0))
    row = line_rows(page_of(make_profile([half_known, known])))["train.py:1"]
    assert (text_of(row[-2]), percents(row)) == ("unknown", [30])


def test_the_cap_spares_lines_that_tell_about_a_device():
    hot = [make_line(number, python_s=1.0) for number in range(1, 401)]
    cheap = [
        make_line(501, file="<library>", devices=busy(90.0), is_user_code=False),
        make_line(502, devices=busy(40.0, resolved=False)),
        make_line(503, file="<library>", devices=busy(40.0, resolved=False), is_user_code=False),
        make_line(504, devices=busy(None)),
    ]
    page = page_of(make_profile(hot + cheap))
    top = [f"train.py:{number}" for number in range(1, 51)]
    assert list(line_rows(page)) == [*top, "<library>:501", "train.py:502"]
    assert "352 more lines left out." in text_of(page)


def test_only_library_lines_go_for_being_cheap():
    lines = [
        make_line(1, python_s=8.0),
        make_line(2, python_s=0.004),
        make_line(3, file="<library>", python_s=0.004, is_user_code=False),
    ]
    assert list(line_rows(page_of(make_profile(lines)))) == ["train.py:1", "train.py:2"]


def test_a_run_of_no_length():
    assert "No line was sampled" in text_of(page_of(make_profile(elapsed_s=0.0, cpu_s=0.0)))
    timeless = make_profile([make_line(1, devices=busy(90.0))], elapsed_s=0.0, cpu_s=0.0)
    assert percents(page_of(timeless)) == [90]


def test_processes_include_those_not_profiled():
    rows = page_of(training_profile()).findall(".//section[@id='processes']//tbody/tr")
    assert [text_of(row) for row in rows] == [
        "4100 unknown 3.90 s 3.00 GiB python train.py --epochs 3",
        "4107 4100 4.10 s 512 MiB python train.py --epochs 3",
        "4111 4100 unknown unknown python -I upload.py not profiled",
    ]


def test_hosts_and_ranks_get_columns_where_there_are_any():
    processes = [Process(pid=5, host="a", rank=0), Process(pid=6, host="b")]
    table = page_of(make_profile(processes=processes)).find(".//section[@id='processes']//table")
    assert text_of(table.find("thead")) == "Host PID Parent Role CPU Peak memory Command"
    assert [text_of(cell) for cell in table.find("tbody/tr")[:4]] == ["a", "5", "unknown", "rank 0"]


def test_markup_and_surrogates_stay_text():
    markup = '"></title><script>{{7*7}}&amp;'
    page = page_of(profile_with_text(markup + "\u202e\udcff"))
    assert len(page.findall(".//script")) == 2  # the page's data and its code
    shown = markup + r"\u202e\udcff"
    for field in (*TEXT_FIELDS, "host", "child"):
        assert field + shown in text_of(page.find("body"))
    assert page.find(".//a[@class='location']").get("title") == f"<file{shown}>"


def test_templates_inside_the_package_come_before_those_beside_it(tmp_path):
    shutil.copytree(ROOT / "scaleprof", tmp_path / "scaleprof")
    shutil.copytree(ROOT / "templates", tmp_path / "scaleprof" / "templates")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "report.html").write_text("another package's page")
    code = (
        "from scaleprof._model import Profile\n"
        "from scaleprof._page import render\n"
        "print(render.__file__, render.render_html(Profile(command=[], elapsed_s=1.0, lines=[])))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, encoding="utf-8"
    )
    assert output.startswith(f"{tmp_path}/scaleprof/_page/render.py <!DOCTYPE html>")


def test_a_finding_comes_first_and_links_to_its_line_and_its_cause():
    page = page_of(idling_profile())
    findings = page.find(".//main/section")
    assert text_of(findings.find(".//li/p")).startswith("nvidia:0 is idle 38%")
    rows = line_rows(page)
    assert [link.get("href") for link in findings.iter("a")] == [
        "#" + rows[place].get("id") for place in ("train.py:11", "train.py:14")
    ]


def test_a_finding_on_a_line_with_no_row_shows_its_source_and_no_dead_link():
    finding = Finding(kind="any", file=TRAIN, line=2, text="Slow.")
    page = page_of(make_profile(findings=[finding], sources={TRAIN: "first()\n  second()"}))
    assert text_of(page.find(".//li")) == "Slow. at train.py:2 second()"
    assert page.find(".//a[@href]") is None


def test_waste_error_bars_and_groups():
    page = page_of(idling_profile())
    wastes = [text_of(row) for row in page.findall(".//section[@id='waste']//tbody/tr")]
    assert wastes[:2] == [
        "train.py:11 log() 2.00 s 20.0% 0%",
        "2 unresolved lines train.py:12 left() train.py:13 right() ~1.50 s 15.0% ~20%",
    ]
    rows = line_rows(page)
    assert text_of(rows["train.py:10"][-1]).endswith("95% ±4")
    assert text_of(rows["train.py:12"][-1]).endswith("~20% (a)")


def test_a_job_of_ranks():
    page = page_of(ranks_profile(2))

    def rows(name):
        return [text_of(row) for row in page.findall(f".//section[@id='{name}']//tbody/tr")]

    assert sorted(rows("ranks")) == [
        "train.py:1 38% 38%",
        "train.py:2 0% 31%",
        "train.py:3 38% 8%",
    ]
    assert rows("roles")[2].endswith("train.py:20 running 10% parked 90%")
    assert rows("imports") == ["train.py:9 6.00 s 0 s"]
    assert "train.py:9" not in line_rows(page)
    assert text_of(line_rows(page)["train.py:3"][2]) == "6.00 s collective 38.5% of rank 0"
    assert rows("processes")[1].startswith("101 and 19 more 100 rank 0's DataLoader workers")


def test_names_of_roles_threads_and_kinds_stay_text():
    page = page_of(job_with_text("<script>"))
    assert len(page.findall(".//script")) == 2  # the page's data and its code
    for field in ("role", "thread", "kind", "focus"):
        assert field + "<script>" in text_of(page.find("body"))


def section_rows(page, name):
    return [text_of(row) for row in page.findall(f".//section[@id='{name}']//tbody/tr")]


def test_without_findings_the_costliest_line_comes_first():
    assert text_of(page_of(training_profile()).find(".//main/section")) == (
        "Where to look first The costliest line runs for 4.00 s (50.0% of job CPU). "
        "The largest part of its time is spent running Python. "
        "at data.py:31 pixels = [normalize(pixel) for pixel in image]"
    )


def test_many_devices_get_a_small_pie_each_and_lines_their_two_extremes():
    profile = loop_profile(device_count=128)
    page = page_of(profile)
    tiles = page.find(".//div[@class='hosts']")
    assert percents(tiles) == [round(each.utilization_pct, 2) for each in profile.devices]
    assert len(page.findall(".//details//article")) == 128
    row = line_rows(page)["train.py:12"]
    assert percents(row) == [0.76, 97.25]
    assert [text_of(cell) for cell in row[-2:]] == ["1% nvidia:127", "97% nvidia:0"]


def test_memory_and_tasks_are_ranked_only_where_they_were_measured():
    assert not section_rows(page_of(training_profile()), "memory")
    assert not section_rows(page_of(training_profile()), "tasks")
    on_device = {"nvidia:0": LineDevice(memory_growth_bytes=3 * GIB)}
    lines = [
        make_line(1, memory_growth_bytes=-2 * GIB),
        make_line(2, memory_growth_bytes=GIB, memory_at_peak_bytes=GIB // 2, devices=on_device),
        make_line(3, memory_growth_bytes=4096, await_s=30.0),
        make_line(4, wait_s=2.0, loop_blocked_s=2.0),
        make_line(5, file="/venv/kernel.py", is_user_code=False, await_s=99.0),
    ]
    page = page_of(make_profile(lines))
    assert section_rows(page, "memory") == [
        "train.py:2 512 MiB +1.00 GiB +3.00 GiB",
        "train.py:1 unknown -2.00 GiB -",
    ]
    assert section_rows(page, "tasks") == ["train.py:4 2.00 s -", "train.py:3 - 30.0 s"]


def test_a_trace_shows_kernels_steps_and_how_much_of_the_occupancy_is_known():
    occupancy = {"known_occupancy_pct": 60.0, "unknown_occupancy_share_pct": 50.0}
    times = {"count": 1200, "total_s": 0.25, "longest_s": 4.2e-5}
    profile = make_profile(
        [make_line(5, python_s=1.0, stands_for_function=True)],
        from_trace=True,
        devices=[make_device(kernel_count=1200, kernel_s=0.25, occupancy_pct=30.0, **occupancy)],
        kernels=[
            Kernel(
                device="nvidia:0", name="gemm<T>", launched_by=Place(file=TRAIN, line=5), **times
            )
        ],
        steps=[Step(process=0, number=7, start_s=1.0, duration_s=0.5, utilization_pct=40.0)],
    )
    page = page_of(profile)
    assert text_of(page.find(".//article")).endswith(
        "kernels 1,200 in 250 ms occupancy 60% The trace has the occupancy for 50% of the "
        "kernel time."
    )
    assert section_rows(page, "kernels") == ["gemm<T> train.py:5 250 ms 100.0% 1,200 42 us"]
    assert section_rows(page, "steps") == ["7 none 1.00 s 500 ms unknown unknown 40%"]
    assert "only a function's first line" in text_of(page.find(".//section[@id='lines']"))
    assert "whole function" in text_of(line_rows(page)["train.py:5"])


def test_the_size_of_the_page_does_not_follow_the_size_of_the_sources():
    text = "value = transform(batch['inputs'], scale=0.5)\n" * 1000
    sources = {f"/job/module_{index}.py": text for index in range(200)}
    lines = [Line(file=file, line=500, python_s=1.0) for file in sources]
    assert len(render_html(make_profile(lines, sources=sources))) < len(text) * 200 / 10


def test_a_later_page_lexes_only_the_text_that_has_changed(monkeypatch):
    def page_of(source):
        line = make_line(1, python_s=1.0)
        return render_html(make_profile(lines=[line], sources={line.file: source}))

    first, lexed = page_of("limit = 1\n"), []
    monkeypatch.setattr(listings, "highlighted", lambda rows: lexed.append(rows) or [[*rows]])
    assert (page_of("limit = 1\n"), lexed) == (first, [])
    assert "limit = 2" in page_of("limit = 2\n")
    assert lexed == [("limit = 2",)]
