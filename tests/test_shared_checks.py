"""The checks kept beside the checkout, in ../shared. They skip where it is absent."""

import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
MOST_MEAN_MISPLACED_PCT = 2.5

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


def check(script, *arguments):
    command = [sys.executable, SHARED / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def score():
    """Returns the misplaced percentage by workload, and the workloads that missed a limit."""
    output = check("accuracy/score.py").stdout
    misplaced = re.findall(r"^(\w+) +misplaced +([\d.]+)%", output, re.MULTILINE)
    short = re.search(r"short: (.*)", output)[1].split(", ")
    return {name: float(pct) for name, pct in misplaced}, [n for n in short if n != "none"]


@pytest.mark.timing
def test_line_attribution_is_accurate():
    misplaced, short = score()
    assert short == []
    assert sum(misplaced.values()) / len(misplaced) <= MOST_MEAN_MISPLACED_PCT


def test_programs_are_unchanged_with_and_without_the_memory_option(tmp_path):
    # The check takes no options for the tool, so this Python adds one.
    with_memory, python = tmp_path / "python", shlex.quote(sys.executable)
    with_memory.write_text(
        "#!/bin/sh\n"
        f'[ "$1 $2" = "-m scaleprof" ] && shift 2 && exec {python} -m scaleprof --memory "$@"\n'
        f'exec {python} "$@"\n'
    )
    with_memory.chmod(0o755)
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(check, "transparency/check.py", "--python", each)
            for each in (sys.executable, with_memory)
        ]
    assert [run.result().returncode for run in runs] == [0, 0]
