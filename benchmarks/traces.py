"""Measures `scaleprof import` beside torch-tb-profiler 0.4.3, and on a trace of 1 GB.

The plugin is installed into a temporary environment, which needs a package index. Both read the
V100 trace in ../shared, or a made-up trace where that is absent. The large trace is made up, with
Python stacks, whose events are the smallest that Kineto writes and so the most for its size.
Exits 1 if a target is missed. Run it on an otherwise idle machine.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LEAST_SPEED_UP = 2.0
MOST_MEMORY_SHARE = 0.25
LARGE_BYTES = 10**9
MOST_LARGE_MEMORY_BYTES = 1e9
MOST_SLOWDOWN_PER_BYTE = 1.3  # from a tenth of the size to the whole

V100 = Path(__file__).resolve().parents[2] / "shared/devices/samples/kineto"
V100 /= "v100_resnet50_2021.json.gz"
PLUGIN = """
import sys
from torch_tb_profiler.profiler.data import RunProfileData
from torch_tb_profiler.profiler.run_generator import RunGenerator
data = RunProfileData.parse("worker", 0, sys.argv[1], sys.argv[2])
assert RunGenerator("worker", 0, data).generate_run_profile().gpu_summary
"""

LAYERS = 200
LAYER_US = 100
MAIN, AUTOGRAD = 4000, 4001


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s ({self.cpu_s:.2f} s of CPU), {self.peak_bytes / 1e6:.0f} MB"


def measure(*command: object) -> Usage:
    started_s = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    cpu_s = usage.ru_utime + usage.ru_stime
    return Usage(time.monotonic() - started_s, cpu_s, usage.ru_maxrss * 1024)


def measure_import(trace: Path, result: Path) -> Usage:
    return measure(sys.executable, "-m", "scaleprof", "import", trace, "-o", result)


def span(category: str, name: str, tid: int, ts: float, dur: float, args: str = "") -> str:
    pid = 0 if category == "kernel" else MAIN
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {ts:.3f}, "dur": {dur:.3f},\n    "args": {{\n      {args}\n    }}\n  }},\n'
    )


def operator(name: str, tid: int, ts: float, sequence: int, number: int) -> Iterator[str]:
    link = f'"Sequence number": {sequence}, "Fwd thread id": {int(tid == AUTOGRAD)}'
    ids = f'"External id": {number}, "correlation": {number + 1}'
    figures = '"device": 0, "stream": 7, "blocks per SM": 0.75, "est. achieved occupancy %": 50'
    yield span("cpu_op", name, tid, ts + 20, 60, f'"External id": {number}, {link}')
    yield span("cpu_op", "aten::empty", tid, ts + 25, 5, f'"External id": {number + 1}')
    yield span("cuda_runtime", "cudaLaunchKernel", tid, ts + 40, 10, ids)
    yield span("kernel", f"gemm_{sequence % 40}", 7, ts + 55, LAYER_US / 2, f"{ids}, {figures}")


def training_step(step: int, numbers: Iterator[int]) -> Iterator[str]:
    half_us = LAYERS * LAYER_US
    start = 4458676416788 + 2 * half_us * step
    yield span("user_annotation", f"ProfilerStep#{step}", MAIN, start, 2 * half_us)
    yield span("python_function", "train.py(40): backward", MAIN, start + half_us, half_us)
    for layer in range(LAYERS):
        ts, sequence = start + LAYER_US * layer, step * LAYERS + layer
        names = [f"nn.Module: Block_{layer}", f"model.py({10 * (layer % 20) + 1}): forward"]
        names += [f"torch/nn/modules/module.py({line}): call" for line in range(1, 7)]
        for depth, name in enumerate(names):
            ids = f'"Python parent id": {next(numbers)}, "Python id": {next(numbers)}'
            yield span("python_function", name, MAIN, ts + depth, LAYER_US - 2 * depth, ids)
        yield from operator("aten::linear", MAIN, ts, sequence, next(numbers))
        yield from operator("AddmmBackward0", AUTOGRAD, ts + half_us, sequence, next(numbers))


def write_trace(path: Path, least_bytes: int) -> int:
    """Returns the number of its kernels."""
    numbers, steps = itertools.count(1, 2), 0
    gpu = {"id": 0, "name": "GPU", "totalGlobalMem": 2**35, "computeMajor": 8, "computeMinor": 0}
    with path.open("w") as file:
        file.write(f'{{"schemaVersion": 1, "deviceProperties": [{json.dumps(gpu)}],\n')
        file.write('"traceEvents": [\n')
        while file.tell() < least_bytes:
            file.writelines(training_step(steps, numbers))
            steps += 1
        file.write('  {"name": "Record Window End", "ph": "i", "pid": "", "tid": "", "ts": 0}\n]}')
    return 2 * LAYERS * steps


def beside_the_plugin(folder: Path) -> bool:
    trace = V100
    if not trace.exists():
        write_trace(trace := folder / "small.json", 35 * 10**6)
    subprocess.run([sys.executable, "-m", "venv", folder / "plugin"], check=True)
    python = folder / "plugin/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "torch-tb-profiler==0.4.3"], check=True)
    rounds = [
        (measure(python, "-c", PLUGIN, trace, folder), measure_import(trace, folder / "out.json"))
        for _ in range(5)
    ]
    theirs, ours = map(min, zip(*rounds, strict=True))
    speed_up, share = theirs.wall_s / ours.wall_s, ours.peak_bytes / theirs.peak_bytes
    print(f"{trace.name}, best of 5: torch-tb-profiler {theirs}; scaleprof {ours}")
    print(f"  {speed_up:.1f} times as fast (target {LEAST_SPEED_UP:g})")
    print(f"  in {share:.0%} of the memory (target {MOST_MEMORY_SHARE:.0%})")
    return speed_up >= LEAST_SPEED_UP and share <= MOST_MEMORY_SHARE


def on_a_large_trace(folder: Path) -> bool:
    usages = []
    for size in (LARGE_BYTES // 10, LARGE_BYTES):
        kernel_count = write_trace(folder / "large.json", size)
        usages.append(measure_import(folder / "large.json", folder / "out.json"))
        (device,) = json.loads((folder / "out.json").read_text())["devices"]
        assert (device["kernel_count"], round(device["utilization_pct"])) == (kernel_count, 50)
        print(f"{size / 1e6:.0f} MB with {kernel_count} kernels: {usages[-1]}")
    slowdown = usages[1].cpu_s / (10 * usages[0].cpu_s)
    print(f"  {slowdown:.2f} times the CPU time for each byte (target {MOST_SLOWDOWN_PER_BYTE})")
    print(f"  memory target: {MOST_LARGE_MEMORY_BYTES / 1e6:.0f} MB")
    return slowdown <= MOST_SLOWDOWN_PER_BYTE and usages[1].peak_bytes < MOST_LARGE_MEMORY_BYTES


def main() -> int:
    parts = {"plugin": beside_the_plugin, "large": on_a_large_trace}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        results = [run(Path(folder)) for name, run in parts.items() if only in (None, name)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
