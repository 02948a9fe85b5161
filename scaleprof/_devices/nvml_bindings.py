"""NVIDIA's own pynvml, whatever else is installed under that name."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from scaleprof._devices.backend import BackendError
from scaleprof._devices.sysfs import list_folder

_DISTRIBUTION = "nvidia-ml-py"
_MODULE = "scaleprof._devices._pynvml"
# What the copy in nvidia-ml-py3 lacks.
_NEEDED = ("nvmlDeviceGetMigMode", "nvmlDeviceGetGpuInstanceId")
_CURE = f"run `pip install --force-reinstall {_DISTRIBUTION}`"


@functools.cache
def bindings() -> ModuleType:
    """`import pynvml` would prefer the folder that PyPI's pynvml 11 puts beside NVIDIA's file."""
    reason = f"the package {_DISTRIBUTION} is not installed; {_CURE}"
    for folder in filter(_has_distribution, sys.path):
        path = os.path.abspath(os.path.join(folder, "pynvml.py"))
        try:
            module = _load(path)
        except FileNotFoundError:
            reason = f"{_DISTRIBUTION}'s file {path} has been removed; {_CURE}"
            continue
        if all(hasattr(module, name) for name in _NEEDED):
            return module
        reason = (
            f"{_DISTRIBUTION}'s file {path} has been overwritten by an older package, such as "
            f"nvidia-ml-py3; uninstall that, and {_CURE}"
        )
    raise BackendError(reason)


def _has_distribution(folder: str) -> bool:
    """Importing importlib.metadata for this would put off the first reading by a third."""
    stems = (name.lower().partition("-")[0] for name in list_folder(folder or "."))
    return not {"nvidia_ml_py", "nvidia_ml_py.egg"}.isdisjoint(stems)


def _load(path: str) -> ModuleType:
    loader = SourceFileLoader(_MODULE, path)
    spec = ModuleSpec(_MODULE, loader, origin=path)
    # It looks itself up in sys.modules as it loads.
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
