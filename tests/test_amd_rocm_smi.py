"""The AMD backend where sysfs cannot be read, against a stand-in rocm-smi."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
from standin_sysfs import Machine

from scaleprof._devices import rocm_smi
from scaleprof._devices.amd import AmdBackend
from scaleprof._devices.backend import BackendError, DeviceLostError, Reading

SAMPLES = Path(__file__).resolve().parents[2] / "shared/devices/samples/rocm-smi"
OLD_CARD = {
    "GPU ID": "0x66af",
    "Card series": "0x1002",
    "Unique ID": "N/A",
    "PCI Bus": "0000:C3:00.0",
    "GPU use (%)": "12",
    "GPU memory use (%)": "3",
    "Average Graphics Package Power (W)": "N/A (Secondary die)",
    "Temperature (Sensor edge) (C)": "41.0",
    "Voltage (mV)": "737",
    "Energy counter": "1000000",
}
NEW_CARD = {
    "Card Series": "AMD Instinct MI300X",
    "Unique ID": "0xabc",
    "PCI Bus": "0000:0A:00.0",
    "GPU use (%)": "98",
    "VRAM Total Memory (B)": "206141652992",
    "VRAM Total Used Memory (B)": "1000",
    "Average Graphics Package Power (W)": "N/A",
    "Current Socket Graphics Package Power (W)": "701.0",
    "Temperature (Sensor edge) (C)": "N/A",
    "Temperature (Sensor junction) (C)": "77.0",
    "Accumulated Energy (uJ)": "2500000.0",
}


class StandinRocmSmi:
    def __init__(self, folder):
        self.machine = Machine(folder)
        self._folder = folder
        self.prints(json.dumps({"card0": OLD_CARD, "card1": NEW_CARD, "system": {}}))
        self.first_runs("")

    def prints(self, text):
        (self._folder / "output").write_text(text)

    def first_runs(self, commands):
        script = self._folder / "rocm-smi"
        script.write_text(
            f'#!/bin/sh\ncd "{self._folder}"\necho $$ >> calls\n{commands}\ncat output\n'
        )
        script.chmod(0o755)

    def call_pids(self):
        calls = self._folder / "calls"
        return [int(pid) for pid in calls.read_text().split()] if calls.exists() else []


@pytest.fixture
def tool(tmp_path, monkeypatch):
    tool = StandinRocmSmi(tmp_path)
    monkeypatch.setenv("SCALEPROF_SYSFS", str(tool.machine.sysfs))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    return tool


@pytest.fixture
def backend(tool):
    backend = AmdBackend()
    yield backend
    backend.close()


def test_old_and_new_spellings_in_pci_order(backend):
    new, old = backend.open()
    assert (new.name, new.uuid) == ("AMD Instinct MI300X", "GPU-0000000000000abc")
    assert (old.name, old.uuid, old.total_memory_bytes) == ("AMD GPU 0x66af", None, None)
    assert backend.poll_period_s >= 1
    assert backend.read("amd:0", full=True) == Reading(
        utilization_pct=98, memory_bytes=1000, power_w=701, temperature_c=77, energy_counter_j=2.5
    )
    assert backend.read("amd:1", full=True) == Reading(
        utilization_pct=12, voltage_v=0.737, temperature_c=41, energy_counter_j=pytest.approx(15.3)
    )


def test_one_call_serves_all_cards(tool, backend, monkeypatch):
    monkeypatch.setattr(rocm_smi, "ROCM_SMI_POLL_PERIOD_S", 60)  # however slow this machine is
    backend.open()
    for _ in range(3):
        backend.read("amd:0", full=True)
        backend.read("amd:1", full=True)
    assert len(tool.call_pids()) == 3


def test_it_runs_only_where_sysfs_cannot_be_read(tool, backend):
    tool.machine.add_card("0000:0a:00.0", "0x1002", "amdgpu").set(gpu_busy_percent=5)
    assert len(backend.open()) == 1
    assert tool.call_pids() == []
    (tool.machine.sysfs / "class/drm/card0/device/gpu_busy_percent").unlink()
    assert len(backend.open()) == 2


def test_it_is_found_off_the_path(tool, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(rocm_smi, "ROCM_TOOLS_FOLDER", str(tmp_path))
    assert len(backend.open()) == 2


def test_warnings_are_skipped_and_not_shown(tool, backend, capfd):
    tool.first_runs("""echo 'WARNING: {low-power} {}'; echo noise >&2; cat output; exit 2""")
    assert len(backend.open()) == 2
    assert capfd.readouterr() == ("", "")


def test_a_release_without_the_energy_option(tool, backend):
    tool.first_runs("""case "$*" in *energy*) echo "unrecognized: $1" >&2; exit 2;; esac""")
    assert len(backend.open()) == 2


def test_the_tool_without_a_card_is_routine(tool, backend):
    tool.first_runs("echo 'Driver not initialized' >&2; exit 1")
    with pytest.raises(BackendError, match="Driver not initialized") as caught:
        backend.open()
    assert caught.value.is_routine


def test_a_lost_card_does_not_take_anothers_readings(tool, backend):
    backend.open()
    backend.read("amd:1", full=True)
    tool.prints(json.dumps({"card0": NEW_CARD}))
    with pytest.raises(DeviceLostError, match="no longer lists"):
        backend.read("amd:1", full=True)
    assert backend.read("amd:0", full=True).utilization_pct == 98


def test_a_hung_call_times_out_and_the_next_works(tool, backend, monkeypatch):
    backend.open()
    backend.read("amd:0", full=True)
    tool.first_runs("sleep 60")
    with monkeypatch.context() as patch:
        patch.setattr(rocm_smi, "_TIMEOUT_S", 0.3)
        with pytest.raises(DeviceLostError, match="did not answer"):
            backend.read("amd:0", full=True)
    tool.first_runs("")
    assert backend.read("amd:0", full=True).utilization_pct == 98


@pytest.mark.timing
def test_closing_ends_a_hung_call(tool, backend):
    backend.open()
    backend.read("amd:0", full=True)
    tool.first_runs("sleep 60")
    threading.Timer(0.3, backend.close).start()
    started_s = time.monotonic()
    with pytest.raises(DeviceLostError):
        backend.read("amd:0", full=True)
    assert time.monotonic() - started_s < 3
    assert not Path(f"/proc/{tool.call_pids()[-1]}").exists()


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="no recorded output")
@pytest.mark.parametrize(
    ("sample", "count", "name", "figures"),
    [
        ("mi100_rocm602", 4, "Instinct MI100", (6750208, 36, 0.662, 53)),
        ("rx6700xt_rocm430", 1, "AMD GPU 0x73df", (1622728704, 6, 0.006, 45)),
        ("rx6700xt_rocm612", 1, "Radeon RX 6700", (1572745216, 6, 0.006, 45)),
    ],
)
def test_recorded_output(tool, backend, sample, count, name, figures):
    tool.prints((SAMPLES / f"{sample}.json").read_text())
    identities = backend.open()
    assert len(identities) == count
    assert name in identities[0].name
    seen = backend.read("amd:0", full=True)
    assert seen.utilization_pct == 0
    assert (seen.memory_bytes, seen.power_w, seen.voltage_v, seen.temperature_c) == figures
