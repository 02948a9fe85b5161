"""The end of a recording, whose profile exists nowhere else yet."""

import signal
import threading
from collections.abc import Callable, Sequence
from typing import TextIO

from scaleprof._delivery import deliver, rescue
from scaleprof._messages import tell
from scaleprof._model import Profile
from scaleprof._outputs import Output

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
    outcomes: list[list[str]] = []

    def deliver_all() -> None:
        first()
        outcomes.append(deliver(profile, outputs, as_json, tables_to, already_saved, top))

    delivery = threading.Thread(target=deliver_all, daemon=True)
    try:
        delivery.start()
    except RuntimeError:  # the job has used up the threads
        delivery.run()
    else:
        _wait_unless_interrupted(delivery, profile)
    failures = outcomes[0] if outcomes else ["could not deliver the profile"]
    if failures:
        tell(" and ".join(failures) + rescue(profile))
    return not failures


def end_as_program(profile: Profile) -> int:
    """Returns the program's exit status, or dies by the signal that it died by."""
    from scaleprof._record.signals import die_by_signal  # only where programs can be run

    assert profile.exit_code is not None
    if profile.exit_code < 0:
        die_by_signal(-profile.exit_code)
    return profile.exit_code


def _wait_unless_interrupted(delivery: threading.Thread, profile: Profile) -> None:
    """Signals are still blocked, and a reader that has stopped reading can hold us for ever."""
    from scaleprof._record.signals import die_by_signal

    delivery.join(_UNINTERRUPTIBLE_S)
    endings = {signal.SIGINT, signal.SIGTERM}
    while signal.sigtimedwait(endings, 0):
        pass
    while delivery.is_alive():
        delivery.join(0.05)
        if delivery.is_alive() and (received := signal.sigtimedwait(endings, 0)):
            message = "interrupted" + rescue(profile)
            # stderr may be what is stuck.
            telling = threading.Thread(target=tell, args=[message], daemon=True)
            telling.start()
            telling.join(0.5)
            die_by_signal(received.si_signo)
