"""Device totals and line figures from made-up readings and spans, with no real clock."""

import math
import pickle
import random
from itertools import pairwise

import pytest

from scaleprof._activity import SPAN_DELAY_S, Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, ProcessUse, Reading
from scaleprof._devices.ledger import Ledger
from scaleprof._devices.timeline import MAX_POINTS

GPU = "nvidia:0"
MAIN = ThreadKey(pid=10, number=0, is_main=True)
WORKER = ThreadKey(pid=10, number=1, is_main=False)
WINDOWS = [(1 / 6, False), (1 / 6, True), (0.5, False), (1.0, False), (1.0, True)]


def new_ledger(pids_are_comparable=True):
    ledger = Ledger(0.0, pids_are_comparable=pids_are_comparable)
    ledger.add_device(DeviceIdentity(id=GPU, total_memory_bytes=1000))
    return ledger


def polls(until_s, from_s=0.0):
    return [tick / 20 for tick in range(round(from_s * 20) + 1, round(until_s * 20) + 1)]


def span(start_s, end_s, name, thread=MAIN, waits_for_others=False):
    return Span(start_s, end_s, thread, (name, 1), waits_for_others, is_wait=True)


def finish(ledger, ended_s):
    ledger.finish(ended_s)
    report = ledger.report()
    return report.devices[0], {name: on[GPU] for (name, _), on in report.lines.items()}


def run_steps(steps, window_s=1 / 6, sliding=False, phase=0.0, seed=0):
    """Runs (line, seconds, true utilization) steps under an averaging driver and uneven polls."""
    rng = random.Random(seed)
    loads, spans, ended_s = [], [], 0.0
    for name, seconds, pct in steps:
        loads.append((ended_s, ended_s + seconds, pct))
        pieces = math.ceil(seconds / 0.3)
        edges = [ended_s + seconds * piece / pieces for piece in range(pieces + 1)]
        edges.insert(1, ended_s + 0.002)  # the first sighting
        spans += [span(*piece, name) for piece in pairwise(edges)]
        ended_s += seconds
    ledger, time_s = new_ledger(), 0.0
    while time_s < ended_s:
        time_s += 0.05 + rng.expovariate(1 / 0.002)
        until_s = time_s if sliding else (math.floor(time_s / window_s - phase) + phase) * window_s
        total = sum(
            pct * max(0, min(end_s, until_s) - max(start_s, until_s - window_s))
            for start_s, end_s, pct in loads
        )
        ledger.add_reading(GPU, time_s, Reading(utilization_pct=round(total / window_s)))
    rng.shuffle(spans)
    ledger.add_spans(spans)
    return finish(ledger, ended_s)


def run_spans(spans, holders=(), ended_s=4.0):
    """Runs spans on a device that is always 50% busy and draws 100 W."""
    ledger, job_pids = new_ledger(), {pid: pid for pid in holders}
    for time_s in polls(ended_s):
        ledger.add_reading(GPU, time_s, Reading(utilization_pct=50, power_w=100), job_pids)
    ledger.add_spans(spans)
    return finish(ledger, ended_s)[1]


def busy_s_of(lines):
    return {name: round(line.busy_s, 6) for name, line in lines.items()}


@pytest.mark.parametrize(("window_s", "sliding"), WINDOWS)
@pytest.mark.parametrize("seed", range(8))
def test_busy_sliver_and_idle_neighbours_get_their_own_figures(window_s, sliding, seed):
    busy_s = 0.6 if window_s < 0.5 else 3.0
    steps = [("before", 7.03, 0), ("sliver", busy_s, 90), ("after", 7.4, 0)]
    device, lines = run_steps(steps, window_s, sliding, phase=seed / 8, seed=seed)
    assert [lines[name].resolved for name, _, _ in steps] == [True] * 3
    assert [lines[name].utilization_pct for name, _, _ in steps] == pytest.approx([0, 90, 0], abs=3)
    assert lines["sliver"].busy_s == pytest.approx(0.9 * busy_s, abs=0.1)
    assert lines["after"].busy_s < 0.06
    assert sum(line.busy_s for line in lines.values()) == pytest.approx(device.busy_s)
    assert sum(line.idle_s for line in lines.values()) == pytest.approx(device.idle_s)


