"""Which line a sample goes to, and the source text that is kept with it."""

import os
import sys

import pytest
from helpers import SPIN, cpu, script

LIBRARY = "env/site-packages/slowlib/__init__.py"


@pytest.fixture
def profile_with_library(profile_source, write_script):
    write_script(SPIN, LIBRARY)
    source = "import slowlib\nslowlib.spin(0.3)  # caller"
    return lambda *options: profile_source(
        source, *options, env={"PYTHONPATH": "env/site-packages"}
    )


def test_time_in_an_installed_package_goes_to_the_calling_line(profile_with_library):
    run = profile_with_library()
    assert cpu(run.line("# caller")) == pytest.approx(0.3, abs=0.05)
    assert list(run.profile["sources"]) == [str(run.folder / "script.py")]


@pytest.mark.parametrize("pattern", ["slowlib", "env", LIBRARY, "slow*/*.py"])
def test_include_makes_a_package_the_users(profile_with_library, pattern):
    row = profile_with_library("--include", pattern).line("# spinning", LIBRARY)
    assert (cpu(row), row["is_user_code"]) == (pytest.approx(0.3, abs=0.05), True)


def test_with_no_user_code_the_innermost_frame_is_charged(profile_with_library):
    row = profile_with_library("--exclude", "script.py").line("# spinning", LIBRARY)
    assert (cpu(row), row["is_user_code"]) == (pytest.approx(0.3, abs=0.05), False)
    assert "# spinning" in row["source"]


def test_methods_that_a_library_generated_are_not_the_users(profile_source):
    run = profile_source("""
        import dataclasses, time
        Wide = dataclasses.make_dataclass("Wide", [(f"f{n}", int, 0) for n in range(200)])
        while time.thread_time() < 0.5: Wide()  # maker
    """)
    assert run.profile["lines"][0] == run.line("# maker")
    assert "<string>" not in [row["file"] for row in run.profile["lines"]]


def test_a_command_string_is_the_users_code(scaleprof):
    code = "import copy, time\nwhile time.thread_time() < 0.3: copy.deepcopy([[1]] * 99)"
    hottest = scaleprof("--", sys.executable, "-c", code).profile["lines"][0]
    assert (hottest["file"], hottest["line"], hottest["source"]) == ("<string>", 2, None)


def test_a_relative_file_name_is_made_absolute(profile_source, write_script):
    write_script(SPIN + "spin(0.4)", "inner/step.py")
    run = profile_source("import os, runpy; os.chdir('inner'); runpy.run_path('./step.py')")
    assert cpu(run.line("# spinning", "inner/step.py")) == pytest.approx(0.4, abs=0.05)


def test_source_is_kept_as_it_was_while_it_ran(profile_source):
    run = profile_source(script(SPIN, "spin(0.6); open(__file__, 'w').write('replaced')"))
    assert run.profile["lines"][0]["source"].endswith("# spinning")


def test_source_is_decoded_and_split_as_python_does(scaleprof, tmp_path):
    source = "# coding: latin-1\n\f\n" + SPIN.replace("spinning", "déjà") + "spin(0.1)"
    (tmp_path / "script.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    assert scaleprof("script.py").profile["lines"][0]["source"].endswith("# déjà")


def test_a_file_name_that_is_not_utf8_still_gets_every_report(scaleprof, write_script):
    path = write_script(SPIN + "spin(0.1)", os.fsdecode(b"caf\xe9.py"))
    run = scaleprof(path)
    assert (run.returncode, run.profile["lines"][0]["file"]) == (0, str(path))
    assert "# spinning" in run.stderr
    assert "# spinning" in (run.folder / "scaleprof.html").read_text()


def test_an_include_that_matches_nothing_gets_a_warning(profile_source):
    run = profile_source(SPIN + "spin(0.1)", "--include", "script.py", "--include", "nmupy")
    warnings = [each for each in run.profile["warnings"] if "--include" in each]
    assert warnings == ["--include nmupy matched no file that was sampled."]
