"""The machine's accelerators as one numbered list, and the user's choice among them."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from scaleprof._accelerator import Accelerator
from scaleprof._devices.vendors import installed_vendors
from scaleprof._errors import DeviceError, UsageError

if TYPE_CHECKING:
    from scaleprof._devices.discovery import Answer

# NVML has been seen to take 24 s to start in a container.
LONGEST_OPENING_S = 45.0
_MOST_NAMED = 8


class Inventory:
    def __init__(self, answers: Iterable[Answer]) -> None:
        self.accelerators: list[Accelerator] = []
        self.absences: list[str] = []
        self._answers = list(answers)
        self._sure_count = math.inf  # later indexes would be others if no driver had failed
        for vendor, identities, _, absence, has_failed in self._answers:
            if absence:
                self.absences.append(f"{vendor.name}: {absence}")
            if has_failed:
                self._sure_count = min(self._sure_count, len(self.accelerators))
            self.accelerators += [
                Accelerator(index, each.id, each.name, each.uuid, each.total_memory_bytes)
                for index, each in enumerate(identities, len(self.accelerators))
            ]

    @property
    def has_failures(self) -> bool:
        return any(answer.has_failed for answer in self._answers)

    def choose(self, choices: Iterable[str]) -> list[Accelerator]:
        """Each choice holds indexes and ids with commas between them, or is "none"."""
        words = split_choices(choices)
        return [] if words == ["none"] else list(dict.fromkeys(map(self._named_by, words)))

    def ids_to_watch(self, choices: Iterable[str]) -> list[str] | None:
        """As choose(), but a driver's failure is no reason to refuse a job that is only watched.

        That vendor's ids are taken on trust. An index that it may own gives None, for all devices.
        """
        words = split_choices(choices)
        if words == ["none"]:
            return []
        failed = {answer.vendor.prefix for answer in self._answers if answer.has_failed}
        ids: list[str | None] = []
        for word in map(_unpadded, words):
            prefix, _, number = word.rpartition(":")
            if number.isdecimal() and prefix in failed:
                ids.append(word)
            else:
                ids.append(None if self._is_doubtful(word) else self._named_by(word).id)
        return None if None in ids else list(dict.fromkeys(filter(None, ids)))

    def confinement(self, chosen: list[Accelerator]) -> dict[str, str | None]:
        """The variables of the chosen devices' vendors; with none chosen, of every vendor."""
        variables: dict[str, str | None] = {}
        for vendor, identities, visibility, _, has_failed in self._answers:
            own_ids = {each.id for each in identities}
            ids = [each.id for each in chosen if each.id in own_ids]
            if visibility and own_ids and (ids or not chosen):
                try:
                    variables = visibility.confinement(ids) | variables
                except UsageError as error:
                    raise DeviceError(str(error)) from None
            elif has_failed and not chosen:
                variables = {**vendor.hiding, **variables}
        return variables

    def _is_doubtful(self, word: str) -> bool:
        return word.isdecimal() and len(word) < 10 and int(word) >= self._sure_count

    def _named_by(self, word: str) -> Accelerator:
        if word == "none":
            raise DeviceError("'none' cannot be combined with devices; give one or the other")
        if self.accelerators and self._is_doubtful(word):
            raise DeviceError(
                f"device {word} cannot be told while a driver fails ({'; '.join(self.absences)}); "
                "give an id from `scaleprof devices`"
            )
        for each in self.accelerators:
            if _unpadded(word) in (str(each.index), each.id):
                return each
        raise DeviceError(f"there is no device {word!r}; {self._what_exists()}")

    def _what_exists(self) -> str:
        reasons = f" ({'; '.join(self.absences)})" if self.absences else ""
        if not self.accelerators:
            return f"no accelerator was found on this machine{reasons}, so choose 'none' or nothing"
        parts = []
        for answer in self._answers:
            ids = {each.id for each in answer.identities}
            own = [each for each in self.accelerators if each.id in ids]
            if len(own) > _MOST_NAMED:
                parts.append(f"{own[0].index} to {own[-1].index} = {own[0].id} to {own[-1].id}")
            else:
                parts += [f"{each.index} = {each.id} ({each.name or 'unnamed'})" for each in own]
        return f"choose from {', '.join(parts)}, or 'none'{reasons}"


def split_choices(choices: Iterable[str]) -> list[str]:
    words = (word.strip().lower() for choice in choices for word in choice.split(","))
    return list(dict.fromkeys(words))


def _unpadded(word: str) -> str:
    return re.sub(r"\b0+(?=\d)", "", word)


@contextlib.contextmanager
def open_inventory(
    device_ids: Iterable[str] | None = None, wait_s: float = LONGEST_OPENING_S
) -> Iterator[Inventory]:
    """With `device_ids`, only their vendors are opened, so the indexes are not the machine's.

    It starts no thread, and its helper processes have ended by the time it gives the inventory.
    """
    vendors = installed_vendors(device_ids)
    if not vendors:
        yield Inventory([])
        return
    from scaleprof._devices.discovery import ask_vendors

    yield Inventory(ask_vendors(vendors, wait_s))
