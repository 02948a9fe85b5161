"""Reads one backend's devices, so that a slow or hung device holds up no other."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaleprof._devices.backend import (
    FULL_POLL_PERIOD_S,
    LAST_READING_WAIT_S,
    LONGEST_FULL_POLL_PERIOD_S,
    NOTABLE_BYTES,
    POLL_PERIOD_S,
    Backend,
    Reading,
    ReportingBackend,
)

# At first every poll is full, or a short job could come and go between two process lists.
_CLOSELY_WATCHED_S = 1.0
# The share of time that process lists may take, as a rule and when a process seems to have come.
# A list was measured at 4.5 ms, for which NVIDIA's driver holds a lock that the job needs too.
_LISTING_SHARE, _URGENT_LISTING_SHARE = 0.04, 0.1
_REMEMBERED_COSTS = 9
_QUICK_ROUNDS_TO_REJOIN = 20
# Polls in step with the driver or the program would always see the same moment of it.
_JITTER = 0.2

Outcome = Reading | Exception | None  # None, for nothing new, is delivered only the first time


@dataclass(slots=True, eq=False)
class _Device:
    id: str
    last_full_s: float = -math.inf
    last_full: Reading | None = None
    last: Reading | None = None
    may_have_new_holder: bool = False
    has_own_pace: bool = False

    def note_changes(self, reading: Reading) -> None:
        """A new holder shows in the cheap readings, and may be gone by the next regular list."""
        last, self.last = self.last, reading
        if last is None or self.last_full is None or self.last_full.processes is None:
            return
        has_grown = (reading.memory_bytes or 0) - (last.memory_bytes or 0) >= NOTABLE_BYTES
        has_woken = last.utilization_pct == 0 and bool(reading.utilization_pct)
        self.may_have_new_holder |= has_grown or (has_woken and not self.last_full.processes)

    def with_slow_sensors(self, reading: Reading) -> Reading:
        """Voltage and temperature change slowly, so they stand until the next full read."""
        last = self.last_full
        if last is None or (last.voltage_v is None and last.temperature_c is None):
            return reading
        if reading.voltage_v is not None or reading.temperature_c is not None:
            return reading
        reading.voltage_v, reading.temperature_c = last.voltage_v, last.temperature_c
        return reading


@dataclass(slots=True, eq=False)
class _Lane:
    """The devices that one thread reads in turn."""

    devices: list[_Device]
    being_read: _Device | None = None
    read_since_s: float = 0.0


class Poller:
    """One thread reads all devices. One that is slow gets its own until it is quick again."""

    def __init__(
        self,
        backend: Backend,
        device_ids: Sequence[str],
        deliver: Callable[[str, float, Outcome], None],
    ) -> None:
        self._backend = backend
        self._reporting = backend if isinstance(backend, ReportingBackend) else None
        self._deliver = deliver
        self._stopping = threading.Event()
        self._slow_s = max(backend.poll_period_s, POLL_PERIOD_S)
        self._closely_watched_until_s = time.monotonic() + _CLOSELY_WATCHED_S
        self._devices = [_Device(device_id) for device_id in device_ids]
        # With these zeros it takes three slow lists to move the median, so that one call that lost
        # its core cannot put off the next list until a short job is over.
        self._listing_costs_s = deque([0.0, 0.0], _REMEMBERED_COSTS)
        self._listing_round_s = 0.0  # what it takes to list the processes of all devices
        self._lanes: list[_Lane] = []
        self._main_lane: _Lane | None = None  # where devices return to
        self._lock = threading.Lock()  # guards the lanes; never held during a read
        self._lane_ended = threading.Event()

    def start(self) -> None:
        with self._lock:
            self._main_lane = self._start_lane(self._devices)

    def add(self, device_ids: Sequence[str]) -> None:
        """After start(). Their lane joins the main one once it has proved quick."""
        with self._lock:
            self._start_lane([_Device(device_id) for device_id in device_ids])

    def check(self) -> float:
        """A few times a second. Gives for how long every device has been stuck in a read."""
        self._free_held_up_devices()
        with self._lock:
            if not all(lane.being_read and len(lane.devices) == 1 for lane in self._lanes):
                return 0.0
            return time.monotonic() - max(lane.read_since_s for lane in self._lanes)

    def finish(self) -> list[str]:
        """Takes the last readings, and gives the devices that still owe theirs."""
        self._stopping.set()
        deadline_s = time.monotonic() + LAST_READING_WAIT_S
        while time.monotonic() < deadline_s and self._awaits_an_answer():
            self._lane_ended.wait(POLL_PERIOD_S)
            self._lane_ended.clear()
            self._free_held_up_devices()
        with self._lock:
            return [device.id for lane in self._lanes if (device := lane.being_read)]

    def _awaits_an_answer(self) -> bool:
        hopeless_s = time.monotonic() - LAST_READING_WAIT_S
        with self._lock:
            return any(
                not lane.being_read or lane.read_since_s > hopeless_s for lane in self._lanes
            )

    def _start_lane(self, devices: list[_Device]) -> _Lane:
        lane = _Lane(devices)
        threading.Thread(target=self._read_until_stopped, args=[lane], daemon=True).start()
        self._lanes.append(lane)
        return lane

    def _free_held_up_devices(self) -> None:
        overdue_s = time.monotonic() - 2 * self._slow_s
        with self._lock:
            for lane in list(self._lanes):
                stuck = lane.being_read
                if stuck is None or lane.read_since_s > overdue_s or len(lane.devices) == 1:
                    continue
                others = [device for device in lane.devices if device is not stuck]
                lane.devices = [stuck]
                # In halves, so that many hung devices are found in few steps.
                halves = [self._start_lane(half) for half in (others[::2], others[1::2]) if half]
                if lane is self._main_lane:
                    self._main_lane = halves[0]

    def _read_until_stopped(self, lane: _Lane) -> None:
        period_s, quick_rounds = self._backend.poll_period_s, 0
        try:
            while True:
                is_last, began_s = self._stopping.is_set(), time.monotonic()
                quick_rounds = quick_rounds + 1 if self._read_round(lane, is_last) else 0
                if is_last or (quick_rounds >= _QUICK_ROUNDS_TO_REJOIN and self._rejoin(lane)):
                    return
                next_s = began_s + period_s * random.uniform(1 - _JITTER, 1 + _JITTER)
                # However slow the driver is, it gets a rest between polls.
                self._stopping.wait(max(next_s - time.monotonic(), period_s / 2))
        finally:
            with self._lock:
                self._lanes.remove(lane)
            self._lane_ended.set()

    def _read_round(self, lane: _Lane, is_last: bool) -> bool:
        """Reads each device once, and tells whether all were quick."""
        if self._reporting and not self._reporting.has_news():
            return True
        all_quick, lock, read = True, self._lock, self._backend.read
        round_devices = lane.devices
        for device in round_devices:
            with lock:
                if lane.devices is not round_devices and device not in lane.devices:
                    continue
                lane.being_read = device
                lane.read_since_s = began_s = time.monotonic()
            full = is_last or self._is_full_read_due(device, began_s)
            outcome: Outcome
            try:
                outcome = read(device.id, full=full)
            except Exception as error:
                outcome = error
            time_s = time.monotonic()
            lane.being_read = None
            if outcome is not None or not device.has_own_pace:
                self._pass_on(device, time_s, outcome, full)
            if time_s - began_s > self._slow_s:
                all_quick = False
                self._set_apart(lane, device)
        return all_quick

    def _is_full_read_due(self, device: _Device, time_s: float) -> bool:
        if device.may_have_new_holder:
            period_s = self._listing_round_s / _URGENT_LISTING_SHARE
        else:
            period_s = self._listing_round_s / _LISTING_SHARE
            if time_s >= self._closely_watched_until_s:
                period_s = max(period_s, FULL_POLL_PERIOD_S - POLL_PERIOD_S / 2)
        return time_s - device.last_full_s >= min(period_s, LONGEST_FULL_POLL_PERIOD_S)

    def _note_listing_cost(self, cost_s: float) -> None:
        """The median leaves out the calls during which this thread lost its core."""
        with self._lock:
            self._listing_costs_s.append(cost_s)
            costs_s = sorted(self._listing_costs_s)
            self._listing_round_s = costs_s[(len(costs_s) - 1) // 2] * len(self._devices)

    def _pass_on(self, device: _Device, time_s: float, outcome: Outcome, full: bool) -> None:
        if outcome is None:
            device.has_own_pace = True
        elif full:
            device.last_full_s, device.may_have_new_holder = time_s, False
            device.last_full = outcome if isinstance(outcome, Reading) else None
        elif isinstance(outcome, Reading):
            outcome = device.with_slow_sensors(outcome)
        if isinstance(outcome, Reading):
            device.note_changes(outcome)
            if outcome.listing_cost_s is not None:
                self._note_listing_cost(outcome.listing_cost_s)
        self._deliver(device.id, time_s, outcome)

    def _set_apart(self, lane: _Lane, slow: _Device) -> None:
        with self._lock:
            if len(lane.devices) > 1 and not self._stopping.is_set():
                lane.devices = [device for device in lane.devices if device is not slow]
                self._start_lane([slow])

    def _rejoin(self, lane: _Lane) -> bool:
        """Hands the lane's devices to the main lane, or takes over from a main lane that hangs."""
        if lane is self._main_lane:
            return False
        with self._lock:
            main = self._main_lane
            if main is None or self._stopping.is_set():
                return False
            if main.being_read and time.monotonic() - main.read_since_s > self._slow_s:
                self._main_lane = lane
                return False
            main.devices = main.devices + lane.devices
            return True
