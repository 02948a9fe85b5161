"""Whose an AMD card is, and whether its utilization can be believed."""

import os
import pickle
import time

import pytest
from standin_sysfs import GIB, Machine

from scaleprof._devices import drm_descriptors
from scaleprof._devices.amd import AmdBackend
from scaleprof._devices.backend import ProcessUse

HOST_PID = 3999999
BARE = {"memory-vram": "148 KiB", "memory-gtt": "2048 KiB"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "machine")
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    return machine


@pytest.fixture
def card(machine):
    return machine.add_amd("0000:03:00.0")


@pytest.fixture
def look(machine, monkeypatch):
    """Reads a card some time after the last look, by a clock that the test owns."""
    backend, now_s = AmdBackend(), 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now_s)

    def look(device_id="amd:0", after_s=10.0):
        nonlocal now_s
        if not now_s:
            backend.open()
        now_s += after_s
        return backend.read(device_id, full=True)

    return look


def test_in_a_container_fdinfo_names_the_holder_of_each_card(machine, card, look):
    machine.enter_container()
    unused = machine.add_amd("0000:04:00.0")
    machine.hold_amd(card, pid=HOST_PID, vram_bytes=GIB)
    for pid in (7, 8):  # a forked worker inherits the descriptors
        machine.open_node("/dev/kfd", pid=pid, fd=3)
        machine.set_client(card, pid=pid, fd=4, keys={"memory-vram": "1048576 KiB"})
        machine.set_client(unused, pid=pid, fd=5, client_id=2, keys=BARE)
    look()
    ours, other = look("amd:0"), look("amd:1")
    assert ours.processes == (ProcessUse(pid=7, own_pid=7, memory_bytes=GIB),)
    assert (other.processes, other.unlisted_pids) == ((), ())


def test_on_the_host_a_process_is_listed_once_and_graphics_count_too(machine, card, look):
    machine.hold_amd(card, pid=7, vram_bytes=GIB)
    machine.set_client(card, pid=7, keys={"memory-vram": GIB})
    machine.set_client(card, pid=9, client_id=2, keys={**BARE, "engine-gfx": "5 ns"})
    assert [(use.pid, use.memory_bytes) for use in look().processes] == [(7, GIB), (9, 148 << 10)]


@pytest.mark.parametrize("node", ["/dev/kfd", "/dev/dri/renderD128"])
def test_an_open_node_without_fdinfo_leaves_the_question_open(machine, card, look, node):
    machine.enter_container()
    machine.hold_amd(card, pid=HOST_PID, vram_bytes=GIB)
    machine.open_node(node, pid=7, fd=3)
    look()
    reading = look()
    assert (reading.processes[0].pid, reading.unlisted_pids) == (HOST_PID, (7,))


def test_a_new_holder_in_kfd_is_searched_for_out_of_turn(machine, card, look, monkeypatch):
    machine.enter_container()
    machine.add_process(7)
    monkeypatch.setattr(drm_descriptors, "_LARGEST_ALLOWANCE_S", -1.0)
    look()
    machine.set_client(card, pid=7, keys={"memory-vram": GIB})
    assert look().processes == ()
    machine.hold_amd(card, pid=HOST_PID, vram_bytes=GIB)
    look()
    assert [use.pid for use in look().processes] == [7]


def test_a_job_that_never_opens_a_busy_card_is_not_charged(card, profile_source, monkeypatch):
    monkeypatch.delenv("SCALEPROF_PROCFS")
    run = profile_source("import time; time.sleep(1)  # cpu")
    (device,) = run.profile["devices"]
    assert (device["used_by_job"], device["utilization_pct"]) == (False, pytest.approx(40))
    assert not run.line("# cpu").get("devices")
    assert not run.profile["energy_j"]


def test_a_job_that_is_refused_every_card_watches_none(machine, card, profile_source):
    gpu_id = machine.kfd / "topology/nodes/1/gpu_id"
    gpu_id.unlink()
    gpu_id.mkdir()  # no plain file refuses root
    assert profile_source("import time; time.sleep(0.3)").profile["devices"] == []


