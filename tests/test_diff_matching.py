"""`diff` follows each line from the old profile to the new."""

import random

import pytest
from helpers import script
from profiles import make_line, make_profile

from scaleprof._diff.matching import pair_lines
from scaleprof._model import Process
from scaleprof._reports.no_source import without_source

JOB = script(
    """
    def load(path):
        rows = read(path)  #1
        return [clean(row) for row in rows]  #2

    def train(
        rows,
    ):
        for row in rows:
            step(row)  #3
    # a comment at the margin
            sync()  #4
            log(row)
            sync()  #5
    """
)


def profiled(files, root="/ci/a", costs=None):
    """A line that ends in `#N` is sampled, with N in its `samples` and the mark taken off."""
    lines, sources = [], {}
    for name, text in files.items():
        path, function, rows = f"{root}/{name}", "<module>", []
        for number, row in enumerate(text.split("\n"), 1):
            code, _, mark = row.partition("  #")
            rows.append(code)
            if code.startswith("def "):
                function = code[4:].partition("(")[0]
            if mark:
                cost = (costs or {}).get(int(mark), float(mark))
                fields = {"function": function, "samples": int(mark), "python_s": cost}
                lines.append(make_line(number, code, file=path, **fields))
        sources[path] = "\n".join(rows)
    return make_profile(lines, sources=sources)


def matches(old, new):
    """By mark, how each line is matched. Fails if one is matched with another mark's line."""
    found = {}
    for before, after, match in pair_lines(old, new):
        (mark,) = {line.samples for line in (before, after) if line and line.samples}
        assert mark not in found, f"line #{mark} was not followed"
        found[mark] = match
    return found


def every(match):
    return dict.fromkeys(range(1, 6), match)


@pytest.fixture(params=["both", "old", "new", "neither"])
def follow(request):
    """With the source in both profiles, in one or in neither."""

    def followed(old, new):
        old = old if request.param in ("both", "old") else without_source(old)
        return matches(old, new if request.param in ("both", "new") else without_source(new))

    return followed


def test_another_checkout(follow):
    assert follow(profiled({"t.py": JOB}), profiled({"t.py": JOB}, "/home/b")) == every("same")


def test_a_renamed_file(follow):
    assert follow(profiled({"v1.py": JOB}), profiled({"v2.py": JOB})) == every("same")


@pytest.mark.parametrize("added", [1, 2, 40])
def test_edits_above_even_where_a_line_got_slower(follow, added):
    new = profiled({"t.py": "import x\n" * added + JOB}, costs={3: 30.0})
    assert follow(profiled({"t.py": JOB}), new) == every("moved")


def test_an_edit_in_the_middle_of_a_function(follow):
    new = JOB.replace("        log(row)\n", "        log(row)\n" + "        pass\n" * 5)
    assert follow(profiled({"t.py": JOB}), profiled({"t.py": new})) == every("same") | {5: "moved"}


def test_a_function_that_went_to_another_file(follow):
    load, _, train = JOB.partition("\ndef train")
    new = profiled({"t.py": load, "loop.py": f"import y\n\ndef train{train}"})
    assert follow(profiled({"t.py": JOB}), new) == every("moved") | {1: "same", 2: "same"}


def test_functions_that_swapped_places(follow):
    load, _, train = JOB.partition("\ndef train")
    new = profiled({"t.py": f"def train{train}{load}"})
    assert follow(profiled({"t.py": JOB}), new) == every("moved")


def test_lines_that_swapped_costs_stay_apart(follow):
    new = profiled({"t.py": JOB}, costs={1: 2.0, 2: 1.0, 3: 5.0, 5: 3.0})
    assert follow(profiled({"t.py": JOB}), new) == every("same")


def test_namesakes_are_told_apart_by_their_folders(follow):
    files = {"a/util.py": "def f():\n    work()  #1", "b/util.py": "def f():\n    work()  #2"}
    assert follow(profiled(files), profiled(files, "/other")) == {1: "same", 2: "same"}


def test_identical_lines_of_which_each_run_sampled_one():
    old = profiled({"t.py": JOB.replace("  #5", "")})
    new = profiled({"t.py": "import x\n" * 2 + JOB.replace("  #4", "")})
    syncs = [pair for pair in pair_lines(old, new) if "sync" in pair.latest.source]
    assert sorted((p.old.line, p.old.cpu_s, p.new.line, p.new.cpu_s) for p in syncs) == [
        (12, 4.0, 14, 0.0),
        (14, 0.0, 16, 5.0),
    ]


