"""NVIDIA's own pynvml, whatever else is installed under that name."""

import functools
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from scaleprof._devices.backend import BackendError

_DISTRIBUTION = "nvidia-ml-py"
# Not "pynvml": under the Python API the program may import another package by that name.
_MODULE = "scaleprof._devices._pynvml"
# What the copy in nvidia-ml-py3 lacks.
_NEEDED = ("nvmlMemory_v2", "nvmlDeviceGetMigMode", "nvmlDeviceGetFieldValues")
_CURE = f"run `pip install --force-reinstall {_DISTRIBUTION}`"


@functools.cache
def bindings() -> ModuleType:
    """`import pynvml` would prefer the folder that PyPI's pynvml 11 puts beside NVIDIA's file."""
    reason = f"the package {_DISTRIBUTION} is not installed; {_CURE}"
    for distribution in importlib.metadata.distributions(name=_DISTRIBUTION):
        path = str(distribution.locate_file("pynvml.py"))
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


def _load(path: str) -> ModuleType:
    loader = SourceFileLoader(_MODULE, path)
    spec = ModuleSpec(_MODULE, loader, origin=path)
    # It looks itself up in sys.modules as it loads.
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
