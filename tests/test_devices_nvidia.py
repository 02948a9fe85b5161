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

from scaleprof._devices.cuda_visibility import CudaGpu, visible_gpu_ids

GIB = 1 << 30
# The loader reads LD_LIBRARY_PATH only when a process starts.
WATCH = """
import dataclasses, json, os, time
from scaleprof._devices.companion import Companion
import pynvml

companion = Companion(time.monotonic(), {7: 7}.get, environment=os.environ)
companion.start()
time.sleep(0.3)
companion.stop(time.monotonic())
report = companion.report()
print(json.dumps([list(map(dataclasses.asdict, report.devices)), report.warnings]))
"""


def watch(variables):
    command = [sys.executable, "-c", WATCH]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
    return tuple(json.loads(result.stdout))


def add_process(variables, pid, **settings):
    settings = {f"process_{name}": value for name, value in settings.items()}
    standin_nvml.set_gpu(log_path=variables["STANDIN_NVML_LOG"], held_by=pid, **settings)


def job_figures(device):
    pct = device["job_utilization_pct"]
    return device["used_by_job"], pct and round(pct, 6), device["job_peak_memory_bytes"]


def test_each_gpu_is_identified_and_read(gpus):
    busy = {"utilization": 75, "memory_bytes": 5 << 30, "held_by": 7, "window_s": 0.001}
    busy["temperature_c"] = 61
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
    assert set(device["timeline"]["temperature_c"]) - {None} == {61}
    assert not {"temperature_c", "voltage_v"} & idle["timeline"].keys()


def test_a_driver_without_the_newer_symbols_gives_what_it_has(gpus):
    variables = gpus({"memory_bytes": 1 << 30, "held_by": 1}, old_driver=True)
    add_process(variables, 7, memory_bytes=GIB // 2, utilization=30)
    [device], warnings = watch(variables)
    assert warnings == []
    assert device["peak_memory_bytes"] == (1 << 30) + standin_nvml.RESERVED_BYTES
    assert device["energy_j"] == pytest.approx(50 * device["idle_s"])
    assert job_figures(device) == (True, None, GIB // 2)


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


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"memory_bytes": GIB, "utilization": 30}, {"utilization": 50}, (True, 30, GIB)),
        ({"memory_bytes": GIB}, {"utilization": 50}, (True, 0, GIB)),
        ({}, {}, (True, None, None)),
        ({"utilization": 30, "is_stale": 1}, {}, (True, None, None)),
        ({"memory_bytes": 0, "utilization": 30, "sampled_as": 4242}, {}, (True, None, None)),
    ],
    ids=["beside a tenant", "idle", "no samples", "stale samples", "container"],
)
def test_the_jobs_part_is_told_apart_from_a_tenants(gpus, ours, theirs, expected):
    variables = gpus({"utilization": 80, "memory_bytes": 5 * GIB, "window_s": 0.01})
    add_process(variables, 1, memory_bytes=4 * GIB, **theirs)
    add_process(variables, 7, **ours)
    [device], warnings = watch(variables)
    assert (job_figures(device), device["peak_memory_bytes"], warnings) == (expected, 5 * GIB, [])


def test_a_process_over_100_percent_is_left_out(gpus):
    variables = gpus({"utilization": 80, "window_s": 0.01})
    add_process(variables, 7, memory_bytes=GIB, utilization=4000)
    [device], [warning] = watch(variables)
    assert job_figures(device) == (True, None, GIB)
    assert warning.startswith("nvidia:0 gave an impossible process utilization_pct of 4000 at ")


