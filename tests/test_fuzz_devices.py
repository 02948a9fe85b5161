"""Whatever a driver or a vendor's tool prints, it gives readings that are sound or unknown."""

import dataclasses
import json
import math

import pytest
from fuzzing import JSON_PIECES, capped, counted, edited, examples, spliced
from hypothesis import given
from hypothesis import strategies as st
from test_amd_rocm_smi import NEW_CARD, OLD_CARD
from test_neuron_report import runtime, whole

from scaleprof._devices.drm_fdinfo import parse_client
from scaleprof._devices.neuron_monitor import LineSplitter
from scaleprof._devices.neuron_report import parse_report
from scaleprof._devices.plausibility import Plausibility
from scaleprof._devices.rocm_smi_json import parse_reports

NEURON = whole(
    [runtime(), runtime(pid=8, core=1), runtime(pid=9, utilization=0)],
    neuron_device_type="trainium",
    neuron_device_memory_size=2**35,
)
NEURON["neuron_runtime_data"][0]["report"]["neuroncore_counters"]["period"] = 1.0
ROCM = {"card0": OLD_CARD, "card1": NEW_CARD, "system": {}}
FDINFO = (
    b"pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\n"
    b"drm-engine-render:\t9288864723 ns\ndrm-engine-capacity-render:\t2\n"
    b"drm-cycles-ccs:\t28257900\ndrm-total-cycles-ccs:\t7655183225\n"
    b"drm-resident-vram0:\t23992 KiB\ndrm-total-system:\t4 MiB\n"
)
FDINFO_PIECES = [b"\n", b":", b"-", b" GiB", b"\t0\n", b"9" * 5000, "²".encode(), "٣".encode()]


def printed(document):
    def compact(value):
        return json.dumps(value, separators=(",", ":")).encode()

    return edited([document]).map(compact) | spliced([compact(document)], JSON_PIECES)


def assert_sound(reading):
    weeded = Plausibility(None).weed(reading)[0]
    for record in (weeded, *(weeded.processes or ())):
        for field in dataclasses.fields(record):
            value = getattr(record, field.name)
            assert not isinstance(value, (int, float)) or 0 <= value < math.inf, field.name


def assert_size(size):
    """A saved profile can hold no other."""
    assert size is None or (type(size) is int and 0 <= size < 2**63)


@examples(300, accepted=0.4)
@given(printed(NEURON), st.booleans())
def test_neuron_monitor(output, is_first):
    with capped():
        for line in LineSplitter().feed(output + b"\n"):
            if report := counted(parse_report(line, our_tag="job", is_first=is_first)):
                assert 0 <= report.hardware.core_count <= 4096
                assert_size(report.hardware.core_memory_bytes)
                for reading in (report.other_cores, *report.readings.values()):
                    assert_sound(reading)


@examples(300, accepted=0.4)
@given(printed(ROCM))
def test_rocm_smi(output):
    with capped():
        for card in counted(parse_reports(output.decode(errors="replace"))):
            assert_size(card.total_memory_bytes)
            assert_sound(card.reading)


@examples(300, accepted=0.4)
@given(spliced([FDINFO], FDINFO_PIECES))
def test_fdinfo(text):
    with capped():
        client = parse_client(text.decode(errors="replace"))
    if counted(client):
        assert client.memory_bytes is None or client.memory_bytes >= 0
        assert all(each.busy >= 0 and each.capacity >= 1 for each in client.engines.values())


@pytest.mark.parametrize("size", ["-1", "1e300", "nan"])
def test_an_impossible_size_of_memory_is_unknown(size):
    (card,) = parse_reports(json.dumps({"card0": NEW_CARD | {"VRAM Total Memory (B)": size}}))
    assert card.total_memory_bytes is None


PARSERS = {
    "neuron": lambda text: parse_report(text.encode(), our_tag=None, is_first=False),
    "rocm-smi": parse_reports,
    "fdinfo": parse_client,
}
REPEATS = ["{", '{"a":', '{"', '{"a":"\n', "[", '"loaded_models":[', "drm-", "drm-a: ", "drm-a:\n"]


@pytest.mark.parametrize("parse", PARSERS.values(), ids=PARSERS)
def test_a_megabyte_of_one_fragment_is_no_report_and_takes_no_time(parse):
    for fragment in REPEATS:
        with capped(cpu_s=3):
            assert not parse(fragment * (2**20 // len(fragment)))
