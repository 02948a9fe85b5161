"""The text that a profile shows for a line is the text that ran there."""

import marshal
import os
import py_compile
import sys
import textwrap
import warnings
import zipfile

import pytest
from helpers import cpu, script

from scaleprof._record.source_text import SourceText
from scaleprof._record.sources import Sources

BURN = """
import time
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(999))  # work
def rest():
    time.sleep(0.1)  # nap
""".lstrip()
# The same size, with the nap on the line where the work was.
EDITED = BURN.replace("while time.thread_time() < end: sum(range(999))  # work", "time.sleep(9)")
EDITED = EDITED.replace("time.sleep(9)", "time.sleep(9)".ljust(13 + len(BURN) - len(EDITED)))


def cpu_by_text(run, ending):
    return sum(cpu(row) for row in run.profile["lines"] if (row["source"] or "").endswith(ending))


def assert_work_is_quoted(run, seconds):
    assert run.returncode == 0, run.stderr
    assert cpu_by_text(run, "# work") == pytest.approx(seconds, abs=0.05)
    assert_lines_agree_with_sources(run)


def assert_lines_agree_with_sources(run):
    for row in run.profile["lines"]:
        if text := run.profile["sources"].get(row["file"]):
            assert text.split("\n")[row["line"] - 1] == row["source"]


def assert_text_is_unknown(run):
    hottest = max(run.profile["lines"], key=cpu)
    assert (os.path.basename(hottest["file"]), hottest["line"]) == ("worker.py", 4)
    assert hottest["source"] is None
    assert hottest["file"] not in run.profile["sources"]


def test_a_line_that_an_edit_moved_between_two_processes_keeps_one_row(profile_source):
    run = profile_source(f"""
        import pathlib, subprocess, sys
        for comments in ("", "# two new\\n# lines\\n"):
            pathlib.Path("worker.py").write_text(comments + {BURN!r} + "burn(0.3); rest()")
            subprocess.run([sys.executable, "worker.py"], check=True)
    """)
    assert_work_is_quoted(run, 0.6)
    rows = [row for row in run.profile["lines"] if (row["source"] or "").endswith("# work")]
    assert [row["line"] for row in rows] == [4]
    assert cpu_by_text(run, "# nap") < 0.02


def test_a_reloaded_module_has_a_row_for_each_text_of_a_line(profile_source):
    run = profile_source(f"""
        import importlib, pathlib
        pathlib.Path("worker.py").write_text({BURN!r})
        import worker
        old = worker.burn
        pathlib.Path("worker.py").write_text({BURN.replace("999))  # work", "9))  # new")!r})
        importlib.reload(worker).burn(0.2)
        old(0.4)
    """)
    assert_work_is_quoted(run, 0.4)
    assert cpu_by_text(run, "# new") == pytest.approx(0.2, abs=0.05)
    names = {os.path.basename(file) for file in run.profile["sources"]}
    assert names == {"script.py", "worker.py", "worker.py (version 2)"}


