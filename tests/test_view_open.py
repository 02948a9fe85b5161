"""`view --open`, with a script of the test's own for a browser."""

from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from helpers import assert_refused
from profiles import training_profile

from scaleprof._profile_json import to_json


@pytest.fixture
def env(tmp_path):
    """No browser can be found but the script, which notes what it is given."""
    (tmp_path / "in.json").write_text(to_json(training_profile()))
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\nprintf "%s" "$1" > opened\n')
    browser.chmod(0o755)
    hidden = {"DISPLAY": "", "WAYLAND_DISPLAY": "", "TERM": "", "PATH": str(tmp_path / "none")}
    return hidden | {"BROWSER": str(browser), "TMPDIR": str(tmp_path)}


def opened(folder):
    address = urlparse((folder / "opened").read_text())
    assert address.scheme == "file"
    return Path(unquote(address.path))


def test_the_page_goes_to_a_private_folder(scaleprof, env, tmp_path):
    run = scaleprof("view", "in.json", "--open", env=env)
    page = opened(tmp_path)
    assert (run.returncode, run.stderr) == (0, f"scaleprof: wrote {page}\n")
    assert "train.py" in page.read_text()
    assert page.parent.stat().st_mode & 0o777 == 0o700


def test_a_named_page_is_the_one_that_opens(scaleprof, env, tmp_path):
    name = "a b#%s$(x);'é.html"
    assert scaleprof("view", "in.json", "--open", "-o", name, env=env).returncode == 0
    assert opened(tmp_path) == tmp_path / name
    assert not list(tmp_path.glob("scaleprof-*"))


def test_nothing_opens_unasked(scaleprof, write_script, env, tmp_path):
    write_script("")
    for arguments in (["view", "in.json", "-o", "a.html"], ["script.py"]):
        assert scaleprof(*arguments, env=env).returncode == 0
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize("browser", ["", "missing", "/bin/false", "unclosed '%s"])
def test_without_a_browser_the_page_is_kept_and_named(scaleprof, env, tmp_path, browser):
    run = scaleprof("view", "in.json", "--open", "-q", env=env | {"BROWSER": browser})
    (page,) = tmp_path.glob("scaleprof-*/scaleprof.html")
    assert_refused(run, "no browser", "BROWSER", str(page))


def test_json_keeps_stdout_to_itself(scaleprof, env):
    assert_refused(scaleprof("view", "in.json", "--open", "--json", env=env), "only one of")
