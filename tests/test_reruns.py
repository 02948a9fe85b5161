"""CI gives a second try to a timing test that missed its bound, and to nothing else."""

import shutil
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FAILS_ONCE = """
    import os, sys, pytest

    def is_first_try(name):
        is_first = not os.path.exists(name)
        open(name, "w").close()
        return is_first

    @pytest.mark.timing
    def test_slow_once():
        assert not is_first_try("slow")
"""
OTHERS = {
    "unmarked": "def test_other(): assert not is_first_try('other')",
    "exception": "@pytest.mark.timing\ndef test_other(): 1 / (not is_first_try('other'))",
    "twice": "@pytest.mark.timing\ndef test_other(): assert False",
    "crash": """@pytest.mark.timing
def test_other(run_in_folder):
    code = "import os; os.abort()" if is_first_try("other") else ""
    assert run_in_folder(sys.executable, "-c", code).returncode == 0""",
}


@pytest.fixture
def rerun(tmp_path, write_script, run_in_folder):
    def run(other=""):
        for name in ("conftest.py", "reruns.py"):
            shutil.copy(TESTS / name, tmp_path)
        write_script("[pytest]\nmarkers = timing", "pytest.ini")
        path = write_script(FAILS_ONCE, "test_made.py")
        path.write_text(f"{path.read_text()}\n{other}\n")
        alone = {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        assert run_in_folder(sys.executable, "-m", "pytest", env=alone).returncode == 1
        return run_in_folder(sys.executable, "reruns.py", env=alone)

    return run


def test_a_timing_test_is_run_again_and_listed(rerun):
    run = rerun()
    assert run.returncode == 0
    assert run.stdout.endswith("run again:\n  test_made.py::test_slow_once\n")


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_any_other_failure_stands(rerun, other):
    run = rerun(other)
    assert run.returncode == 1
    assert "test_made.py::test_other" in run.stdout