def test_one_long_stay_does_not_outweigh_many_shorter_ones():
    steps = [("call", 0.5, 0), ("other", 0.5, 40)] * 10 + [("call", 5, 90)]
    _, lines = run_steps(steps, phase=0.4)
    assert lines["call"].resolved
    assert lines["call"].utilization_pct == pytest.approx(45, abs=8)


def test_one_long_stay_does_not_speak_for_many_brief_ones():
    _, lines = run_steps([("step", 1, 0)] + [("step", 0.1, 90), ("other", 0.1, 0)] * 30)
    assert lines["step"].utilization_pct == pytest.approx(67.5, abs=lines["step"].error_pct)
    assert lines["step"].utilization_pct > 30


def test_busy_time_that_lags_out_of_a_fast_loop_goes_back_to_it():
    loop = [("a", 0.05, 80), ("b", 0.05, 80)] * 10
    device, lines = run_steps([("setup", 0.2, 0), *loop, ("rest", 2, 0)], phase=0.5)
    assert lines["rest"].busy_s == pytest.approx(0, abs=0.03)
    assert lines["setup"].busy_s == pytest.approx(0, abs=0.03)
    assert lines["a"].busy_s + lines["b"].busy_s == pytest.approx(device.busy_s, rel=0.04)


def test_one_burst_mostly_shows_the_time_between_updates():
    steps = [("before", 1.2, 0), ("burst", 1, 80), ("after", 2, 0)]
    devices = [run_steps(steps, phase=seed / 30, seed=seed)[0] for seed in range(30)]
    assert sum(device.window_s == pytest.approx(1 / 6, rel=0.1) for device in devices) >= 22


def test_memory_that_is_freed_after_the_last_line_is_on_no_line():
    ledger = new_ledger()
    for time_s in polls(3.2):
        ledger.add_reading(GPU, time_s, Reading(memory_bytes=900 if 1.5 < time_s < 3.02 else 100))
    ledger.add_spans([span(0, 1, "before"), span(1, 2, "grows"), span(2, 3.01, "after")])
    grown = {name: line.memory_growth_bytes for name, line in finish(ledger, 3.2)[1].items()}
    assert grown == {"before": 0, "grows": 800, "after": 0}


def test_peak_memory_is_that_of_the_lines_own_time():
    ledger = new_ledger()
    for time_s in polls(3):
        ledger.add_reading(GPU, time_s, Reading(memory_bytes=900 if 1.11 < time_s < 2.11 else 100))
    ledger.add_spans([span(0, 1.11, "before"), span(1.11, 2.11, "big"), span(2.11, 3, "after")])
    _, lines = finish(ledger, 3)
    peaks = {name: line.peak_memory_bytes for name, line in lines.items()}
    assert peaks == {"before": 100, "big": 900, "after": 100}
    assert (lines["big"].utilization_pct, lines["big"].busy_s, lines["big"].energy_j) == (None,) * 3


def test_overlaps_and_small_gaps_between_spans_change_no_sum():
    lines = run_spans([span(0, 1.12, "a"), span(1.1, 2.1, "b"), span(2.13, 5, "c")])
    assert busy_s_of(lines) == {"a": 0.56, "b": 0.49, "c": 0.95}


@pytest.mark.parametrize("woke_s", [1.05, 1.9])
def test_a_wait_whose_end_is_reported_late_keeps_its_time(woke_s):
    ticks_s = [woke_s + 0.004 * tick for tick in range(26)]
    running = [Span(*tick, MAIN, ("run", 1), False) for tick in pairwise(ticks_s)]
    lines = run_spans([span(1, 1.005, "wait"), *running, span(1.005, woke_s + 0.005, "wait")])
    assert lines["wait"].busy_s == pytest.approx((woke_s - 1) / 2, abs=0.004)


