"""Keeps one vendor's helper process running, and hands on what it tells."""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from scaleprof._devices import messages
from scaleprof._devices.backend import LAST_READING_WAIT_S, DeviceIdentity, Reading
from scaleprof._devices.helper import NO_ANSWER, Helper
from scaleprof._devices.messages import CHECK_PERIOD_S, Discovery, Message
from scaleprof._devices.vendors import Vendor

LONGEST_STOP_S = LAST_READING_WAIT_S + 0.5

# neuron-monitor is given 120 s to start, and NVML has been seen to take 24 s.
_LONGEST_OPENING_S = 150.0
# It doubles after each hang, so that a driver that is only very slow gets to answer.
_FIRST_PATIENCE_S = 5.0
_FIRST_RESTART_DELAY_S, _LONGEST_RESTART_DELAY_S = 0.25, 60.0
# A helper that has run for this long starts the delays over, so that rare faults never add up.
_SOUND_RUN_S = 60.0
_LONGEST_CLOSING_S = 0.5

Outcome = Reading | str | None  # a reading, the cause of a loss, or that nothing is new


class Listener(Protocol):
    """A fault is the rest of a clause about the driver, such as "crashed with SIGSEGV"."""

    def take_devices(self, discovery: Discovery, gone_ids: set[str]) -> list[str]:
        """Gives the ids of the devices to read."""

    def take_absence(self, reason: str | None) -> None: ...

    def take_outcome(self, device_id: str, time_s: float, outcome: Outcome) -> None: ...

    def take_silence(self, device_ids: list[str] | None) -> None:
        """Of the devices that gave no last reading. None stands for all."""

    def take_fault(self, fault: str, has_cost_readings: bool) -> None: ...

    def note_awake(self) -> None:
        """Comes before each batch of messages, and at least once in each check period."""

    def check(self) -> None:
        """Comes about once in each check period."""


