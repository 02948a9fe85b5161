"""A training loop that tells a stand-in driver its load, for runs of the whole product."""

TRUE_PCT = {"load": 0, "train": 95, "log": 0}
SHARES = {"load": 0.3, "train": 0.5, "log": 0.2}

_PRELUDES = {
    "nvidia": """\
from standin_nvml import set_gpu
set_gpu(held_by=os.getpid())
set_load = lambda pct: set_gpu(utilization=pct)
""",
    "neuron": """\
from standin_neuron import set_core
set_load = lambda pct: set_core(0, pct)
""",
}
_WAYS = {
    "waits": "time.sleep(length_s)",
    "runs": "while time.monotonic() < due_s: pass",
}


def source(vendor, step_s, seconds, ways=("waits",) * 3):
    """Each line's time varies by a fifth either way, and its name is in a comment."""
    lines = [
        "import os, random, time",
        _PRELUDES[vendor],
        f"end_s = time.monotonic() + {seconds}",
        "while time.monotonic() < end_s:",
    ]
    for (name, pct), way in zip(TRUE_PCT.items(), ways, strict=True):
        length = f"{step_s * SHARES[name]} * random.uniform(0.8, 1.2)"
        lines.append(
            f"    set_load({pct}); length_s = {length}; due_s = time.monotonic() + length_s"
        )
        lines.append(f"    {_WAYS[way]}  # {name}")
    return "\n".join(lines) + "\n"
