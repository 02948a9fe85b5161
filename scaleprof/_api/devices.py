"""`scaleprof.devices` and `scaleprof.run_on`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from scaleprof._errors import DeviceError
from scaleprof._variables import set_variables

if TYPE_CHECKING:
    from scaleprof._accelerator import Accelerator

    Choice = int | str | Accelerator


def devices() -> list[Accelerator]:
    """Lists the accelerators of all vendors, whatever the visibility variables say."""
    from scaleprof._devices.inventory import open_inventory

    with open_inventory() as inventory:
        return inventory.accelerators


def run_on(device: Choice | Iterable[Choice]) -> list[Accelerator]:
    """Confines this process and its future children to a device, or to several.

    A device is an index or an id from devices(), one of its entries, or "none". Call this before
    the framework starts: it sets the vendor's visibility variable, which is read only once.
    Returns the chosen devices. Raises DeviceError, and changes nothing, if it cannot be done.
    """
    from scaleprof._devices.inventory import open_inventory

    words = choice_words(device)
    with open_inventory() as inventory:
        chosen = inventory.choose(words)
        variables = inventory.confinement(chosen)
    would_change = any(os.environ.get(name) != value for name, value in variables.items())
    if would_change and _torch_has_started():
        raise DeviceError("PyTorch has already started its GPUs; call run_on() before using them")
    set_variables(os.environ, variables)
    return chosen


def choice_words(device: Choice | Iterable[Choice]) -> list[str]:
    if type(device) in (int, str):  # without the imports, for which a block would wait
        return [str(device)]
    from numbers import Integral

    from scaleprof._accelerator import Accelerator

    is_several = isinstance(device, Iterable) and not isinstance(device, (str, bytes))
    choices = list(device) if is_several else [device]  # type: ignore[arg-type]
    # None or an empty list would otherwise hide every device without a word.
    if not choices or not all(isinstance(each, (Integral, str, Accelerator)) for each in choices):
        raise DeviceError(f"{device!r} names no device; give an index, an id or 'none'")
    return [each.id if isinstance(each, Accelerator) else str(each) for each in choices]


def _torch_has_started() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
