"""The end of a recording, whose profile exists nowhere else yet."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn, TextIO

from scaleprof._delivery import deliver, rescue
from scaleprof._messages import FAILED_WITH, STOPPED_AFTER, tell
from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._supervision import named, thread_fault
from scaleprof._threads import start_thread

# Until then a signal is taken to be left over from stopping the program.
_UNINTERRUPTIBLE_S = 2.0


def deliver_or_rescue(
    profile: Profile,
    outputs: list[Output],
    as_json: bool,
    tables_to: TextIO | None,
    already_saved: Sequence[str] = (),
    first: Callable[[], object] = lambda: None,
    top: int | None = None,
) -> bool:
    """Returns whether all was delivered. If not, the profile is saved in the temporary folder.

    `first` is called beforehand, and can be interrupted as the delivery can.
    """
    if fault := thread_fault():
        profile.warnings.insert(0, f"Parts may be missing: {FAILED_WITH} {named(fault)}.")
    outcomes: list[list[str]] = []

    def deliver_all() -> None:
        try:
            first()
            outcomes.append(deliver(profile, outputs, as_json, tables_to, already_saved, top))
        except Exception as error:
            outcomes.append([f"could not deliver the profile ({error!r})"])

    try:
        delivery = start_thread(deliver_all, "scaleprof-delivery")
    except RuntimeError:  # the job has used up the threads, or we the memory
        deliver_all()
    else:
        _wait_unless_interrupted(delivery, profile)
    failures = outcomes[0] if outcomes else ["could not deliver the profile"]
    losses = [each for each in profile.warnings if FAILED_WITH in each or STOPPED_AFTER in each]
    if failures:
        tell(" and ".join(failures) + rescue(profile))
    elif losses and tables_to is None:
        tell(losses[0][0].lower() + losses[0][1:])
    return not failures


def end_as_program(profile: Profile) -> int:
    """Returns the program's exit status, or dies by the signal that it died by."""
    assert profile.exit_code is not None
    if profile.exit_code < 0:
        _die_by_signal(-profile.exit_code)
    return profile.exit_code


def _wait_unless_interrupted(delivery: threading.Thread, profile: Profile) -> None:
    """Signals are still blocked, and a reader that has stopped reading can hold us for ever."""
    delivery.join(_UNINTERRUPTIBLE_S)
    endings = {signal.SIGINT, signal.SIGTERM}
    while signal.sigtimedwait(endings, 0):
        pass
    while delivery.is_alive():
        delivery.join(0.05)
        if delivery.is_alive() and (received := signal.sigtimedwait(endings, 0)):
            message = "interrupted" + rescue(profile)
            # stderr may be what is stuck.
            with contextlib.suppress(RuntimeError):
                start_thread(functools.partial(tell, message), "scaleprof-message").join(0.5)
            _die_by_signal(received.si_signo)


def _die_by_signal(number: int) -> NoReturn:
    """Without a core dump, which would replace the program's."""
    import resource  # only where programs can be run

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process cannot be killed that way
