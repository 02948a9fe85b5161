"""The NVIDIA backend, through the real pynvml."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys

import pytest
import standin_nvml
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

# The loader reads LD_LIBRARY_PATH only when a process starts.
WATCH = """
import dataclasses, json, os, time
from scaleprof._devices.companion import Companion
import pynvml

companion = Companion(time.monotonic(), {7: 7}.get, environment=os.environ)
companion.start()
time.sleep(0.3)
companion.stop(time.monotonic())
print(json.dumps(dataclasses.asdict(companion.report())))
"""


def watch(variables):
    command = [sys.executable, "-c", WATCH]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
    report = json.loads(result.stdout)
    return report["devices"], report["warnings"]


def test_each_gpu_is_identified_and_read(gpus):
    busy = {"utilization": 75, "memory_bytes": 5 << 30, "held_by": 7, "window_s": 0.001}
    (idle, device), warnings = watch(gpus({}, busy))
    assert warnings == []
    assert (idle["id"], idle["utilization_pct"], idle["used_by_job"]) == ("nvidia:0", 0, False)
    assert (device["id"], device["name"], device["used_by_job"]) == (
        "nvidia:1",
        "Stand-in GPU",
        True,
    )
    assert device["uuid"] == "GPU-00000000-0000-0000-0000-000000000001"
    assert (device["peak_memory_bytes"], device["total_memory_bytes"]) == (5 << 30, 16 << 30)
    assert (device["utilization_pct"], device["mean_power_w"]) == pytest.approx((75, 200))
    watched_s = device["busy_s"] + device["idle_s"]
    assert device["energy_j"] == pytest.approx(200 * watched_s, rel=0.4)
    assert device["mean_voltage_v"] is None


def test_a_driver_without_the_newer_symbols_gives_what_it_has(gpus):
    [device], warnings = watch(gpus({"memory_bytes": 1 << 30, "held_by": 7}, old_driver=True))
    assert warnings == []
    assert device["peak_memory_bytes"] == (1 << 30) + standin_nvml.RESERVED_BYTES
    assert device["energy_j"] == pytest.approx(50 * device["idle_s"])
    assert device["used_by_job"] is None


def test_each_reading_can_be_unsupported_on_its_own(gpus):
    unknown_by_setting = {
        "no_utilization": {"utilization_pct", "busy_s", "idle_s"},
        "no_memory": {"peak_memory_bytes", "total_memory_bytes"},
        "no_power": set(),  # the counter stands in
        "no_energy": set(),
        "no_processes": {"used_by_job"},
    }
    devices, warnings = watch(gpus(*({name: 1, "held_by": 7} for name in unknown_by_setting)))
    keys = {"energy_j", "mean_power_w"}.union(*unknown_by_setting.values())
    unknown = [{key for key in keys if device[key] is None} for device in devices]
    assert unknown == list(unknown_by_setting.values())
    assert warnings == []


def test_a_lost_gpu_is_listed_and_a_forbidden_one_is_not(gpus):
    errors = [standin_nvml.GPU_IS_LOST, standin_nvml.NO_PERMISSION, 0]
    devices, [warning] = watch(gpus(*({"error": error} for error in errors)))
    figures = [(device["id"], device["utilization_pct"]) for device in devices]
    assert figures == [("nvidia:0", None), ("nvidia:2", 0)]
    assert warning.startswith("nvidia:0 was lost")


def test_a_driver_that_is_not_loaded_is_silent(gpus):
    assert watch(gpus({"init_error": standin_nvml.DRIVER_NOT_LOADED})) == ([], [])


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml") is not None, reason="NVML is installed")
def test_a_machine_without_the_library_is_silent():
    assert watch({}) == ([], [])


def test_a_broken_driver_gives_one_warning(gpus):
    devices, [warning] = watch(gpus({"init_error": standin_nvml.VERSION_MISMATCH}))
    assert devices == []
    assert "NVIDIA devices are not watched" in warning
    assert "mismatch" in warning


@pytest.mark.hardware
def test_real_gpus_match_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=name,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True)
    if not listing or listing.returncode != 0 or not listing.stdout.strip():
        pytest.skip("no NVIDIA GPU")
    devices, warnings = watch({})
    assert warnings == []
    for device, row in zip(devices, listing.stdout.splitlines(), strict=True):
        name, uuid, total_mib = row.rsplit(", ", 2)
        assert (device["name"], device["uuid"]) == (name, uuid)
        expected = int(total_mib) << 20 if total_mib.isdigit() else None
        assert device["total_memory_bytes"] == pytest.approx(expected, abs=1 << 20)
