"""A sampling, line-level profiler for Python jobs on CPUs and accelerators.

Run it with ``python -m scaleprof script.py``. Only what ``__all__`` names is public.
"""

__version__ = "0.1.0"
__all__ = ["Accelerator", "DeviceError", "RayEnv", "__version__", "devices", "run_on"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from scaleprof._accelerator import Accelerator
    from scaleprof._api import devices, run_on
    from scaleprof._errors import DeviceError
    from scaleprof._ray.env import RayEnv
else:

    def __getattr__(name: str) -> object:
        # Importing nothing here lets __main__ keep the user's files from replacing our imports.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "RayEnv":
            from scaleprof._ray.env import RayEnv

            return RayEnv
        from scaleprof import _api

        return getattr(_api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
