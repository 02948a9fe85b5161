"""The machine's accelerators as one numbered list, and the user's choice among them."""

import contextlib
import re
import threading
import time
from collections.abc import Iterable, Iterator

from scaleprof._accelerator import Accelerator
from scaleprof._devices.backend import Backend, BackendError, DeviceIdentity
from scaleprof._devices.vendors import installed_backends
from scaleprof._errors import DeviceError, UsageError
from scaleprof._threads import start_thread

# NVML has been seen to take 24 s to start in a container.
_LONGEST_OPENING_S = 45.0
_LONGEST_CLOSING_S = 2.0
_MOST_NAMED = 8


class _Vendor:
    """Holds a backend open on a thread of its own, which can be left behind if it hangs."""

    def __init__(self, backend: Backend, released: threading.Event) -> None:
        self.backend = backend
        self.outcome: list[DeviceIdentity] | str = "its driver does not answer"
        self.has_answered = threading.Event()
        self._released = released
        self.thread = start_thread(self._hold, "scaleprof-inventory")

    def _hold(self) -> None:
        try:
            self.outcome = self.backend.open()
        except BackendError as error:
            self.outcome = str(error)
        except Exception as error:
            self.outcome = f"looking for them failed with {error!r}"
        self.has_answered.set()
        self._released.wait()
        with contextlib.suppress(Exception):
            self.backend.close()


class Inventory:
    def __init__(self, outcomes: Iterable[tuple[Backend, list[DeviceIdentity] | str]]) -> None:
        self.accelerators: list[Accelerator] = []
        self.absences: list[str] = []  # why a vendor has no devices, where there is a reason
        self._ids_by_backend: dict[Backend, list[str]] = {}
        for backend, outcome in outcomes:
            if isinstance(outcome, str):
                self.absences.append(f"{backend.vendor}: {outcome}")
            elif outcome:
                self._ids_by_backend[backend] = [identity.id for identity in outcome]
                self.accelerators += [
                    Accelerator(index, each.id, each.name, each.uuid, each.total_memory_bytes)
                    for index, each in enumerate(outcome, len(self.accelerators))
                ]

    def choose(self, choices: Iterable[str]) -> list[Accelerator]:
        """Each choice holds indexes and ids with commas between them, or is "none"."""
        words = split_choices(choices)
        if words == ["none"]:
            return []
        by_word = {str(each.index): each for each in self.accelerators}
        by_word |= {each.id: each for each in self.accelerators}
        chosen = []
        for word in words:
            if word == "none":
                raise DeviceError("'none' cannot be combined with devices; give one or the other")
            accelerator = by_word.get(re.sub(r"\b0+(?=\d)", "", word))
            if accelerator is None:
                raise DeviceError(f"there is no device {word!r}; {self._what_exists()}")
            chosen.append(accelerator)
        return list(dict.fromkeys(chosen))

    def confinement(self, chosen: list[Accelerator]) -> dict[str, str | None]:
        """The variables of the chosen devices' vendors; with none chosen, of every vendor."""
        variables: dict[str, str | None] = {}
        for backend, own_ids in self._ids_by_backend.items():
            ids = [each.id for each in chosen if each.id in own_ids]
            if ids or not chosen:
                try:
                    variables = backend.confinement(ids) | variables
                except UsageError as error:
                    raise DeviceError(str(error)) from None
        return variables

    def _what_exists(self) -> str:
        reasons = f" ({'; '.join(self.absences)})" if self.absences else ""
        if not self.accelerators:
            return f"no accelerator was found on this machine{reasons}, so choose 'none' or nothing"
        parts = []
        for ids in self._ids_by_backend.values():
            own = [each for each in self.accelerators if each.id in ids]
            if len(own) > _MOST_NAMED:
                parts.append(f"{own[0].index} to {own[-1].index} = {own[0].id} to {own[-1].id}")
            else:
                parts += [f"{each.index} = {each.id} ({each.name or 'unnamed'})" for each in own]
        return f"choose from {', '.join(parts)}, or 'none'{reasons}"


def split_choices(choices: Iterable[str]) -> list[str]:
    words = (word.strip().lower() for choice in choices for word in choice.split(","))
    return list(dict.fromkeys(words))


@contextlib.contextmanager
def open_inventory(device_ids: Iterable[str] | None = None) -> Iterator[Inventory]:
    """With `device_ids`, only their vendors are opened, so the indexes are not the machine's."""
    released = threading.Event()
    vendors = [_Vendor(backend, released) for backend in installed_backends(device_ids)]
    try:
        deadline_s = time.monotonic() + _LONGEST_OPENING_S
        for vendor in vendors:
            vendor.has_answered.wait(max(0.0, deadline_s - time.monotonic()))
        yield Inventory((vendor.backend, vendor.outcome) for vendor in vendors)
    finally:
        released.set()
        for vendor in vendors:
            if vendor.has_answered.is_set():
                vendor.thread.join(_LONGEST_CLOSING_S)