@pytest.mark.parametrize("change", [f"open('worker.py', 'w').write({EDITED!r})", "os.remove(file)"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_module_that_changes_before_its_first_sample(
    profile_source, write_script, change, is_cached
):
    path = write_script(BURN, "worker.py")
    if is_cached:
        py_compile.compile(path)
    # Only a module that comes from its .pyc file has to be read by the launcher.
    pause = "time.sleep(1)" if is_cached else ""
    lines = ["import os, time, worker", "file = 'worker.py'", pause, change, "worker.burn(0.3)"]
    assert_work_is_quoted(profile_source("\n".join(lines)), 0.3)


@pytest.mark.parametrize("mode", ["TIMESTAMP", "UNCHECKED_HASH"])
def test_a_stale_pyc_file_has_no_text(profile_source, write_script, mode):
    path = write_script(BURN, "worker.py")
    before = path.stat()
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode[mode])
    path.write_text(EDITED)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_text_is_unknown(profile_source("import worker; worker.burn(0.3)"))


@pytest.mark.parametrize("flags", [[], ["-O"]])
def test_a_copied_tree_keeps_its_text(scaleprof, write_script, flags):
    """As in a container's image, where every source has changed after its .pyc file."""
    path = write_script(BURN.replace("    end =", "    assert seconds; end ="), "worker.py")
    os.utime(py_compile.compile(path, optimize=len(flags)), (1, 1))
    write_script("import worker; worker.burn(0.3)")
    assert_work_is_quoted(scaleprof("--", sys.executable, *flags, "script.py"), 0.3)


def test_marshalled_code_is_not_quoted_from_the_file_that_it_names(profile_source, write_script):
    path = write_script(EDITED, "worker.py")
    path.with_name("code.bin").write_bytes(marshal.dumps(compile(BURN, str(path), "exec")))
    source = "import marshal; exec(marshal.load(open('code.bin', 'rb'))); burn(0.3)"
    assert_text_is_unknown(profile_source(source))


@pytest.mark.parametrize("name", ["worker.py", "<plugin>", "plugins://worker"])
def test_text_that_the_program_compiles_itself(profile_source, write_script, name):
    write_script(EDITED, "worker.py")
    run = profile_source(f"exec(compile({BURN!r}, {name!r}, 'exec')); burn(0.3)")
    assert_work_is_quoted(run, 0.3)
    assert max(run.profile["lines"], key=cpu)["is_user_code"]
    # It could have come from a private file.
    assert (run.folder / "scaleprof.json").stat().st_mode & 0o077 == 0


def test_an_early_one_of_many_texts_under_one_name_is_not_quoted_from_a_later(profile_source):
    run = profile_source(f"""
        exec(compile({BURN!r}, "worker.py", "exec"))
        for n in range(20): compile({EDITED!r} + f"number = {{n}}", "worker.py", "exec")
        burn(0.3)
    """)
    assert_text_is_unknown(run)


def test_text_that_only_an_installed_loader_has(profile_source, write_script):
    loader = f"""
        import importlib.abc, importlib.util, sys
        class Loader(importlib.abc.ExecutionLoader):
            def get_source(self, name): return {BURN!r}
            def get_filename(self, name): return "/nowhere/worker.py"
            def is_package(self, name): return False
            def exec_module(self, module): exec(self.get_code("worker"), vars(module))
            def find_spec(self, name, *_):
                return importlib.util.spec_from_loader(name, self) if name == "worker" else None
        sys.meta_path.append(Loader())
    """
    write_script(loader, "site-packages/remote.py")
    source = "import remote, worker; worker.burn(0.3)"
    run = profile_source(source, env={"PYTHONPATH": "site-packages"})
    assert_work_is_quoted(run, 0.3)


def test_a_zip_application(scaleprof, tmp_path):
    with zipfile.ZipFile(tmp_path / "app.pyz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", "import worker; worker.burn(0.3)")
        archive.writestr("worker.py", BURN.replace("\n", "\r\n"))
    run = scaleprof("app.pyz")
    assert_work_is_quoted(run, 0.3)
    assert str(tmp_path / "app.pyz/worker.py") in run.profile["sources"]


def test_a_test_that_pytest_has_rewritten_or_cached(scaleprof, write_script):
    test = BURN.replace("sum(range(999))", "assert sum(range(999))") + "def test(): burn(0.3)"
    write_script(test, "test_worker.py")
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    for _ in ("rewritten", "cached"):
        run = scaleprof("-m", "pytest", env={**environment, "PYTHONDONTWRITEBYTECODE": ""})
        assert_work_is_quoted(run, 0.3)
        assert list(run.folder.glob("__pycache__/test_worker*pytest*.pyc"))


def test_a_module_that_was_edited_before_a_profiled_block(run_in_folder, write_script):
    write_script(BURN, "worker.py")
    write_script(f"""
        import scaleprof, worker
        open("worker.py", "w").write({EDITED!r})
        with scaleprof.profile(output="scaleprof.json"): worker.burn(0.3)
    """)
    assert_text_is_unknown(run_in_folder(sys.executable, "script.py"))


def test_a_function_from_before_a_reload_in_a_profiled_block(run_in_folder, write_script):
    write_script(BURN, "worker.py")
    write_script(f"""
        import importlib, scaleprof, worker
        old = worker.burn
        open("worker.py", "w").write({EDITED + "# longer"!r})
        with scaleprof.profile(output="scaleprof.json"):
            importlib.reload(worker)
            old(0.3)
    """)
    hottest = max(run_in_folder(sys.executable, "script.py").profile["lines"], key=cpu)
    assert (hottest["line"], hottest["source"]) == (4, None)


def test_a_text_that_went_unreported_is_not_quoted_from_an_earlier(profile_source):
    run = profile_source(f"""
        compile({EDITED!r}, "worker.py", "exec")
        for _ in range(9000): compile("1", "<filler>", "eval")
        exec(compile({BURN!r}, "worker.py", "exec")); burn(0.3)
    """)
    assert_text_is_unknown(run)


def test_a_relative_name_keeps_its_file_after_a_change_of_folder(profile_source, write_script):
    path = write_script(BURN, "worker.py")
    write_script(EDITED, "other/worker.py")
    source = "import os, runpy; names = runpy.run_path('worker.py'); os.chdir('other')"
    run = profile_source(source + "; names['burn'](0.3)")
    assert_work_is_quoted(run, 0.3)
    assert max(run.profile["lines"], key=cpu)["file"] == str(path)


def test_a_file_in_a_language_that_compiles_to_syntax_trees(profile_source, write_script):
    write_script("(import time)\n(defn burn [s]\n  (setv end s)\n  (while x y))  # work", "a.hy")
    source = f"import ast; exec(compile(ast.parse({BURN!r}), 'a.hy', 'exec')); burn(0.3)"
    assert_work_is_quoted(profile_source(source), 0.3)


def test_lines_of_a_long_file_keep_their_rows_after_an_edit():
    old = [f"x = {n % 7}" for n in range(30_000)]
    new = [*old[:100], "added", *old[100:150], "changed", *old[151:]]
    sources = Sources()
    for lines in (old, new):
        version = sources.version("a.py", SourceText.in_memory("a.py", "\n".join(lines)))
    places = [version.place(line) for line in (100, 101, 102, 152, 153, 30_001)]
    first, second = "a.py", "a.py (version 2)"
    assert [name for name, _ in places] == [first, second, first, second, first, first]
    assert [line for _, line in places] == [100, 101, 101, 152, 152, 30_000]


def test_the_quick_check_for_pickled_code_passes_only_the_text_that_has_it():
    text = textwrap.dedent("""
        class Model:
            @staticmethod
            def fit(rows):
                return sum(
                    x for x in rows), {
                    x: lambda: [y for y in x] for x in rows}
        async def run(): pass
    """)
    own, moved = (SourceText.in_memory("a.py", each) for each in (text, "\n" * 9 + text))
    codes = [code for code in own._compile(0).codes if code.name != "<module>"]
    assert len(codes) >= 5
    assert all(own.may_define(code) and not moved.may_define(code) for code in codes)


def test_compiling_a_text_neither_warns_nor_makes_the_program_warn_again():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(2):
            warnings.warn("the program's", stacklevel=1)
            assert not SourceText.in_memory("a.py", "x = y is 1").is_in_another_language
        assert warnings.filters == filters
    assert [str(each.message) for each in shown] == ["the program's"]


TASKS = """
    import joblib, statistics, time
    def task(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end: statistics.pstdev(n / 7 for n in range(99))  # work
        time.sleep(0.2)  # nap
    joblib.Parallel(n_jobs=2)(joblib.delayed(task)(0.3) for _ in range(2))
"""


@pytest.mark.timing
def test_tasks_that_are_pickled_by_value_are_lines_of_the_script(profile_source):
    pytest.importorskip("joblib")
    run = profile_source(TASKS)
    assert cpu(run.line("# work")) == pytest.approx(0.6, abs=0.05)
    assert run.line("# nap")["waits_s"]["sleep"] == pytest.approx(0.4, abs=0.1)
    assert "<dynamic-code>" not in {frame["file"] for frame in run.profile["frames"]}


def test_a_pickled_closure_is_found_in_a_module_that_was_never_sampled(
    profile_source, write_script
):
    write_script(f"def make():\n{textwrap.indent(BURN, '    ')}    return burn", "worker.py")
    write_script(BURN.replace("999))  # work", "998))  # lookalike"), "other.py")
    run = profile_source("""
        import other, worker
        task = worker.make()
        task.__code__ = task.__code__.replace(co_filename="<dynamic-code>")
        task(0.3)
    """)
    assert cpu(run.line("# work", "worker.py")) == pytest.approx(0.3, abs=0.05)


def test_lines_are_right_all_along_a_very_long_function(profile_source):
    """The sampler resumes decoding its line table from checkpoints, here in any order."""
    body = "".join(
        f"    if turn == {n // 5000}: sum(range(3_000_000))\n"
        if n % 5000 == 4000
        else "    a = a + 1\n"
        for n in range(30_000)
    )
    calls = "for turn in (5, 0, 3, 4, 1, 2): long(turn, 0)"
    run = profile_source(script(f"def long(turn, a):\n{body}{calls}"))
    hottest = sorted(run.profile["lines"], key=cpu)[-6:]
    assert sorted(row["line"] for row in hottest) == [n + 4002 for n in range(0, 30_000, 5000)]
    assert all("sum(" in row["source"] for row in hottest)
