"""Runs the program under scaleprof, and says what went wrong."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from stress.names import samples_in_made_code, wrong_frames
from stress.program import HIGHEST_RATE_HZ

TESTS = Path(__file__).resolve().parents[1]
FORMS = ("plain", "memory", "api")

_IN_A_BLOCK = """
import scaleprof, stress.program
with scaleprof.profile({}, output="profile.json"): stress.program.main()
"""


@dataclass
class Outcome:
    faults: list[str] = field(default_factory=list)
    samples: int = 0
    samples_in_made_code: int = 0
    wait_s: float = 0.0
    await_s: float = 0.0
    allocated_bytes: int = 0
    lacks_fine_timers: bool = False


def _command(form, arguments, rate_hz):
    if form == "api":
        return [sys.executable, "-m", "stress.program", "api", *arguments]
    if form in ("block", "memory block"):
        options = f"device='none', rate={rate_hz}, memory={form != 'block'}"
        return [sys.executable, "-c", _IN_A_BLOCK.format(options), "mix", *arguments]
    options = ["--quiet", "--device", "none", "--rate", str(rate_hz), "-o", "profile.json"]
    options += ["--memory"] * (form == "memory")
    return [sys.executable, "-m", "scaleprof", *options, "-m", "stress.program", "mix", *arguments]


def stress(form, seed, seconds, arguments=(), environment=None, rate_hz=HIGHEST_RATE_HZ):
    environment = {**os.environ, "PYTHONFAULTHANDLER": "1", **(environment or {})}
    paths = filter(None, [environment.get("PYTHONPATH"), str(TESTS)])
    command = _command(form, ["--seed", str(seed), "--seconds", str(seconds), *arguments], rate_hz)
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
        try:
            status = subprocess.run(
                command,
                cwd=folder,
                env={**environment, "PYTHONPATH": os.pathsep.join(paths)},
                stderr=errors,
                timeout=60 + 40 * seconds,  # on a crowded machine it may get a twentieth of a core
            ).returncode
            outcome.faults += [f"it ended with status {status}"] * bool(status)
        except subprocess.TimeoutExpired as hang:
            outcome.faults.append(f"it hung for {hang.timeout:g} s")
        errors.seek(0)
        if said := errors.read().decode(errors="replace"):
            outcome.faults.append(f"it said:\n{said}")
        for path in Path(folder).glob("*.json"):
            _judge(json.loads(path.read_text()), outcome)
    if not outcome.samples_in_made_code:
        outcome.faults.append("no sample fell in the made code")
    return outcome


def _judge(profile, outcome):
    outcome.samples += sum(line["samples"] for line in profile["lines"])
    outcome.samples_in_made_code += samples_in_made_code(profile)
    outcome.wait_s += sum(line["wait_s"] or 0 for line in profile["lines"])
    outcome.await_s += sum(line["await_s"] or 0 for line in profile["lines"])
    outcome.allocated_bytes += sum(line["memory_at_peak_bytes"] or 0 for line in profile["lines"])
    outcome.lacks_fine_timers |= profile["sampled_on_ticks"]
    outcome.faults += wrong_frames(profile)
    outcome.faults += [text for text in profile["warnings"] if "scaleprof failed" in text]
