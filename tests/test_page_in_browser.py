"""The page in real Chromium. `open_html` also fails a test on a console error or a request."""

import base64
import html
import json
import re

import pytest
from browser import PHONE, browser_fixture, open_html_fixture  # noqa: F401
from profiles import (
    GIB,
    TEXT_FIELDS,
    TRAIN,
    JobBuilder,
    busy,
    idling_profile,
    loop_profile,
    make_device,
    make_line,
    make_profile,
    profile_with_text,
    training_profile,
    unknown_profile,
)

from scaleprof._landmarks import BRIEF_CALLS, RARE_CALLS, RECURSIVE_CALLS
from scaleprof._model import Finding, Kernel
from scaleprof._page.environment import file_text
from scaleprof._page.render import render_html
from scaleprof._profile_json import to_json
from scaleprof._reports import figures

# From a screenshot: the share of a ring inside each pie that has the colour of its slice.
PAINTED_PCTS = """async ([png, boxes, scale]) => {
  const bytes = Uint8Array.from(atob(png), (char) => char.charCodeAt(0));
  const image = await createImageBitmap(new Blob([bytes]));
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const { data } = context.getImageData(0, 0, image.width, image.height);
  return boxes.map(({ x, y, width }) => {
    const isSlice = Array.from({ length: 720 }, (_, step) => {
      const angle = ((step + 0.5) * Math.PI) / 360;
      const column = Math.floor(scale * (x + width * (0.5 + 0.33 * Math.sin(angle))));
      const row = Math.floor(scale * (y + width * (0.5 - 0.33 * Math.cos(angle))));
      const at = 4 * (row * image.width + column);
      return data[at + 1] - data[at] > 30;
    });
    const count = isSlice.filter(Boolean).length;
    const startsAtTheTop = isSlice.slice(16, Math.max(16, count - 16)).every(Boolean);
    return startsAtTheTop ? count / 7.2 : null;
  });
}"""


@pytest.fixture
def open_page(open_html):
    return lambda profile, **options: open_html(render_html(profile), **options)


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def places(page):
    return texts(page, "#lines .location")


def boxes(page, selector=""):
    """The flame graph's boxes, each with its width in percent."""
    found = page.locator(f"#flame-graph button{selector}").evaluate_all(
        "all => all.map(box => [box.ariaLabel, parseFloat(box.style.width)])"
    )
    return {label.rpartition(": ")[0]: width for label, width in found}


def box(page, name):
    return page.locator(f"#flame-graph button[aria-label^='{name}: ']")


def point_at(page, share, lane=0, down=0.5):
    canvas = page.locator("#timeline canvas").nth(lane)
    size = canvas.bounding_box()
    canvas.hover(position={"x": size["width"] * share, "y": size["height"] * down})


def test_pies_are_painted_at_the_angles_of_the_json(open_page):
    pcts = [100.0, 97.25, 75.0, 50.0, 33.3, 12.5, 4.0, 0.0]
    lines = [
        make_line(number, "step()", python_s=9.0 - number, devices=busy(pct, resolved=number != 3))
        for number, pct in enumerate(pcts, 1)
    ]
    profile = make_profile(lines, devices=[make_device(utilization_pct=62.0)])
    saved = json.loads(to_json(profile))
    of_lines = [line["devices"]["nvidia:0"]["utilization_pct"] for line in saved["lines"]]
    expected = [saved["devices"][0]["utilization_pct"], *of_lines, *of_lines]  # table and source
    page = open_page(profile, viewport={"width": 800, "height": 1900}, device_scale_factor=2)
    pies = page.locator(".pie")
    assert pies.evaluate_all("all => all.map(pie => Number(pie.dataset.pct))") == expected
    places = pies.evaluate_all("all => all.map(pie => pie.getBoundingClientRect().toJSON())")
    png = base64.b64encode(page.screenshot()).decode()
    assert page.evaluate(PAINTED_PCTS, [png, places, 2]) == pytest.approx(expected, abs=2)
    rims = pies.evaluate_all("all => all.map(pie => getComputedStyle(pie).borderStyle)")
    assert [place for place, rim in enumerate(rims) if rim == "dashed"] == [3, 11]


