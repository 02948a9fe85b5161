"""Finds the compiled sampler."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

import scaleprof
from scaleprof._errors import UsageError
from scaleprof._record.spool import layout_differences

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


@functools.cache
def load_extension() -> Any:
    """Returns the module that _native.pyi describes."""
    spec = _find_extension()
    if spec is None or spec.loader is None:
        raise UsageError(_why_missing())
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise UsageError(f"the sampler does not load ({error}); install scaleprof again") from None
    reader = module.SpoolReader
    if differences := layout_differences(reader.layout() if hasattr(reader, "layout") else {}):
        raise UsageError(
            f"the sampler in {spec.origin} is out of date (it differs in {differences[0]}); "
            "install scaleprof again"
        )
    return module


def _find_extension() -> "ModuleSpec | None":
    # In a checkout's root, Python finds the sources first, and the build is in the installed copy.
    installed = [os.path.join(entry, "scaleprof") for entry in sys.path]
    folders = [*scaleprof.__path__, *installed]
    return importlib.machinery.PathFinder.find_spec("scaleprof._native", folders)


def _why_missing() -> str:
    if sys.platform != "linux" or sys.version_info >= (3, 16):
        return "profiling needs Linux and CPython 3.10 to 3.15; `scaleprof view` works here"
    if "t" in sys.abiflags and sys.version_info < (3, 14):
        return "free-threaded Python 3.13 cannot be profiled; use 3.14t or later, or 3.13"
    remedy = "run `pip install .` in its folder, on x86-64 or aarch64 CPython"
    return f"scaleprof's sampler is not built for this Python; {remedy}"