def test_a_job_in_a_container_gets_its_card_and_the_finding(machine, card, profile_source):
    machine.enter_container()
    tenants = machine.add_amd("0000:04:00.0")
    machine.hold_amd(tenants, pid=HOST_PID - 1, vram_bytes=GIB)
    card.set(gpu_busy_percent=20)
    run = profile_source(f"""
        import os, pickle, time
        machine, card, tenants = pickle.loads({pickle.dumps((machine, card, tenants))})
        machine.hold_amd(card, pid={HOST_PID}, vram_bytes={GIB})
        machine.set_client(card, pid=os.getpid(), keys={{"memory-vram": {GIB}}})
        machine.set_client(tenants, pid=os.getpid(), fd=6, client_id=2, keys={BARE})
        time.sleep(3)  # step
    """)
    ours, theirs = run.profile["devices"]
    assert (ours["used_by_job"], ours["job_peak_memory_bytes"]) == (True, GIB)
    assert theirs["used_by_job"] is False
    assert list(run.line("# step")["devices"]) == ["amd:0"]
    assert "amd:0 is idle" in run.stderr


def faults(card, look, *phases):
    """The verdict after each phase of (seconds, busy %, watts, memory's busy %, GiB in use)."""
    verdicts = []
    for seconds, busy_pct, watts, memory_busy_pct, gib in phases:
        card.set(gpu_busy_percent=busy_pct, mem_busy_percent=memory_busy_pct)
        card.set(mem_info_vram_used=gib * GIB)
        card.set_sensors(power1_average=watts * 10**6)
        verdicts.append([look(after_s=0.1) for _ in range(int(seconds * 10))][-1].utilization_fault)
    return verdicts


WORKING, PINNED, RESTING, ENDED = (100, 300, 40, 4), (100, 90, 1, 4), (0, 30, 0, 4), (0, 30, 0, 0)


def test_full_utilization_at_idle_power_is_pinned_for_good(card, look):
    working, pinned, ended = faults(card, look, (3, *WORKING), (2, *PINNED), (3, *ENDED))
    assert working is None
    assert "between 90 and 300 W" in pinned
    assert ended == pinned


def test_full_utilization_without_memory_traffic_is_pinned(card, look):
    assert "its memory was idle" in faults(card, look, (3, 100, 90, 0, 4))[0]


def test_power_that_lags_behind_a_true_rise_is_no_fault(card, look):
    step = [(0.4, *PINNED), (2, *WORKING), (0.5, *RESTING)]
    assert faults(card, look, *step * 3) == [None] * 9


def test_a_card_that_comes_to_rest_under_its_process_is_sound(card, look):
    phases = [(2, *WORKING), (2, *PINNED), (2, *RESTING), (5, 100, 90, 0, 4)]
    assert [bool(fault) for fault in faults(card, look, *phases)] == [False, True, False, False]


def test_an_instinct_that_waits_in_a_collective_is_busy(machine, look):
    card = machine.add_amd("0000:03:00.0", gfx_version=90402)
    assert faults(card, look, (2, *WORKING), (3, 100, 90, 0, 4)) == [None, None]


def test_a_pinned_utilization_is_unknown_and_warned_of(machine, card, profile_source):
    card.set(gpu_busy_percent=100, mem_busy_percent=0)
    run = profile_source(f"""
        import os, pickle, time
        machine, card = pickle.loads({pickle.dumps((machine, card))})
        machine.hold_amd(card, pid=os.getpid(), vram_bytes={GIB})
        time.sleep(3)  # idle
    """)
    (device,) = run.profile["devices"]
    assert (device["utilization_pct"], device["idle_s"]) == (None, None)
    assert set(device["timeline"]["utilization_pct"]) == {None}
    line = run.line("# idle")["devices"]["amd:0"]
    assert (line["utilization_pct"], line["busy_s"], line["energy_j"] > 0) == (None, None, True)
    (warning,) = run.profile["warnings"]
    assert warning.startswith("The utilization of amd:0 is unknown: it stayed at 100%")
