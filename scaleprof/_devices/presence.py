"""Whether a vendor may be in the machine at all, and so is worth a helper process.

Nothing here enters a driver: the PCI core answers for a device's vendor and class from memory.
"""

import os
import shutil
import sys

from scaleprof._devices.sysfs import list_folder, numbered_entries, read_text, sysfs_path

NEURON_TOOLS_FOLDER = "/opt/aws/neuron/bin"
ROCM_TOOLS_FOLDER = "/opt/rocm/bin"
AMD_PCI_ID, INTEL_PCI_ID = "1002", "8086"
DISPLAY_CLASS, ACCELERATOR_CLASS = "0x03", "0x12"

_NVML = "libnvidia-ml.so.1"
_NVIDIA_DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl")


def find_tool(name: str, usual_folder: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=usual_folder)


def may_have_nvml() -> bool:
    """Looks where the loader would. Loading the library would run its code in this process."""
    if sys.platform != "linux":
        return False
    folders = os.environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":")
    folders += [f"{sys.base_prefix}/lib", f"/usr/lib/{os.uname().machine}-linux-gnu"]
    folders += ["/usr/lib64", "/usr/lib"]
    paths = [*_NVIDIA_DRIVER_FILES, *(os.path.join(folder, _NVML) for folder in folders)]
    if any(map(os.path.exists, paths)) or _NVML in os.environ.get("LD_PRELOAD", ""):
        return True
    try:
        with open("/etc/ld.so.cache", "rb") as cache:
            return _NVML.encode() in cache.read()
    except OSError:
        return False


def may_have_amd() -> bool:
    return _may_have_a_card(AMD_PCI_ID) or find_tool("rocm-smi", ROCM_TOOLS_FOLDER) is not None


def may_have_intel() -> bool:
    return _may_have_a_card(INTEL_PCI_ID)


def may_have_neuron() -> bool:
    return find_tool("neuron-monitor", NEURON_TOOLS_FOLDER) is not None


def _may_have_a_card(vendor_id: str) -> bool:
    """With or without a driver. Nearly every server has some card, for its console."""
    drm, bus = sysfs_path("class/drm"), sysfs_path("bus/pci/devices")
    devices = [f"{drm}/card{number}/device" for number in numbered_entries(drm, "card")]
    devices += filter(_is_a_card, (f"{bus}/{name}" for name in list_folder(bus)))
    return any(read_text(f"{device}/vendor") in (f"0x{vendor_id}", None) for device in devices)


def _is_a_card(pci_device: str) -> bool:
    return (read_text(f"{pci_device}/class") or "").startswith((DISPLAY_CLASS, ACCELERATOR_CLASS))
