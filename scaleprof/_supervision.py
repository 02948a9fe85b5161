"""The launcher's supervisor: native code that sees the job to its end whatever Python does.

src/native/supervisor.c describes it. It shares the sampler's file and is a module of its own, so
that no profiled program has its functions.
"""

TYPE_CHECKING = False  # this is imported before the limits are known, when `typing` may not fit
if TYPE_CHECKING:
    from typing import Any

supervisor: "Any" = None  # until it is loaded


def load_supervisor(extension_path: str) -> "Any":
    import importlib.util

    global supervisor
    spec = importlib.util.spec_from_file_location("scaleprof._supervisor", extension_path)
    assert spec is not None
    supervisor = importlib.util.module_from_spec(spec)
    return supervisor
