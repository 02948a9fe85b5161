"""The run command: its forms, its outputs, and what it refuses."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from conftest import SCALEPROF
from helpers import SPIN, assert_refused, script

from scaleprof import __version__
from scaleprof._cli import COMMANDS
from scaleprof._record.checkpoints import Checkpoints


def files_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "__pycache__")


def test_the_default_run_prints_tables_and_writes_both_files(profile_source):
    run = profile_source(SPIN + "spin(0.1); print('mine'); import os; os.chdir('/')")
    assert (run.returncode, run.stdout) == (0, "mine\n")
    assert "script.py:6" in run.stderr
    assert files_in(run.folder) == ["scaleprof.html", "scaleprof.json", "script.py"]
    assert run.profile["command"] == [sys.executable, "script.py"]
    if not run.profile["devices"]:
        assert run.stderr.count("No accelerator") == 1


def test_the_profile_has_every_key_of_the_contract(profile_source):
    profile = profile_source(SPIN + "spin(0.1)").profile
    assert (profile["format"], profile["version"], profile["findings"]) == ("scaleprof", 1, [])
    top = "command exit_code complete elapsed_s cpu_s unattributed_cpu_s devices warnings"
    line = "file line function python_s native_s system_s wait_s samples devices"
    line += " memory_growth_bytes"
    process = "pid parent_pid host rank command cpu_s peak_rss_bytes profiled"
    assert set(top.split()) <= set(profile)
    assert set(line.split()) <= set(profile["lines"][0])
    assert set(process.split()) <= set(profile["processes"][0])
    for unmeasured in ("await_s", "memory_at_peak_bytes"):
        assert profile["lines"][0][unmeasured] is None


def test_json_has_stdout_to_itself(profile_source):
    run = profile_source("print('mine')", "--json", "--quiet")
    assert (json.loads(run.stdout)["exit_code"], run.stderr) == (0, "mine\n")
    assert files_in(run.folder) == ["script.py"]


def test_outputs_replace_the_defaults_and_keep_links_and_modes(profile_source, tmp_path):
    (tmp_path / "real.json").write_text("old")
    (tmp_path / "real.json").chmod(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    run = profile_source("", "run", "-o", "link.json", "--output=page.HTML", "-q")
    assert (run.returncode, run.stderr) == (0, "")
    assert files_in(tmp_path) == ["link.json", "page.HTML", "real.json", "script.py"]
    assert json.loads((tmp_path / "real.json").read_text())["format"] == "scaleprof"
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("form", [["-m", "jobs.train"], ["-mjobs.train"]])
def test_a_module_runs_as_under_python(scaleprof, write_script, form):
    write_script(SPIN + "import sys; spin(0.1); print(__name__, sys.argv[1:])", "jobs/train.py")
    run = scaleprof(*form, "--json", "-o", "x")
    assert run.stdout == "__main__ ['--json', '-o', 'x']\n"
    assert run.line("# spinning", "jobs/train.py") == run.profile["lines"][0]


@pytest.mark.parametrize(
    "form", [["-O", "-m", "scaleprof"], ["-Om", "scaleprof"], ["-Omscaleprof"]]
)
def test_interpreter_options_reach_the_program(run_in_folder, write_script, form):
    write_script("import sys; print(__debug__, sys._xoptions)")
    run = run_in_folder(sys.executable, "-X", "mine", *form, "script.py")
    assert run.stdout == "False {'mine': True}\n"


def test_process_narrows_the_reports_of_a_run_and_never_its_json(profile_source, tmp_path):
    body = """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(spin, [0.3])
        time.sleep(0.3)  # in the parent
    """
    run = profile_source(script(SPIN, body), "--process", "pool workers")
    page = (tmp_path / "scaleprof.html").read_text()
    for text in (run.stderr, page.split('<section id="lines"')[-1].split("</section>")[0]):
        assert ("# spinning" in text, "# in the parent" in text) == (True, False)
    assert run.line("# in the parent")["wait_s"] > 0.2


def test_a_process_that_never_ran_leaves_the_report_whole(profile_source):
    run = profile_source(script(SPIN, "spin(0.2)"), "--process", "rank 3")
    assert run.returncode == 0
    assert "showing the whole job" in run.stderr
    assert "# spinning" in run.stderr


@pytest.mark.parametrize(("flags", "env"), [([], {"PYTHONINSPECT": "1"}), (["-i"], {})])
def test_inspect_mode_is_the_programs_alone(run_in_folder, write_script, flags, env):
    write_script("import os, sys; print(sys.flags.inspect, flush=True); os._exit(7)")
    launcher = [sys.executable, *flags, "-m", "scaleprof"]
    run = run_in_folder(*launcher, "--quiet", "script.py", env=env, stdin=subprocess.DEVNULL)
    assert (run.returncode, run.stdout, run.stderr) == (7, "1\n", "")
    assert run.profile["exit_code"] == 7
    run = run_in_folder(*launcher, "--version", env=env, stdin=subprocess.DEVNULL)
    assert (run.returncode, run.stdout, run.stderr) == (0, f"scaleprof {__version__}\n", "")


@pytest.mark.parametrize("given", [{}, {"OMP_NUM_THREADS": "5"}])
def test_the_launchers_limit_on_threads_never_reaches_the_program(
    profile_source, monkeypatch, given
):
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    source = "import json, os; print(json.dumps(dict(os.environ)))"
    seen = json.loads(profile_source(source, env=given).stdout)
    changed = {name for name, value in seen.items() if {**os.environ, **given}.get(name) != value}
    assert changed == {"PYTHONPATH", "SCALEPROF_LAUNCHER"}


def test_help_and_version(scaleprof):
    assert scaleprof("--version").stdout == f"scaleprof {__version__}\n"
    usage = scaleprof("--help").stdout
    assert "-- COMMAND" in usage
    assert [name for name in COMMANDS if not re.search(rf"scaleprof \[?{name}", usage)] == []
    assert "PROFILE" in scaleprof("view", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["\x1b[2J.py"], "\\x1b[2J.py"),
        (["folder.json"], "no __main__.py"),
        (["-m"], "needs a module"),
        (["-m", "missing"], "no module 'missing'"),
        (["-m", "json.missing"], "no module 'json.missing'"),
        (["--"], "nothing follows"),
        (["--", "no-such-program"], "cannot start 'no-such-program'"),
        (["--frobnicate", "script.py"], "--frobnicate"),
        (["-c", "pass"], "`scaleprof -- python -c CODE`"),
        (["-X", "dev", "script.py"], "-X is an option of Python's"),
        (["veiw", "scaleprof.json"], "`scaleprof view`"),
        (["help"], "`scaleprof --help`"),
        (["--js", "script.py"], "--js"),
        (["--top", "0", "script.py"], "1 or more"),
        (["--top", "many", "script.py"], "'many' is not a whole number"),
        (["--top", "3", "--all", "script.py"], "not allowed with"),
        (["-o"], "expected one argument"),
        (["-o", "script.py"], "give a script"),
        (["-o", "script.py", "script.py"], "names no format"),
        (["-o", "out.tar.gz", "script.py"], "names no format"),
        (["-o", "scaleprof.json", "-o", "out.xyz", "script.py"], "'out.xyz' names no format"),
        (["-o", "nowhere/out.json", "script.py"], "cannot write nowhere/out.json"),
        (["-o", "script.py/out.json", "script.py"], "Not a directory"),
        (["-o", "folder.json", "script.py"], "not an ordinary file"),
        (["-o", "/proc/out.json", "script.py"], "cannot write /proc/out.json"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(scaleprof, tmp_path, arguments, cause):
    (tmp_path / "script.py").write_text("print('ran')")
    (tmp_path / "scaleprof.json").write_text("precious")
    (tmp_path / "folder.json").mkdir()
    assert_refused(scaleprof(*arguments), cause)
    assert files_in(tmp_path) == ["folder.json", "scaleprof.json", "script.py"]
    assert (tmp_path / "scaleprof.json").read_text() == "precious"
    assert (tmp_path / "script.py").read_text() == "print('ran')"


def test_a_profile_whose_folder_has_gone_is_saved_elsewhere(profile_source, tmp_path):
    (tmp_path / "out").mkdir()
    source = "import os; os.rmdir('out'); raise SystemExit(5)"
    run = profile_source(source, "-q", "-o", "out/a.json", env={"TMPDIR": str(tmp_path)})
    (saved,) = tmp_path.glob("scaleprof-*/scaleprof.json")
    assert (run.returncode, json.loads(saved.read_text())["exit_code"]) == (5, 5)
    assert "could not write out/a.json" in run.stderr
    assert str(saved) in run.stderr


def test_a_closed_pipe_costs_neither_the_files_nor_the_status(write_script, tmp_path):
    write_script("raise SystemExit(7)")
    reader, writer = os.pipe()
    os.close(reader)
    command = [*SCALEPROF, "--json", "-o", "out.json", "script.py"]
    status = subprocess.call(command, cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert (status, json.loads((tmp_path / "out.json").read_text())["exit_code"]) == (7, 7)


def test_a_reader_that_never_reads_can_be_interrupted_without_loss(write_script, tmp_path):
    write_script("")
    command = [*SCALEPROF, "--json", "-q", "script.py", *["long argument" * 100] * 100]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, env=env) as launcher:
        assert launcher.stdout.read(1) == b"{"
        for _ in range(100):
            launcher.terminate()
            time.sleep(0.2)
            if launcher.poll() is not None:
                break
    (saved,) = tmp_path.glob("scaleprof-*/scaleprof.json")
    assert (launcher.returncode, json.loads(saved.read_text())["exit_code"]) == (-signal.SIGTERM, 0)


def test_it_runs_in_a_folder_that_has_been_removed(run_in_folder, write_script, tmp_path):
    options = ["--include", "json", "-o", tmp_path / "scaleprof.json", write_script("print('ran')")]
    shell = 'mkdir gone; cd gone; rmdir ../gone; exec "$@"'
    run = run_in_folder("sh", "-c", shell, "sh", *SCALEPROF, *options)
    assert (run.stdout, run.profile["exit_code"]) == ("ran\n", 0)


def test_json_with_stderr_closed_lets_the_program_print(run_in_folder, write_script):
    write_script("print('mine')")
    run = run_in_folder("sh", "-c", '"$@" 2>&-', "sh", *SCALEPROF, "--json", "script.py")
    assert (run.returncode, json.loads(run.stdout)["exit_code"]) == (0, 0)


def test_closed_standard_streams_stay_closed_for_the_program(run_in_folder, write_script):
    write_script("import sys; sys.exit(7 if sys.stdin is sys.stdout is sys.stderr is None else 1)")
    run = run_in_folder("sh", "-c", '"$@" <&- >&- 2>&-', "sh", *SCALEPROF, "script.py")
    assert (run.returncode, run.profile["exit_code"]) == (7, 7)


def test_importing_prints_nothing_and_loads_nothing(run_in_folder):
    code = "import sys; had = set(sys.modules); import scaleprof; print(set(sys.modules) - had)"
    run = run_in_folder(sys.executable, "-c", code)
    assert (run.stdout, run.stderr) == ("{'scaleprof'}\n", "")


def test_top_takes_its_number_and_leaves_the_script(profile_source):
    run = profile_source(script(SPIN, "spin(0.1)\nsum(range(3_000_000))"), "--top", "1")
    hottest = run.stderr.partition("Hottest lines")[2].partition("\n\n")[0]
    assert len(re.findall(r"^\S+:\d+ ", hottest, re.MULTILINE)) == 1


def test_a_checkpoint_can_be_asked_for():
    saved = queue.SimpleQueue()
    checkpoints = Checkpoints(lambda: "profile", [SimpleNamespace(save=saved.put)], 600.0, 600.0)
    checkpoints.start()
    checkpoints.save_now()
    assert saved.get(timeout=30) == "profile"
    checkpoints.stop()
    assert saved.empty()


@pytest.mark.parametrize(
    "options",
    [["-qo", "a.json"], ["-q", "-oa.json"], ["-qoa.json"], ["--output=a.json", "--rate", "100"]],
)
def test_a_value_is_never_taken_for_the_script(scaleprof, write_script, tmp_path, options):
    write_script("import sys; print(sys.argv[1:])")
    assert scaleprof(*options, "script.py", "-o", "b.json").stdout == "['-o', 'b.json']\n"
    assert files_in(tmp_path) == ["a.json", "script.py"]
