"""The report for a pull request, as GitHub's parser renders it."""

import re

import pytest
from export_profiles import HOSTILE, full_profile_with_text, two_rank_profile
from hypothesis import given, settings, strategies
from profiles import (
    idling_profile,
    make_device,
    make_line,
    make_profile,
    training_profile,
    unknown_profile,
)
from readers import Rendered

from scaleprof._exports import render
from scaleprof._exports.markdown_text import code, prose, table
from scaleprof._model import LineDevice
from scaleprof._reports.text import printable

OWN_TAGS = {"h3", "h4", "p", "strong", "code", "ol", "ul", "li"}
TABLE_TAGS = {"table", "thead", "tbody", "tr", "th", "td"}
# What GitHub turns into a link, a notification, an emoji or a formula after parsing.
ACTIVE = re.compile(r"[@#$]|:\w+:|GH-\d|[\da-f]{7}")

PIECES = [*"`|\\ \n\t*_~<>[]()!#@$&:;.,-+=1a", "``", "www.a.bc", "http://a.bc", "GH-1", "1234567"]
texts = strategies.lists(strategies.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


def rendered(profile, top=None):
    return Rendered(render(profile, ".md", top).decode())


def test_the_findings_come_first_and_the_figures_follow():
    page = rendered(idling_profile())
    order = ["Findings", idling_profile().findings[0].text, "Devices", "Where", "Hottest lines"]
    assert sorted(order, key=page.text.index) == order
    assert ["nvidia:0", "NVIDIA H100 80GB HBM3", "62%", "61.0 / 80.0 GiB"] in (
        row[:4] for row in page.rows
    )
    assert ["train.py:10", "step()", "5.00 s", "62.5%", "100% / 0% / 0%", "95%"] in page.rows
    assert [
        "2 unresolved lines",
        "train.py:12, train.py:13",
        "~1.50 s",
        "15.0%",
        "~20%",
    ] in page.rows


def test_awaits_and_memory_get_a_table_where_they_were_measured():
    rows = rendered(two_rank_profile()).rows
    for figure in ("30.0 s", "5.00 GiB", "1.00 GiB"):
        assert ["train.py:7", figure] in rows
    assert "Await" not in rendered(training_profile()).text


def test_many_devices_share_a_column():
    page = rendered(training_profile(128))
    assert "~0% to ~43%" in (row[-1] for row in page.rows)
    assert "120 more devices left out." in page.text


def test_unknown_is_not_zero():
    assert ["nvidia:0", *["unknown"] * 5] in rendered(unknown_profile()).rows


def test_top_sets_the_number_of_lines():
    profile = make_profile([make_line(number, python_s=1.0) for number in range(1, 31)])
    assert len(rendered(profile, top=20).rows) == 1 + 20


def test_it_fits_in_a_comment_whatever_the_profile_holds():
    profile = full_profile_with_text("@a b " * 5000)
    profile.findings *= 100
    profile.warnings *= 100
    profile.devices *= 100
    assert len(render(profile, ".md").decode()) < 65_536


def test_it_fits_in_a_comment_with_many_devices_and_unresolved_lines():
    figure = LineDevice(utilization_pct=50.0, busy_s=1.0, idle_s=1.0, group=0)
    lines = [
        make_line(n, file=f"/{'a@ ' * 40}{index}.py", devices={f"nvidia:{index}": figure})
        for index in range(64)
        for n in range(40)
    ]
    devices = [make_device(index, follows_job=True) for index in range(64)]
    text = render(make_profile(lines, devices=devices), ".md").decode()
    assert text.count("`40 unresolved lines`") == 4 + 16
    assert len(text) < 65_536 / 2


@pytest.mark.parametrize("text", [HOSTILE, *re.findall(r".{1,24}(?: |$)", HOSTILE, re.DOTALL)])
def test_no_text_of_the_program_s_becomes_markup(text):
    page = rendered(full_profile_with_text(text))
    assert page.tags <= OWN_TAGS | TABLE_TAGS
    assert not ACTIVE.search(page.outside_code)
    for field in ("finding", "warning", "focus"):
        assert " ".join(printable(field + text).split()) in page.text


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(texts.filter(str.strip))
def test_any_text_is_shown_exactly(text):
    cells = Rendered(table([("code", [code(text)]), ("prose", [prose(text)])], text_columns=2))
    item = Rendered(f"- {prose(text)}")
    words = " ".join(printable(text).split())
    assert cells.rows[1:] == [[printable(text), words]]
    assert item.text.strip() == words
    assert cells.tags <= TABLE_TAGS | {"code"}
    assert item.tags <= {"ul", "li", "code"}
    assert not ACTIVE.search(item.outside_code)
