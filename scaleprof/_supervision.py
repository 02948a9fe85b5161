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


def give_up_if_started(error: BaseException) -> None:
    """Returns only if there is no program yet. It works with no memory left."""
    if supervisor is not None and supervisor.has_started():
        try:
            supervisor.give_up(f"failing with {named(error)}".encode(errors="replace"))
        finally:
            supervisor.give_up(error)


def named(error: BaseException) -> str:
    """For a message. The error's text may quote the command, so it is masked or left out."""
    try:
        from scaleprof._masking.text import mask_text
        from scaleprof._reports.text import printable

        return printable(mask_text(repr(error)))[:200]
    except Exception:
        return type(error).__name__


def thread_fault() -> BaseException | None:
    """The first error that has ended a thread of the launcher, or that nothing could catch."""
    fault = supervisor and supervisor.first_fault()
    return fault.exc_value if fault else None
