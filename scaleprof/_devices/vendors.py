"""The vendors that scaleprof knows."""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from scaleprof._devices import presence

if TYPE_CHECKING:
    from scaleprof._devices.backend import Backend

# By the prefix of their ids, which is also their module's name, in the order of the listing.
_BACKENDS = {
    "nvidia": ("NvidiaBackend", presence.may_have_nvml),
    "amd": ("AmdBackend", presence.may_have_amd),
    "intel": ("IntelBackend", presence.may_have_intel),
    "neuron": ("NeuronBackend", presence.may_have_neuron),
}


def installed_backends(device_ids: Iterable[str] | None = None) -> list["Backend"]:
    """A new backend for each vendor, or for those of these ids. No other's library is loaded."""
    wanted = _BACKENDS if device_ids is None else {each.partition(":")[0] for each in device_ids}
    return [
        getattr(import_module(f"scaleprof._devices.{prefix}"), name)()
        for prefix, (name, may_be_here) in _BACKENDS.items()
        if prefix in wanted and may_be_here()
    ]
