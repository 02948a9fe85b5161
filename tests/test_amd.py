"""The AMD backend on stand-in sysfs trees."""

import errno
import os
import shutil

import pytest
from standin_sysfs import GIB, Machine, write_files

from scaleprof._devices import presence, rocm_smi
from scaleprof._devices.amd import AmdBackend
from scaleprof._devices.backend import (
    BackendError,
    DeviceIdentity,
    DeviceLostError,
    ProcessUse,
    Reading,
)
from scaleprof._devices.vendors import installed_vendors
from scaleprof._errors import UsageError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(tmp_path))
    for module in (presence, rocm_smi):
        monkeypatch.setattr(module, "ROCM_TOOLS_FOLDER", str(tmp_path))
    return machine


@pytest.fixture
def card(machine):
    return machine.add_amd("0000:03:00.0", unique_id="00c0ffee12345678")


def opened():
    backend = AmdBackend()
    backend.open()
    return backend


def read(backend=None, device_id="amd:0"):
    return (backend or opened()).read(device_id, full=True)


def refuse(patch, error_number, *name_parts):
    """Root can read any file, and no plain file answers EBUSY."""
    real_open = os.open

    def refusing_open(path, *arguments, **keywords):
        if any(part in os.path.basename(path) for part in name_parts):
            raise OSError(error_number, os.strerror(error_number))
        return real_open(path, *arguments, **keywords)

    patch.setattr(os, "open", refusing_open)


def test_only_the_cards_vendors_are_looked_for(machine):
    def vendors():
        return [vendor.name for vendor in installed_vendors(["amd:0", "intel:0"])]

    machine.add_card("0000:01:00.0", "0x1a03", "ast")
    machine.add_pci_device("0000:00:01.0", "0x8086", pci_class="0x060400")
    assert vendors() == []
    machine.add_pci_device("0000:03:00.0", "0x1002", pci_class="0x120000")
    assert vendors() == ["AMD"]
    machine.add_intel("0000:4d:00.0").set(vendor=None, **{"class": None})
    assert vendors() == ["AMD", "Intel"]


def test_identity_and_readings(card):
    backend = AmdBackend()
    assert backend.open() == [
        DeviceIdentity(
            id="amd:0",
            uuid="GPU-00c0ffee12345678",
            name="Radeon PRO W6800",
            total_memory_bytes=16 * GIB,
        )
    ]
    assert read(backend) == Reading(
        utilization_pct=40,
        memory_bytes=2 * GIB,
        power_w=120,
        voltage_v=0.9,
        temperature_c=55,
        processes=(),
    )
    card.set(gpu_busy_percent=97)
    quick = backend.read("amd:0", full=False)
    assert quick == Reading(utilization_pct=97, memory_bytes=2 * GIB, power_w=120)


def test_ids_follow_pci_order_and_skip_other_vendors(machine):
    machine.add_amd("0001:01:00.0", number=0, name="third")
    machine.add_amd("0000:c3:00.0", number=2, name="second")
    machine.add_amd("0000:0a:00.0", number=10, name=None)
    machine.add_card("0000:01:00.0", "0x10de", "nvidia", number=1)
    assert [(each.id, each.name) for each in AmdBackend().open()] == [
        ("amd:0", "AMD GPU 0x73a3"),
        ("amd:1", "second"),
        ("amd:2", "third"),
    ]


@pytest.mark.parametrize(
    "mark", [{"vendor": "0x1002"}, {"uevent": "DRIVER=amdgpu"}, {"uevent": "PCI_ID=1002:73A3"}]
)
def test_minimal_tree(machine, mark):
    for number in (10, 2):
        folder = machine.sysfs / f"class/drm/card{number}/device"
        write_files(folder, gpu_busy_percent=number, **mark)
    backend = opened()
    assert read(backend, "amd:0") == Reading(utilization_pct=2)
    assert read(backend, "amd:1") == Reading(utilization_pct=10)


