"""The Neuron backend, reading a stand-in neuron-monitor."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import standin_neuron
from helpers import is_running, wait_until
from standin_neuron import set_core, set_fault

from scaleprof._devices import neuron, neuron_monitor
from scaleprof._devices.backend import BackendError, DeviceLostError, ProcessUse, Reading
from scaleprof._devices.neuron import NeuronBackend
from scaleprof._errors import UsageError

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "devices" / "samples" / "neuron"
IDLE = Reading(utilization_pct=0.0, memory_bytes=0, processes=())

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the recorded output is absent")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(settings) installs the stand-in and gives a backend that is not yet open."""
    backend = NeuronBackend()
    monkeypatch.setattr(neuron_monitor, "RESTART_DELAYS_S", (0.05, 0.05, 0.05))
    monkeypatch.delenv("NEURON_PROCESS_TAG", raising=False)

    def install(period_s=0.05, **settings):
        variables = standin_neuron.environment(tmp_path, period_s=period_s, **settings)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return backend

    yield install
    backend.close()


def outcome(backend, core=0):
    """A reading, None, or the cause of a loss."""
    try:
        return backend.read(f"neuron:{core}", full=True)
    except DeviceLostError as error:
        return str(error)


def measured(backend, core=0):
    """The next reading that has a utilization."""

    def look():
        reading = outcome(backend, core)
        return isinstance(reading, Reading) and reading.utilization_pct is not None and reading

    return wait_until(look)


def test_without_the_tool_there_are_no_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(neuron, "NEURON_TOOLS_FOLDER", str(tmp_path))
    assert NeuronBackend().open() == []


def test_the_tool_is_found_off_the_path(machine, tmp_path, monkeypatch):
    backend = machine(cores=4)
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(neuron, "NEURON_TOOLS_FOLDER", str(tmp_path))
    assert [(core.id, core.name, core.total_memory_bytes) for core in backend.open()] == [
        (f"neuron:{core}", "AWS Trainium NeuronCore", 16 << 30) for core in range(4)
    ]
    (start,) = standin_neuron.starts(tmp_path)
    assert start["config"]["period"] == "1s"
    assert not os.path.exists(start["config_path"])


def test_no_runtime_is_idle_and_a_line_is_read_once(machine):
    backend = machine(period_s=60)
    backend.open()
    assert [outcome(backend, core) for core in (0, 0, 1, 1)] == [IDLE, None, IDLE, None]


def test_the_first_line_gives_memory_but_no_utilization(machine):
    backend = machine(period_s=60)
    set_core(0, 80, 4096)
    backend.open()
    reading = outcome(backend)
    assert (reading.utilization_pct, reading.memory_bytes) == (None, 4096)


def test_a_core_sums_its_holders_and_lists_no_others(machine, monkeypatch):
    backend = machine(cores=4)
    monkeypatch.setenv("NEURON_PROCESS_TAG", "ours")
    set_core(0, 30, 1000, pid=900001, tag="17")
    set_core(0, 45.5, 500, pid=900002, tag="ours")
    set_core(1, 0, 64, pid=900003, tag="theirs")
    backend.open()
    holders = (
        ProcessUse(pid=900001, own_pid=17, memory_bytes=1000, utilization_pct=30),
        ProcessUse(pid=900002, is_tagged_as_ours=True, memory_bytes=500, utilization_pct=45.5),
    )
    assert measured(backend) == Reading(utilization_pct=75.5, memory_bytes=1500, processes=holders)
    assert measured(backend, 1).processes == (
        ProcessUse(pid=900003, memory_bytes=64, utilization_pct=0),
    )
    assert measured(backend, 3) == IDLE


def test_long_lines_amid_garbage_are_read_and_nothing_is_printed(machine, capfd):
    backend = machine(cores=128, faults=[(0, "noise")])
    for core in range(0, 128, 4):
        set_core(core, core / 2, core + 1, pid=900000 + core)
    assert len(backend.open()) == 128
    reading = measured(backend, 124)
    assert (reading.utilization_pct, reading.memory_bytes) == (62, 125)
    assert measured(backend, 127) == IDLE
    assert "private" not in repr(vars(backend))
    assert capfd.readouterr() == ("", "")


def test_a_group_error_is_unknown_while_it_lasts(machine):
    backend = machine()
    set_core(0, 80, 4096)
    set_fault("memory_used")
    backend.open()
    reading = measured(backend)
    assert (reading.utilization_pct, reading.memory_bytes) == (80, None)
    set_fault(None)
    wait_until(lambda: measured(backend).memory_bytes == 4096)


