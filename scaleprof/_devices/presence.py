"""Whether a vendor may be in the machine at all. Its backend is slow to import."""

import os
import shutil
import sys

from scaleprof._devices.sysfs import list_folder, numbered_entries, read_text, sysfs_path

NEURON_TOOLS_FOLDER = "/opt/aws/neuron/bin"
ROCM_TOOLS_FOLDER = "/opt/rocm/bin"
DISPLAY_CLASS, ACCELERATOR_CLASS = "0x03", "0x12"


def find_tool(name: str, usual_folder: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=usual_folder)


def may_have_nvml() -> bool:
    if sys.platform != "linux" or "pynvml" in sys.modules:
        return True
    try:
        from _ctypes import dlopen  # ctypes itself takes five times as long to import

        dlopen("libnvidia-ml.so.1")
    except ImportError:  # a Python built without libffi; the backend will say so
        return os.path.exists("/proc/driver/nvidia")
    except OSError:
        return False
    return True


def may_have_a_card() -> bool:
    """Of any vendor, with or without a driver."""
    bus = sysfs_path("bus/pci/devices")
    classes = ((read_text(f"{bus}/{name}/class") or "")[:4] for name in list_folder(bus))
    return bool(numbered_entries(sysfs_path("class/drm"), "card")) or any(
        each in (DISPLAY_CLASS, ACCELERATOR_CLASS) for each in classes
    )


def may_have_amd() -> bool:
    return may_have_a_card() or find_tool("rocm-smi", ROCM_TOOLS_FOLDER) is not None


def may_have_neuron() -> bool:
    return find_tool("neuron-monitor", NEURON_TOOLS_FOLDER) is not None
