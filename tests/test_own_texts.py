"""The user's scripts and cells keep their lines, however many are cooler than the rest."""

import os
import sys

import pytest

from scaleprof._record import origins
from scaleprof._record.border import Border
from scaleprof._record.greeting import Greeting
from scaleprof._record.source_text import Code
from scaleprof._record.sources import Sources
from scaleprof._record.spool import LoadKind
from scaleprof._record.stacks import StackTable


class Job:
    def __init__(self, folder):
        self.folder, self.pid = str(folder), os.getpid()
        self.table = StackTable(Border(script=str(folder / "main.py")), Sources())
        self.start("main.py")

    def start(self, script):
        greeting = Greeting(self.pid, 0, self.folder, "", "", [sys.executable, script], None, None)
        self.table.origins.add_process(greeting)

    def is_generated(self, file, name="<module>"):
        """Only generated code can be summed under `<rare generated code>`."""
        definition = self.table.describe(self.pid, self.folder, Code(name, 1, 0), str(file))
        return definition.function.generated_unit is not None

    def script_is_generated(self, path):
        self.start(str(path))
        return self.is_generated(path)


def script(path, modified_s):
    path.write_text("work()\n")
    os.utime(path, (modified_s, modified_s))
    return path


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_the_scripts_of_a_project_are_not_generated_code(job, tmp_path):
    scripts = [script(tmp_path / f"{number}.py", 1e9) for number in range(100)]
    assert not any(map(job.script_is_generated, scripts))


def test_scripts_that_the_job_writes_or_hides_are_generated_code(job, tmp_path):
    (tmp_path / ".cache").mkdir()
    assert job.script_is_generated(script(tmp_path / "new.py", 4e9))
    assert job.script_is_generated(script(tmp_path / ".cache/old.py", 1e9))


def test_a_module_that_has_no_text_is_not_generated_code(job, tmp_path):
    assert not any(job.is_generated(tmp_path / "compiled.py", f"f{n}") for n in range(100))


@pytest.mark.parametrize("name", ["<ipython-input-{}-ab>", "/tmp/ipykernel_1/{}.py"])
def test_cells_are_not_generated_code_up_to_a_limit(job, monkeypatch, name):
    monkeypatch.setattr(origins, "_MOST_OWN_TEXTS", 100)
    cells = [name.format(number) for number in range(110)]
    for cell in cells:
        job.table.origins.note_load(job.pid, job.folder, [], 0, LoadKind.TEXT, 0, cell, b"work()")
    assert list(map(job.is_generated, cells)) == [False] * 100 + [True] * 10
    assert not job.is_generated(cells[0])
