"""Which devices are the job's, from made-up readings in a container."""

import math
from typing import NamedTuple

import pytest

from scaleprof._activity import Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading
from scaleprof._devices.inference import Inference
from scaleprof._devices.ledger import Ledger

GIB = 1 << 30
JOB_PID, NEIGHBOUR_PID = 10, 99


class Holder(NamedTuple):
    """A process that keeps a GPU 20% busy. The driver does not list one without a pid."""

    pid: int | None
    from_s: float = 0
    until_s: float = math.inf
    memory_bytes: int = GIB


TENANT, HIDDEN_TENANT = Holder(5000), Holder(None)


def run(
    *gpus,
    ended_s=6,
    first_read_s=0.5,
    processes=1,
    job_started_earlier=False,
    vendors=None,
    rank_id=None,
):
    inference = Inference(0.0, False, lambda pid: pid == NEIGHBOUR_PID)
    inference.job_started_earlier = job_started_earlier
    ledger = Ledger(
        0.0, pids_are_comparable=False, inference=inference, assigned_device=lambda pid: rank_id
    )
    ids = [f"{vendor}:{n}" for n, vendor in enumerate(vendors or ["nvidia"] * len(gpus))]
    for device_id in ids:
        ledger.add_device(DeviceIdentity(id=device_id))
    for tick in range(round(2 * first_read_s), 2 * ended_s + 1):
        for device_id, holders in zip(ids, gpus, strict=True):
            now = [each for each in holders if each.from_s <= tick / 2 < each.until_s]
            uses = tuple(
                ProcessUse(pid=each.pid, memory_bytes=each.memory_bytes, utilization_pct=20)
                for each in now
                if each.pid
            )
            reading = Reading(
                utilization_pct=20 * len(now),
                memory_bytes=sum(each.memory_bytes for each in now),
                power_w=100,
                processes=uses,
            )
            job_pids = {use.pid: JOB_PID if use.pid == JOB_PID else None for use in uses}
            ledger.add_reading(device_id, tick / 2, reading, job_pids)
    threads = [ThreadKey(JOB_PID + number, 0, True) for number in range(processes)]
    ledger.add_spans([Span(0, ended_s, thread, ("a", 1), False) for thread in threads])
    ledger.finish(ended_s)
    return ledger.report()


def used(report):
    assert all(device.follows_job == bool(device.used_by_job) for device in report.devices)
    charged = [device.id for device in report.devices if device.used_by_job is not False]
    assert list(report.lines.get(("a", 1), {})) == charged
    return [device.used_by_job for device in report.devices]


def test_a_job_that_is_listed_on_one_gpu_does_not_use_the_others():
    others = [HIDDEN_TENANT], [TENANT], [Holder(5001, 2)], [Holder(None, 2)]
    assert used(run([Holder(JOB_PID, 3)], *others)) == [True, False, False, False, False]


def test_one_vendors_list_proves_nothing_of_anothers():
    assert used(run([Holder(JOB_PID)], [TENANT], vendors=["nvidia", "amd"])) == [True, None]


def test_a_pid_that_comes_just_after_the_start_is_the_jobs():
    report = run([TENANT, Holder(4242, 3.5, memory_bytes=2 * GIB)], [Holder(5001)], [])
    assert (used(report), report.warnings) == ([True, False, False], [])
    ours = report.devices[0]
    assert (ours.job_utilization_pct, ours.job_peak_memory_bytes) == (10, 2 * GIB)


def test_memory_that_rises_just_after_the_start_is_the_jobs():
    report = run([Holder(None, 2)], [HIDDEN_TENANT], [HIDDEN_TENANT, Holder(None, 3)])
    assert used(report) == [True, False, None]
    assert report.devices[0].job_peak_memory_bytes is None


