"""The NVIDIA backend, through the real pynvml."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import distribution

import pytest
import standin_nvml
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof._devices.backend import BackendError
from scaleprof._devices.cuda_visibility import CudaGpu, visible_ids
from scaleprof._devices.nvml_bindings import bindings

GIB = 1 << 30
# The loader reads LD_LIBRARY_PATH only when a process starts.
WATCH = """
import dataclasses, json, os, sys, time
from scaleprof._devices.companion import Companion

companion = Companion(time.monotonic(), {7: 7}.get, environment=os.environ)
companion.start()
companion.wait_for_discovery()
time.sleep(float(sys.argv[1]))
companion.stop(time.monotonic())
report = companion.report()
print(json.dumps([list(map(dataclasses.asdict, report.devices)), report.warnings]))
"""


def watch(variables, seconds=0.3):
    command = [sys.executable, "-c", WATCH, str(seconds)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
    return tuple(json.loads(result.stdout))


def add_process(variables, pid, **settings):
    settings = {f"process_{name}": value for name, value in settings.items()}
    standin_nvml.set_gpu(log_path=variables["STANDIN_NVML_LOG"], held_by=pid, **settings)


def job_figures(device):
    pct = device["job_utilization_pct"]
    return device["used_by_job"], pct and round(pct, 6), device["job_peak_memory_bytes"]


@pytest.mark.timing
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


@pytest.mark.parametrize(
    "name",
    [
        "MIG-00000000-0000-0000-0001-000000000000",
        "MIG-GPU-00000000-0000-0000-0000-000000000000/2/0",
    ],
)
def test_a_mig_slice_has_its_own_memory_and_no_energy(gpus, name):
    variables = gpus({"mig_instances": 4, "memory_bytes": 3 * GIB}, {})
    add_process(variables, 7, memory_bytes=GIB // 2, instance=1)
    [device], warnings = watch(variables | {"CUDA_VISIBLE_DEVICES": name})
    assert (device["id"], device["utilization_pct"], warnings) == ("nvidia:0", None, [])
    assert (device["peak_memory_bytes"], device["total_memory_bytes"]) == (3 * GIB, 4 * GIB)
    assert job_figures(device) == (True, None, GIB // 2)
    assert (device["mean_power_w"], device["energy_j"]) == (pytest.approx(50), None)


def test_compute_instances_that_share_memory_count_it_once(gpus):
    [device], _ = watch(gpus({"mig_instances": 4, "compute_instances": 2, "memory_bytes": GIB}))
    assert (device["peak_memory_bytes"], device["total_memory_bytes"]) == (2 * GIB, 8 * GIB)


def test_grace_hoppers_energy_leaves_out_the_rest_of_the_module(gpus):
    [device], warnings = watch(gpus({"has_c2c_link": 1, "counter_extra_w": 110}))
    assert (device["energy_j"], warnings) == (pytest.approx(50 * device["idle_s"]), [])


def test_work_that_is_booked_to_the_mps_server_is_not_taken_for_idleness(gpus):
    variables = gpus({"utilization": 47, "window_s": 0.01})
    add_process(variables, 1, memory_bytes=30 << 20, utilization=47)
    add_process(variables, 7, memory_bytes=GIB, kind=standin_nvml.MPS_CLIENT)
    [device], _ = watch(variables)
    assert job_figures(device) == (True, None, GIB)


@pytest.mark.parametrize("early_535", [True, False])
def test_every_entry_of_a_long_process_list_is_read(gpus, early_535):
    variables = gpus({}, early_535=early_535)
    for pid in range(100, 170):
        add_process(variables, pid, memory_bytes=1 << 20)
    add_process(variables, 7, memory_bytes=GIB)
    [device], warnings = watch(variables)
    assert (job_figures(device), warnings) == ((True, None, GIB), [])


def test_a_name_that_is_not_text_is_unknown(gpus):
    [device], warnings = watch(gpus({"garbled_name": 1}))
    assert (device["name"], device["utilization_pct"], warnings) == (None, 0, [])


def test_power_is_the_instant_one_where_the_driver_has_it(gpus):
    loaded = {"utilization": 100, "power_window_s": 1000}  # whose mean has barely begun to rise
    devices, _ = watch(gpus(loaded, loaded | {"no_instant_power": 1}))
    assert [device["mean_power_w"] for device in devices] == pytest.approx([250, 50], abs=10)


def test_power_far_over_the_cards_limit_is_left_out(gpus):
    laptop = {"power_limit_w": 115, "no_energy": 1}
    devices, [warning] = watch(gpus(laptop | {"power_w": 593}, laptop | {"power_w": 140}))
    assert [device["mean_power_w"] for device in devices] == [None, pytest.approx(140)]
    assert warning.startswith("nvidia:0 gave an impossible power_w of 593 at ")


def test_a_gpu_that_supports_no_reading_says_so(gpus):
    kinds = ("utilization", "memory", "power", "energy", "processes")
    [device], [warning] = watch(gpus({f"no_{kind}": 1 for kind in kinds}))
    assert device["utilization_pct"] is None
    assert warning.startswith("nvidia:0 gave no utilization, memory or power")
    assert "Jetson" in warning


def run_backend(variables, code):
    prelude = """
