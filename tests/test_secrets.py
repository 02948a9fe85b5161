"""No command lets a credential into an output. All values are made up."""

import gzip
import json
import sys

import pytest
from helpers import SPIN, script
from profiles import TRAIN, make_line, make_profile
from trace_builder import TraceBuilder

from scaleprof._masking.profiles import Masker
from scaleprof._model import Finding, Frame, Process, ThreadGroup
from scaleprof._profile_json import to_json

MARK = "madeup" + "value"
ENDINGS = ("json", "html", "txt", "md", "csv", "folded", "pb.gz", "speedscope.json", "trace.json")
EVERY_FORMAT = [f"--output=out.{ending}" for ending in ENDINGS]


def assert_clean(run, count):
    texts = {"stdout": run.stdout, "stderr": run.stderr}
    for path in run.folder.glob("out.*"):
        data = path.read_bytes()
        texts[path.name] = repr(gzip.decompress(data) if path.suffix == ".gz" else data)
    assert len(texts) == count + 2, run.stderr
    assert [name for name, text in texts.items() if MARK[:8] in text] == []


def test_a_run_masks_every_process_and_the_program_gets_its_arguments(scaleprof, write_script):
    source = f"""
        import subprocess, sys
        API_KEY = "{MARK}"
        open("given", "w").write(repr([API_KEY, *sys.argv[1:]]))
        spin(0.05); subprocess.run("PGPASSWORD={MARK} sleep 0.6; true", shell=True)
        # The warning about this one quotes its command up to the middle of the password.
        words = ["python", "-Ic", "sum(range(9_000_000))", "x://" + "u" * 13 + ":{MARK}@db"]
        subprocess.run(words, executable=sys.executable)
    """.replace(f'":{MARK}@db"', '":" + API_KEY + "@db"')
    write_script(script(SPIN, source))
    arguments = [f"--hf-token={MARK}", "--db", f"x://me:{MARK}@db", "--max-tokens", "512"]
    run = scaleprof(*EVERY_FORMAT, "--json", "script.py", *arguments)
    assert_clean(run, len(ENDINGS))
    assert (run.folder / "given").read_text() == repr([MARK, *arguments])
    profile = json.loads(run.stdout)
    assert profile["command"][2:] == [word.replace(MARK, "***") for word in arguments]
    assert "PGPASSWORD=*** sleep 0.6; true" in [p["command"][-1] for p in profile["processes"]]
    path = run.folder / "script.py"
    assert profile["sources"][str(path)] == path.read_text().replace(MARK, "***")


def test_a_block_and_its_checkpoints_are_masked(run_in_folder, write_script):
    source = f"""
        import os, shutil, scaleprof
        from scaleprof._record.checkpoints import Checkpoints
        Checkpoints.__init__.__defaults__ = 0.05, 0.05
        password = "{MARK}"
        with scaleprof.profile(output="out.json") as run:
            while not os.path.exists("out.json") or "spinning" not in open("out.json").read():
                spin(0.01)
            shutil.copy("out.json", "out.checkpoint")
        print(run.profile.command, run.profile.sources)
    """
    write_script(script(SPIN, source))
    run = run_in_folder(sys.executable, "script.py", "--token", MARK)
    assert_clean(run, 2)
    assert 'password = "***"' in run.stdout


def test_monitor_masks_its_command(scaleprof):
    run = scaleprof("monitor", "-o", "out.html", "--json", "--", "true", "--password", MARK)
    assert_clean(run, 1)
    assert json.loads(run.stdout)["command"] == ["true", "--password", "***"]


def test_a_message_is_masked(scaleprof):
    run = scaleprof(f"--api-key={MARK}", "script.py")
    assert "unrecognized arguments: --api-key=***" in run.stderr


def unmasked_profile(value=MARK):
    command = ["python", "-I", "--token", value, f"x://me:{value}@db"]
    text = f'connect(\n    password=(\n        "{value}"))\n'
    return make_profile(
        command=command,
        processes=[Process(pid=7, command=command, role=f"me:{value}@db")],
        threads=[ThreadGroup(process=0, name=f"fetch x://me:{value}@db")],
        frames=[Frame(file=f"<get x://me:{value}@db>", line=0, function=f"get x://me:{value}@db")],
        warnings=[f"Process 7 ({' '.join(command)[:-4]}) was not profiled."],
        findings=[Finding(kind="x", text=f"curl -u me:{value} is slow.")],
        lines=[
            make_line(3, python_s=2.0, samples=500, source=text.split("\n")[2]),
            make_line(
                9, file="/lib/a.py", python_s=1.0, samples=250, source=f'f(secret="{value}",'
            ),
        ],
        sources={TRAIN: text},
    )


@pytest.mark.parametrize("command", [["view"], ["merge"], ["view", "--no-source"]], ids=" ".join)
def test_what_is_made_from_an_older_profile_is_masked(scaleprof, tmp_path, command):
    (tmp_path / "old.json").write_text(to_json(unmasked_profile()))
    assert_clean(scaleprof(*command, "old.json", "--all", *EVERY_FORMAT), len(ENDINGS))


def test_only_the_credentials_of_a_profile_change_and_only_once():
    once = to_json(Masker().masked(unmasked_profile()))
    assert once.replace("***@db)", "**)") == to_json(unmasked_profile("***"))
    assert to_json(Masker().masked(Masker().masked(unmasked_profile()))) == once


def test_diff_matches_an_older_profile_with_a_masked_one(scaleprof, tmp_path):
    (tmp_path / "old.json").write_text(to_json(unmasked_profile()))
    (tmp_path / "new.json").write_text(to_json(Masker().masked(unmasked_profile())))
    outputs = ["-o", "out.html", "-o", "out.md"]
    run = scaleprof("diff", "old.json", "new.json", "--all", "--json", *outputs)
    assert_clean(run, 2)
    assert [line["match"] for line in json.loads(run.stdout)["lines"]] == ["same", "same"]


def test_the_annotations_of_a_trace_are_masked_and_stay_apart(scaleprof, tmp_path):
    trace = TraceBuilder()
    for number in (1, 2):
        trace.annotation(f"get https://me:{MARK}{number}@host/a", number * 1000, 900)
        trace.kernel("gemm", number * 1000 + 100, 200, launch=number * 1000 + 10)
    (tmp_path / "in.json").write_text(json.dumps({"traceEvents": trace.events}))
    run = scaleprof("import", "in.json", "--json", *EVERY_FORMAT)
    assert_clean(run, len(ENDINGS))
    assert {line["file"] for line in json.loads(run.stdout)["lines"]} >= {
        "<get https:||me:***@host|a>",
        "<get https:||me:***@host|a #2>",
    }