@pytest.mark.parametrize(
    "gpus",
    [
        [[TENANT]],
        [[Holder(NEIGHBOUR_PID, 2)]],
        [[Holder(4242, 70)]],
        [[Holder(None, 70)]],
        [[Holder(None, 2, memory_bytes=GIB // 64)]],
        [[TENANT], [TENANT._replace(from_s=2)]],
    ],
    ids=[
        "there before",
        "a neighbour",
        "a late pid",
        "a late rise",
        "no context",
        "a tenant spreads",
    ],
)
def test_what_need_not_be_the_job_is_not_taken_for_it(gpus):
    assert used(run(*gpus, ended_s=80)) == [None] * len(gpus)


@pytest.mark.parametrize(("processes", "expected"), [(1, [True, None]), (2, [True, True])])
def test_no_more_pids_are_taken_than_the_job_has_processes(processes, expected):
    assert used(run([Holder(4242, 1)], [Holder(4243, 2)], processes=processes)) == expected


def test_a_rank_with_its_own_launcher_takes_the_pid_on_its_own_gpu():
    assert used(run([Holder(4242, 1, 6)], [Holder(4243, 2, 6)], rank_id="nvidia:1")) == [None, True]


@pytest.mark.parametrize("from_s", [0, 70])
def test_a_pid_that_leaves_as_the_job_ends_is_the_jobs(from_s):
    report = run([Holder(4242, from_s, 80)], [Holder(5001, 0, 40)], [Holder(5002, 2)], ended_s=80)
    assert used(report) == [True, False, None]


@pytest.mark.parametrize(
    "ours",
    [
        [Holder(4242, 70)],
        [Holder(4242, 0, 80)],
        [Holder(4242), Holder(None, 2)],
        [TENANT, Holder(NEIGHBOUR_PID, 3)],
    ],
    ids=["comes late", "leaves with the job", "grows", "has a neighbour's number"],
)
def test_a_tenant_that_starts_beside_the_job_does_not_hide_the_jobs_gpu(ours):
    assert used(run([Holder(5001, 2)], ours, ended_s=80))[1] is not False


def test_a_tenant_that_leaves_beside_the_job_does_not_hide_the_jobs_gpu():
    assert used(run([Holder(5001, 0, 80)], [Holder(4242, 70, 80)], ended_s=80))[1] is not False


def test_the_gpu_that_a_rank_points_to_is_not_inferred_to_be_unused():
    assert used(run([Holder(5001, 2)], [Holder(4242)], rank_id="nvidia:1")) == [True, None]


def test_a_second_gpu_that_the_jobs_pid_takes_late_is_the_jobs():
    report = run([Holder(4242, 2)], [Holder(4242, 70)], [TENANT], ended_s=80)
    assert used(report) == [True, True, False]


def test_tenants_may_come_and_grow_once_a_pid_has_come_and_left_with_the_job():
    others = [TENANT, Holder(None, 9)], [Holder(5001, 70)]
    assert used(run([Holder(4242, 2, 80)], *others, ended_s=80)) == [True, False, False]


@pytest.mark.parametrize(
    ("gpus", "energies_j"),
    [
        ([[Holder(4242, 3)], [TENANT]], [600, None]),
        ([[Holder(4242)], [TENANT]], [None, None]),
        ([[Holder(4242)]], [600]),
    ],
    ids=["the job shows", "either may be the job", "the only one"],
)
def test_energy_that_may_be_a_tenants_is_unknown(gpus, energies_j):
    report = run(*gpus, job_started_earlier=True, first_read_s=0)
    assert [device.energy_j for device in report.devices] == energies_j
    assert [each.energy_j for each in report.lines["a", 1].values()] == pytest.approx(energies_j)
    assert {device.mean_power_w for device in report.devices} == {100}
    assert any("energy" in warning for warning in report.warnings) == (None in energies_j)


@pytest.mark.parametrize("doubt", [{"first_read_s": 2.5}, {"job_started_earlier": True}])
def test_a_pid_that_was_there_first_may_be_the_jobs_if_the_start_was_not_seen(doubt):
    assert used(run([Holder(4242, 3)], [TENANT], **doubt)) == [True, None]


def test_an_underused_gpu_that_nothing_ties_to_the_job_gets_the_reason():
    [warning] = run([TENANT]).warnings
    assert warning.startswith("No line is blamed for the idle time of nvidia:0: the driver lists")


def test_a_gpu_that_was_unseen_for_most_of_the_run_is_not_called_unused():
    report = run([Holder(JOB_PID)], [TENANT], first_read_s=5)
    assert [device.used_by_job for device in report.devices] == [True, None]


@pytest.mark.parametrize(("first_list_s", "expected"), [(0.2, False), (0.6, None)])
def test_a_list_that_comes_after_a_short_job_does_not_show_a_gpu_unused(first_list_s, expected):
    ledger = Ledger(0.0, pids_are_comparable=True)
    ledger.add_device(DeviceIdentity(id="nvidia:0"))
    ledger.add_reading("nvidia:0", first_list_s, Reading(utilization_pct=0, processes=()), {})
    ledger.finish(0.5)
    assert ledger.report().devices[0].used_by_job is expected