@pytest.mark.parametrize("content", [None, "", "N/A", "1e", "\xff", "9" * 21])
def test_a_bad_file_costs_only_its_own_reading(card, content):
    backend = opened()
    card.set(gpu_busy_percent=content)
    card.set_sensors(in0_input=content)
    assert read(backend) == Reading(
        memory_bytes=2 * GIB, power_w=120, temperature_c=55, processes=()
    )


def test_impossible_values_are_passed_on_to_be_warned_of(card):
    card.set(gpu_busy_percent=-3)
    assert read().utilization_pct == -3


def test_mi300_has_other_sensors_and_no_voltage(card):
    card.set_sensors(power1_average=None, in0_input=None, temp1_input=None, power1_input=7 * 10**8)
    reading = read()
    assert (reading.power_w, reading.voltage_v, reading.temperature_c) == (700, None, 61)


@pytest.mark.parametrize(("vram_total", "northbridge_mv"), [(GIB // 2, None), (4 * GIB, 700)])
def test_an_apu_counts_gtt(machine, card, vram_total, northbridge_mv):
    card.set(mem_info_vram_total=vram_total, mem_info_vram_used=GIB // 4, mem_info_gtt_used=9 * GIB)
    card.set_sensors(in1_input=northbridge_mv)
    machine.hold_amd(card, pid=7, vram_bytes=0)
    backend = AmdBackend()
    assert backend.open()[0].total_memory_bytes == vram_total + 32 * GIB
    assert read(backend).memory_bytes == 9.25 * GIB
    assert read(backend).processes == (ProcessUse(pid=7),)


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EBUSY])
def test_a_suspended_card_is_unknown_until_it_wakes(card, monkeypatch, error_number):
    with monkeypatch.context() as patch:
        refuse(patch, error_number, "gpu_busy", "_input", "_average", "_used")
        backend = opened()
        assert read(backend) == Reading(processes=())
    assert read(backend).power_w == 120


def test_an_unplugged_card_is_lost_alone(machine, card):
    machine.add_amd("0000:04:00.0")
    backend = opened()
    card.unplug()
    with pytest.raises(DeviceLostError):
        read(backend)
    assert read(backend, "amd:1").utilization_pct == 40


def test_no_trace_of_amd(machine):
    machine.add_pci_device("0000:03:00.1", "0x1002", pci_class="0x040300")  # a sound device
    assert AmdBackend().open() == []
    shutil.rmtree(machine.sysfs)
    assert AmdBackend().open() == []


@pytest.mark.parametrize(
    ("driver", "pci_class", "reason", "is_routine"),
    [
        (None, "0x030000", "amdgpu driver is not loaded", False),
        (None, "0x120000", "amdgpu driver is not loaded", False),
        ("vfio-pci", "0x038000", "bound to vfio-pci", True),
    ],
)
def test_a_card_without_its_driver(machine, driver, pci_class, reason, is_routine):
    machine.add_pci_device("0000:03:00.0", "0x1002", driver, pci_class)
    with pytest.raises(BackendError, match=reason) as caught:
        AmdBackend().open()
    assert caught.value.is_routine is is_routine


def test_no_permission(card, monkeypatch):
    refuse(monkeypatch, errno.EACCES, "gpu_busy", "_input", "_average", "mem_info")
    with pytest.raises(BackendError, match="permission denied"):
        AmdBackend().open()


def test_holders_come_from_kfd(machine, card):
    other = machine.add_amd("0000:04:00.0")
    machine.hold_amd(card, pid=70, vram_bytes=GIB)
    machine.hold_amd(other, pid=70, vram_bytes=0)
    machine.hold_amd(other, pid=71, vram_bytes="")
    backend = opened()
    assert read(backend, "amd:0").processes == (ProcessUse(pid=70, memory_bytes=GIB),)
    assert read(backend, "amd:1").processes == (ProcessUse(pid=71),)
    shutil.rmtree(machine.kfd)
    assert read(backend).processes is None
    assert read().processes is None


@pytest.fixture
def three_cards(machine):
    """In KFD's order they are amd:2, amd:0, amd:1."""
    machine.add_amd("0000:c0:00.0")
    machine.add_amd("0000:0a:00.0", unique_id="aaaa000000000001")
    machine.add_amd("0000:0b:00.0", unique_id="aaaa100000000002")
    return opened()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"ROCR": ""}, []),
        ({"ROCR": "0"}, [2]),
        ({"ROCR": "1, 9, 2"}, [0]),
        ({"ROCR": "GPU-AAAA1,0"}, [1, 2]),
        ({"ROCR": "GPU-aaaa"}, []),
        ({"ROCR": "2,1", "HIP": "1"}, [0]),
        ({"CUDA": "2"}, [1]),
        ({"CUDA": "", "HIP": "0"}, [2]),
        ({"HIP": "-1"}, []),
    ],
)
def test_visible_ids(three_cards, variables, expected):
    environment = {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}
    assert three_cards.visibility().visible_ids(environment) == {
        f"amd:{index}" for index in expected
    }


