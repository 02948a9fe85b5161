"""Hands a finished profile to the user, in every form that was asked for."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TextIO

from scaleprof._errors import UsageError
from scaleprof._messages import tell
from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._profile_json import to_json
from scaleprof._reports.narrowing import narrowed


def deliver(
    profile: Profile,
    outputs: list[Output],
    as_json: bool,
    tables_to: TextIO | None,
    already_saved: Sequence[str] = (),
    top: int | None = None,
) -> list[str]:
    """Returns what went wrong."""
    shown = _narrowed_or_whole(profile)
    return hand_over(
        outputs,
        lambda output: output.save(profile if output.is_whole_profile else shown, top),
        (lambda: to_json(profile)) if as_json else None,
        tables_to,
        lambda stream: _print_tables(shown, stream, top),
        already_saved,
    )


def deliver_in_program(profile: Profile, outputs: list[Output], tables_to: TextIO | None) -> None:
    """For the Python API, where a failure must not cost the program its result."""
    if failures := deliver(profile, outputs, as_json=False, tables_to=tables_to):
        tell(" and ".join(failures) + rescue(profile))


def rescue(profile: Profile) -> str:
    """Saves the profile in the temporary folder. Returns the end of a sentence that says where."""
    with contextlib.suppress(Exception):
        import tempfile

        output = Output(os.path.join(tempfile.mkdtemp(prefix="scaleprof-"), "scaleprof.json"))
        output.save(profile)
        return f"; the profile is in {output.path}."
    return "."


def hand_over(
    outputs: list[Output],
    save: Callable[[Output], None],
    make_json: Callable[[], str] | None,
    tables_to: TextIO | None,
    print_tables: Callable[[TextIO], None],
    already_saved: Sequence[str] = (),
) -> list[str]:
    """Returns what went wrong. Files come first, and no failure stops the other forms."""
    failures, saved = [], list(already_saved)
    for output in outputs:
        try:
            save(output)
            saved.append(output.name)
        except Exception as error:
            failures.append(f"could not write {output.name} ({_reason(error)})")
    if make_json:
        failures += print_guarded(sys.stdout, "the JSON", lambda stream: stream.write(make_json()))
    if tables_to is not None:
        failures += print_guarded(tables_to, "the tables", print_tables)
        if saved:
            tell(f"wrote {' and '.join(saved)}")
    return failures


def _narrowed_or_whole(profile: Profile) -> Profile:
    """A run's processes are known only at its end, when a wrong choice must not cost the report."""
    try:
        return narrowed(profile)
    except UsageError as error:
        tell(f"showing the whole job, since {error}.")
        return replace(profile, focus=[])


def _print_tables(profile: Profile, stream: TextIO, top: int | None) -> None:
    from scaleprof._reports.terminal import print_report  # rich is slow to import

    print_report(profile, stream, top=top)


def print_guarded(stream: TextIO | None, what: str, write: Callable[[TextIO], object]) -> list[str]:
    if stream is None:
        return [f"could not print {what} (stdout is closed)"]
    try:
        # The program shares the descriptor, and may have left it non-blocking.
        with contextlib.suppress(OSError, AttributeError):
            os.set_blocking(stream.fileno(), True)
        write(stream)
        stream.flush()
    except Exception as error:
        if isinstance(error, OSError):
            # Python would try the unwritten text again at exit, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):  # the reader has seen enough
            return [f"could not print {what} ({_reason(error)})"]
    return []


def _reason(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or repr(error)
