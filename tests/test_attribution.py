"""The fit of lines to averaged readings, on seeded simulations."""

import pickle
import random
import subprocess
import sys

import pytest
import scenarios
from scenarios import HELD, three_lines
from simulation import (
    DEVICE,
    IDLE_W,
    MAIN,
    NEURON,
    W_PER_PCT,
    Driver,
    Job,
    SharedJob,
    Step,
    loop,
    record,
    simulate,
)

from scaleprof._activity import Span
from scaleprof._devices import stays
from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._devices.fit import fitter
from scaleprof._devices.fit.outline import Outline
from scaleprof._devices.ledger import Ledger

TRAINING = (0, 95, 0)


def training(step_s, seconds, seed=0, loads=TRAINING):
    rng = random.Random(seed)
    return loop(three_lines(step_s, rng, loads), seconds, rng)


def percents(lines):
    return [lines[name].utilization_pct for name in ("load", "train", "log")]


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_error_bars_cover_the_truth(name):
    score = scenarios.score(name, range(2 if name.startswith(("200 lines", "Eight")) else 12))
    assert score.covered >= 0.9 * score.lines


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("step_s", "driver", "seconds", "points"),
    [(0.25, HELD, 20, 10), (0.1, HELD, 20, 15), (0.25, NEURON, 120, 10)],
)
def test_lines_shorter_than_the_window_are_resolved(step_s, driver, seconds, points, seed):
    device, lines = simulate(training(step_s, seconds, seed), driver, seed)
    assert [line.resolved for line in lines.values()] == [True] * 3
    assert percents(lines) == pytest.approx(TRAINING, abs=points)
    assert sum(line.busy_s for line in lines.values()) == pytest.approx(device.busy_s, abs=0.06)
    assert sum(line.idle_s for line in lines.values()) == pytest.approx(device.idle_s, abs=0.06)


@pytest.mark.parametrize("is_wait", [False, True])
@pytest.mark.parametrize(("step_s", "variation"), [(0.004, 0.2), (0.00408, 0.01), (1 / 6, 0)])
def test_a_loop_in_step_with_the_timer_or_the_window_is_unresolved(step_s, variation, is_wait):
    body = [Step("load", step_s / 2, 0, is_wait), Step("train", step_s / 2, 90, is_wait)]
    _, lines = simulate(loop(body, 20, random.Random(0), variation), HELD, 0)
    for line in lines.values():
        assert not line.resolved
        assert line.utilization_pct == pytest.approx(45, abs=3)
        assert line.busy_s / (line.busy_s + line.idle_s) == pytest.approx(0.45, abs=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_a_constant_load_invents_no_differences(seed):
    truth, lines = scenarios.run("Constant load", seed)
    assert percents(lines) == pytest.approx([truth["train"]] * 3, abs=3)


@pytest.mark.parametrize(
    "driver", [HELD, Driver(delay_s=0.2), Driver(0.5, 0.5, 0.05), Driver(0.3, None), Driver(1, 0.2)]
)
def test_the_window_and_the_delay_come_from_the_data(driver):
    device, _ = simulate(training(0.7, 28), driver, 0)
    assert device.window_s == pytest.approx(driver.window_s, rel=0.1)
    assert device.delay_s == pytest.approx(driver.delay_s, abs=0.015)


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("Loads that change between phases", (108, 112, 149, 164, 173)),
        ("Other loads in a phase of fast steps", (105, 126, 149, 153, 161)),
        ("A few bursts, 1 s window, updated every 0.2 s", [*range(100, 160), 2011, 2102, 2186]),
        ("Nearly in step with the CPU timer", (100, 102, 103)),
    ],
)
def test_a_line_that_the_readings_mislead_about_is_not_resolved_wrongly(name, seeds):
    for seed in seeds:
        truth, lines = scenarios.run(name, seed)
        for line, figure in lines.items():
            error = abs(figure.utilization_pct - truth[line])
            assert not figure.resolved or error <= figure.error_pct, (seed, line)


def test_a_line_of_the_sixth_holder_of_a_device_is_resolved():
    idle = [Job([Step("waits", 21, 0, True)]) for _ in range(5)]
    _, lines = simulate(SharedJob([*idle, Job(training(0.4, 20), 0.06)]), HELD, 0)
    assert (lines["load"].resolved, lines["train"].resolved) == (True, True)
    assert percents(lines)[:2] == pytest.approx(TRAINING[:2], abs=3)


def test_no_window_is_claimed_without_evidence():
    device, _ = simulate(training(0.25, 20, loads=(0, 0, 0)), HELD, 0)
    assert (device.window_s, device.delay_s) == (None, None)


