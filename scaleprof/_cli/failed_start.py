"""Keeps a run that fails as it starts from replacing a good profile."""

import contextlib
import functools
import math
import os

from scaleprof._errors import UsageError
from scaleprof._messages import tell
from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._profile_json import load_profile

# Parsing options and shutting down are sampled too, and take longer the more was imported.
# After importing torch or transformers, a refused option left up to 16 ms outside the imports.
_LEAST_WORK_S = 0.025
_LEAST_WORK_PER_IMPORT = 0.02
# A script may build tables or read its configuration before it refuses an option.
_LONGEST_SET_UP_S = 2.0
_SET_UP_PER_EARLIER_WORK = 0.1
_USAGE_ERROR = 2  # the exit status of argparse, click, Typer and Fire


def is_failed_start(profile: Profile, earlier_work_s: float = 0.0) -> bool:
    """Whether it has failed, or has yet to end, and has done no more than set itself up.

    Any failure counts that comes far sooner than the end of an earlier run did.
    """
    has_succeeded = profile.complete and not profile.exit_code
    if has_succeeded or not profile.sampled_lines:
        return False
    if profile.exit_code == _USAGE_ERROR or not profile.complete:
        set_up_s = _LONGEST_SET_UP_S
    else:
        set_up_s = min(_LONGEST_SET_UP_S, _SET_UP_PER_EARLIER_WORK * earlier_work_s)
    import_s = sum(cost.import_cpu_s for cost in profile.stack_costs)
    return _work_s(profile) < max(set_up_s, _LEAST_WORK_S) + _LEAST_WORK_PER_IMPORT * import_s


def _work_s(profile: Profile) -> float:
    """CPU time and the main threads' waits, outside imports."""
    # A wrapper or torchrun's agent waits for as long as its children import.
    parents = {process.parent_pid for process in profile.processes if process.profiled}
    does_wait_count = [
        thread.is_main and profile.processes[thread.process].pid not in parents
        for thread in profile.threads
    ]
    work_s = 0.0
    for cost in profile.stack_costs:
        work_s += cost.steady_cpu_s
        if does_wait_count[cost.thread]:
            work_s += max(0.0, cost.wait_s - cost.import_wait_s - cost.waits_s.get("core", 0.0))
    return work_s


class OutputChoice:
    """Names that the user gave are always written. The default ones may hold a better profile."""

    def __init__(self, outputs: list[Output], are_default: bool) -> None:
        self._outputs = outputs
        self._earlier = [each for each in outputs if are_default and os.path.exists(each.path)]
        self._spares = [
            Output(each.name.replace(".", "-failed.", 1), is_recording=False)
            for each in (outputs if self._earlier else ())
        ]
        self._replaces_earlier = self._has_used_spares = False

    def outputs_for(self, profile: Profile) -> list[Output]:
        """For checkpoints too, since imports can outlast the first of them."""
        if self._replaces_earlier or not self._keeps_earlier(profile):
            self.replace_earlier()
            return self._outputs
        self._has_used_spares = True
        return self._spares

    def replace_earlier(self) -> None:
        self._replaces_earlier = True

    def finish(self) -> None:
        """Once the final profile has been delivered."""
        if not self._has_used_spares:
            return
        if self._replaces_earlier:
            for spare in self._spares:  # a checkpoint of the start
                with contextlib.suppress(OSError):
                    os.unlink(spare.path)
        else:
            kept = " and ".join(output.name for output in self._earlier)
            tell(
                f"kept the earlier {kept}, since the program failed as it started; "
                f"this run is in {self._spares[0].name}."
            )

    def _keeps_earlier(self, profile: Profile) -> bool:
        # The earlier profile may be large, so it is read only where it can matter.
        if not (self._earlier and is_failed_start(profile, math.inf)):
            return False
        earlier_s = self._earlier_work_s
        return earlier_s is not None and is_failed_start(profile, earlier_s)

    @functools.cached_property
    def _earlier_work_s(self) -> float | None:
        """None if that run was a failed start too."""
        try:
            earlier = load_profile(self._earlier[0].path)
        except UsageError:  # only the page is left, or it is of a later release
            return 0.0
        return None if is_failed_start(earlier) else _work_s(earlier)
