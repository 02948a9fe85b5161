"""Which line a finding about a growing process names, in made-up profiles."""

import textwrap

import pytest

from scaleprof._findings import find_all
from scaleprof._model import Frame, Line, Process, Profile, Stack, StackCost, ThreadGroup

MIB = 1 << 20


def findings(costs, source="", life_s=100, system_s=0.0, **process):
    """The process grows by 400 MiB. `costs` has figures in MiB, by line number."""
    timeline = {
        "time_s": [life_s * (step + 1) / 100 for step in range(100)],
        "rss_bytes": [(100 + 4 * step) * MIB for step in range(100)],
    }
    figures = {
        number: {f"memory_{name}_bytes": mib * MIB for name, mib in of.items()}
        | {"system_s": system_s}
        for number, of in costs.items()
    }
    profile = Profile(
        command=[],
        elapsed_s=life_s,
        lines=[Line(file="/a.py", line=number, **of) for number, of in figures.items()],
        processes=[Process(pid=1, role="main", timeline=timeline, **process)],
        threads=[ThreadGroup(process=0, name="MainThread", is_main=True)],
        frames=[Frame(file="/a.py", line=number, function="f") for number in figures],
        stacks=[Stack(frame=index) for index in range(len(figures))],
        stack_costs=[StackCost(thread=0, stack=at, **of) for at, of in enumerate(figures.values())],
        sources={"/a.py": textwrap.dedent(source).lstrip("\n")},
    )
    return find_all(profile)


def lines_named(costs, *more, **options):
    return [finding.line for finding in findings(costs, *more, **options)]


def rising(mib, **more):
    return {"growth": mib, "rising": mib, **more}


def test_a_larger_load_does_not_take_the_blame_for_a_leak():
    assert lines_named({1: {"growth": 2000}, 2: rising(400)}) == [2]
    assert lines_named({1: {"growth": 2000}}) == [None]


def test_an_untracked_leak_is_named_beside_a_tracked_one():
    tracked = {"at_peak": 300, "piled": 300}
    assert lines_named({1: tracked, 2: rising(300, at_peak=4)}) == [1]
    two_leaks = {1: tracked, 2: rising(300, at_peak=4), 3: rising(100, untracked=100)}
    assert lines_named(two_leaks) == [1, 3]
    assert "cannot follow" in findings(two_leaks)[1].text


def test_an_untracked_load_is_no_second_leak():
    costs = {1: {"at_peak": 400, "piled": 400}, 2: {"growth": 900, "untracked": 900}}
    assert lines_named(costs) == [1]


def test_the_memory_option_names_the_line_that_the_default_names():
    assert lines_named({1: rising(400, at_peak=0)}) == [1]
    assert lines_named({1: rising(400, at_peak=0), 2: {"at_peak": 9, "piled": 9}}) == [2, 1]


def test_one_temporary_that_is_slow_to_fault_in_is_no_leak():
    assert lines_named({1: {"growth": 0, "rising": 400}}, system_s=90) == []
    assert lines_named({1: rising(400)}, system_s=90) == [1]


def test_a_tool_that_is_not_python_must_last_and_is_not_told_to_use_the_option():
    assert findings({}, life_s=10, profiled=False) == []
    (finding,) = findings({}, life_s=600, profiled=False)
    assert "--memory" not in finding.text


@pytest.mark.parametrize(
    "body",
    [
        "scratch = [str(n) for n in range(size)]; del scratch",
        "np.ones(size).sum()",
        "scratch = make(\n  size)\nprint(len(scratch))",
    ],
)
def test_a_line_of_temporaries_is_not_blamed_for_the_pages_that_another_keeps(body):
    loop = textwrap.indent(f"{body}\nkept.append([str(n) for n in range(9)])", "    ")
    (finding,) = findings({2: rising(400)}, f"while True:\n{loop}")
    assert (finding.file, finding.line) == (None, None)
    assert f"a.py:{3 + body.count(chr(10))}" in finding.text


def test_the_line_that_stores_may_be_in_another_function_that_ran():
    source = """
        def churn():
            scratch = bytes(size)
        def leak():
            kept[key] = bytes(size)
    """
    assert lines_named({2: rising(400), 4: {"growth": 0}}, source) == [None]
    assert lines_named({2: rising(400)}, source) == [2]


@pytest.mark.parametrize(
    "body",
    [
        "kept.append(bytes(size))",
        "cache[key] = bytes(size)",
        "self.text += word",
        "text = text + word",
        "return bytes(size)",
        "output = model(batch)\nloss = error(output)\nlosses.append(loss)",
    ],
)
def test_a_line_whose_result_may_be_kept_is_named(body):
    function = textwrap.indent(f"{body}\nlog.append(time())", "    ")
    assert lines_named({2: rising(400)}, f"def step():\n{function}") == [2]


def test_a_call_that_leaks_inside_a_library_is_named_if_nothing_else_stores():
    assert lines_named({2: rising(400)}, "while True:\n    result = library.call()") == [2]
