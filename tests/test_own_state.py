"""How the signal handler finds its thread's state where Python's getter is not safe to call."""

import subprocess
import sys
import sysconfig
from pathlib import Path

TESTS = Path(__file__).parent


def build(output, *options):
    headers = "-isystem", sysconfig.get_path("include"), "-iquote", TESTS.parent / "src/native"
    source = TESTS / "standin_thread_state.c"
    command = ["cc", "-O1", "-D_GNU_SOURCE", "-pthread", *headers, *options, source, "-o", output]
    subprocess.run(command, check=True)
    return output


def test_another_variable_with_the_same_pointer_is_not_taken_for_the_interpreters(tmp_path):
    assert subprocess.check_output([build(tmp_path / "host")], text=True) == "own own\n"


def test_no_fixed_distance_is_assumed_for_an_interpreter_that_dlopen_loaded(tmp_path):
    library = build(tmp_path / "python.so", "-shared", "-fPIC", "-Wl,-Bsymbolic")
    host = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())"
    assert subprocess.check_output([sys.executable, "-c", host, library], text=True) == "none own\n"
