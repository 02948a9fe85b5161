"""A compiled program that hosts Python."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import SPIN, cpu, script

HOST = """
#include <Python.h>

int main(int count, char **arguments)
{
    for (int i = 1; i < count; i++) {
        PyPreConfig config;
        PyPreConfig_InitPythonConfig(&config);
        Py_PreInitialize(&config);
        usleep(100000); /* with a runtime, but no interpreter */
        Py_Initialize();
        if (PyRun_SimpleString(arguments[i]) != 0 || Py_FinalizeEx() != 0)
            return 1;
    }
}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder, version = map(sysconfig.get_config_var, ("LIBDIR", "LDVERSION"))
    library = Path(folder, f"libpython{version}.so")
    if not library.exists():
        pytest.skip("this Python has no shared library")
    program = tmp_path_factory.mktemp("host") / "host"
    options = ["-I", sysconfig.get_path("include"), f"-Wl,-rpath,{folder}", "-o", program]
    subprocess.run(["cc", "-xc", "-", "-xnone", library, *options], input=HOST.encode(), check=True)
    return program


@pytest.mark.parametrize("options", [[], ["--memory"]], ids=["plain", "memory"])
def test_a_host_can_start_python_again_and_again(scaleprof, write_script, host, options):
    write_script(script(SPIN, "spin(0.2)"))
    first = "exec(compile(open('script.py').read(), 'script.py', 'exec'))"
    later = "import threading; threading.Thread(target=print, args=[len({*range(999)})]).start()"
    command = ["env", f"PYTHONHOME={sys.base_prefix}", host, first, later, later, later]
    run = scaleprof(*options, "--", *command)
    assert (run.returncode, run.stdout) == (0, "999\n" * 3), run.stderr
    assert cpu(run.line("# spinning")) > 0.1
