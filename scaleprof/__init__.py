"""A sampling, line-level profiler for Python jobs on CPUs and accelerators.

Run it with ``python -m scaleprof script.py``. Only what ``__all__`` names is public.
"""

__version__ = "0.1.0"
__all__ = [
    "Accelerator",
    "DeviceError",
    "Profile",
    "RayEnv",
    "Run",
    "UsageError",
    "__version__",
    "devices",
    "load",
    "profile",
    "run_on",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from scaleprof._accelerator import Accelerator
    from scaleprof._api.devices import devices, run_on
    from scaleprof._api.profiles import Profile, load
    from scaleprof._api.runs import Run, profile
    from scaleprof._errors import DeviceError, UsageError
    from scaleprof._ray.env import RayEnv
else:
    _HOMES = {
        "_accelerator": ("Accelerator",),
        "_api.devices": ("devices", "run_on"),
        "_api.profiles": ("Profile", "load"),
        "_api.runs": ("Run", "profile"),
        "_errors": ("DeviceError", "UsageError"),
        "_ray.env": ("RayEnv",),
    }

    def __getattr__(name: str) -> object:
        # Importing nothing here lets __main__ keep the user's files from replacing our imports.
        if name in _HOMES["_api.runs"]:
            from scaleprof._api.forks import no_fork

            with no_fork:
                import scaleprof._api.runs  # noqa: F401
        for home, names in _HOMES.items():
            if name in names:
                return getattr(__import__(f"{__name__}.{home}", fromlist=names), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """IPython calls this for `%load_ext scaleprof`."""
    from scaleprof._api.magics import register

    register(shell)