@pytest.mark.parametrize(
    ("fault", "reason", "is_routine"),
    [
        ("no_driver", "finds no usable device (the Neuron driver is not loaded)", True),
        ("die", "exited with status 3 (lost the driver), after 3 restarts", False),
        ("hang", "gave no report for 0.2 s, after 3 restarts", False),
    ],
)
def test_a_monitor_that_is_of_no_use_gives_the_reason(
    machine, tmp_path, monkeypatch, fault, reason, is_routine
):
    backend = machine()
    set_fault(fault)
    monkeypatch.setattr(neuron_monitor, "LONGEST_SILENCE_S", 0.4)
    monkeypatch.setattr(neuron_monitor, "LONGEST_START_S", 0.2 if fault == "hang" else 15)
    with pytest.raises(BackendError) as raised:
        backend.open()
    assert (str(raised.value), raised.value.is_routine) == (f"neuron-monitor {reason}", is_routine)
    wait_until(lambda: not any(is_running(s["pid"]) for s in standin_neuron.starts(tmp_path)))


def test_a_tool_that_cannot_be_executed_gives_the_reason(machine, tmp_path):
    backend = machine()
    (tmp_path / "neuron-monitor").write_bytes(b"\0\0\0\0")
    with pytest.raises(BackendError, match="Exec format error"):
        backend.open()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("die", "exited with status 3 (lost the driver)"),
        ("hang", "gave no report for 1.5 s"),
        ("garbage", "gave no report for 1.5 s"),
    ],
)
def test_a_failed_monitor_is_a_gap_and_is_restarted(machine, tmp_path, monkeypatch, fault, cause):
    backend = machine(faults=[(1, fault)])
    monkeypatch.setattr(neuron_monitor, "LONGEST_SILENCE_S", 1.5)
    monkeypatch.setattr(neuron_monitor, "RESTART_DELAYS_S", (0.5,))
    set_core(0, 80)
    backend.open()
    wait_until(lambda: outcome(backend) == f"neuron-monitor {cause}")
    assert measured(backend).utilization_pct == 80
    assert [is_running(start["pid"]) for start in standin_neuron.starts(tmp_path)] == [False, True]


def test_quick_restarts_are_few(machine, tmp_path):
    backend = machine()
    backend.open()
    set_fault("die")
    wait_until(lambda: "after 3 restarts" in str(outcome(backend)))
    time.sleep(0.3)
    assert "exited with status 3" in outcome(backend)
    assert len(standin_neuron.starts(tmp_path)) == 4


def test_a_monitor_that_keeps_failing_is_tried_again_later(machine, tmp_path, monkeypatch):
    backend = machine()
    monkeypatch.setattr(neuron_monitor, "LATE_RESTART_DELAY_S", 0.05)
    backend.open()
    set_fault("die")
    wait_until(lambda: len(standin_neuron.starts(tmp_path)) > 5)


def test_a_driver_lost_later_is_not_idleness(machine):
    backend = machine()
    backend.open()
    set_fault("no_driver")
    wait_until(lambda: "driver is not loaded" in str(outcome(backend)))


def test_the_monitor_shares_nothing_with_us_and_ends_on_close(machine, tmp_path):
    backend = machine(faults=[(1, "hang")])
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        backend.open()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    pid = standin_neuron.starts(tmp_path)[0]["pid"]
    assert os.getpgid(pid) == pid
    assert os.readlink(f"/proc/{pid}/fd/0") == "/dev/null"
    os.close(write_end)
    os.set_blocking(read_end, False)
    assert os.read(read_end, 1) == b""
    os.close(read_end)
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: len(standin_neuron.starts(tmp_path)) == 2)
    backend.close()
    wait_until(lambda: not any(is_running(s["pid"]) for s in standin_neuron.starts(tmp_path)))


def test_a_hung_monitor_dies_with_a_killed_profiler(machine, tmp_path):
    machine(faults=[(1, "hang")])
    source = (
        "import os; from scaleprof._devices.neuron import NeuronBackend\n"
        "assert NeuronBackend().open(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", source], timeout=60).returncode == -9
    (start,) = standin_neuron.starts(tmp_path)
    wait_until(lambda: not is_running(start["pid"]))


