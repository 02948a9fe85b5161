"""What makes a run start and end quickly must not change what it reports."""

import ctypes.util
import os
import subprocess
import sys

import pytest

RENDER = """
import jinja2, sys
from scaleprof._model import Profile
from scaleprof._page.render import render_html

compiled, compile = [], jinja2.Environment.compile
jinja2.Environment.compile = lambda *given: compiled.append(1) or compile(*given)
page = render_html(Profile(command=["a.py"], started_unix_s=0.0, elapsed_s=1.0, lines=[]))
print(len(compiled), page)
"""


def render(cache):
    """Returns the number of templates that were compiled, and the page."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    printed = subprocess.check_output([sys.executable, "-c", RENDER], env=environment, text=True)
    count, _, page = printed.partition(" ")
    return int(count), page


def test_templates_are_compiled_once_and_again_after_damage(tmp_path):
    count, page = render(tmp_path / "cache")
    assert count > 0
    assert render(tmp_path / "cache") == (0, page)
    for number, file in enumerate((tmp_path / "cache/scaleprof").iterdir()):
        file.write_bytes(file.read_bytes()[: 20 if number % 2 else -20])
    assert render(tmp_path / "cache") == (count, page)


def test_a_cache_that_others_can_write_to_is_not_read(tmp_path):
    first = render(tmp_path)
    (tmp_path / "scaleprof").chmod(0o777)
    assert render(tmp_path) == first


def test_the_cache_drops_its_oldest_templates_and_nothing_else(tmp_path):
    folder = tmp_path / "scaleprof"
    folder.mkdir(0o700)
    for second, name in enumerate(["notes", *(f"template-{number}" for number in range(150))]):
        (folder / name).touch()
        os.utime(folder / name, (second, second))
    count, page = render(tmp_path)
    kept = {file.name for file in folder.iterdir()}
    assert kept > {"notes", *(f"template-{number}" for number in range(50 + count, 150))}
    assert len(kept) == 101
    assert render(tmp_path) == (0, page)


def test_the_page_needs_no_cache():
    count, page = render(os.devnull)
    assert count > 0
    assert "</html>" in page


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml") is not None, reason="NVML is installed")
@pytest.mark.skipif(sys.platform != "linux", reason="the library has this name only on Linux")
def test_nvidia_is_not_looked_for_without_the_drivers_library():
    code = "from scaleprof._devices.presence import may_have_nvml; print(may_have_nvml())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
