"""The vendors that scaleprof knows."""

import sys
from collections.abc import Iterable
from importlib import import_module

from scaleprof._devices.backend import Backend
from scaleprof._devices.threads import start_thread

__all__ = ["installed_backends", "start_thread"]

# By the prefix of their ids, which is also their module's name, in the order of the listing.
_BACKENDS = {
    "nvidia": "NvidiaBackend",
    "amd": "AmdBackend",
    "intel": "IntelBackend",
    "neuron": "NeuronBackend",
}


def installed_backends(device_ids: Iterable[str] | None = None) -> list[Backend]:
    """A new backend for each vendor, or for those of these ids. No other's library is loaded."""
    wanted = _BACKENDS if device_ids is None else {each.partition(":")[0] for each in device_ids}
    return [
        getattr(import_module(f"scaleprof._devices.{prefix}"), name)()
        for prefix, name in _BACKENDS.items()
        if prefix in wanted and (prefix != "nvidia" or _may_have_nvml())
    ]


def _may_have_nvml() -> bool:
    """pynvml is slow to import, and can do nothing without the driver's library."""
    if sys.platform != "linux" or "pynvml" in sys.modules:
        return True
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