def test_visible_cores_in_all_their_forms(machine):
    backend = machine(cores=8)
    backend.open()
    every = range(8)
    forms = {"3": [3], "3-6": [3, 4, 5, 6], "3,4": [3, 4], " 3 - 5, 6,": [3, 4, 5, 6], "": []}
    forms |= {
        "6-999999999": [6, 7],
        "9": every,
        "7-8": every,
        "all": every,
        "5-3": every,
        "-1": every,
    }
    for setting, cores in forms.items():
        visible = backend.visibility().visible_ids({"NEURON_RT_VISIBLE_CORES": setting})
        assert visible == {f"neuron:{core}" for core in cores}, setting
    assert len(backend.visibility().visible_ids({"NEURON_RT_NUM_CORES": "2"})) == 8


def test_the_first_report_may_take_longer_than_the_others(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(neuron_monitor, "LONGEST_SILENCE_S", 0.2)
    assert len(machine(start_s=0.6).open()) == 2
    assert len(standin_neuron.starts(tmp_path)) == 1


def core_numbers(backend):
    return [int(core.id.removeprefix("neuron:")) for core in backend.current_devices()]


def test_cores_with_the_hosts_numbers_replace_the_counted_ones(machine):
    backend = machine(cores=4, first_core=50)
    backend.open()
    visible = {"NEURON_RT_VISIBLE_CORES": "51,52"}
    assert (core_numbers(backend), len(backend.visibility().visible_ids(visible))) == (
        [0, 1, 2, 3],
        4,
    )
    set_core(51, 80)
    wait_until(lambda: core_numbers(backend) == [50, 51])
    set_core(52, 30)
    wait_until(lambda: core_numbers(backend) == [50, 51, 52, 53])
    assert backend.visibility().visible_ids(visible) == {"neuron:51", "neuron:52"}
    wait_until(lambda: measured(backend, 52).utilization_pct == 30)
    assert backend.earlier_readings("neuron:51")[0] == IDLE


def test_a_script_that_splits_the_logical_cores_is_followed(machine):
    backend = machine(
        cores=8, hardware={"neuron_device_count": 1, "neuroncore_per_device_count": 4}
    )
    set_core(1, 20)
    set_core(6, 70)
    backend.open()
    assert core_numbers(backend) == list(range(8))
    assert measured(backend, 6).utilization_pct == 70


def test_confinement_takes_consecutive_cores(machine):
    backend = machine(cores=12)
    backend.open()
    for cores, setting in [([], ""), ([3], "3"), ([10, 9, 11, 9], "9-11")]:
        variables = backend.visibility().confinement([f"neuron:{core}" for core in cores])
        assert variables == {"NEURON_RT_VISIBLE_CORES": setting}
    with pytest.raises(UsageError, match="consecutive cores and neuron:2 is left out"):
        backend.visibility().confinement(["neuron:0", "neuron:1", "neuron:3"])


@needs_samples
def test_recorded_idle_machine(machine):
    backend = machine(replay=SAMPLES / "monitor_trn1_idle.jsonl")
    assert [core.total_memory_bytes for core in backend.open()] == [16 << 30] * 2
    assert measured(backend) == IDLE


@needs_samples
def test_recorded_training_with_old_tools(machine):
    backend = machine(replay=SAMPLES / "monitor_trn1_training.jsonl")
    assert [(core.name, core.total_memory_bytes) for core in backend.open()] == [(None, None)] * 2
    figures = {"utilization_pct": 1.3128372400154966, "memory_bytes": 102265560}
    last = Reading(**figures, processes=(ProcessUse(pid=16851, own_pid=16851, **figures),))
    wait_until(lambda: outcome(backend) == last)
    assert measured(backend, 1).memory_bytes == 32768


@needs_samples
def test_recorded_container(machine):
    backend = machine(replay=SAMPLES / "monitor_trn1n_container_errors.jsonl")
    assert len(backend.open()) == 32
    assert measured(backend, 3).processes == (
        ProcessUse(pid=784321, own_pid=541, memory_bytes=9532724107, utilization_pct=3),
    )
    assert measured(backend, 31) == IDLE


@pytest.mark.hardware
@pytest.mark.skipif(not os.path.exists("/dev/neuron0"), reason="there is no Neuron device")
def test_a_real_core_gives_readings():
    backend = NeuronBackend()
    try:
        assert backend.open()[0].id == "neuron:0"
        for _ in range(3):
            reading = measured(backend)
            assert 0 <= reading.utilization_pct <= 100
            assert reading.memory_bytes >= 0
    finally:
        backend.close()
