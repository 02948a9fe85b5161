"""Each way of installing gives a working profiler, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SPIN

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).resolve().parent.parent
NOT_SOURCE = shutil.ignore_patterns(
    ".*", "__pycache__", "*.so", "*.egg-info", "build", "dist", "venv"
)


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A fresh copy of the working tree, with its sdist and wheel."""
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("checkout") / "copy", ignore=NOT_SOURCE)
    call(sys.executable, "-m", "build", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def install(programs, requirement):
    call(programs / "pip", "uninstall", "--yes", "scaleprof")
    call(programs / "pip", "install", "--no-cache-dir", requirement)


def assert_main_job_works(command, script, folder):
    done = call(*command, script, cwd=folder)
    assert "# spinning" in done.stderr
    assert "# spinning" in (folder / "scaleprof.json").read_text()
    page = (folder / "scaleprof.html").read_text()
    assert "# spinning" in page
    assert "prefers-color-scheme" in page


@pytest.mark.parametrize("form", ["*.whl", "*.tar.gz"])
def test_an_installed_copy_runs_the_main_job(checkout, programs, write_script, tmp_path, form):
    install(programs, next(checkout.glob(f"dist/{form}")))
    assert_main_job_works([programs / "scaleprof"], write_script(SPIN + "spin(0.1)"), tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_installs(programs, write_script, tmp_path):
    repository = shutil.copytree(ROOT, tmp_path / "repository", ignore=NOT_SOURCE)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        call("git", *arguments, cwd=repository)
    install(programs, f"git+{repository.as_uri()}")
    assert_main_job_works([programs / "scaleprof"], write_script(SPIN + "spin(0.1)"), tmp_path)


def test_it_runs_from_the_root_of_an_unbuilt_checkout(checkout, programs, write_script):
    install(programs, next(checkout.glob("dist/*.whl")))
    assert not list(checkout.glob("scaleprof/*.so"))
    script = write_script(SPIN + "spin(0.1)")
    assert_main_job_works([programs / "python", "-m", "scaleprof"], script, checkout)


def test_without_the_sampler_view_works_and_run_says_why_not(checkout, programs, write_script):
    install(programs, next(checkout.glob("dist/*.whl")))
    next(programs.parent.glob("lib/*/site-packages/scaleprof/*.so")).unlink()
    saved = ROOT / "tests" / "saved_profiles" / "version_1.json"
    assert "Hottest" in call(programs / "scaleprof", "view", saved).stdout
    script = write_script("")
    refused = subprocess.run(
        [programs / "scaleprof", script], cwd=script.parent, capture_output=True, text=True
    )
    assert refused.returncode == 2
    assert "not built for this Python" in refused.stderr
