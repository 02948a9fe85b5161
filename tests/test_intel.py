"""The Intel backend on stand-in sysfs and /proc trees."""

import os
import shutil
import time
from pathlib import Path

import pytest
from standin_sysfs import GIB, Machine, write_files

from scaleprof._devices import drm_descriptors
from scaleprof._devices.backend import BackendError, DeviceLostError
from scaleprof._devices.intel import IntelBackend

SAMPLES = Path(__file__).resolve().parents[2] / "shared/devices/samples/fdinfo"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    return machine


@pytest.fixture
def card(machine):
    return machine.add_intel("0000:03:00.0")


@pytest.fixture
def look(machine, monkeypatch):
    """Reads a card one second after the last look, by a clock that the test owns."""
    backend = IntelBackend()
    looks = 0
    monkeypatch.setattr(time, "monotonic", lambda: float(looks))
    monkeypatch.setattr(time, "monotonic_ns", lambda: looks * 10**9)

    def look(device_id="intel:0"):
        nonlocal looks
        if not looks:
            backend.open()
        looks += 1
        return backend.read(device_id, full=True)

    return look


def busy(**seconds):
    return {f"engine-{name}": f"{round(value * 1e9)} ns" for name, value in seconds.items()}


def opened():
    backend = IntelBackend()
    backend.open()
    return backend


def test_ids_follow_pci_order_over_both_drivers(machine):
    machine.add_intel("0000:4d:00.0", driver="xe").set(device="0xe20b")
    machine.add_amd("0000:01:00.0")
    machine.add_intel("0000:00:02.0", integrated=True).set(device="0x46a6")
    assert [(each.id, each.name) for each in IntelBackend().open()] == [
        ("intel:0", "Intel GPU 0x46a6"),
        ("intel:1", "Intel GPU 0xe20b"),
    ]


def test_without_a_card_proc_is_not_read(machine, monkeypatch):
    listed, real_listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or real_listdir(path))
    assert IntelBackend().open() == []
    assert all(path.startswith(str(machine.sysfs)) for path in listed)


@pytest.mark.parametrize(("address", "routine"), [("0000:03:00.0", False), ("0000:00:02.0", True)])
def test_a_card_without_its_driver(machine, address, routine):
    machine.add_pci_device(address, "0x8086")
    with pytest.raises(BackendError, match="i915 or xe driver is not loaded") as caught:
        IntelBackend().open()
    assert caught.value.is_routine is routine


def test_the_busiest_class_of_engines_counts(machine, card, look):
    def set_counters(first, second):
        machine.set_client(card, pid=10, keys={**first, "resident-local0": "4 KiB"})
        keys = {**second, "engine-capacity-video": 2, "resident-local0": "1 MiB"}
        machine.set_client(card, pid=20, client_id=2, keys={**keys, "resident-system0": 77})

    set_counters(busy(render=5, copy=0), busy(render=0, video=0))
    assert look().utilization_pct is None
    set_counters(busy(render=5.25, copy=0.125), busy(render=0.5, video=1.25))
    reading = look()
    assert (reading.utilization_pct, reading.memory_bytes) == (75, 2**20 + 4096)
    assert [(use.pid, use.utilization_pct, use.memory_bytes) for use in reading.processes] == [
        (10, 25, 4096),
        (20, 62.5, 2**20),
    ]


def test_xe_goes_by_its_own_clock(machine, look):
    card = machine.add_intel("0000:03:00.0", driver="xe")
    seen = []
    for cycles, clock in [(0, 1000), (400, 2000), (500, 2000), (800, 3000)]:
        keys = {"cycles-ccs": cycles, "total-cycles-ccs": clock, "engine-capacity-ccs": 4}
        for client_id in (1, 2):
            machine.set_client(card, pid=10, fd=4 + client_id, client_id=client_id, keys=keys)
        seen.append(look().utilization_pct)
    assert seen == [None, 80, None, 80]


@pytest.mark.parametrize(
    ("busy_s", "second_tile_bytes", "expected_pct"),
    [(1, 2**20, 100), (0.5, 0, 50), (3, 0, 100), (1, GIB, 100), (2, GIB, 100)],
)
def test_one_busy_queue_is_a_busy_card(
    machine, card, look, busy_s, second_tile_bytes, expected_pct
):
    keys = {
        "engine-capacity-compute": 8,
        "resident-local0": GIB,
        "resident-local1": second_tile_bytes,
    }
    for seconds in (0, busy_s):
        machine.set_client(card, pid=10, keys=keys | busy(compute=seconds))
        reading = look()
    assert reading.utilization_pct == reading.processes[0].utilization_pct == expected_pct


def test_a_client_is_counted_once(machine, card, look):
    for seconds in (0, 0.25):
        for pid, fd in [(10, 5), (10, 6), (11, 5)]:
            keys = {**busy(render=seconds), "total-system0": "8 KiB"}
            machine.set_client(card, pid=pid, fd=fd, keys=keys)
        reading = look()
    assert (reading.utilization_pct, reading.memory_bytes) == (25, 8192)
    assert [use.pid for use in reading.processes] == [10]