def test_a_renamed_function():
    new = profiled({"t.py": JOB.replace("def train", "def fit")})
    assert matches(profiled({"t.py": JOB}), new) == every("same")


@pytest.mark.parametrize("text", ["step(row, twice=True)", "model.advance()"])
def test_an_edited_line(text):
    new = profiled({"t.py": JOB.replace("step(row)", text)})
    assert matches(profiled({"t.py": JOB}), new) == every("same") | {3: "edited"}


def test_an_edited_line_beside_a_new_one():
    new = JOB.replace("step(row)  #3", "check(all)  #6\n        step(row, 2)  #3")
    found = matches(profiled({"t.py": JOB}), profiled({"t.py": new}))
    assert (found[3], found[4], found[6]) == ("edited", "moved", "added")
    assert matches(profiled({"t.py": new}), profiled({"t.py": JOB}))[6] == "removed"


def test_a_line_taken_out_of_its_loop_or_into_a_helper():
    new = JOB.replace("        step(row)  #3\n", "") + "    step(row)  #3\n"
    new = new.replace(
        "    return [clean", "    return tidy(rows)\ndef tidy(rows):\n    return [clean"
    )
    assert matches(profiled({"t.py": JOB}), profiled({"t.py": new})) == every("moved") | {1: "same"}


def test_libraries_in_another_environment_and_version():
    def installed(folder, shift):
        places = [("site-packages/a/util.py", 1), ("site-packages/b/util.py", 2), ("queue.py", 3)]
        fields = {"is_user_code": False, "function": "get", "python_s": 1.0}
        return make_profile(
            make_line(50 + shift, "wait()", file=f"{folder}/{name}", samples=mark, **fields)
            for name, mark in places
        )

    old, new = installed("/a/lib/python3.11", 0), installed("/venv/lib64/python3.13", 7)
    assert matches(old, new) == dict.fromkeys((1, 2, 3), "moved")
    del old.lines[0], new.lines[1]
    assert matches(old, new) == {1: "", 2: "", 3: "moved"}


def test_copies_on_several_hosts_are_one_file():
    merged, other = profiled({"t.py": JOB}, "/host1"), profiled({"t.py": JOB}, "/host2")
    merged.lines += other.lines
    merged.processes = [Process(pid=1, host="one"), Process(pid=1, host="two")]
    merged.sources |= other.sources
    pairs = pair_lines(merged, profiled({"t.py": JOB}))
    assert sorted((pair.old.cpu_s, pair.new.cpu_s) for pair in pairs) == [
        (2.0 * n, 1.0 * n) for n in range(1, 6)
    ]


def test_a_long_file_with_many_edits():
    chance = random.Random(1)
    rows = [f"{'x += 1' if n % 3 == 0 else f'call_{n}()'}  #{n}" for n in range(1, 3001)]
    edited = [f"new_{n}()\n{row}" if chance.random() < 0.05 else row for n, row in enumerate(rows)]
    found = matches(profiled({"t.py": "\n".join(rows)}), profiled({"t.py": "\n".join(edited)}))
    assert (len(found), set(found.values())) == (3000, {"same", "moved"})


@pytest.mark.parametrize("seed", range(100))
def test_no_time_is_lost_or_counted_twice(seed):
    chance = random.Random(seed)
    choices = ["def f():", "def g():", "    x()  #1", "    long_enough(2)  #2", "y()  #3", "", "#"]

    def any_profile():
        names = chance.sample(["a.py", "b.py", "p/a.py"], chance.randrange(4))
        texts = {name: "\n".join(chance.choices(choices, k=12)) for name in names}
        profile = profiled(texts, chance.choice(["/a", "/b"]))
        profile.processes = [Process(pid=1, host=host) for host in chance.choices("ab", k=2)]
        profile.sources = {
            path: text for path, text in profile.sources.items() if chance.random() < 0.7
        }
        return profile

    old, new = any_profile(), any_profile()
    pairs = pair_lines(old, new)
    for side, profile in enumerate((old, new)):
        kept_s = sum(pair[side].cpu_s for pair in pairs if pair[side])
        assert kept_s == sum(line.cpu_s for line in profile.lines)