def test_a_sample_in_the_middle_of_a_wait_gets_figures_but_no_share():
    sample = Span(1.5, 1.504, MAIN, ("brief", 1), False)
    lines = run_spans([span(1, 1.005, "wait"), sample, span(1.005, 2, "wait")])
    assert busy_s_of(lines) == {"wait": 0.5, "brief": 0}
    assert lines["brief"].utilization_pct == pytest.approx(50)


def test_time_with_no_line_goes_to_no_line():
    assert busy_s_of(run_spans([span(1, 2, "a"), span(3, 4, "a")])) == {"a": 1.0}


def test_other_threads_get_utilization_but_no_share():
    lines = run_spans([span(0, 4, "main"), span(0, 4, "helper", WORKER)])
    main, helper = lines["main"], lines["helper"]
    assert (main.busy_s, main.idle_s, main.energy_j) == pytest.approx((2, 2, 400))
    assert (helper.busy_s, helper.idle_s, helper.energy_j) == (0, 0, 0)
    assert helper.utilization_pct == pytest.approx(50)


def test_a_worker_drives_while_the_main_thread_only_joins_it():
    spans = [span(0, 1, "start"), span(1, 4, "join", MAIN, True), span(1, 4, "train", WORKER)]
    assert busy_s_of(run_spans(spans)) == {"start": 0.5, "join": 0, "train": 1.5}


def test_a_main_thread_that_waits_briefly_for_a_loader_still_drives():
    spans = [span(0, 4, "loader", WORKER), span(0, 1, "step"), span(1.6, 4, "step")]
    lines = run_spans([*spans, span(1, 1.6, "next_batch", MAIN, True)])
    assert busy_s_of(lines) == {"loader": 0, "step": 1.7, "next_batch": 0.3}


@pytest.mark.parametrize(
    ("holders", "expected"),
    [
        ([], {"parent": 2, "rank0": 0, "rank1": 0}),
        ([21], {"parent": 0.5, "rank0": 0, "rank1": 1.5}),
        ([20, 21], {"parent": 0.5, "rank0": 0.75, "rank1": 0.75}),
    ],
)
def test_the_processes_that_hold_the_device_share_it(holders, expected):
    ranks = [span(1, 4, f"rank{rank}", ThreadKey(20 + rank, 0, True)) for rank in (0, 1)]
    assert busy_s_of(run_spans([*ranks, span(0, 4, "parent")], holders)) == expected


@pytest.mark.parametrize(
    ("listing", "pct", "pids_are_comparable", "used"),
    [
        ([10, None], 0, False, True),
        ([None], 50, True, False),
        ([None], 50, False, None),
        ([], 0, False, False),
        ([], 50, True, None),
        ([], None, True, None),
        (None, 0, True, None),
    ],
)
def test_used_by_job_is_false_only_when_known(listing, pct, pids_are_comparable, used):
    ledger = new_ledger(pids_are_comparable)
    job_pids = None if listing is None else dict(enumerate(listing))
    ledger.add_reading(GPU, 1, Reading(utilization_pct=pct, memory_bytes=5), job_pids)
    ledger.add_spans([span(0, 1, "a")])
    device, lines = finish(ledger, 1)
    assert device.used_by_job is used
    assert list(lines) == ([] if used is False else ["a"])


def test_a_child_that_first_passed_for_its_parent_gets_the_whole_share():
    ledger = new_ledger()
    ledger.add_reading(GPU, 0.1, Reading(utilization_pct=50), {20: MAIN.pid})
    ledger.add_reading(GPU, 1, Reading(utilization_pct=50), {20: 20})
    ledger.add_spans([span(0, 1, "parent"), span(0, 1, "child", ThreadKey(20, 0, True))])
    assert busy_s_of(finish(ledger, 1)[1]) == {"parent": 0, "child": 0.5}