@pytest.mark.parametrize(
    ("chosen", "rocr"),
    [(["amd:1"], "GPU-aaaa100000000002"), (["amd:0", "amd:2"], "GPU-aaaa000000000001,0"), ([], "")],
)
def test_confinement_overrides_what_was_set(three_cards, chosen, rocr):
    variables = three_cards.visibility().confinement(chosen)
    assert variables["ROCR_VISIBLE_DEVICES"] == rocr
    assert "CUDA_VISIBLE_DEVICES" not in variables
    merged = {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "", **variables}
    environment = {name: value for name, value in merged.items() if value is not None}
    assert three_cards.visibility().visible_ids(environment) == set(chosen)


def test_confinement_without_kfd_goes_by_our_order(machine):
    machine.add_amd("0000:04:00.0", kfd=False)
    machine.add_amd("0000:03:00.0", kfd=False)
    assert opened().visibility().confinement(["amd:1"])["ROCR_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize(("refused", "visible"), [((1, 2), set()), ((1,), {"amd:1"})])
def test_cards_that_the_device_cgroup_denies_are_not_visible(
    machine, monkeypatch, refused, visible
):
    machine.add_amd("0000:03:00.0")
    machine.add_amd("0000:04:00.0")
    real_open = os.open

    def refusing_open(path, *arguments):
        if any(f"/topology/nodes/{node}/" in path for node in refused):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real_open(path, *arguments)

    monkeypatch.setattr(os, "open", refusing_open)
    assert opened().visibility().visible_ids({}) == visible


def test_confinement_takes_all_partitions_of_a_card(machine, card):
    machine.add_kfd_node(card, partition=1)
    machine.add_amd("0000:04:00.0")
    assert opened().visibility().confinement(["amd:0"])["ROCR_VISIBLE_DEVICES"] == "0,1"
    assert opened().visibility().confinement(["amd:1"])["ROCR_VISIBLE_DEVICES"] == "2"


def test_a_card_that_rocm_lacks_cannot_be_run_on(machine, card):
    machine.add_amd("0000:04:00.0", kfd=False)
    with pytest.raises(UsageError, match="ROCm cannot use amd:1"):
        opened().visibility().confinement(["amd:1"])


@pytest.mark.timing
def test_a_profile_has_the_cards_figures(card, profile_source):
    run = profile_source("import time; time.sleep(1.5)", "--device", "amd:0")
    (device,) = run.profile["devices"]
    assert device["utilization_pct"] == pytest.approx(40)
    assert device["peak_memory_bytes"] == 2 * GIB
    assert device["mean_voltage_v"] == pytest.approx(0.9)
    assert device["energy_j"] == pytest.approx(120 * run.profile["elapsed_s"], rel=0.3)


@pytest.mark.hardware
def test_a_real_card():
    backend = AmdBackend()
    try:
        identities = backend.open()
    except BackendError as error:
        pytest.skip(f"no AMD GPU: {error}")
    if not identities:
        pytest.skip("no AMD GPU")
    for identity in identities:
        reading = read(backend, identity.id)
        assert 0 <= reading.memory_bytes <= identity.total_memory_bytes
        assert reading.utilization_pct is None or 0 <= reading.utilization_pct <= 100
        assert reading.power_w is None or 0 <= reading.power_w < 2000
    backend.close()
