"""Asks each vendor's driver once for its devices, from a helper process."""

import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from scaleprof._devices import messages
from scaleprof._devices.backend import DeviceIdentity, Visibility
from scaleprof._devices.helper import NO_ANSWER, Helper
from scaleprof._devices.vendors import Vendor


class Answer(NamedTuple):
    vendor: Vendor
    identities: list[DeviceIdentity]
    visibility: Visibility | None = None
    absence: str | None = None  # why there are no devices, where there is a reason
    has_failed: bool = False  # the driver crashed or hung, so there may be devices


def ask_vendors(vendors: list[Vendor], wait_s: float) -> list[Answer]:
    """All at once. A driver that crashes gets a second try."""
    deadline_s = time.monotonic() + wait_s
    with ExitStack() as stack:

        def start(vendor: Vendor) -> Helper:
            return stack.enter_context(closing(Helper(vendor, None)))

        answers = []
        for vendor, helper in [(vendor, start(vendor)) for vendor in vendors]:
            answer = _await_answer(vendor, helper, deadline_s)
            if answer.has_failed and time.monotonic() < deadline_s:
                answer = _await_answer(vendor, start(vendor), deadline_s)
            answers.append(answer)
        return answers


def _await_answer(vendor: Vendor, helper: Helper, deadline_s: float) -> Answer:
    while True:
        helper.wait()
        for kind, *values in helper.check():
            if kind == messages.FOUND:
                return Answer(vendor, values[0].identities, values[0].visibility)
            if kind == messages.ABSENT:
                return Answer(vendor, [], absence=values[0])
        if helper.fault or time.monotonic() >= deadline_s:
            reason = f"its driver {helper.fault or NO_ANSWER}"
            return Answer(vendor, [], absence=reason, has_failed=True)
