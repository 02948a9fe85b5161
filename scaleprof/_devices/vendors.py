"""The vendors that scaleprof knows."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from scaleprof._devices import presence


class Vendor(NamedTuple):
    name: str  # for people
    prefix: str  # of its devices' ids
    backend: str  # as "module:class", which only the vendor's helper process imports
    may_be_here: Callable[[], bool]
    hiding: Mapping[str, str]  # the variables that hide all of its devices, whichever they are


# In the order of the listing.
_VENDORS = (
    Vendor(
        "NVIDIA",
        "nvidia",
        "scaleprof._devices.nvidia:NvidiaBackend",
        presence.may_have_nvml,
        {"CUDA_VISIBLE_DEVICES": ""},
    ),
    Vendor(
        "AMD",
        "amd",
        "scaleprof._devices.amd:AmdBackend",
        presence.may_have_amd,
        {"ROCR_VISIBLE_DEVICES": ""},
    ),
    Vendor(
        "Intel",
        "intel",
        "scaleprof._devices.intel:IntelBackend",
        presence.may_have_intel,
        {"ZE_AFFINITY_MASK": "9999"},  # an empty mask hides nothing
    ),
    Vendor(
        "AWS Neuron",
        "neuron",
        "scaleprof._devices.neuron:NeuronBackend",
        presence.may_have_neuron,
        {"NEURON_RT_VISIBLE_CORES": ""},
    ),
)


def installed_vendors(device_ids: Iterable[str] | None = None) -> list[Vendor]:
    """Those that may be in the machine: of all, or of those that these ids name."""
    prefixes = None if device_ids is None else {each.partition(":")[0] for each in device_ids}
    return [
        vendor
        for vendor in _VENDORS
        if (prefixes is None or vendor.prefix in prefixes) and vendor.may_be_here()
    ]