def test_totals_are_weighted_by_time_and_end_with_the_run():
    ledger = new_ledger()
    ledger.add_reading(GPU, 0.1, Reading(utilization_pct=100, power_w=300, memory_bytes=7))
    ledger.add_reading(GPU, 1.05, Reading(utilization_pct=0, power_w=100, memory_bytes=3))
    ledger.add_reading(GPU, 1.5, Reading(utilization_pct=100, power_w=900, memory_bytes=999))
    device, _ = finish(ledger, 1.0)
    assert (device.utilization_pct, device.busy_s, device.idle_s) == pytest.approx((10, 0.1, 0.9))
    assert (device.mean_power_w, device.energy_j) == pytest.approx((120, 120))
    assert device.peak_memory_bytes == 7


@pytest.mark.parametrize(
    ("counters_j", "power_w", "energy_j"),
    [
        ([500, 700, 900, 1100], 100, 100 + 600),  # power stands in until the first count
        ([500, 700, 900, 1100], None, 600),
        ([500, 500, 500, 500], 100, 400),  # stuck
        ([500, 700, 0, 200], 100, 100 + 200 + 100 + 200),  # reset
        ([None] * 4, None, None),
    ],
)
def test_energy_comes_from_the_counter_and_else_from_power(counters_j, power_w, energy_j):
    ledger = new_ledger()
    for time_s, counter_j in enumerate(counters_j, start=1):
        reading = Reading(utilization_pct=1, power_w=power_w, energy_counter_j=counter_j)
        ledger.add_reading(GPU, time_s, reading)
    ledger.add_spans([span(0, 1, "a"), span(1, 4, "b")])
    device, lines = finish(ledger, 4)
    assert device.energy_j == pytest.approx(energy_j)
    assert lines["b"].energy_j == pytest.approx(energy_j and energy_j * 0.75)


@pytest.mark.parametrize(
    "impossible",
    [
        {"utilization_pct": 101},
        {"utilization_pct": math.nan},
        {"power_w": -1},
        {"voltage_v": math.inf},
        {"temperature_c": 511},
        {"processes": (ProcessUse(pid=1, utilization_pct=250),)},
        {"memory_bytes": 1001},
    ],
)
def test_impossible_readings_are_left_out_with_one_warning(impossible):
    ledger = new_ledger()
    ledger.add_reading(GPU, 1, Reading(utilization_pct=40, power_w=60, memory_bytes=80))
    ledger.add_reading(GPU, 2, Reading(**impossible))
    ledger.add_reading(GPU, 3, Reading(**impossible))
    device, _ = finish(ledger, 3)
    assert (device.utilization_pct, device.mean_power_w, device.peak_memory_bytes) == (40, 60, 80)
    assert (device.mean_voltage_v, "temperature_c" in device.timeline) == (None, False)
    [warning] = ledger.report().warnings
    assert f"{GPU} gave an impossible" in warning
    assert "at 2.0 s" in warning


def test_time_without_readings_is_a_gap_and_not_idle():
    ledger = new_ledger()
    for time_s in polls(1) + polls(6, from_s=4.95):
        ledger.add_reading(GPU, time_s, Reading(utilization_pct=100))
    ledger.add_spans([span(0, 2, "seen"), span(2, 3, "unseen")])
    device, lines = finish(ledger, 7)
    assert (device.busy_s, device.idle_s) == pytest.approx((3, 0))
    by_time = dict(zip(device.timeline["time_s"], device.timeline["utilization_pct"], strict=True))
    assert [by_time[time_s] for time_s in (0.5, 2.5, 5.5, 7)] == [100, None, 100, None]
    assert list(lines) == ["seen"]


@pytest.mark.parametrize(
    ("pause_s", "cause"), [((1, 4), "suspended"), ((1, 2), "stopped answering")]
)
def test_a_gap_is_put_down_to_a_pause_only_if_that_explains_it(pause_s, cause):
    ledger = new_ledger()
    ledger.add_reading(GPU, 1, Reading(utilization_pct=100))
    ledger.add_pause(*pause_s)
    ledger.add_reading(GPU, 4, Reading(utilization_pct=0))
    device, _ = finish(ledger, 4)
    [warning] = ledger.report().warnings
    assert cause in warning
    assert device.idle_s == pytest.approx(0.05 if cause == "suspended" else 1)


