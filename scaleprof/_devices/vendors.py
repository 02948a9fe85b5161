"""The vendors that scaleprof knows."""

from scaleprof._devices.backend import Backend
from scaleprof._devices.threads import start_thread

__all__ = ["installed_backends", "start_thread"]


def installed_backends() -> list[Backend]:
    """A new backend for each vendor, in the order in which devices are listed."""
    # Imported here, so that a run that watches no device loads no vendor's library.
    from scaleprof._devices.amd import AmdBackend
    from scaleprof._devices.intel import IntelBackend
    from scaleprof._devices.neuron import NeuronBackend
    from scaleprof._devices.nvidia import NvidiaBackend

    return [NvidiaBackend(), AmdBackend(), IntelBackend(), NeuronBackend()]