@pytest.mark.parametrize(
    "profile", [training_profile(8), idling_profile(), loop_profile(2, 2), loop_profile(1, 9)]
)
def test_the_script_draws_the_lines_as_the_html_has_them(open_page, profile):
    without_script = open_page(profile, java_script_enabled=False)
    assert (
        without_script.locator("#flame, #source, #functions").locator("visible=true").count() == 0
    )
    assert texts(open_page(profile), "#lines td") == texts(without_script, "#lines td") != []


def test_the_script_writes_figures_as_python_does(open_html):
    page = open_html(f"<script>{file_text('figures.js')}</script>")
    values = [None, 0, 0.0004, 0.0625, 0.5, 0.9996, 1.5, 2.5, 9.996, 62.5, 99.96, 1023.6, 1234.5]
    values += [999_999, 5e9, 1e-7]
    for name in ("seconds", "fine_seconds", "percent", "energy", "power", "size", "size_change"):
        given = [value and int(value) for value in values] if "size" in name else values
        twin = re.sub("_(.)", lambda match: match[1].upper(), name)
        written = page.evaluate(f"values => values.map(value => {twin}(value))", given)
        assert written == [getattr(figures, name)(value) for value in given]


def test_lines_sort_by_any_column_with_the_unresolved_and_unknown_last(open_page):
    page = open_page(training_profile(1))
    page.get_by_role("button", name="Wait").first.click()
    assert places(page)[:2] == ["train.py:55", "train.py:70"]
    page.locator("#lines").get_by_role("button", name="nvidia:0").click()
    assert texts(page, "#lines td.device") == ["100%", "90%", "12%", "0%", "~43%", "unknown"]
    page.keyboard.press("Enter")
    assert texts(page, "#lines td.device") == ["0%", "12%", "90%", "100%", "~43%", "unknown"]
    assert page.locator("#lines [aria-sort]").get_attribute("aria-sort") == "ascending"
    page.locator("#processes").get_by_role("button", name="CPU").click()
    assert texts(page, "#processes td[data-label=CPU]") == ["4.10 s", "3.90 s", "unknown"]


def test_every_line_can_be_found_and_a_cheap_one_with_a_pie_is_always_shown(open_page):
    lines = [make_line(n, f"step_{n}()", python_s=1000.0 - n) for n in range(1, 401)]
    page = open_page(make_profile([*lines, make_line(999, devices=busy(90.0))]))
    assert places(page) == [f"train.py:{number}" for number in (*range(1, 13), 999)]
    page.locator("#lines").get_by_role("button", name="Show more").click()
    assert len(places(page)) == 113
    page.fill("#lines-search", "STEP_377(")
    assert places(page) == ["train.py:377"]
    page.fill("#lines-search", "nothing like it")
    assert texts(page, "#lines .more") == ["No line matches."]


def test_the_filter_narrows_lines_functions_flame_graph_and_timeline(open_page):
    page = open_page(loop_profile(2))
    assert texts(page, "#functions tbody tr")[1].startswith("decode train.py 10.0 s 50.0%")
    page.select_option("#filter-process", label="rank 1 and its workers")
    assert texts(page, "#functions tbody tr")[1].startswith("decode train.py 5.00 s 50.0%")
    assert texts(page, "#lines tr:has-text('all_reduce') b") == ["0.100 s"]
    assert [text for text in texts(page, "#timeline .label small") if "pid" in text] == [
        "rank 1 (pid 102)",
        "rank 1's DataLoader worker (pid 103)",
    ]
    page.select_option("#filter-thread", label="logger")
    assert places(page) == ["venv/logging.py:1"]
    assert list(boxes(page)) == ["all", "rank: logger", "flush venv/logging.py:1"]
    page.select_option("#filter-process", label="every DataLoader worker")  # none has a logger
    assert places(page) == ["train.py:7"]


