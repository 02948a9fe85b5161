"""A share has one divisor, so every report gives the same figure for it."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
from browser import browser_fixture, open_html_fixture  # noqa: F401
from profiles import TRAIN, JobBuilder, loop_profile, make_line, make_profile, ranks_profile
from readers import Rendered
from trace_builder import TraceBuilder, imported, one_step

import scaleprof as api
from scaleprof._exports import render
from scaleprof._findings.blocked_loop import blocked_loops
from scaleprof._job import Job
from scaleprof._model import Finding
from scaleprof._page.render import render_html
from scaleprof._reports.narrowing import narrowed
from scaleprof._reports.terminal import print_report

SAVED = sorted((Path(__file__).parent / "saved_profiles").glob("*.json"))
SHARE = re.compile(r"<?\d+\.\d%")
PAGE_ROWS = """rows => rows.map(row => [".location", "[data-label=CPU], [data-label=Active]",
    "[data-label=Wait]"].map(part => row.querySelector(part)?.textContent ?? ""))"""


def terminal(profile, top=None, width=200):
    text = io.StringIO()
    print_report(profile, text, width=width, top=top)
    return text.getvalue()


def table(text, title):
    return next((block for block in text.split("\n\n") if block.startswith(title)), "")


def rows(text, title):
    return [" ".join(row.split()) for row in table(text, title).splitlines()[1:]]


def in_terminal(profile):
    text = terminal(profile, top=1000)
    return {
        (kind, re.match(r"<[^>]*>\S*|\S+", row)[0].removesuffix("*")): share[0]
        for kind in ("Hottest", "Longest waits")
        for row in table(text, kind).splitlines()[2:]
        if row[0] != " " and (share := SHARE.search(row))
    }


def in_markdown(profile):
    found = {}
    for block in render(profile, ".md", 1000).decode().split("#### "):
        for kind in filter(block.startswith, ("Hottest", "Longest waits")):
            for place, *cells in Rendered(block).rows[1:]:
                name = re.match(r"<[^>]*>\S*|\S+", place)[0].removesuffix("*")
                found[kind, name] = next(filter(None, map(SHARE.match, cells)))[0]
    return found


def in_page(page):
    """With whose time each is a share of."""
    return {
        (kind, re.match(r"<[^>]*>\S*|\S+", place)[0]): cell[share.start() :]
        for place, *cells in page.locator("#lines tbody tr").evaluate_all(PAGE_ROWS)
        for kind, cell in zip(("Hottest", "Longest waits"), cells, strict=True)
        if (share := SHARE.search(cell))
    }


def assert_all_agree(profile, open_html):
    expected = in_terminal(profile)
    assert in_markdown(profile) == expected != {}
    html = render_html(profile)
    static = in_page(open_html(re.sub(r"(?s)<script>.*</script>", "", html)))
    scripted = in_page(open_html(html))
    assert all(scripted[key] == static[key] for key in scripted.keys() & static.keys())
    for shown in (static, scripted):
        assert {key: text.split()[0] for key, text in shown.items()}.items() <= expected.items()
        assert shown


def server_profile():
    """10 s on the main thread, of which 2 s are imports."""
    job = JobBuilder()
    main = job.process("main")
    job.spend(main, 1, python_s=2.0, import_cpu_s=2.0)
    job.spend(main, 2, waits=("sleep", 7.0), loop_blocked_s=7.0)
    job.spend(main, 3, python_s=1.0)
    for number in (1, 2):
        job.spend(job.thread(main, f"reader-{'ab'[number - 1]}"), 4, waits=("io", 4.0 * number))
    return job.finished()


def test_a_wait_and_a_blocked_loop_are_shares_of_the_same_time():
    text = terminal(server_profile())
    assert rows(text, "Event loop") == [
        "line blocked of thread thread",
        "train.py:2 7.00 s 70.0% main",
    ]
    assert "train.py:2 7.00 s sleep 70.0% main" in rows(text, "Longest waits")
    cells = Rendered(render(server_profile(), ".md").decode()).rows
    assert ["train.py:2", "7.00 s", "70.0% of main"] in cells
    assert ["train.py:2", "7.00 s", "sleep", "70.0% of main"] in cells


def test_a_finding_quotes_the_share_that_the_tables_give():
    [finding] = blocked_loops(Job(server_profile()))
    assert "(70% of its thread's time)" in finding.text


def test_the_tables_of_waits_ranks_and_processes_divide_by_the_same_time():
    text = terminal(ranks_profile(2))  # rank 0 waits for 5 of its 13 s
    assert "train.py:3 6.00 s collective 38.5% rank 0" in rows(text, "Longest waits")
    assert "train.py:3 38% 8%" in rows(text, "Ranks")
    assert "rank 0 1 5.00 s 38% 38% 23% 0%" in rows(text, "Processes")


def test_the_split_of_a_lines_cpu_time_leaves_out_its_imports(open_html):
    job = JobBuilder()
    main = job.process("main")
    job.spend(main, 1, "importlib:_load", python_s=3.0, import_cpu_s=3.0)
    job.spend(main, 1, "numpy.py:dot", native_s=1.0)
    profile = job.finished()
    assert rows(terminal(profile), "Hottest")[1] == "train.py:1 1.00 s 12.5% 0% 100% 0%"
    assert "| 0% / 100% / 0% |" in render(profile, ".md").decode()
    assert open_html(render_html(profile)).inner_text("#lines td.split").strip() == "native 100%"


def test_each_heading_names_its_divisor():
    profile = loop_profile(2)
    assert "of job CPU" in rows(terminal(profile), "Hottest")[0]
    part = narrowed(replace(profile, focus=["rank 1"]))
    assert "of chosen CPU" in rows(terminal(part), "Hottest")[0]
    assert "| Of chosen CPU |" in render(part, ".md").decode()
    assert "CPU <small>of chosen CPU</small>" in render_html(part)
    bare = make_profile([make_line(1, wait_s=2.0)])
    assert rows(terminal(bare), "Longest waits") == ["line wait of run", "train.py:1 2.00 s 20.0%"]


def test_a_block_is_listed_however_long_the_loop_idles():
    lines = [make_line(number, wait_s=0.8, loop_blocked_s=0.8) for number in (1, 2, 3)]
    lines.append(make_line(4, wait_s=0.1, loop_blocked_s=0.1))
    finding = Finding(kind="loop_blocked", file=TRAIN, line=4, text="It blocks.")
    profile = make_profile(lines, elapsed_s=3600.0, findings=[finding])
    lines[0].longest_block_s = 0.4
    shown = rows(terminal(profile), "Event loop")
    assert (len(shown), shown[1]) == (1 + 4, "train.py:1 0.800 s 0.400 s <0.1%")


@pytest.mark.parametrize(
    "profile", [server_profile(), ranks_profile(2), ranks_profile(16, slow=(1, 4, 9)), *SAVED]
)
def test_every_report_gives_the_same_shares(open_html, profile):
    assert_all_agree(api.load(profile) if isinstance(profile, Path) else profile, open_html)


def test_the_ranks_of_a_trace_do_not_add_up_to_more_than_the_whole(open_html, tmp_path):
    paths = []
    for rank in range(4):
        trace = TraceBuilder(pid=100 + rank, distributedInfo={"rank": rank})
        trace.python("train.py(1): main", 0, 1000)
        trace.python("train.py(5): step", 100, 600)
        paths.append(trace.save(tmp_path / f"rank{rank}.json"))
    profile = imported(*paths)
    assert in_terminal(profile)["Hottest", "train.py:5"] == "60.0%"
    assert_all_agree(profile, open_html)


def test_kernels_are_shares_of_the_same_time_in_the_terminal_and_the_page(open_html, tmp_path):
    profile = imported(one_step().save(tmp_path / "trace.json"))
    page = open_html(render_html(profile))
    shown = page.locator("#kernels [data-label=share]").all_inner_texts()
    assert shown == SHARE.findall(table(terminal(profile, top=100), "Kernels")) != []


@pytest.mark.parametrize(
    ("choice", "focus"),
    [
        ("rank 1 and its workers", "rank 1"),
        ("every DataLoader worker", "DataLoader workers"),
        ("every rank", "ranks"),
        ("rank 2 (pid 104)", "pid 104"),
    ],
)
def test_the_pages_filter_gives_the_shares_of_the_process_option(open_html, choice, focus):
    profile = loop_profile(3)
    expected = in_page(open_html(render_html(narrowed(replace(profile, focus=[focus])))))
    page = open_html(render_html(profile))
    page.select_option("#filter-process", label=choice)
    assert in_page(page) == expected != {}
    assert page.locator("#lines th").nth(1).inner_text().split() == ["CPU", "of", "chosen", "CPU"]


def test_the_flame_graph_of_cpu_time_divides_by_the_jobs(open_html):
    page = open_html(render_html(loop_profile()))
    page.select_option("#flame-measure", label="CPU time")
    page.fill("#flame-search", "decode")
    assert page.inner_text("#flame-matches") == "Matches: 5.00 s, 50.0% of job CPU"
    assert in_page(page)["Hottest", "train.py:7"] == "50.0%"


@pytest.mark.timing
def test_a_real_job_of_threads_processes_and_imports(
    profile_source, write_script, open_html, tmp_path
):
    write_script("import time\ntime.sleep(0.4)\n", "slow_library.py")
    source = """
        import asyncio, multiprocessing, threading, time
        import slow_library

        def work():
            sum(range(3_000_000))
            time.sleep(0.2)

        async def handle():
            time.sleep(0.6)  # blocks

        others = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
        others += [threading.Thread(target=work) for _ in range(2)]
        for other in others:
            other.start()
        asyncio.run(handle())
        for other in others:
            other.join()
    """
    run = profile_source(source, "--exclude", "*/slow_library.py")
    profile = api.load(tmp_path / "scaleprof.json")
    assert_all_agree(profile, open_html)
    line = run.line("# blocks")
    main = next(each for each in profile.threads if each.is_main and each.process == 0)
    text, name = terminal(profile), f"script.py:{line['line']}"
    for title, figure in (("Longest waits", "wait_s"), ("Event loop", "loop_blocked_s")):
        [row] = (row for row in rows(text, title) if row.startswith(name))
        shown = float(SHARE.search(row)[0].removesuffix("%"))
        assert shown == pytest.approx(100 * line[figure] / main.wall_s, abs=0.06)


def test_every_report_says_when_much_of_a_lines_time_is_other_threads(open_html):
    lines = [make_line(1, native_s=2.42, helper_s=1.54), make_line(2, native_s=2.0, helper_s=0.1)]
    profile = make_profile(lines)
    page = open_html(render_html(profile))
    texts = terminal(profile, width=80), render(profile, ".md").decode(), page.inner_text("#lines")
    for text in texts:
        assert re.findall(r"([\d.]+) s of it on other, native threads", text) == ["1.54"]
