"""The profilers that peers.py compares, each in an environment that is made on first use."""

import compileall
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "scaleprof-benchmarks")

_PEERS = ["scalene==2.4.0", "py-spy==0.4.4", "pyinstrument==5.1.4", "numpy"]
_PYPERFORMANCE = "pyperformance==1.14.0"


class UnavailableError(Exception):
    pass


def _made(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not (folder / "complete").exists():
        print(f"making {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            make(folder)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UnavailableError(f"{folder} could not be made ({error})") from None
        (folder / "complete").touch()
    return folder


def _install(python: Path | str, *arguments: Path | str) -> None:
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)


def _venv(name: str, requirements: list[str]) -> Path:
    def make(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        _install(folder / "bin/python", *requirements)

    return _made(name, (sys.base_prefix, sys.version, requirements), make)


@functools.cache
def own_python() -> str:
    """It has this checkout as an installed copy would be: with bytecode, and no import hook."""
    folder = _venv("own", [each for each in metadata.requires("scaleprof") if "extra" not in each])
    packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(packages, "checkout.pth").write_text(f"{CHECKOUT}\n")
    compileall.compile_dir(CHECKOUT / "scaleprof", quiet=1)
    return str(folder / "bin/python")


def peers_python() -> str:
    return str(_venv("peers", _PEERS) / "bin/python")


def python_315() -> str:
    def make(folder: Path) -> None:
        packages = ["-c", "conda-forge", "python=3.15", "pip"]
        subprocess.run(["micromamba", "create", "-q", "-y", "-p", folder, *packages], check=True)
        _install(folder / "bin/python", "numpy")
        library = folder / "lib/python3.15"
        subprocess.run([folder / "bin/python", "-m", "compileall", "-qq", library], check=False)

    return str(_made("python", "3.15", make) / "bin/python")


def pyperformance_folder() -> str:
    def make(folder: Path) -> None:
        _install(sys.executable, "--no-deps", "--target", folder, _PYPERFORMANCE)

    return str(_made("pyperformance", _PYPERFORMANCE, make))


class Tool(NamedTuple):
    title: str
    python: Callable[[], str]
    arguments: str  # before the script; {python} and {bin} are filled in
    scorer_name: str | None  # None if it reports no lines
    may_stop: bool = True

    def command(self, script: str) -> list[str]:
        python = self.python()
        words = self.arguments.split()
        return [*(word.format(python=python, bin=Path(python).parent) for word in words), script]


TOOLS = {
    "scalene": Tool(
        "Scalene 2.4.0 `--cpu-only`", peers_python, "{python} -m scalene run --cpu-only", "scalene"
    ),
    # It stops and continues the program itself, through ptrace.
    "py-spy": Tool(
        "py-spy 0.4.4", peers_python, "{bin}/py-spy record -o out.svg -- {python}", "py-spy", False
    ),
    "pyinstrument": Tool("pyinstrument 5.1.4", peers_python, "{python} -m pyinstrument", None),
    "profiling.sampling": Tool(
        "CPython 3.15 `profiling.sampling`, all threads",
        python_315,
        "{python} -m profiling.sampling run -a",
        "tachyon",
    ),
    "scaleprof": Tool("scaleprof", own_python, "{python} -m scaleprof", "scaleprof"),
}
CONTROL = Tool("plain Python beside itself", own_python, "{python}", None)