@pytest.mark.parametrize(
    ("extra_w", "window_s", "warns"), [(110, 0.01, True), (10, 0.01, False), (0, 1, False)]
)
def test_a_counter_that_disagrees_with_the_power_readings_gives_a_warning(extra_w, window_s, warns):
    ledger = new_ledger()
    for time_s in polls(3):  # the load rises from 50 W to 250 W at 1.5 s
        counter_j = (50 + extra_w) * time_s + 200 * max(0, time_s - 1.5)
        power_w = 50 + 200 * min(1, max(0, time_s - 1.5) / window_s)
        ledger.add_reading(GPU, time_s, Reading(power_w=power_w, energy_counter_j=counter_j))
    finish(ledger, 3)
    expected = (
        f"The energy counter of {GPU} implies 262 W where its power read 152 W, so the two may "
        "cover different hardware."
    )
    assert ledger.report().warnings == [expected] * warns


@pytest.mark.parametrize(("has_job", "energy_j"), [(True, None), (False, 100)])
def test_a_slice_of_a_device_is_not_charged_the_wholes_energy(has_job, energy_j):
    ledger = Ledger(0.0, pids_are_comparable=True, has_job=has_job)
    ledger.add_device(DeviceIdentity(id=GPU, shares_power=True))
    ledger.add_reading(GPU, 1, Reading(power_w=100, memory_bytes=5))
    ledger.add_spans([span(0, 1, "a")])
    device, lines = finish(ledger, 1)
    assert (device.energy_j, lines["a"].energy_j) == (energy_j, pytest.approx(energy_j))


@pytest.mark.parametrize(
    ("seen_s", "has_counter", "energy_j"),
    [
        ([(0, 2)], True, None),
        ([(4, 6)], True, None),
        ([(0, 2), (5, 6)], False, None),
        ([(0, 2), (5, 6)], True, 600),
        ([(0, 5.5)], False, 550),
    ],
)
def test_energy_that_leaves_out_much_of_the_run_is_unknown(seen_s, has_counter, energy_j):
    ledger = new_ledger()
    for from_s, until_s in seen_s:
        for time_s in polls(until_s, from_s):
            counter_j = 100 * time_s if has_counter else None
            ledger.add_reading(GPU, time_s, Reading(power_w=100, energy_counter_j=counter_j))
    ledger.add_spans([span(0, 6, "a")])
    device, lines = finish(ledger, 6)
    assert (device.energy_j, device.mean_power_w) == pytest.approx((energy_j, 100))
    assert any(line.energy_j for line in lines.values()) == (energy_j is not None)


def test_a_holder_keeps_its_device_between_lists_that_are_seconds_apart():
    ledger, child = new_ledger(), ThreadKey(20, 0, True)
    use = ProcessUse(pid=20, utilization_pct=50)
    for time_s in polls(8):
        is_listed = time_s in (0.05, 4, 8)
        reading = Reading(utilization_pct=50, processes=(use,) if is_listed else None)
        ledger.add_reading(GPU, time_s, reading, {20: 20} if is_listed else None)
        ledger.add_spans([span(time_s - 0.05, time_s, "parent")])
        ledger.add_spans([span(time_s - 0.05, time_s, "child", child)])
        ledger.advance(time_s - SPAN_DELAY_S)
    assert busy_s_of(finish(ledger, 8)[1]) == {"parent": 0, "child": 4}


def test_a_long_run_keeps_its_size_and_its_exact_figures():
    ledger, sizes = new_ledger(), {}
    for second in range(1920):
        for time_s in (second + 0.5, second + 1):
            memory_bytes = 999 if time_s == 79 else 1
            reading = Reading(utilization_pct=second % 2 * 100, memory_bytes=memory_bytes)
            ledger.add_reading(GPU, time_s, reading, {second: second})
        ledger.add_spans([span(second, second + 1, "a", ThreadKey(second, 0, True))])
        ledger.advance(second - SPAN_DELAY_S)
        if second in (239, 1919):
            sizes[second] = len(pickle.dumps(ledger))
    device, _ = finish(ledger, 1920)
    assert sizes[1919] < 1.1 * sizes[239]
    assert device.utilization_pct == pytest.approx(50)
    assert {len(column) for column in device.timeline.values()} == {MAX_POINTS}
    assert sum(device.timeline["utilization_pct"]) / MAX_POINTS == pytest.approx(50, abs=0.01)
    assert device.timeline["memory_bytes"].count(999) == 1
    assert device.peak_memory_bytes == 999