class Supervisor:
    """run() takes a thread of its own. The other methods are for any thread."""

    def __init__(self, vendor: Vendor, environment: Mapping[str, str], listener: Listener) -> None:
        self._vendor = vendor
        self._environment = environment
        self._listener = listener
        self._lock = threading.Lock()  # guards the helper and what is known of it
        self._helper: Helper | None = None
        self._stopping = threading.Event()
        self._is_abandoned = False
        self._patience_s = _FIRST_PATIENCE_S
        self._id_by_uuid: dict[str, str] = {}
        self._has_had_devices = False
        self._caught_up_s = -math.inf
        self._forget_helper()

    @property
    def helper_pid(self) -> int | None:
        return helper.pid if (helper := self._helper) else None

    def run(self) -> None:
        delay_s = _FIRST_RESTART_DELAY_S
        while True:
            began_s = time.monotonic()
            helper = Helper(self._vendor, self._environment)
            try:
                with self._lock:
                    self._helper = helper
                is_over = self._follow(helper)
            finally:
                with self._lock:
                    self._forget_helper()
                helper.close()
            if time.monotonic() - began_s >= _SOUND_RUN_S:
                delay_s, self._patience_s = _FIRST_RESTART_DELAY_S, _FIRST_PATIENCE_S
            if is_over or not self._rest(helper, delay_s):
                return
            delay_s = min(2 * delay_s, _LONGEST_RESTART_DELAY_S)

    def catch_up(self, older_than_s: float = 0.0) -> None:
        """Hands on what the helper has sent, unless that was done so recently."""
        if time.monotonic() - self._caught_up_s >= older_than_s:
            with self._lock:
                if self._helper:
                    self._take(self._helper.receive())

    def stop(self) -> None:
        """Asks for the last readings, now or once the driver has first opened."""
        self._stopping.set()
        with self._lock:
            self._pass_on_stop()

    def abandon(self) -> None:
        """After stop(): gives up on a driver that has still not opened."""
        self._is_abandoned = True

    def _forget_helper(self) -> None:
        self._helper = None
        self._own_ids: dict[str, str] = {}  # by the helper's id, of the devices that it has found
        self._read_ids: set[str] = set()
        self._stuck_s = 0.0
        self._has_nothing_to_read = False
        self._stop_deadline_s = self._closing_deadline_s = math.inf

    def _follow(self, helper: Helper) -> bool:
        """Until the helper is of no more use. Tells whether another would be of none either."""
        while True:
            helper.wait()
            with self._lock:
                self._take(helper.check())
                if (is_over := self._judge(helper)) is not None:
                    return is_over
            self._listener.check()

    def _judge(self, helper: Helper) -> bool | None:
        listener, now_s = self._listener, time.monotonic()
        if self._has_nothing_to_read:
            return not self._has_had_devices  # a driver that is being reloaded comes back
        if self._closing_deadline_s < math.inf:
            if helper.fault and helper.exit_code:
                listener.take_fault(helper.fault, has_cost_readings=False)
            return True if helper.fault or now_s >= self._closing_deadline_s else None
        if now_s >= self._stop_deadline_s and not helper.fault:
            listener.take_silence(None)
            return True
        is_opening = not self._read_ids
        if is_opening and self._stopping.is_set() and (self._has_had_devices or self._is_abandoned):
            return True
        limit_s = _LONGEST_OPENING_S if is_opening else self._patience_s
        is_hung = max(helper.quiet_s, self._stuck_s) > limit_s
        if not (helper.fault or is_hung):
            return None
        if is_hung:
            self._patience_s = min(2 * self._patience_s, _LONGEST_OPENING_S)
        listener.take_fault(helper.fault or NO_ANSWER, has_cost_readings=True)
        return False

    def _rest(self, helper: Helper, delay_s: float) -> bool:
        """Tells whether to go on. Helpers that cannot be killed must not pile up."""
        until_s = time.monotonic() + delay_s
        while time.monotonic() < until_s or not helper.has_ended():
            if self._stopping.wait(CHECK_PERIOD_S):
                return False
            self._listener.note_awake()
            self._listener.check()
        return not self._stopping.is_set()

    def _take(self, received: list[Message]) -> None:
        listener = self._listener
        self._caught_up_s = time.monotonic()
        listener.note_awake()
        for message in received:
            kind = message[0]
            if kind == messages.OUTCOME:
                _, device_id, time_s, told = message
                if own_id := self._own_ids.get(device_id):
                    outcome = messages.unpack(told) if type(told) is tuple else told
                    listener.take_outcome(own_id, time_s, outcome)
            elif kind == messages.ALIVE:
                self._stuck_s = message[1]
            elif kind == messages.FOUND:
                self._take_devices(message[1])
            elif kind == messages.ABSENT:
                self._has_nothing_to_read = True
                listener.take_absence(None if message[2] else message[1])
            elif kind == messages.DONE:
                self._closing_deadline_s = time.monotonic() + _LONGEST_CLOSING_S
                listener.take_silence([self._own_ids.get(each, each) for each in message[1]])

    def _take_devices(self, discovery: Discovery) -> None:
        assert self._helper
        before, self._own_ids = set(self._own_ids.values()), self._numbered(discovery.identities)
        identities = [
            replace(each, id=self._own_ids[each.id])
            for each in discovery.identities
            if each.id in self._own_ids
        ]
        wanted_ids = self._listener.take_devices(
            discovery._replace(identities=identities), before - set(self._own_ids.values())
        )
        new_ids = [
            device_id
            for device_id, own_id in self._own_ids.items()
            if own_id in wanted_ids and device_id not in self._read_ids
        ]
        if new_ids:
            self._has_had_devices = True
            self._read_ids.update(new_ids)
            self._helper.send((messages.READ, new_ids))
        self._has_nothing_to_read = not self._read_ids
        self._pass_on_stop()

    def _numbered(self, identities: list[DeviceIdentity]) -> dict[str, str]:
        """A GPU keeps its first id, though the driver counts anew once another has dropped out."""
        uuids = [each.uuid for each in identities]
        unique = {each.id: each.uuid for each in identities if uuids.count(each.uuid) == 1}
        own_ids, taken_ids = {}, set(self._id_by_uuid.values())
        for each in identities:
            uuid = unique.get(each.id)
            if uuid and uuid in self._id_by_uuid:
                own_ids[each.id] = self._id_by_uuid[uuid]
            elif each.id not in taken_ids:
                own_ids[each.id] = each.id
                if uuid:
                    self._id_by_uuid[uuid] = each.id
        return own_ids

    def _pass_on_stop(self) -> None:
        is_due = self._stopping.is_set() and self._read_ids and self._stop_deadline_s == math.inf
        if self._helper and is_due:
            self._stop_deadline_s = time.monotonic() + LONGEST_STOP_S
            self._helper.send((messages.STOP,))
