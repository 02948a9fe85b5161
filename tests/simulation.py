"""A simulated job, sampler and driver, with no real clock, in front of the real ledger.

The sampler has the real one's faults: a 4 ms CPU tick that can fall in step with the job, and an
observer that sees a wait only at its rounds.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scaleprof._activity import SPAN_DELAY_S, Span, ThreadKey
from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._devices.ledger import Ledger

DEVICE = "simulated:0"
MAIN = ThreadKey(pid=10, number=0, is_main=True)
TICK_S = 0.004
ROUND_S, CLOSE_ROUND_S, CALM_ROUND_S, CALM_AFTER_S = 0.01, 0.004, 0.03, 1.5
IDLE_W, W_PER_PCT = 50, 2


class Step(NamedTuple):
    line: str
    seconds: float
    pct: float
    is_wait: bool = False


@dataclass(frozen=True)
class Driver:
    window_s: float = 1 / 6
    hold_s: float | None = 1 / 6  # between updates; None if every poll gets a fresh value
    delay_s: float = 0.0
    noise_pct: float = 0.0
    reports: bool = False  # at its own pace, as neuron-monitor does
    power_window_s: float | None = None


NEURON = Driver(window_s=1, hold_s=1, delay_s=0.002, reports=True)


def loop(body, seconds, rng, variation=0.2, together=False):
    """Repeats the steps, whose times vary one by one or else together."""
    steps, elapsed_s = [], 0.0
    while elapsed_s < seconds:
        factor = rng.uniform(1 - variation, 1 + variation)
        for step in body:
            factor = factor if together else rng.uniform(1 - variation, 1 + variation)
            steps.append(step._replace(seconds=step.seconds * factor))
            elapsed_s += steps[-1].seconds
    return steps


def true_pct(steps):
    totals = {}
    for step in steps:
        seconds, load = totals.get(step.line, (0, 0))
        totals[step.line] = seconds + step.seconds, load + step.seconds * step.pct
    return {line: load / seconds for line, (seconds, load) in totals.items()}


class Job:
    """The steps one after another, after an idle start-up with no line."""

    process_count = 1

    def __init__(self, steps, start_s=0.05):
        self.steps = steps
        seconds = np.array([step.seconds for step in steps])
        self.edges_s = start_s + np.r_[0, np.cumsum(seconds)]
        self.ended_s = float(self.edges_s[-1])
        self._load = np.r_[0, np.cumsum(seconds * [step.pct for step in steps])]
        self._waited_s = np.r_[0, np.cumsum(seconds * [step.is_wait for step in steps])]

    def mean_pct(self, until_s, window_s):
        before, after = np.interp([until_s - window_s, until_s], self.edges_s, self._load)
        return (after - before) / window_s

    def spans(self, rng, thread=MAIN):
        ticks_s = np.arange(self.edges_s[0] + rng.uniform(0, TICK_S), self.ended_s, TICK_S)
        spans = [
            Span(time_s - TICK_S, time_s, thread, (self.steps[index].line, 1), False)
            for time_s, index in zip(ticks_s.tolist(), self._step_at(ticks_s).tolist(), strict=True)
            if not self.steps[index].is_wait
        ]
        return sorted(spans + self._waits(rng, thread), key=lambda span: span.end_s)

    def _step_at(self, time_s):
        return np.searchsorted(self.edges_s, time_s, side="right") - 1

    def _waits(self, rng, thread):
        """As src/native/waits.c: the clocks tell how long, and sightings where."""
        spans, standing, claimed_s, close_until_s = [], None, 0.0, 0.0
        last_s = reported_s = float(self.edges_s[0])
        last_waited_s, calm_from_s = 0.0, last_s + CALM_AFTER_S

        def report(line, end_s, until_waited_s):
            nonlocal claimed_s, reported_s
            start_s, claimed_s, reported_s = (
                end_s - until_waited_s + claimed_s,
                until_waited_s,
                end_s,
            )
            spans.append(Span(start_s, end_s, thread, (line, 1), False, True))

        while last_s < self.ended_s and self._waited_s[-1]:
            period_s = ROUND_S if last_s < calm_from_s else CALM_ROUND_S
            period_s = CLOSE_ROUND_S if last_s < close_until_s else period_s
            now_s = min(last_s + period_s * rng.uniform(0.5, 1.5), self.ended_s)
            waited_s = float(np.interp(now_s, self.edges_s, self._waited_s))
            ran_s = now_s - last_s - (waited_s - last_waited_s)
            step = self.steps[self._step_at(now_s)] if now_s < self.ended_s else None
            line = step.line if step and step.is_wait else None
            if standing and standing != line:
                for_next_s = (waited_s - last_waited_s) / 2 if line else 0
                # A thread that wakes may have to wait for a core, which passes for more waiting.
                late_s = 0 if line or rng.random() < 0.9 else min(ran_s, 0.002)
                report(standing, now_s - ran_s - for_next_s + late_s, waited_s - for_next_s)
                close_until_s = now_s + 1 if line and ran_s < 0.001 else close_until_s
            if line and (line != standing or ran_s > 1e-9 or now_s - reported_s >= 1):
                report(line, now_s, waited_s)
            if line != standing or 1e-9 < ran_s < now_s - last_s - 1e-9:
                calm_from_s = now_s + CALM_AFTER_S
            standing, last_s, last_waited_s = line, now_s, waited_s
        return spans

    def readings(self, driver, rng):
        """The time of each poll that gets a reading, and the reading."""
        phase_s, time_s, noise, last_update = rng.uniform(0, 1), 0.0, {}, None
        while time_s < self.ended_s:
            period_s = 0.1 if driver.reports else 0.05
            time_s += period_s * rng.uniform(0.8, 1.2) + rng.expovariate(1 / 0.0005)
            update_s = time_s
            if driver.hold_s:
                update_s = (time_s - phase_s) // driver.hold_s * driver.hold_s + phase_s
            if driver.reports and (update_s == last_update or update_s <= 0):
                continue
            last_update = update_s
            pct = self.mean_pct(update_s - driver.delay_s, driver.window_s)
            pct = min(100, max(0, pct + noise.setdefault(update_s, rng.gauss(0, driver.noise_pct))))
            power_w = driver.power_window_s and round(
                IDLE_W + W_PER_PCT * self.mean_pct(time_s, driver.power_window_s), 3
            )
            if driver.reports:
                arrived_s = update_s + rng.expovariate(1 / 0.001)
                yield time_s, Reading(utilization_pct=pct, arrived_s=arrived_s)
            else:
                yield time_s, Reading(utilization_pct=round(pct), power_w=power_w)


class SharedJob(Job):
    """Several processes on one device, whose loads add up."""

    def __init__(self, jobs):
        self._jobs, self.process_count = jobs, len(jobs)
        self.ended_s = max(job.ended_s for job in jobs)

    def mean_pct(self, until_s, window_s):
        return sum(job.mean_pct(until_s, window_s) for job in self._jobs)

    def spans(self, rng, thread=MAIN):
        threads = (thread._replace(pid=thread.pid + n) for n in range(self.process_count))
        return [span for job in self._jobs for span in job.spans(rng, next(threads))]

    def true_pct(self):
        """The whole device's load while each line ran."""
        seen = [
            step._replace(pct=self.mean_pct(end_s, step.seconds))
            for job in self._jobs
            for step, end_s in zip(job.steps, job.edges_s[1:], strict=True)
        ]
        return true_pct(seen)