def test_a_buffer_that_clients_share_is_counted_once(machine, card, look):
    for pid, own_gib in ((10, 1), (11, 2)):
        keys = {"resident-local0": (own_gib + 4) * GIB, "shared-local0": 4 * GIB}
        machine.set_client(card, pid=pid, client_id=pid, keys=keys)
    assert look().memory_bytes == 7 * GIB


def test_cards_do_not_share_clients(machine, card, look):
    other = machine.add_intel("0000:04:00.0")
    for step in (0, 1):
        machine.set_client(card, pid=10, fd=5, keys=busy(render=step))
        machine.set_client(other, pid=10, fd=6, keys=busy(render=step / 2))
        seen = [look("intel:0").utilization_pct, look("intel:1").utilization_pct]
    assert seen == [50, 25]


def test_counters_that_step_back_or_overshoot(machine, card, look):
    seen = []
    for seconds in (10, 9, 10.5, 11.52):
        machine.set_client(card, pid=10, keys=busy(render=seconds))
        seen.append(look().utilization_pct)
    assert seen == [None, 0, 50, 100]


def test_clients_come_and_go(machine, card, look):
    machine.add_process(10)
    assert look().utilization_pct == 0
    machine.set_client(card, pid=10, keys=busy(render=500))
    assert look().utilization_pct is None
    machine.set_client(card, pid=10, keys=busy(render=500.25))
    machine.set_client(card, pid=11, client_id=2, keys=busy(render=900))
    assert look().utilization_pct == 25
    machine.end_process(10)
    machine.set_client(card, pid=11, client_id=2, keys=busy(render=900.5))
    assert look().utilization_pct == 50
    machine.end_process(11)
    reading = look()
    assert (reading.utilization_pct, reading.processes) == (0, ())


def test_an_empty_file_is_a_gap(machine, card, look):
    machine.set_client(card, pid=10, keys=busy(render=0))
    look()
    (machine.procfs / "10/fdinfo/5").write_text("")
    assert look().utilization_pct is None
    machine.set_client(card, pid=10, keys=busy(render=1))
    assert look().utilization_pct == 50


def test_no_client_is_not_idle_when_a_process_cannot_be_read(machine, card, look, monkeypatch):
    real_listdir = os.listdir

    def listdir(path):
        if path == f"{machine.procfs}/1/fdinfo":
            raise PermissionError
        return real_listdir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", listdir)
        reading = look()
    assert (reading.utilization_pct, reading.memory_bytes, reading.processes) == (None, None, None)


def test_no_client_is_not_idle_in_a_container(machine, card, look):
    machine.enter_container()
    reading = look()
    assert (reading.utilization_pct, reading.unlisted_pids) == (None, ())


@pytest.mark.parametrize(
    "file", ["tile0/gt0/gtidle/idle_residency_ms", "drm/card0/gt/gt0/rc6_residency_ms"]
)
@pytest.mark.parametrize(
    ("asleep_ms", "own_s", "is_shared"),
    [(300, 0, True), (950, 0, False), (0, 0, False), (300, 0.2, False)],
    ids=["a hidden client", "idle", "sleep turned off", "our own work"],
)
def test_a_card_that_works_for_hidden_clients_has_no_utilization(
    machine, card, look, file, asleep_ms, own_s, is_shared
):
    machine.enter_container()
    counter = card.device / file
    for second in range(1, 6):
        write_files(counter.parent, **{counter.name: second * asleep_ms})
        keys = busy(compute=second * own_s) | {"resident-local0": GIB}
        machine.set_client(card, pid=10, keys=keys)
        reading = look()
    assert bool(reading.utilization_fault) == is_shared
    assert reading.memory_bytes == (None if is_shared else GIB)
    assert reading.processes[0].utilization_pct == pytest.approx(100 * own_s)


def test_a_client_that_is_found_late_is_not_taken_for_a_hidden_one(
    machine, card, look, monkeypatch
):
    machine.enter_container()
    machine.add_process(10)
    monkeypatch.setattr(drm_descriptors, "_LARGEST_ALLOWANCE_S", -1.0)
    write_files(card.device / "tile0/gt0/gtidle", idle_residency_ms=5)
    for second in range(6):
        reading = look()
        machine.set_client(card, pid=10, keys=busy(compute=second))
    assert (reading.utilization_pct, reading.utilization_fault) == (100, None)


def test_a_minimal_tree(machine, look):
    write_files(machine.sysfs / "class/drm/card0/device", vendor="0x8086")
    for nanoseconds in (0, 250_000_000):
        text = f"drm-driver: i915\ndrm-engine-render: {nanoseconds} ns\ndrm-engine-copy: ? ns"
        write_files(machine.procfs / "10/fdinfo", **{"3": text})
        reading = look()
    assert (reading.utilization_pct, reading.memory_bytes, reading.power_w) == (25, None, None)


