"""Runs the short stress test with samplers built with gcc's ASan and UBSan, and with its TSan.

Each build goes into a temporary copy of the package. Exits 1 on any report or other fault.

Nothing is suppressed. The interpreter is not instrumented and the observer copies its memory with
a system call, so TSan sees neither side of the reads that race with it on purpose.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from stress.program import HIGHEST_RATE_HZ  # noqa: E402
from stress.runs import FORMS, Outcome, stress  # noqa: E402

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ADDR_NO_RANDOMIZE = 0x40000

# At or below the kernel's tick, fine timers come and go. Above it they stay on.
TICK_RATE_HZ = 100
RUNS = [*((form, HIGHEST_RATE_HZ) for form in FORMS), ("plain", TICK_RATE_HZ)]

PLANTED_RACES = ROOT / "tests/stress/planted_races.c"
PLANTED_IN = ("spool_write", "thread_last_sampled")


@dataclass
class Sanitizer:
    flags: list[str]
    runtime: str
    variables: dict[str, str]


SANITIZERS = {
    "address": Sanitizer(
        ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
        "libasan.so",
        {
            # So that ASan sees Python's objects come and go. The free-threaded build has no choice.
            "PYTHONMALLOC": "" if IS_FREE_THREADED else "malloc",
            # Removing its alternate stack trips ASan up in a thread that pthread_exit has unwound.
            "ASAN_OPTIONS": "detect_leaks=0:use_sigaltstack=0:quarantine_size_mb=16",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        },
    ),
    "thread": Sanitizer(
        ["-fsanitize=thread"],
        "libtsan.so",
        # A forked child starts an observer. Files and pipes are to give no order between threads.
        {"TSAN_OPTIONS": "die_after_fork=0:io_sync=0:atexit_sleep_ms=0:history_size=4"},
    ),
}


class Build:
    """A copy of the package with a sanitized sampler."""

    def __init__(self, sanitizer: Sanitizer, folder: Path) -> None:
        self._folder = folder
        self._extension = folder / f"scaleprof/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
        self._gcc = ["gcc", "-std=gnu11", "-O1", "-g", "-D_GNU_SOURCE=1", "-fvisibility=hidden"]
        self._gcc += ["-fPIC", "-isystem", sysconfig.get_path("include"), *sanitizer.flags]
        self._gcc += ["-iquote", str(ROOT / "src/native")]
        ask = ["gcc", f"-print-file-name={sanitizer.runtime}"]
        self._environment = {
            "LD_PRELOAD": subprocess.check_output(ask, text=True).strip(),
            "PYTHONPATH": str(folder),
            "PYTHONFAULTHANDLER": "",
            **sanitizer.variables,
        }
        # In files, since not every process of a job has the job's stderr.
        for name in self._environment.keys() & {"ASAN_OPTIONS", "TSAN_OPTIONS"}:
            self._environment[name] += f":log_path={folder}/report"
        ignore = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / "scaleprof", folder / "scaleprof", ignore=ignore)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._objects = list(pool.map(self.compile, sorted(ROOT.glob("src/native/*.c"))))

    def compile(self, source: Path) -> str:
        output = str(self._folder / f"{source.stem}.o")
        subprocess.run([*self._gcc, "-c", source, "-o", output], check=True)
        return output

    def link(self, *more: str) -> None:
        options = ["-shared", "-Wl,-z,now", *self._objects, *more]
        subprocess.run([*self._gcc, *options, "-o", self._extension], check=True)
        ask = "from scaleprof._record.extension import load_extension as l; print(l().__file__)"
        environment = os.environ | self._environment
        answer = subprocess.run(
            [sys.executable, "-c", ask], cwd="/", env=environment, stdout=subprocess.PIPE, text=True
        )
        if Path(answer.stdout.strip()) != self._extension:
            sys.exit("\n".join(["FAILED: the sanitized sampler does not load", *self._reports()]))

    def run(self, form: str, rate_hz: int, seed: int, seconds: float) -> Outcome:
        outcome = stress(form, seed, seconds, ["--sanitized"], self._environment, rate_hz)
        outcome.faults += self._reports()
        return outcome

    def _reports(self) -> list[str]:
        texts = []
        for path in self._folder.glob("report.*"):
            texts.append(path.read_text(errors="replace"))
            path.unlink()
        return texts


def left_idle(form: str, outcome: Outcome) -> list[str]:
    """TSan puts signals off, so a run could be clean only because the sampler did nothing."""
    taken = {"CPU samples": outcome.samples >= 100, "waits": outcome.wait_s > 0}
    if form != "api":  # its blocks are too few to be sure of meeting a loop
        taken["awaits"] = outcome.await_s > 0
    if form == "memory":
        taken["allocations"] = outcome.allocated_bytes > 0
    return [f"it took too few {what}" for what, is_enough in taken.items() if not is_enough]


def is_clean(name: str, build: Build, seed: int, seconds: float) -> bool:
    build.link()
    has_failed = False
    for form, rate_hz in RUNS:
        outcome = build.run(form, rate_hz, seed, seconds)
        faults = outcome.faults + left_idle(form, outcome)
        taken = f"{outcome.samples:,} samples, {outcome.wait_s:.1f} s of waits"
        taken += ", no fine timers (perf_event_open is refused)" * outcome.lacks_fine_timers
        verdict = "FAILED" if faults else "clean"
        print(f"{name}, {form} at {rate_hz} Hz: {taken}, {verdict}", flush=True)
        print(*faults[:20], sep="\n", end="\n" * bool(faults))
        has_failed |= bool(faults)
    return not has_failed


def finds_planted_races(build: Build, seed: int, seconds: float) -> bool:
    build.link(build.compile(PLANTED_RACES), *(f"-Wl,--wrap={name}" for name in PLANTED_IN))
    reports = "".join(build.run("plain", TICK_RATE_HZ, seed, seconds).faults)
    missed = [name for name in PLANTED_IN if f"#0 __wrap_{name} " not in reports]
    print("thread, planted races:", f"FAILED to find {missed}" if missed else "both found")
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="of CPU for each run (default: 5)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=SANITIZERS)
    options = parser.parse_args()
    # gcc 12's runtimes cannot lay out their memory where vm.mmap_rnd_bits is 32, as on some
    # Ubuntu kernels. Children inherit this.
    ctypes.CDLL(None).personality(ADDR_NO_RANDOMIZE)

    passed = []
    for name in [options.only] if options.only else SANITIZERS:
        if name == "thread" and IS_FREE_THREADED:
            print("thread: NOT TESTED, since TSan cannot see a free-threaded interpreter's locks")
            continue
        with tempfile.TemporaryDirectory() as folder:
            build = Build(SANITIZERS[name], Path(folder))
            passed.append(is_clean(name, build, options.seed, options.seconds))
            if name == "thread":
                passed.append(finds_planted_races(build, options.seed, options.seconds))
    return int(not (passed and all(passed)))


if __name__ == "__main__":
    sys.exit(main())