def test_checkpoints_change_nothing():
    ledger = new_ledger()
    for time_s in polls(4):
        ledger.add_reading(GPU, time_s, Reading(utilization_pct=50, power_w=100))
        ledger.add_spans([span(time_s - 0.05, time_s, "a")])
        ledger.advance(time_s - SPAN_DELAY_S)
        assert ledger.report().devices[0].energy_j == pytest.approx(100 * time_s)
    device, lines = finish(ledger, 4)
    assert (device.busy_s, lines["a"].busy_s, lines["a"].energy_j) == pytest.approx((2, 2, 400))


def run_at_own_pace(times_s, ended_s, spans=()):
    """A device that reports when it likes, 80% busy until its reading at 10 s and then idle."""
    ledger = Ledger(0.0, pids_are_comparable=True)
    ledger.add_spans(list(spans))
    ledger.add_device(DeviceIdentity(id=GPU), poll_period_s=0.1)
    ledger.add_nothing_new(GPU)
    for time_s in times_s:
        ledger.advance(time_s - SPAN_DELAY_S)
        ledger.add_reading(GPU, time_s, Reading(utilization_pct=80 if time_s < 10.5 else 0))
    return *finish(ledger, ended_s), ledger.report().warnings


def test_a_device_that_reports_once_a_second_has_no_gaps():
    times_s = [second + (0.3 if second % 3 == 0 else 0) for second in range(1, 21)]
    spans = [span(0, 10, "busy"), span(10, 11.2, "short"), span(11.2, 20.9, "idle")]
    device, lines, warnings = run_at_own_pace(times_s, 20.9, spans)
    assert (device.busy_s, device.idle_s) == pytest.approx((8, 12.9))
    assert (None in device.timeline["utilization_pct"], warnings) == (False, [])
    assert [lines[name].resolved for name in ("busy", "idle")] == [True, True]
    assert lines["busy"].utilization_pct == pytest.approx(80, abs=1)
    assert sum(line.busy_s + line.idle_s for line in lines.values()) == pytest.approx(20.9)


def test_a_device_that_skips_reports_gets_a_gap_and_a_warning():
    device, _, [warning] = run_at_own_pace([1, 2, 3, 8, 9], 9)
    assert device.busy_s + device.idle_s == pytest.approx(5)
    assert warning.startswith(f"{GPU} stopped answering at 3.0 s")


def test_a_run_shorter_than_the_first_report_gives_nulls():
    device, lines, warnings = run_at_own_pace([], 0.6, [span(0, 0.6, "a")])
    assert (device.utilization_pct, device.busy_s, device.energy_j) == (None,) * 3
    assert (lines, warnings) == ({}, [])


def test_mean_power_comes_from_the_counter_where_there_is_no_power_reading():
    ledger = new_ledger()
    for time_s, counter_j, voltage_v in [(1, 500, 0.7), (2, 600, 0.8), (3, 900, 1.2)]:
        ledger.add_reading(GPU, time_s, Reading(energy_counter_j=counter_j, voltage_v=voltage_v))
    device, _ = finish(ledger, 3)
    assert (device.mean_power_w, device.mean_voltage_v) == pytest.approx((200, 0.9))
    assert device.timeline["voltage_v"][5::10] == [0.7, 0.8, 1.2]


