"""What the lines of neuron-monitor mean, sound or not."""

import json
import math
import os

import pytest

from scaleprof._devices import neuron_monitor, neuron_tags
from scaleprof._devices.backend import ProcessUse, Reading
from scaleprof._devices.neuron_monitor import LineSplitter
from scaleprof._devices.neuron_report import parse_report
from scaleprof._devices.neuron_tags import Claim, Tags

HARDWARE = {"neuron_device_count": 2, "neuroncore_per_device_count": 2, "error": ""}


def runtime(pid=7, core=0, utilization=50, memory=1000, counters_error="", memory_error=""):
    counters = {str(core): {"neuroncore_utilization": utilization}}
    usage = {"neuroncore_memory_usage": {str(core): {"tensors": memory, "constants": 24}}}
    used = {"usage_breakdown": usage}
    groups = {
        "neuroncore_counters": {"neuroncores_in_use": counters, "error": counters_error},
        "memory_used": {"neuron_runtime_used_bytes": used, "error": memory_error},
    }
    return {"pid": pid, "neuron_runtime_tag": "job", "error": "", "report": groups}


def whole(runtimes, **hardware):
    return {"neuron_runtime_data": runtimes, "neuron_hardware_info": {**HARDWARE, **hardware}}


def parse(value):
    line = value if isinstance(value, bytes) else json.dumps(value).encode()
    return parse_report(line, our_tag=None, is_first=False)


def test_an_error_in_the_counters_leaves_only_utilization_unknown():
    report = parse(whole([runtime(counters_error="failed"), runtime(pid=8, core=1)]))
    holder = ProcessUse(pid=7, memory_bytes=1024)
    assert report.readings[0] == Reading(memory_bytes=1024, processes=(holder,))
    assert report.readings[1].utilization_pct == 50
    assert report.other_cores == Reading(memory_bytes=0, processes=())


def test_an_error_in_memory_leaves_utilization_known():
    report = parse(whole([runtime(memory_error="failed")]))
    holder = ProcessUse(pid=7, utilization_pct=50)
    assert report.readings[0] == Reading(utilization_pct=50, processes=(holder,))
    assert report.other_cores == Reading(utilization_pct=0)


@pytest.mark.parametrize(
    "runtimes", [None, "none", [None], [{**runtime(), "error": "gone"}], [runtime(pid="7")]]
)
def test_runtimes_that_tell_nothing_are_not_idle(runtimes):
    report = parse(whole(runtimes))
    assert (report.readings, report.other_cores) == ({}, Reading())


@pytest.mark.parametrize("value", [None, "50", True, [50], {}, 10**400])
def test_a_figure_of_the_wrong_type_is_unknown(value):
    reading = parse(whole([runtime(utilization=value, memory=value)])).readings[0]
    assert (reading.utilization_pct, reading.memory_bytes) == (None, None)


def test_impossible_utilization_is_passed_on_so_that_it_can_be_warned_of():
    runtimes = [runtime(core=0, utilization=math.nan, memory=math.inf), runtime(8, 1, -5)]
    readings = parse(whole(runtimes)).readings
    assert math.isnan(readings[0].utilization_pct)
    assert readings[0].memory_bytes is None
    assert readings[1].utilization_pct == -5


@pytest.mark.parametrize(
    "line", [b"", b"\xff\x00", b"null", b"[]", b'{"a":1}', b'{"neuron_ru', b"[" * 100_000]
)
def test_garbage_is_no_report(line):
    assert parse(line) is None


def with_one_part_replaced(value, replacement):
    yield replacement
    if isinstance(value, dict):
        for key, part in value.items():
            yield from ({**value, key: new} for new in with_one_part_replaced(part, replacement))
    elif isinstance(value, list):
        yield from ([new] for new in with_one_part_replaced(value[0], replacement))


@pytest.mark.parametrize("replacement", [None, "x", -1, math.nan, 10**30, [], [1], {"x": 1}])
def test_no_wrong_part_makes_up_a_figure(replacement):
    sound = whole([runtime()], neuron_device_type="trainium", neuron_device_memory_size=64)
    for damaged in with_one_part_replaced(sound, replacement):
        if report := parse(damaged):
            assert report.hardware.core_count in (0, 4)
            assert report.hardware.core_memory_bytes in (None, 32)
            assert set(report.readings) <= {0}


@pytest.mark.parametrize("name", ["model.neff", "/runs[3]/model.neff", '"}]}'])
def test_any_model_name_leaves_the_figures_intact(name):
    process = runtime()
    process["report"]["memory_used"]["loaded_models"] = [{"name": name}]
    line = json.dumps(whole([process]), separators=(",", ":")).encode()
    assert parse(line).readings[0].memory_bytes == 1024


def test_logical_cores_share_their_devices_memory():
    trn2 = {"neuroncore_per_device_count": 4, "logical_neuroncore_config": 2}
    hardware = parse(whole([], neuron_device_memory_size=96 << 30, **trn2)).hardware
    assert (hardware.core_count, hardware.core_memory_bytes) == (8, 24 << 30)


@pytest.mark.parametrize(
    ("version", "cores", "device_gib", "bank_gib"),
    [("v3", 8, 96, 24), ("v2", 2, 32, 16), ("v1", 4, 8, 8)],
)
def test_a_cores_total_is_the_bank_that_it_can_fill(version, cores, device_gib, bank_gib):
    info = {"neuroncore_per_device_count": cores, "neuroncore_version": version}
    hardware = parse(whole([], neuron_device_memory_size=device_gib << 30, **info)).hardware
    assert hardware.core_memory_bytes == bank_gib << 30


def test_a_tag_that_two_runtimes_have_names_neither():
    tags = Tags()

    def readings(*pids):
        runtimes = [runtime(pid, pid - 900) | {"neuron_runtime_tag": "7"} for pid in pids]
        line = json.dumps(whole(runtimes)).encode()
        report = parse_report(line, our_tag=None, is_first=False, tags=tags)
        return [
            (each.processes[0].own_pid, each.unlisted_pids) for each in report.readings.values()
        ]

    assert readings(900) == [(7, None)]
    assert readings(900, 901) == [(None, (7,))] * 2
    assert readings(901) == [(None, (7,))]
    assert readings(902) == [(7, None)]


def test_a_runtime_that_predates_the_local_use_of_a_device_is_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(neuron_tags, "DEVICE_FOLDER", str(tmp_path))
    (tmp_path / "neuron12").touch()
    tags, pid = Tags(), os.getpid()
    assert tags.claims({900: pid}) == {900: None}
    with open(tmp_path / "neuron12"):
        assert tags.claims({900: pid, 901: pid}) == {900: None, 901: Claim(pid, False)}


def test_lines_are_joined_across_chunks_and_dropped_when_too_long(monkeypatch):
    monkeypatch.setattr(neuron_monitor, "LONGEST_LINE_BYTES", 10)
    splitter = LineSplitter()
    chunks = [b"a", b"b\nc\nd", b"x" * 8, b"x" * 8, b"x" * 8, b"x\ne", b"\nunfinished"]
    assert [line for chunk in chunks for line in splitter.feed(chunk)] == [b"ab", b"c", b"e"]