def test_brief_lines_that_run_together_form_a_group():
    forward = [Step(f"layer {number}", 0.001, 70) for number in range(80)]
    body = [Step("load", 0.1, 0, True), *forward, Step("backward", 0.12, 95)]
    _, lines = simulate(loop(body, 40, random.Random(0)), HELD, 0)
    assert [lines.pop(name).resolved for name in ("load", "backward")] == [True, True]
    assert not any(line.resolved for line in lines.values())
    grouped = [line for line in lines.values() if line.group is not None]
    assert len(grouped) > 70
    assert sum(line.utilization_pct for line in grouped) / len(grouped) == pytest.approx(70, abs=6)


def test_a_few_stalls_do_not_drown_the_loop():
    steps, rng = training(0.1, 20), random.Random(0)
    for _ in range(8):
        steps.insert(rng.randrange(len(steps)), Step("stall", 0.06, rng.choice([0, 95]), True))
    _, lines = simulate(steps, HELD, 0)
    assert percents(lines) == pytest.approx(TRAINING, abs=8)


@pytest.mark.parametrize("power_window_s", [0.001, 1.0])
def test_energy_follows_the_lines_own_power(power_window_s):
    idle_start = [Step("start", 35, 0, True)]  # so that the range of power grows in mid-run
    device, lines = simulate(
        idle_start + training(0.7, 60), Driver(power_window_s=power_window_s), 0
    )
    watts = [line.energy_j / (line.busy_s + line.idle_s) for line in lines.values()]
    assert watts == pytest.approx([IDLE_W + W_PER_PCT * pct for pct in (0, *TRAINING)], abs=12)
    assert sum(line.energy_j for line in lines.values()) == pytest.approx(device.energy_j, abs=15)


@pytest.mark.parametrize("seed", range(4))
def test_a_resolved_line_never_has_the_energy_of_the_average_around_it(seed):
    _, lines = simulate(training(0.1, 20, seed), Driver(power_window_s=1), seed)
    for name, pct in zip(("load", "train", "log"), TRAINING, strict=True):
        true_j = (IDLE_W + W_PER_PCT * pct) * (lines[name].busy_s + lines[name].idle_s)
        assert lines[name].resolved
        assert lines[name].energy_j in (None, pytest.approx(true_j, rel=0.3))


def test_an_energy_counter_alone_is_not_shared_by_time_among_unlike_lines():
    ledger = Ledger(0.0, pids_are_comparable=True)
    ledger.add_device(DeviceIdentity(id=DEVICE))
    for poll in range(1, 121):
        counter_j = 2 * poll + 10 * max(0, poll - 60)
        reading = Reading(utilization_pct=90 * (poll > 60), energy_counter_j=counter_j)
        ledger.add_reading(DEVICE, poll / 20, reading)
    ledger.add_spans([Span(at, at + 3, MAIN, ("line", at), False) for at in (0, 3)])
    ledger.finish(6)
    report = ledger.report()
    assert report.devices[0].energy_j == pytest.approx(838)
    assert [on[DEVICE].energy_j for on in report.lines.values()] == [None, None]


def test_the_few_changes_of_one_burst_are_not_taken_for_a_longer_period():
    for seed in range(40):
        before = Step("before", random.Random(seed).uniform(1.5, 3), 0, True)
        steps = [before, Step("busy", 0.6, 90, True), Step("after", 1.5, 0, True)]
        busy = simulate(steps, Driver(power_window_s=1e-4), seed)[1]["busy"]
        assert (busy.resolved, busy.utilization_pct) == (True, pytest.approx(90, abs=5)), seed
        assert busy.energy_j == pytest.approx(0.6 * (IDLE_W + W_PER_PCT * 90), rel=0.2), seed


def test_a_burst_between_few_slow_updates_is_not_resolved_wrongly():
    for seed in range(40):
        rng = random.Random(seed)
        steps = [Step("before", rng.uniform(1, 3), 0, True), Step("busy", 1.05, 90, True)]
        steps.append(Step("after", rng.uniform(0.2, 2), 0, True))
        _, lines = simulate(steps, Driver(1, 1), seed)
        for name, _, pct, _ in steps:
            assert not lines[name].resolved or abs(lines[name].utilization_pct - pct) < 20, seed


def test_a_burst_within_a_line_leaves_its_energy_there():
    within = [Step("line", 0.2, 0, True), Step("line", 1.5, 90, True), Step("line", 0.3, 0, True)]
    steps = [Step("before", 3, 0, True), *within, Step("after", 3, 0, True)]
    _, lines = simulate(steps, Driver(power_window_s=1e-4), 0)
    assert lines["before"].energy_j == pytest.approx(3 * IDLE_W, rel=0.1)
    assert lines["line"].energy_j == pytest.approx(2 * IDLE_W + 1.5 * W_PER_PCT * 90, rel=0.1)


