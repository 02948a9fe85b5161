"""What a gap does to a device's figures, and that the books stay small, with no real clock."""

import pickle

import pytest

from scaleprof._activity import SPAN_DELAY_S, Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading
from scaleprof._devices.gaps import MOST_LISTED
from scaleprof._devices.inference import Inference
from scaleprof._devices.ledger import Ledger
from scaleprof._devices.supervisor import Supervisor
from scaleprof._model import Gap

GPU = "nvidia:0"
MAIN = ThreadKey(pid=10, number=0, is_main=True)


def new_ledger(**options):
    ledger = Ledger(0.0, **({"pids_are_comparable": True} | options))
    ledger.add_device(DeviceIdentity(id=GPU))
    return ledger


def read(ledger, from_s, until_s, job_pids=None, **fields):
    for tick in range(round(from_s * 20) + 1, round(until_s * 20) + 1):
        fields["energy_counter_j"] = 100 * tick / 20
        reading = Reading(**({"utilization_pct": 50, "power_w": 100} | fields))
        ledger.add_reading(GPU, tick / 20, reading, job_pids)


def finish(ledger, ended_s):
    ledger.finish(ended_s)
    report = ledger.report()
    return report.devices[0], report


def test_no_reading_stands_for_a_gap_however_short():
    ledger = new_ledger()
    read(ledger, 0, 2)
    ledger.add_loss(GPU, 2.01, "it crashed")
    read(ledger, 2.5, 4)
    device, report = finish(ledger, 4)
    assert device.gaps == [Gap(start_s=2, end_s=pytest.approx(2.5), cause="it crashed")]
    assert (device.busy_s + device.idle_s, device.gap_s) == pytest.approx((3.5, 0.5))
    assert report.warnings == [
        "nvidia:0 was lost at 2.0 s (it crashed); device figures leave out the gap until 2.5 s."
    ]


def test_the_energy_of_a_gap_is_the_devices_and_no_lines():
    ledger = new_ledger()
    read(ledger, 0, 3)
    ledger.add_loss(GPU, 3.01, "it crashed")
    read(ledger, 9, 12)
    stays = {"before": (0, 3), "unseen": (3.5, 8.5), "after": (9, 12)}
    ledger.add_spans([Span(*stay, MAIN, (name, 1), False, True) for name, stay in stays.items()])
    device, report = finish(ledger, 12)
    assert device.energy_j == pytest.approx(1200)
    by_line = {name: figures[GPU].energy_j for (name, _), figures in report.lines.items()}
    assert by_line == pytest.approx({"before": 300, "after": 300}, rel=0.02)


@pytest.mark.parametrize(("until_s", "used_by_job"), [(5.5, False), (10, None)])
def test_a_job_may_have_used_a_device_during_a_long_gap(until_s, used_by_job):
    ledger, unheld = new_ledger(), {"utilization_pct": 0, "processes": ()}
    read(ledger, 0, 5, {}, **unheld)
    ledger.add_loss(GPU, 5.01, "it crashed")
    read(ledger, until_s, 15, {}, **unheld)
    assert finish(ledger, 15)[0].used_by_job is used_by_job


def test_a_checkpoint_has_the_gap_that_still_lasts():
    ledger = new_ledger()
    read(ledger, 0, 1)
    ledger.add_loss(GPU, 1.01, "it crashed")
    report = ledger.report(now_s=3)
    assert report.devices[0].gaps == [Gap(start_s=1, end_s=3, cause="it crashed")]
    assert report.warnings[0].endswith("the gap until the end.")


def test_a_checkpoint_names_a_silence_and_leaves_the_books_as_they_are():
    ledger = new_ledger()
    read(ledger, 0, 1)
    assert ledger.report(now_s=1.5).devices[0].gaps == []
    report = ledger.report(now_s=9)
    assert report.devices[0].gaps == [Gap(start_s=1, end_s=9, cause="the device did not answer")]
    assert report.warnings[0].startswith("nvidia:0 stopped answering at 1.0 s")
    read(ledger, 1, 10)  # they were only on their way
    device, report = finish(ledger, 10)
    assert (device.gaps, report.warnings) == ([], [])