def test_mig_instances_count_towards_their_parent(gpus):
    variables = gpus({"mig_instances": 2, "memory_bytes": GIB}, {})
    add_process(variables, 7, memory_bytes=GIB // 2, instance=1)
    visible = {"CUDA_VISIBLE_DEVICES": "MIG-00000000-0000-0000-0001-000000000000"}
    [device], warnings = watch(variables | visible)
    assert (device["id"], device["utilization_pct"], warnings) == ("nvidia:0", None, [])
    assert (device["peak_memory_bytes"], device["total_memory_bytes"]) == (2 * GIB, 8 * GIB)
    assert job_figures(device) == (True, None, GIB // 2)
    assert device["mean_power_w"] == pytest.approx(50)


def test_unified_memory_is_unknown_but_the_jobs_own_is_not(gpus):
    variables = gpus({"unified_memory": 1, "memory_bytes": GIB})
    add_process(variables, 7, memory_bytes=40 * GIB)
    [device], warnings = watch(variables)
    assert (device["peak_memory_bytes"], device["total_memory_bytes"], warnings) == (None, None, [])
    assert device["job_peak_memory_bytes"] == 40 * GIB


def test_gpus_that_are_all_forbidden_give_the_reason(gpus):
    devices, [warning] = watch(gpus({"error": standin_nvml.NO_PERMISSION}))
    assert devices == []
    assert "no permission" in warning


def test_confinement_is_by_uuid(gpus):
    code = """
from scaleprof._devices.nvidia import NvidiaBackend
backend = NvidiaBackend()
backend.open()
for ids in (["nvidia:1", "nvidia:0", "nvidia:1"], ["nvidia:2"], []):
    variables = backend.confinement(ids)
    print(variables["CUDA_VISIBLE_DEVICES"], backend.visible_ids(variables) == set(ids))
"""
    variables = os.environ | gpus({}, {}, {"mig_instances": 1})
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    stem = "00000000-0000-0000-0000-00000000000"
    assert output.splitlines() == [f"GPU-{stem}1,GPU-{stem}0 True", f"MIG-{stem}2 True", " True"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, "abc"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        (" 2 , 0", "ac"),
        ("0,2,-1,1", "ac"),
        ("1,3,0", "b"),
        ("0,1,0", ""),
        ("0,GPU-22", "a"),
        ("GPU-22,0", "c"),
        ("GPU-1", ""),  # not unique
        ("GPU-1A,GPU-22", "ac"),
        ("MIG-33,MIG-44", "c"),
        ("MIG-GPU-22/1/0", "c"),
    ],
)
def test_cuda_visible_devices(setting, expected):
    gpus = [
        CudaGpu("a", "A100", "GPU-1a"),
        CudaGpu("b", "A100", "GPU-1b"),
        CudaGpu("c", "A100", "GPU-22", ("MIG-33", "MIG-44")),
    ]
    environment = {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    assert visible_gpu_ids(gpus, environment) == set(expected)


def test_an_index_among_unlike_gpus_is_trusted_only_in_pci_order():
    gpus = [CudaGpu("a", "T4", "GPU-1"), CudaGpu("b", "H100", "GPU-2")]
    environment = {"CUDA_VISIBLE_DEVICES": "0"}
    assert visible_gpu_ids(gpus, environment) == {"a", "b"}
    assert visible_gpu_ids(gpus, environment | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == {"a"}


@pytest.mark.hardware
def test_real_gpus_match_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=name,uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True)
    if not listing or listing.returncode != 0 or not listing.stdout.strip():
        pytest.skip("no NVIDIA GPU")
    indices = ",".join(map(str, range(len(listing.stdout.splitlines()))))
    devices, warnings = watch({"CUDA_VISIBLE_DEVICES": indices})
    assert warnings == []
    devices = [device for device in devices if device["id"].startswith("nvidia:")]
    for device, row in zip(devices, listing.stdout.splitlines(), strict=True):
        name, uuid, total_mib = row.rsplit(", ", 2)
        assert (device["name"], device["uuid"]) == (name, uuid)
        expected = int(total_mib) << 20 if total_mib.isdigit() else None
        assert device["total_memory_bytes"] == pytest.approx(expected, abs=1 << 20)