def test_each_device_is_fitted_to_its_own_rank():
    jobs = [Job(training(0.25, 20, 1)), Job(training(0.25, 20, 2, loads=(80, 10, 40)))]
    ledger = record(jobs, HELD, 0)
    ledger.finish(min(job.ended_s for job in jobs))
    by_line = ledger.report().lines
    for number, truth in enumerate([TRAINING, (80, 10, 40)]):
        lines = {name: on[f"simulated:{number}"] for (name, _), on in by_line.items()}
        assert percents(lines) == pytest.approx(truth, abs=4)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_device_with_no_known_holder_is_blamed_only_if_it_follows_the_lines(is_ours):
    job = Job(training(0.25, 20))
    if not is_ours:
        job.readings = Job(training(0.31, 21, seed=5)).readings
    ledger = record([job], HELD, 0, is_held=False)
    ledger.finish(job.ended_s)
    [device] = ledger.report().devices
    assert (device.used_by_job, device.follows_job) == (None, is_ours)


def test_a_long_run_keeps_its_size_and_its_figures():
    sizes = []
    for seconds in (92, 362):
        job = Job(training(0.25, seconds))
        ledger = record([job], HELD, 0)
        ledger.finish(job.ended_s)
        sizes.append(len(pickle.dumps(ledger._attribution)))
        lines = {name: on[DEVICE] for (name, _), on in ledger.report().lines.items()}
        assert percents(lines) == pytest.approx(TRAINING, abs=2)
    assert sizes[1] < 1.1 * sizes[0]


def test_lines_beyond_the_limit_give_way_to_longer_ones(monkeypatch):
    monkeypatch.setattr(fitter, "_MOST_LINES", fitter._FEWEST_LINES)
    start = [Step(f"import {number}", 0.3, 0) for number in range(120)]
    device, lines = simulate(start + training(0.25, 40), HELD, 0)
    assert percents(lines) == pytest.approx(TRAINING, abs=3)
    assert sum(line.idle_s for line in lines.values()) == pytest.approx(device.idle_s, abs=0.06)


def test_a_checkpoint_has_figures_and_changes_no_later_ones():
    job, finals = Job(training(0.25, 45)), []
    for looks in (False, True):
        ledger = record([job], HELD, 0)
        if looks:
            early = {name: on[DEVICE] for (name, _), on in ledger.report().lines.items()}
            assert percents(early) == pytest.approx(TRAINING, abs=4)
        ledger.finish(job.ended_s)
        finals.append(ledger.report().lines)
    assert finals[0] == finals[1]


def test_a_fault_in_the_fit_keeps_the_devices_own_figures(monkeypatch):
    monkeypatch.setattr(fitter.Fitter, "add", lambda *_: 1 / 0)
    job = Job(training(0.25, 40))
    ledger = record([job], HELD, 0)
    ledger.finish(job.ended_s)
    report = ledger.report()
    assert report.devices[0].busy_s > 10
    [warning] = report.warnings
    assert "ZeroDivisionError" in warning


def test_numpy_is_not_loaded_without_a_device(tmp_path):
    (tmp_path / "script.py").write_text("import time; time.sleep(0.3)")
    command = [sys.executable, "-X", "importtime", "-m", "scaleprof", "--device", "none"]
    run = subprocess.run([*command, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "scaleprof._devices.companion" in run.stderr
    assert "numpy" not in run.stderr


def test_ever_new_lines_take_no_more_room_and_leave_the_hot_lines_as_they_were(monkeypatch):
    def figures(seconds, most_lines):
        monkeypatch.setattr(stays, "_MOST_LINES", most_lines)
        steps = []
        for number, step in enumerate(training(0.25, seconds)):
            steps += step, Step(f"<generated {number}>", 0.008, 50)
        job = Job(steps)
        ledger = record([job], HELD, 0)
        size = len(pickle.dumps(ledger._attribution))
        ledger.finish(job.ended_s)
        report = ledger.report()
        assert (report.warnings, stays.RARE_LINES in report.lines) == ([], False)
        return size, len(report.lines), [report.lines[n, 1][DEVICE] for n in ("load", "train")]

    _, all_lines, exact = figures(140, 1 << 20)
    size, lines, bounded = figures(140, 400)
    assert all_lines > 1400
    assert lines < 1000
    assert size < 1.2 * figures(70, 400)[0]
    for line, whole in zip(bounded, exact, strict=True):
        assert line.resolved
        assert (line.utilization_pct, line.busy_s, line.idle_s) == pytest.approx(
            (whole.utilization_pct, whole.busy_s, whole.idle_s), rel=0.01, abs=0.5
        )


def test_an_outline_gives_up_on_a_long_chain_of_callers(tmp_path):
    calls = "".join(f"def f{n + 1}():\n    f{n}()\n" for n in range(20_000))
    (tmp_path / "chain.py").write_text(f"{calls}x = '{'a' * 1_000_000}'\n")
    outline = Outline(str(tmp_path / "chain.py"))
    assert outline.has(40_001)
    assert outline.loops_around(2) == [set()]
