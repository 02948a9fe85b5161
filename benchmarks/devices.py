"""Measures what watching many devices costs: the CPU of the launcher and its helper, and memory.

The devices are the stand-ins of the tests, so a real driver's own time is not in the figures.
Exits 1 if a target is missed. Run it on an otherwise idle machine.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the launcher
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import standin_neuron
import standin_nvml

from scaleprof._activity import SPAN_DELAY_S, Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading
from scaleprof._devices.ledger import Ledger

TARGET_CPU_PCT = 2.0
TARGET_MEMORY_MB = 50
WEEK_S = 7 * 24 * 3600
# Devices, and seconds between readings. Their full rate would take hours to simulate.
WEEKS = ((1, 1), (8, 10), (128, 120))

# It measures its parent, the launcher, and the vendor's helper process, once the start-up is over.
BUSY_SCRIPT = """
import contextlib, os, sys, time

def helpers():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
            if b"helper_main.py\\0%d\\0" % os.getppid() in command.read():
                yield int(pid)

def profiler_cpu_s():
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # as clock_getcpuclockid()

def work(seconds):
    until_s = time.monotonic() + seconds
    while time.monotonic() < until_s:
        numbers = [number * number for number in range(2000)]
        text = ",".join(map(str, numbers))
        parts = text.split(",")
        parts.sort()
        # more work
        sum(map(int, parts))

if "STANDIN_NVML_LOG" in os.environ:
    import standin_nvml
    for gpu in range(8):
        standin_nvml.set_gpu(
            gpu, held_by=os.getpid(), process_memory_bytes=1 << 30, process_utilization=70
        )
if "STANDIN_NEURON" in os.environ:
    import standin_neuron
    for core in range(128):
        standin_neuron.set_core(core, 70)
work(4)
pids = [os.getppid(), *helpers()]
cpu_s, began_s = profiler_cpu_s(), time.monotonic()
work(float(sys.argv[1]))
print(100 * (profiler_cpu_s() - cpu_s) / (time.monotonic() - began_s), len(pids) - 1)
"""


def launcher_cpu_pct(device_count: int, seconds: float, extra_lines: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        more_work = "        sum(range(3000))\n" * extra_lines
        Path(folder, "busy.py").write_text(BUSY_SCRIPT.replace("        # more work\n", more_work))
        options, variables = ["--quiet", "-o", "profile.json"], {}
        if device_count == 8:
            gpus = [{"utilization": 70, "memory_bytes": 1 << 30, "temperature_c": 60}] * 8
            variables = standin_nvml.environment(standin_nvml.build(folder), f"{folder}/log", gpus)
        elif device_count == 128:
            variables = standin_neuron.environment(folder, cores=128)
        else:
            options += ["--device", "none"]
        command = [sys.executable, "-m", "scaleprof", *options, "busy.py", str(seconds)]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | variables)
        devices = json.loads(Path(folder, "profile.json").read_text())["devices"]
        watched = sum(bool(device["used_by_job"] and device["busy_s"]) for device in devices)
        if watched != device_count:
            sys.exit(f"{watched} devices were watched in place of {device_count}")
        cpu_pct, helper_count = output.split()
        if int(helper_count) != bool(device_count):
            sys.exit(f"{int(helper_count)} helper processes were measured")
        return float(cpu_pct)


def cpu_is_within_target(options: argparse.Namespace) -> bool:
    rows = [
        [launcher_cpu_pct(count, options.seconds, options.extra_lines) for count in (0, 8, 128)]
        for _ in range(options.rounds)
    ]
    print(f"Launcher with no device: {statistics.median(row[0] for row in rows):.2f}% of one core")
    is_met = True
    for column, label in ((1, "8 GPUs"), (2, "128 NeuronCores")):
        extra_pct = statistics.median(row[column] - row[0] for row in rows)
        print(f"{label}: {extra_pct:+.2f}% (target: under {TARGET_CPU_PCT:g}%)")
        is_met &= extra_pct < TARGET_CPU_PCT
    return is_met


def peak_rss_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def simulate_week(device_count: int, period_s: int) -> tuple[float, bool]:
    """The growth of peak memory in MB, and whether the totals are exact."""
    before_mb = peak_rss_mb()
    ledger = Ledger(0.0, pids_are_comparable=True)
    device_ids = [f"simulated:{index}" for index in range(device_count)]
    for device_id in device_ids:
        ledger.add_device(DeviceIdentity(id=device_id), poll_period_s=period_s)
    ticks = WEEK_S // period_s
    thread, pct_sum, power_sum = ThreadKey(7, 0, True), 0, 0
    for tick in range(1, ticks + 1):
        time_s, pct, power_w = tick * period_s, tick * 37 % 101, 100 + tick % 211
        pct_sum, power_sum = pct_sum + pct, power_sum + power_w
        memory_bytes = 1 << 36 if tick == ticks // 3 else tick
        reading = Reading(
            utilization_pct=pct,
            memory_bytes=memory_bytes,
            power_w=power_w,
            voltage_v=0.9,
            temperature_c=60,
            processes=(ProcessUse(pid=7, memory_bytes=memory_bytes, utilization_pct=pct),),
        )
        for device_id in device_ids:
            ledger.add_reading(device_id, time_s, reading, {7: 7})
        ledger.add_spans([Span(time_s - 1, time_s, thread, ("train.py", tick % 50), False)])
        ledger.advance(time_s - SPAN_DELAY_S)
    ledger.finish(WEEK_S)
    report = ledger.report()
    is_exact = not report.warnings and all(
        device.peak_memory_bytes == device.job_peak_memory_bytes == 1 << 36
        and math.isclose(device.utilization_pct, pct_sum / ticks)
        and math.isclose(device.job_utilization_pct, pct_sum / ticks)
        and math.isclose(device.mean_power_w, power_sum / ticks)
        and math.isclose(device.energy_j, power_sum * period_s)
        for device in report.devices
    )
    return peak_rss_mb() - before_mb, is_exact


def memory_is_within_target() -> bool:
    is_met = True
    for device_count, period_s in WEEKS:
        with multiprocessing.get_context("fork").Pool(1) as pool:  # for a fresh peak
            growth_mb, is_exact = pool.apply(simulate_week, (device_count, period_s))
        print(
            f"A week of {device_count} device(s), read every {period_s} s: {growth_mb:.1f} MB"
            f" (target: under {TARGET_MEMORY_MB}), totals {'exact' if is_exact else 'WRONG'}"
        )
        is_met &= growth_mb < TARGET_MEMORY_MB and is_exact
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cpu", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds",
        type=float,
        default=6,
        help="measured time; over 6 s takes in fits and checkpoints",
    )
    parser.add_argument("--extra-lines", type=int, default=0, help="hot lines beside the five")
    options = parser.parse_args()
    cpu_is_met = options.only == "memory" or cpu_is_within_target(options)
    memory_is_met = options.only == "cpu" or memory_is_within_target()
    return 0 if cpu_is_met and memory_is_met else 1


if __name__ == "__main__":
    sys.exit(main())