def test_with_many_devices_any_of_them_can_have_a_column(open_page):
    page = open_page(loop_profile(1, 20))
    page.select_option("#filter-devices", label="nvidia:16 to nvidia:19")
    assert texts(page, "#lines th.device") == [f"nvidia:{index}" for index in range(16, 20)]
    assert texts(page, "#lines tr:has-text('replay') .device") == ["18%", "14%", "9%", "4%"]


def test_the_source_is_coloured_and_folded_and_has_no_empty_column(open_page):
    page = open_page(loop_profile())
    assert texts(page, "#source .fold") == ["Show 4 lines", "Show 16 lines"]
    assert texts(page, "#source-7 .k") == ["return", "for", "in"]
    assert texts(page, "#source-12 .kind") == ["", "2.50 s", "0.500 s", ""]
    assert texts(page, "#source-37 .number") == ["8.50 s"]  # with its calls
    page.get_by_role("button", name="Show 4 lines").click()
    assert texts(page, "#source-2 .s") == ["with a docstring of two lines.'''"]
    page.select_option("#filter-process", label="rank 0's DataLoader worker (pid 101)")
    assert texts(page, "#source thead th") == ["train.py", "Python", "nvidia:0"]


def test_recursion_counts_once_in_the_time_with_calls(open_page):
    job = JobBuilder("f()\ng()\n")
    job.spend(job.process("main"), *[1] * 1023, 2, python_s=2.0)
    page = open_page(job.finished())
    assert texts(page, "#source-1 .number") == ["2.00 s"]
    assert page.locator("#flame-graph button").count() == 1025


def test_the_flame_graph_folds_zooms_and_searches(open_page):
    page = open_page(loop_profile())
    total_s, hidden = 14.751, "forward venv/container.py:1"
    assert boxes(page)["decode train.py:7"] == pytest.approx(100 * 5 / total_s, abs=0.01)
    assert {"import", "_call_impl venv/module.py:1", "linear venv/linear.py:1"} <= {*boxes(page)}
    assert hidden not in boxes(page)

    page.fill("#flame-search", "container")
    assert list(boxes(page, ".match")) == ["_call_impl venv/module.py:1"]  # which hides it
    assert page.inner_text("#flame-matches") == "Matches: 3.00 s, 20.3% of the graph"
    page.uncheck("#flame-fold")
    assert list(boxes(page, ".match")) == [hidden]

    box(page, "<module> train.py:37").click()
    assert boxes(page)["train train.py:11"] == pytest.approx(100 * 4 / 8.501, abs=0.01)
    assert "decode train.py:7" not in boxes(page)
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert boxes(page)["train train.py:12"] == 100
    page.keyboard.press("Escape")
    assert "decode train.py:7" in boxes(page)


def test_awaiting_is_never_added_to_the_time_of_threads(open_page):
    job = JobBuilder()
    thread = job.process("main")
    job.spend(thread, 1, python_s=1.0)
    job.spend(thread, 2, await_s=500.0)
    page = open_page(job.finished())
    assert boxes(page) == {"all": 100, "train train.py:1": 100}
    page.select_option("#flame-measure", label="Awaited by tasks")
    assert boxes(page) == {"all": 100, "train train.py:2": 100}
    assert texts(page, "#lines td[data-label=Awaited]") == ["", "500 s"]


def test_an_unknown_peak_stays_unknown_in_the_sum_of_its_function(open_page):
    lines = [
        make_line(1, native_s=2.0, memory_growth_bytes=GIB, memory_untracked_bytes=GIB),
        make_line(2, python_s=1.0, memory_at_peak_bytes=2 << 20),
    ]
    page = open_page(make_profile(lines))
    assert texts(page, "#lines [data-label='Memory at peak']") == ["unknown", "2.00 MiB"]
    assert texts(page, "#functions [data-label='Memory at peak']") == ["unknown"]
    assert texts(page, "#memory [data-label='At peak']") == ["2.00 MiB", "unknown"]