def test_thousands_of_processes_are_not_searched_at_every_look(machine, card, look, monkeypatch):
    for pid in range(2, 2000):
        (machine.procfs / str(pid)).symlink_to("1")
    look()
    listed, real_listdir = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda path: listed.append(path) or real_listdir(path))
        machine.set_client(card, pid=5000, keys=busy(render=0))
        readings = [look() for _ in range(10)]
    assert [use.pid for use in readings[-1].processes] == [5000]
    assert len(listed) < 10 * 2000 / 2


def test_power_is_the_rate_of_the_cards_counter(card, look):
    write_files(card.device / "hwmon/hwmon0", name="i915_gt0", energy1_input=5)
    seen = []
    for joules in (100, 130, 130, 170, 2, 12):
        card.set_sensors(energy1_input=joules * 10**6)
        reading = look()
        assert reading.energy_counter_j == joules
        seen.append(reading.power_w)
    assert seen == pytest.approx([None, 30, None, 20, None, 10])
    assert (reading.voltage_v, reading.temperature_c) == (0.75, 48)


@pytest.mark.parametrize("card_counter", [None, 0])
def test_xe_with_only_the_packages_sensors(machine, look, card_counter):
    card = machine.add_intel("0000:03:00.0", driver="xe")
    card.set_sensors(
        energy1_input=card_counter, energy2_input=7 * 10**6, in0_input=None, in1_input=800
    )
    reading = look()
    assert (reading.energy_counter_j, reading.voltage_v, reading.temperature_c) == (7, 0.8, 48)
    card.set_sensors(energy2_input=32 * 10**6)
    assert look().power_w == 25


def test_an_unplugged_card_is_lost(card, look):
    look()
    card.unplug()
    with pytest.raises(DeviceLostError):
        look()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [0, 1, 2]),
        ({"ZE_AFFINITY_MASK": ""}, [0, 1, 2]),
        ({"ZE_AFFINITY_MASK": "1"}, [1]),
        ({"ZE_AFFINITY_MASK": "2,3,x,9"}, [2, 0]),
        ({"ZE_AFFINITY_MASK": "0", "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}, [0]),
        ({"ZE_AFFINITY_MASK": "0.1,1", "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, [1, 2]),
    ],
)
def test_visibility_and_confinement(machine, environment, expected):
    machine.add_intel("0000:00:02.0", integrated=True)
    two_tiles = machine.add_intel("0000:03:00.0", driver="xe")
    for tile in ("tile0", "tile1"):
        write_files(two_tiles.device / tile)
    machine.add_intel("0000:04:00.0")
    backend = opened()
    assert backend.visibility().visible_ids(environment) == {f"intel:{index}" for index in expected}
    assert backend.visibility().confinement(["intel:1"])["ZE_AFFINITY_MASK"] == "1,2"
    for chosen in ([], ["intel:0"], ["intel:1", "intel:2"]):
        assert backend.visibility().visible_ids(
            {**environment, **backend.visibility().confinement(chosen)}
        ) == set(chosen)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no recorded output")
@pytest.mark.parametrize(
    ("driver", "address", "later", "memory_bytes"),
    [
        ("i915", "0000:00:02.0", {"9288864723": "9788864723"}, None),
        ("xe", "0000:03:00.0", {"28257900": "28258400", "7655183225": "7655184225"}, 23992 * 1024),
    ],
)
def test_recorded_fdinfo(machine, look, driver, address, later, memory_bytes):
    machine.add_intel(address, driver=driver)
    fdinfo = machine.add_process(10) / "fdinfo"
    shutil.copyfile(SAMPLES / "amdgpu.txt", fdinfo / "4")
    text = (SAMPLES / f"{driver}.txt").read_text()
    (fdinfo / "5").write_text(text)
    look()
    for old, new in later.items():
        text = text.replace(old, new)
    (fdinfo / "5").write_text(text)
    reading = look()
    assert (reading.utilization_pct, reading.memory_bytes) == (50, memory_bytes)


@pytest.mark.timing
@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_a_profile_has_the_cards_figures(machine, profile_source, driver):
    card = machine.add_intel("0000:03:00.0", driver=driver)
    with machine.working(card, utilization_pct=50, power_w=30):
        run = profile_source("import time; time.sleep(2)", "--device", "intel:0")
    (device,) = run.profile["devices"]
    assert device["utilization_pct"] == pytest.approx(50, abs=10)
    assert device["peak_memory_bytes"] == GIB
    assert device["energy_j"] == pytest.approx(30 * run.profile["elapsed_s"], rel=0.35)


@pytest.mark.hardware
def test_a_real_card():
    backend = IntelBackend()
    try:
        identities = backend.open()
    except BackendError as error:
        pytest.skip(f"no Intel GPU: {error}")
    if not identities:
        pytest.skip("no Intel GPU")
    for identity in identities:
        backend.read(identity.id, full=True)
        time.sleep(0.5)
        reading = backend.read(identity.id, full=True)
        assert reading.utilization_pct is None or 0 <= reading.utilization_pct <= 100
        assert reading.power_w is None or 0 < reading.power_w < 2000