def test_the_jobs_part_sums_its_processes_and_counts_the_time_before_them():
    ledger = new_ledger()
    tenant = ProcessUse(pid=1, memory_bytes=500, utilization_pct=40)
    ours = [ProcessUse(pid=pid, memory_bytes=pid, utilization_pct=pid) for pid in (10, 20)]
    ledger.add_reading(GPU, 1, Reading(utilization_pct=40, processes=(tenant,)), {1: None})
    assert ledger.report().devices[0].job_peak_memory_bytes == 0
    both = Reading(utilization_pct=70, processes=(tenant, *ours))
    ledger.add_reading(GPU, 2, both, {1: None, 10: 10, 20: 20})
    ledger.add_reading(GPU, 2.4, Reading(utilization_pct=70, processes=()), {})  # after the end
    device, _ = finish(ledger, 2.39)
    assert (device.job_utilization_pct, device.job_peak_memory_bytes) == (15, 30)


def test_readings_without_spans_keep_their_size_and_exact_totals():
    ledger, sizes = new_ledger(), {}
    for time_s in range(1, 3001):
        ledger.add_reading(GPU, time_s, Reading(power_w=100 + time_s % 2))
        ledger.advance(time_s - 30)
        if time_s in (300, 3000):
            sizes[time_s] = len(pickle.dumps(ledger))
    assert sizes[3000] < 1.05 * sizes[300]
    assert finish(ledger, 3000)[0].energy_j == 301_500


@pytest.mark.parametrize(
    ("pct", "listing", "expected"),
    [(0, {10: 10}, set()), (50, {10: 10}, {10}), (50, {1: None}, set()), (50, None, None)],
)
def test_waits_are_timed_closely_only_for_who_may_drive_a_busy_device(pct, listing, expected):
    ledger = new_ledger()
    ledger.add_reading(GPU, 1, Reading(utilization_pct=pct), listing)
    assert ledger.driving_pids() == expected


@pytest.mark.parametrize("seed", range(30))
def test_any_jumble_of_readings_and_spans_gives_sound_figures(seed):
    rng, ledger = random.Random(seed), new_ledger()
    if rng.random() < 0.3:
        ledger.add_nothing_new(GPU)
    threads = [ThreadKey(10 + pid, number, not number) for pid in range(6) for number in range(2)]
    clocks_s = dict.fromkeys(rng.sample(threads, rng.randint(1, 8)), 0.0)
    ended_s, time_s, reading = rng.choice([0.02, 0.3, 2, 9, 70]), 0.0, Reading()
    scale_s, line_count = rng.choice([0.004, 0.05, 1]), rng.choice([1, 3, 400])
    while time_s < ended_s:
        time_s += rng.choices([0, 0.05, 0.4, 4], [1, 100, 2, 0.3])[0]
        if rng.random() < 0.3:
            pct, power_w = (rng.choice([None, 0, 100, rng.uniform(0, 100)]) for _ in range(2))
            reading = Reading(
                utilization_pct=pct, power_w=power_w, memory_bytes=rng.choice([None, 7])
            )
        holders = {thread.pid: thread.pid for thread in clocks_s if rng.random() < 0.1}
        ledger.add_reading(GPU, time_s, reading, holders)
        for thread in clocks_s:
            while (start_s := clocks_s[thread]) < time_s:
                clocks_s[thread] += rng.expovariate(1 / scale_s) * rng.choice([1, 1, 3])
                end_s = min(clocks_s[thread], start_s + 2 * scale_s)
                line = (str(rng.randrange(line_count)), 1)
                ledger.add_spans([Span(start_s, end_s, thread, line, False, rng.random() < 0.5)])
        ledger.advance(time_s - SPAN_DELAY_S)
    assert not [warning for warning in ledger.report().warnings if "fit failed" in warning]
    device, lines = finish(ledger, ended_s)
    assert not [warning for warning in ledger.report().warnings if "fit failed" in warning]
    for key in ("busy_s", "idle_s", "energy_j"):
        amounts = [getattr(line, key) or 0 for line in lines.values()]
        assert min(amounts, default=0) >= 0
        assert sum(amounts) <= (getattr(device, key) or 0) * 1.01 + 0.03
    for line in lines.values():
        if line.utilization_pct is not None:
            assert 0 <= line.utilization_pct <= 100
            assert 0 < line.error_pct <= (20 if line.resolved else 100)