def test_pointing_at_the_timeline_tells_the_readings_and_what_ran(open_page):
    page = open_page(loop_profile())
    point_at(page, 0.25)
    assert texts(page, "#timeline .value") == ["0%", "1.00 GiB", "80.0 W", "0%", "100%", "1.00 GiB"]
    assert texts(page, "#timeline-moment li") == [
        "train.py:7 running, rank 0's DataLoader worker "
        "return [normalize(pixel) for pixel in image] # slow",
        "train.py:11 waiting, rank 0 for batch in loader: in next venv/loader.py:1",
    ]
    page.locator("#timeline-lanes").press("End")
    assert texts(page, "#timeline .value")[:3] == ["100%", "61.0 GiB", "480 W"]
    assert texts(page, "#timeline-moment .location") == ["train.py:12"]
    is_painted = """canvas => [0.25, 0.75].map(x => canvas.getContext("2d")
        .getImageData(x * canvas.width, canvas.height / 2, 1, 1).data[3] > 0)"""
    assert page.locator("#timeline canvas").first.evaluate(is_painted) == [False, True]


def test_a_missing_reading_is_unknown_and_many_devices_get_a_row_each(open_page):
    profile = loop_profile(1, 10)
    profile.devices[9].timeline["utilization_pct"][7] = None
    page = open_page(profile)
    point_at(page, 0.65, down=0.95)
    assert texts(page, "#timeline-moment p") == ["nvidia:9: 10%"]
    point_at(page, 0.75, down=0.95)
    assert texts(page, "#timeline-moment p") == ["nvidia:9: unknown"]


def test_a_finding_leads_to_its_line_in_a_sandboxed_frame(open_html):
    inner = html.escape(render_html(loop_profile()))
    page = open_html(f'<iframe sandbox="allow-scripts" width=1200 height=500 srcdoc="{inner}">')
    frame = page.frames[1]
    frame.locator("#findings").get_by_role("link", name="train.py:7").click()
    row = frame.locator(".marked")
    assert row.get_attribute("id") == "source-7"
    assert 0 < row.evaluate("row => row.getBoundingClientRect().top") < 500
    frame.get_by_role("link", name="Flame graph").click()
    assert (frame.url, frame.evaluate("document.activeElement.id")) == ("about:srcdoc", "flame")


def test_without_source_a_finding_leads_to_its_row_even_past_the_filter(open_page):
    profile = loop_profile()
    profile.sources = {}
    for line in profile.lines:
        line.source = None
    page = open_page(profile)
    assert page.locator("#source").count() == 0
    page.select_option("#filter-thread", label="logger")
    page.locator("#findings").get_by_role("link", name="train.py:7").click()
    assert texts(page, "#lines .marked .location") == ["train.py:7"]


def test_a_trace_names_its_operators_and_writes_brief_times(open_page):
    operator = make_line(0, file="<aten::conv2d>", function="aten::conv2d", native_s=0.000421)
    page = open_page(make_profile([operator], from_trace=True, elapsed_s=0.000421, cpu_s=None))
    for table in ("#lines", "#functions"):
        assert texts(page, f"{table} td") == ["aten::conv2d", "421 us 100.0%", "native 100%"]


HOSTILE = (
    "</script><script>alert(1)</script><img src=x onerror=alert(2)>\"'><!--<script>"
    "{{7*7}}${alert(3)}&amp;[bold]=1+1"
)


