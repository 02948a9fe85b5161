"""`devices`, --device and --run-on, and the same from Python."""

import json
import sys

import pytest
import standin_nvml
from helpers import assert_refused
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof import DeviceError, run_on
from scaleprof._devices.backend import DeviceIdentity, Visibility
from scaleprof._devices.discovery import Answer
from scaleprof._devices.inventory import Inventory
from scaleprof._devices.vendors import Vendor

SHOW_VISIBLE = "import os; print(os.environ.get('CUDA_VISIBLE_DEVICES'))"


@pytest.fixture
def three_gpus(gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpus({}, {}, {})


@pytest.fixture
def uuids(scaleprof, three_gpus):
    return [
        each["uuid"] for each in json.loads(scaleprof("devices", "--json", env=three_gpus).stdout)
    ]


def watched(run):
    return [device["id"] for device in run.profile["devices"]]


def test_devices_lists_index_id_name_and_memory(scaleprof, three_gpus):
    run = scaleprof("devices", env={**three_gpus, "CUDA_VISIBLE_DEVICES": "1"})
    assert (run.returncode, run.stderr) == (0, "")
    assert " ".join(run.stdout.split("\n")[3].split()) == "2 nvidia:2 Stand-in GPU 16.0 GiB"
    listed = json.loads(scaleprof("devices", "--json", env=three_gpus).stdout)
    assert [(each["index"], each["id"], each["name"]) for each in listed] == [
        (index, f"nvidia:{index}", "Stand-in GPU") for index in range(3)
    ]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (standin_nvml.DRIVER_NOT_LOADED, "not loaded"),
        (standin_nvml.VERSION_MISMATCH, "version"),
        (standin_nvml.NO_PERMISSION, "permission"),
    ],
)
def test_devices_says_why_a_vendor_is_missing(scaleprof, gpus, error, reason):
    env = gpus({"init_error": error})
    run = scaleprof("devices", env=env)
    assert (run.returncode, run.stderr) == (0, "")
    assert "No accelerator" in run.stdout
    assert "NVIDIA: " in run.stdout
    assert reason in run.stdout.lower()
    run = scaleprof("devices", "--json", env=env)
    assert (json.loads(run.stdout), reason in run.stderr.lower()) == ([], True)
    assert_refused(scaleprof("--device", "0", "--", "true", env=env), "no accelerator", "NVIDIA: ")


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ([], ["nvidia:0", "nvidia:1", "nvidia:2"]),
        (["--device", "NVIDIA:1"], ["nvidia:1"]),
        (["--device", "2, 0"], ["nvidia:0", "nvidia:2"]),
        (["--device=1", "--device", "nvidia:01"], ["nvidia:1"]),
        (["--device", "None"], []),
    ],
)
def test_device_picks_what_is_watched_and_confines_nothing(
    profile_source, three_gpus, options, ids
):
    run = profile_source(SHOW_VISIBLE, *options, env=three_gpus)
    assert (watched(run), run.stdout) == (ids, "None\n")
    assert ("No accelerator was watched" in run.stderr) == (not ids)


def test_run_on_confines_by_uuid_in_the_order_given(profile_source, three_gpus, uuids):
    run = profile_source(SHOW_VISIBLE, "--run-on", "2,nvidia:0", env=three_gpus)
    assert (watched(run), run.stdout) == (["nvidia:0", "nvidia:2"], f"{uuids[2]},{uuids[0]}\n")


def test_run_on_none_hides_every_device(profile_source, three_gpus):
    run = profile_source(SHOW_VISIBLE, "--run-on", "none", env=three_gpus)
    assert (watched(run), run.stdout.strip() in ("", "-1")) == ([], True)


@pytest.mark.parametrize("option", [["--device"], ["--run-on"], ["monitor", "--device"]])
@pytest.mark.parametrize("device", ["65536", "-1", "nvidia:9", "foo", "0,", "amd:0"])
def test_a_device_that_does_not_exist_is_refused_with_those_that_do(
    scaleprof, three_gpus, option, device
):
    run = scaleprof(*option, device, "--", "echo", "ran", env=three_gpus)
    assert_refused(run, "there is no device", "0 = nvidia:0 (Stand-in GPU)", "2 = nvidia:2")


def test_the_python_functions(run_in_folder, three_gpus, uuids):
    code = f"""if True:
        import scaleprof, threading
        found = scaleprof.devices()
        print([(each.index, each.id) for each in found], type(found[0]) is scaleprof.Accelerator)
        try: scaleprof.run_on(7)
        except scaleprof.DeviceError as error: print("nvidia:2" in str(error))
        {SHOW_VISIBLE}
        for choice in (1, "NVIDIA:2", [found[0], 1]):
            chosen = scaleprof.run_on(choice)
            {SHOW_VISIBLE}
        print(chosen == found[:2], threading.active_count())
    """
    run = run_in_folder(sys.executable, "-c", code, env=three_gpus)
    assert run.stderr == ""
    assert run.stdout.splitlines() == [
        "[(0, 'nvidia:0'), (1, 'nvidia:1'), (2, 'nvidia:2')] True",
        *("True", "None"),
        *(uuids[1], uuids[2], f"{uuids[0]},{uuids[1]}"),
        "True 1",
    ]


@pytest.mark.parametrize("nothing", [None, [], b"\0", 0.0, [0, None]])
def test_run_on_refuses_what_names_no_device(nothing):
    with pytest.raises(DeviceError, match="names no device"):
        run_on(nothing)


def test_run_on_refuses_once_pytorch_has_started_its_gpus(run_in_folder, three_gpus):
    code = """if True:
        import scaleprof, sys, types
        sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
        scaleprof.run_on(0)
    """
    run = run_in_folder(sys.executable, "-c", code, env=three_gpus)
    assert "DeviceError: PyTorch has already started" in run.stderr


def answer(name, prefix, count=0, **fields):
    vendor = Vendor(name, prefix, "", bool, {name: "hidden"})
    identities = [DeviceIdentity(id=f"{prefix}:{n}") for n in range(count)]
    return Answer(vendor, identities, Visibility(set, lambda ids: {name: " ".join(ids)}), **fields)


def test_a_failed_driver_refuses_no_watching_and_shifts_no_index():
    failed = answer("A", "amd", absence="its driver crashed", has_failed=True)
    inventory = Inventory([answer("C", "nvidia", 1), failed, answer("I", "intel", 1)])
    assert inventory.ids_to_watch(["0,amd:03", "intel:0"]) == ["nvidia:0", "amd:3", "intel:0"]
    assert inventory.ids_to_watch(["0,1"]) is None
    assert inventory.confinement([]) == {"C": "", "A": "hidden", "I": ""}
    with pytest.raises(DeviceError, match=r"device 1 cannot be told.*A: its driver crashed"):
        inventory.choose(["1"])
    with pytest.raises(DeviceError, match="there is no device 'intel:1'"):
        inventory.ids_to_watch(["intel:1"])


def test_indexes_run_across_vendors_and_long_lists_are_shortened():
    absent = answer("I", "intel", absence="its driver is not loaded")
    inventory = Inventory([answer("A", "amd", 1), absent, answer("N", "neuron", 128)])
    assert inventory.confinement(inventory.choose(["1,101"])) == {"N": "neuron:0 neuron:100"}
    with pytest.raises(DeviceError, match=r"1 to 128 = neuron:0 to neuron:127.*I: its driver"):
        inventory.choose(["129"])
    with pytest.raises(DeviceError, match="cannot be combined"):
        inventory.choose(["none", "0"])