from standin_nvml import *
from scaleprof._devices.backend import DeviceLostError
from scaleprof._devices.nvidia import NvidiaBackend
backend = NvidiaBackend()
backend.open()
def read(index=0):
    try:
        return backend.read(f"nvidia:{index}", full=True)
    except DeviceLostError as error:
        return f"lost: {error}"
"""
    command = [sys.executable, "-c", prelude + code]
    return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()


def test_a_call_that_worked_and_then_fails_is_a_loss(gpus):
    code = """
for index, error in enumerate([RESET_REQUIRED, UNKNOWN_ERROR, NO_PERMISSION]):
    read(index)
    set_gpu(index, error=error)
    print(read(index))
print(read(3))
read(4)
set_gpu(4, power_error=UNKNOWN_ERROR)
print(read(4).utilization_pct, read(4).power_w, *(trouble.what for trouble in read(4).troubles))
"""
    dead = {"reading_error": standin_nvml.UNKNOWN_ERROR}
    assert run_backend(gpus({}, {}, {}, dead, {}), code) == [
        "lost: it needs a reset",
        "lost: NVML says 'Unknown Error'",
        "lost: NVML says 'Insufficient Permissions'",
        "lost: NVML says 'Unknown Error'",
        "0.0 None lost its power reading",
    ]


def test_a_list_takes_one_call_and_the_further_kinds_are_asked_rarely(gpus):
    variables = gpus({"held_by": 7, "list_delay_s": 1e-4})
    run_backend(variables, "for _ in range(20): read()")
    calls = Counter(kind for kind, _ in standin_nvml.list_calls(variables["STANDIN_NVML_LOG"]))
    assert calls == {standin_nvml.COMPUTE: 20, standin_nvml.GRAPHICS: 2, standin_nvml.MPS_CLIENT: 2}


def test_a_reading_is_taken_after_the_slow_lists(gpus):
    code = """
import threading
threading.Timer(0.05, set_gpu, kwargs={"utilization": 100}).start()
print(read().power_w)
"""
    assert run_backend(gpus({"list_delay_s": 0.2}), code) == ["250.0"]


def test_a_renderer_is_listed_as_soon_as_its_memory_shows(gpus):
    code = """
read()
set_gpu(held_by=7, process_kind=GRAPHICS, memory_bytes=1 << 28)
read()
print([use.pid for use in read().processes])
"""
    assert run_backend(gpus({}), code) == ["[7]"]


@pytest.mark.timing
def test_slow_lists_hold_the_drivers_lock_for_a_small_part_of_the_time(gpus):
    variables = gpus(*[{"held_by": 7, "list_delay_s": 0.0045}] * 8)
    devices, _ = watch(variables, seconds=1.5)
    assert [device["used_by_job"] for device in devices] == [True] * 8
    # Three lists of each GPU at first, one for each 0.9 s, and one at the end.
    times_s = [time_s for _, time_s in standin_nvml.list_calls(variables["STANDIN_NVML_LOG"])]
    assert len(times_s) <= 8 * (4 + (times_s[-1] - times_s[0]) / 0.9)


def with_site_folder(variables, folder):
    return variables | {"PYTHONPATH": f"{folder}{os.pathsep}{variables['PYTHONPATH']}"}


def test_another_package_named_pynvml_is_left_alone(gpus, tmp_path):
    """PyPI's pynvml 11 is a folder, whose copy of `nvmlLib` stays None."""
    package = tmp_path / "site" / "pynvml"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from .nvml import *\n")
    shutil.copy(distribution("nvidia-ml-py").locate_file("pynvml.py"), package / "nvml.py")
    variables = with_site_folder(gpus({"held_by": 7}), package.parent)
    code = "print(read().processes[0].pid)\nimport pynvml\nprint(pynvml.__file__)"
    assert run_backend(variables, code) == ["7", str(package / "__init__.py")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("def nvmlInit(): pass", "overwritten by an older package"), (None, "has been removed")],
)
def test_damaged_bindings_give_the_cause_and_the_cure(monkeypatch, tmp_path, source, cause):
    metadata = tmp_path / "nvidia_ml_py-13.0.dist-info"
    metadata.mkdir()
    if source:
        (tmp_path / "pynvml.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(BackendError, match=f"{cause}.*pip install --force-reinstall nvidia-ml-py"):
        bindings.__wrapped__()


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
    visible_ids, confinement = backend.visibility()
    variables = confinement(ids)
    print(variables["CUDA_VISIBLE_DEVICES"], visible_ids(variables) == set(ids))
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
    assert visible_ids(gpus, environment) == set(expected)


def test_an_index_among_unlike_gpus_is_trusted_only_in_pci_order():
    gpus = [CudaGpu("a", "T4", "GPU-1"), CudaGpu("b", "H100", "GPU-2")]
    environment = {"CUDA_VISIBLE_DEVICES": "0"}
    assert visible_ids(gpus, environment) == {"a", "b"}
    assert visible_ids(gpus, environment | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == {"a"}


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