def test_hostile_text_stays_text(open_page):
    text, shown = HOSTILE + "\x1b[31m\u2028\u202e\udcff", HOSTILE + r"\x1b[31m\u2028\u202e\udcff"
    body = open_page(profile_with_text(text)).inner_text("body").replace("'\"'\"'", "'")  # shlex
    for field in (*TEXT_FIELDS, "host", "child"):
        assert field + shown in body

    profile = loop_profile(2)
    profile.sources = {f"/job/{text}": f"# {text}\n" * 40}
    for each in (*profile.frames, *profile.lines):
        each.function = text
        each.file = f"/job/{text}" if each.file == TRAIN else each.file
    profile.threads[1].name = profile.processes[1].role = profile.processes[1].host = text
    profile.kernels = [Kernel(device=text, name=text, count=1, total_s=1.0, longest_s=1.0)]
    page = open_page(profile)
    parts = ("source-7", "source-path", "flame-graph", "functions", "timeline-lanes", "kernels")
    for part in (*parts, "timeline-moment", "filter-process", "filter-thread"):
        assert shown in page.locator(f"#{part}").text_content(), part
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_brief_calls_are_named_once_and_without_a_number(open_page):
    job = JobBuilder()
    job.spend(job.process("main"), "brief:calls", python_s=1.0)
    job.profile.frames[0].file = job.profile.frames[0].function = BRIEF_CALLS
    page = open_page(job.finished())
    assert places(page) == [BRIEF_CALLS]
    assert list(boxes(page)) == ["all", BRIEF_CALLS]


@pytest.mark.parametrize(
    ("fold", "is_lower_bound"), [(RARE_CALLS, True), (RECURSIVE_CALLS, False), (BRIEF_CALLS, False)]
)
def test_a_time_with_calls_that_folded_frames_may_hide_is_a_lower_bound(
    open_page, fold, is_lower_bound
):
    job = JobBuilder()
    main = job.process("main")
    job.spend(main, 37, "folded:calls", 12, python_s=2.0)
    job.spend(main, 37, 13, python_s=1.0)
    folded, other = job.profile.frames[1], job.profile.frames[-1]
    folded.file = folded.function = fold
    other.function = "other"
    profile = job.finished()
    for line in profile.lines:
        line.function = "other" if line.line == 13 else "train"
    page = open_page(profile)
    cells = page.locator('#functions-table [data-label="With calls"]').all_text_contents()
    assert [text.startswith("\u2265") for text in cells] == [False, is_lower_bound]
    assert fold in boxes(page)


def odd_sources():
    rows = ["x = '" + "y" * 3_000_000 + "'", "'''never closed", "\f\tz\0", "𝔘 = 1"]  # noqa: RUF001
    lines = [make_line(number, python_s=1.0) for number in (0, 1, 3, 4, 99)]
    finding = Finding(kind="any", text="Slow.", file="/elsewhere.py", line=3)
    return make_profile(lines, sources={TRAIN: "\n".join(rows)}, findings=[finding])


def shrunken_file():
    return make_profile([make_line(99, python_s=1.0)], sources={TRAIN: "pass"})


def monitored():
    timeline = {"time_s": [0.1], "utilization_pct": [None], "memory_bytes": [GIB]}
    return make_profile(sampled_lines=False, devices=[make_device(timeline=timeline)])


@pytest.mark.parametrize(
    "make", [make_profile, unknown_profile, odd_sources, shrunken_file, monitored]
)
def test_bare_and_odd_profiles_open_and_every_control_works(open_page, make):
    page = open_page(make())
    page.locator("a[href], th button").evaluate_all("all => all.forEach(each => each.click())")
    shown = page.inner_text("body")
    assert "Made by scaleprof" in shown
    assert not re.search(r"\b(NaN|undefined|null|None|Infinity)\b", shown)
    assert len(page.content()) < 200_000


@pytest.mark.parametrize(("ranks", "devices"), [(1, 0), (8, 8), (64, 128)])
def test_nothing_sticks_out_of_a_laptop_or_a_phone(open_page, ranks, devices):
    page = open_page(loop_profile(ranks, devices))
    sticks_out = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, #lines .scroller").evaluate_all(sticks_out) == 0
    page.set_viewport_size(PHONE)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.locator("html, #lines .scroller").evaluate_all(sticks_out) == 0


def test_the_page_follows_the_dark_setting(open_page):
    page = open_page(make_profile())
    colour = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(colour) == "rgb(255, 255, 255)"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) == "rgb(20, 23, 27)"
