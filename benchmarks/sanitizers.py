"""Runs the short stress test with a sampler built with gcc's ASan and UBSan.

The build goes into a temporary copy of the package. Exits 1 on any report or other fault.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from stress.runs import FORMS, stress  # noqa: E402

SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(folder: Path) -> Path:
    package = folder / "scaleprof"
    shutil.copytree(ROOT / "scaleprof", package, ignore=shutil.ignore_patterns("*.so"))
    extension = package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    options = ["-std=gnu11", "-O1", "-g", "-D_GNU_SOURCE=1", "-fvisibility=hidden", *SANITIZE]
    options += ["-shared", "-fPIC", "-Wl,-z,now", "-isystem", sysconfig.get_path("include")]
    sources = sorted((ROOT / "src/native").glob("*.c"))
    subprocess.run(["gcc", *options, *sources, "-o", extension], check=True)
    return extension


def environment_for(folder: Path) -> dict[str, str]:
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return {
        "LD_PRELOAD": runtime,
        "PYTHONPATH": str(folder),
        # So that ASan sees Python's objects come and go. The free-threaded build has no choice.
        "PYTHONMALLOC": "" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc",
        "PYTHONFAULTHANDLER": "",
        # Removing its alternate stack trips ASan up in a thread that pthread_exit has unwound.
        "ASAN_OPTIONS": "detect_leaks=0:use_sigaltstack=0:quarantine_size_mb=16",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def loaded_extension(environment: dict[str, str]) -> Path:
    ask = "from scaleprof._record.extension import load_extension as load; print(load().__file__)"
    command = [sys.executable, "-c", ask]
    answer = subprocess.check_output(command, cwd="/", env=os.environ | environment, text=True)
    return Path(answer.strip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="of CPU for each run (default: 4)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        extension, environment = build(Path(name)), environment_for(Path(name))
        if loaded_extension(environment) != extension:
            print("FAILED: another build of the sampler is loaded")
            return 1
        has_failed = False
        for form in FORMS:
            # gcc's ASan can deadlock in a child that is forked while another thread allocates.
            outcome = stress(form, options.seed, options.seconds, ["--forks-alone"], environment)
            verdict = "FAILED" if outcome.faults else "clean"
            print(f"{form}: {outcome.samples:,} samples, {verdict}", *outcome.faults[:20], sep="\n")
            has_failed |= bool(outcome.faults)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
