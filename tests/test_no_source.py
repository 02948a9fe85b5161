"""`--no-source`: no output holds any of the program's text."""

import json
import sys

import pytest
from helpers import SPIN, script
from profiles import TRAIN, make_profile, training_profile

from scaleprof._model import Process
from scaleprof._profile_json import to_json
from scaleprof._reports.no_source import without_source

GONE = "<source left out>"


def test_the_figures_stay_and_the_original_is_untouched():
    profile = training_profile(1)
    profile.sources = {TRAIN: "secret"}
    bare = without_source(profile)
    assert (bare.sources, {line.source for line in bare.lines}) == ({}, {None})
    assert [(line.line, line.cpu_s, line.devices) for line in bare.lines] == [
        (line.line, line.cpu_s, line.devices) for line in profile.lines
    ]
    assert profile.sources
    assert all(line.source for line in profile.lines)


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (["/bin/python3.12", "-c", "secret", "a"], ["/bin/python3.12", "-c", GONE, "a"]),
        (["python", "-X", "dev", "-uc", "secret"], ["python", "-X", "dev", "-uc", GONE]),
        (["nice", "python", "-csecret"], ["nice", "python", f"-c{GONE}"]),
        (["sh", "-c", "python -u -c 'secret\nmore'"], ["sh", "-c", f"python -u -c {GONE}"]),
        (["sh", "-c", "python train.py -c a.toml"], None),
        (["python", "train.py", "-c", "a.toml"], None),
        (["python", "-m", "train", "-c", "a.toml"], None),
        (["python", "-Xutf8c", "train.py"], None),
        (["python", "-c"], None),
    ],
)
def test_the_code_of_python_c_goes_and_other_arguments_stay(command, kept):
    bare = without_source(
        make_profile(command=command, processes=[Process(pid=1, command=command)])
    )
    assert bare.command == bare.processes[0].command == (kept or command)


SECRET_PROGRAM = script(
    SPIN,
    """
    import subprocess, sys
    spin(0.1)  # xyzzy
    subprocess.run(["python", "-Ic", "xyzzy = sum(range(3_000_000))"], executable=sys.executable)
    """,
)


def test_no_output_of_a_run_holds_source(profile_source, tmp_path):
    run = profile_source(SECRET_PROGRAM, "--no-source", "--json", "-o", "a.json", "-o", "a.html")
    assert "script.py:6" in run.stderr
    for text in (run.stdout, run.stderr, *(each.read_text() for each in tmp_path.glob("a.*"))):
        assert ("xyzzy" in text, "spinning" in text) == (False, False)


def test_a_warning_no_longer_quotes_the_code():
    command = ["python", "-Ic", "secret(); " * 20]
    warning = f"Process 7 ({' '.join(command)[:60]}) was not profiled."
    profile = make_profile(processes=[Process(pid=7, command=command)], warnings=[warning])
    assert without_source(profile).warnings == [f"Process 7 (python -Ic {GONE}) was not profiled."]


def test_the_rescued_profile_holds_no_source(profile_source, tmp_path):
    (tmp_path / "out").mkdir()
    source = script(SPIN, "import os; spin(0.05); os.rmdir('out')")
    profile_source(source, "--no-source", "-o", "out/a.json", env={"TMPDIR": str(tmp_path)})
    (saved,) = tmp_path.glob("scaleprof-*/scaleprof.json")
    assert ("script.py" in saved.read_text(), "spinning" in saved.read_text()) == (True, False)


def test_a_checkpoint_holds_no_source(run_in_folder, write_script):
    source = """
        import os
        while not os.path.exists("a.json") or "script.py\\",\\"line" not in open("a.json").read():
            spin(0.01)
        print(open("a.json").read())
    """
    write_script(script(SPIN, source))
    soon = (
        "import scaleprof._record.checkpoints as c; c.Checkpoints.__init__.__defaults__ = 0.1, 0.1"
    )
    launcher = f"{soon}; from scaleprof.__main__ import main; main()"
    run = run_in_folder(sys.executable, "-c", launcher, "--no-source", "-o", "a.json", "script.py")
    assert json.loads(run.stdout)["complete"] is False
    assert ("spinning" in run.stdout, "os.path.exists" in run.stdout) == (False, False)


@pytest.mark.parametrize("command", ["view", "merge"])
def test_a_saved_profile_loses_its_source(scaleprof, tmp_path, command):
    profile = training_profile()
    profile.sources = {TRAIN: "graph.replay()"}
    (tmp_path / "in.json").write_text(to_json(profile))
    run = scaleprof(command, "in.json", "--no-source", "--all", "-o", "a.json", "-o", "a.html")
    assert "train.py:61" in run.stdout
    for text in (run.stdout, *(each.read_text() for each in tmp_path.glob("a.*"))):
        assert "graph.replay" not in text