def record(jobs, driver, seed, is_held=True, sampled=True):
    """A ledger that has taken each device's job as it ran. Jobs that differ are other processes."""
    rng, ledger = random.Random(seed), Ledger(0.0, pids_are_comparable=False)
    pids = {id(job): MAIN.pid + number for number, job in reversed(list(enumerate(jobs)))}
    readings, spans, readings_of = [], [], {}
    for number, job in enumerate(jobs):
        device_id, pid = f"simulated:{number}", pids[id(job)]
        ledger.add_device(DeviceIdentity(id=device_id), 0.1 if driver.reports else 0.05)
        if driver.reports:
            ledger.add_nothing_new(device_id)
        if pid not in readings_of:
            readings_of[pid] = list(job.readings(driver, rng))
            spans += job.spans(rng, MAIN._replace(pid=pid)) if sampled else []
        holders = {n: n if is_held else None for n in range(pid, pid + job.process_count)}
        readings += [(time_s, device_id, reading, holders) for time_s, reading in readings_of[pid]]
    readings.sort(key=lambda entry: entry[0])
    spans.sort(key=lambda span: span.end_s)
    delivered = 0
    for time_s, device_id, reading, holders in readings:
        ledger.add_reading(device_id, time_s, reading, holders)
        first = delivered
        while delivered < len(spans) and spans[delivered].end_s <= time_s:
            delivered += 1
        ledger.add_spans(spans[first:delivered])
        ledger.advance(time_s - SPAN_DELAY_S)
    ledger.add_spans(spans[delivered:])
    return ledger


def simulate(steps, driver, seed):
    """The device and its figures by line, as a profile would have them."""
    job = steps if isinstance(steps, Job) else Job(steps)
    ledger = record([job], driver, seed)
    ledger.finish(job.ended_s)
    report = ledger.report()
    assert not report.warnings, report.warnings
    return report.devices[0], {name: on[DEVICE] for (name, _), on in report.lines.items()}
