"""Fixtures that run the product as a user does."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import reruns

SCALEPROF = [sys.executable, "-m", "scaleprof"]
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT}


def pytest_configure(config):
    config.pluginmanager.register(reruns.FailureLog())


@dataclass
class Run:
    returncode: int
    stdout: str
    stderr: str
    folder: Path

    @cached_property
    def profile(self):
        return json.loads((self.folder / "scaleprof.json").read_text())

    def line(self, marker, file="script.py"):
        """The profile's row for the line that holds `marker`."""
        path = self.folder / file
        numbers = [n for n, text in enumerate(path.read_text().split("\n"), 1) if marker in text]
        assert len(numbers) == 1, f"{marker!r} is on lines {numbers}"
        place = (str(path), numbers[0])
        rows = [row for row in self.profile["lines"] if (row["file"], row["line"]) == place]
        assert len(rows) == 1, f"the profile has {len(rows)} rows for {marker!r}"
        return rows[0]


@pytest.fixture
def run_in_folder(tmp_path, request):
    def run(*command, env=None, **keywords):
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            errors="backslashreplace",
            timeout=120,
            **keywords,
        )
        if -done.returncode in CRASHES or "scaleprof failed with" in done.stderr:
            request.node.user_properties.append(reruns.CRASHED)
        return Run(done.returncode, done.stdout, done.stderr, tmp_path)

    return run


@pytest.fixture
def scaleprof(run_in_folder):
    return lambda *arguments, **keywords: run_in_folder(*SCALEPROF, *arguments, **keywords)


@pytest.fixture
def write_script(tmp_path):
    def write(source, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def profile_source(scaleprof, write_script):
    def profile(source, *options, env=None):
        write_script(source)
        return scaleprof(*options, "script.py", env=env)

    return profile


@pytest.fixture(scope="session")
def native_library(tmp_path_factory):
    """The environment in which a script finds native_code.c, compiled."""
    library = tmp_path_factory.mktemp("native") / "native_code.so"
    source = Path(__file__).with_name("native_code.c")
    options = ["-shared", "-fPIC", "-pthread", "-Wl,-z,now", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *options, "-o", library, source], check=True)
    return {"LIBRARY": str(library)}