def test_of_many_gaps_the_longest_are_listed_and_all_are_counted():
    ledger = new_ledger()
    for number in range(200):
        read(ledger, 2 * number + (1.5 if number == 77 else 1), 2 * number + 2)
        ledger.add_loss(GPU, 2 * number + 2.01, f"last words {number % 50}")
    device, report = finish(ledger, 401)
    assert (len(device.gaps), device.gap_s) == (MOST_LISTED, pytest.approx(200.5))
    assert max(gap.end_s - gap.start_s for gap in device.gaps) == pytest.approx(1.5)
    assert len(report.warnings) == 5
    assert report.warnings[0].endswith("until 3.0 s, and 3 more like it, of 3.0 s in all.")


def test_a_block_that_ended_before_the_first_reading_gets_no_figures():
    inference = Inference(0.0, True)
    inference.job_started_earlier = True
    ledger = new_ledger(inference=inference)
    read(ledger, 0.4, 0.5)
    device, _ = finish(ledger, 0.1)
    assert (device.utilization_pct, device.mean_power_w, device.energy_j) == (None, None, None)


@pytest.mark.parametrize(
    ("from_s", "ended_s", "gap_s", "energy_j", "is_told"),
    [
        (0.1, 1, 0, 100, False),
        (0.5, 2, 0.5, None, True),
        (0.5, 10, 0.5, 950, True),
        (0.5, 30, 0.5, 2950, False),
        (0.5, 0.3, 0.3, None, True),
    ],
)
def test_the_time_before_a_blocks_first_reading_is_a_gap(from_s, ended_s, gap_s, energy_j, is_told):
    inference = Inference(0.0, True)
    inference.job_started_earlier = True
    ledger = new_ledger(inference=inference)
    read(ledger, from_s, max(ended_s, 1))
    device, report = finish(ledger, ended_s)
    assert (device.gap_s, device.energy_j) == pytest.approx((gap_s, energy_j))
    assert ["first answered" in warning for warning in report.warnings] == [True] * is_told


def test_a_gpu_keeps_its_id_when_a_restarted_driver_counts_anew():
    def found(*uuids):
        return [DeviceIdentity(id=f"nvidia:{n}", uuid=uuid) for n, uuid in enumerate(uuids)]

    numbered = Supervisor(None, {}, None)._numbered
    assert numbered(found("a", "b", "c")) == {f"nvidia:{n}": f"nvidia:{n}" for n in range(3)}
    assert numbered(found("a", "c")) == {"nvidia:0": "nvidia:0", "nvidia:1": "nvidia:2"}


@pytest.mark.parametrize("has_spans", [True, False])
def test_the_books_do_not_grow_with_processes_and_faults_that_come_and_go(has_spans):
    ledger, sizes = new_ledger(pids_are_comparable=False), []
    for second in range(1, 3601):
        job_pid, tenant_pid = 10_000 + second, 90_000 + second
        uses = tuple(ProcessUse(pid=pid, memory_bytes=second) for pid in (job_pid, tenant_pid))
        reading = Reading(utilization_pct=0, memory_bytes=second, processes=uses)
        ledger.add_reading(GPU, second, reading, {job_pid: job_pid, tenant_pid: None})
        if second % 7 == 0:
            ledger.add_loss(GPU, second + 0.1, f"cause {second}")
        if has_spans:
            ledger.add_spans([Span(second - 1, second, MAIN, ("train.py", 1), False)])
        ledger.advance(second - SPAN_DELAY_S)
        if second % 50 == 0:
            sizes.append(len(pickle.dumps(ledger._accounts[GPU])))
    assert max(sizes[-12:]) < 1.2 * max(sizes[:12])
