"""Keeps a run that fails before it does any work from replacing a good profile."""

import contextlib
import functools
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


def is_failed_start(profile: Profile) -> bool:
    """Whether it has hardly a sample outside imports, and has failed or has yet to end."""
    has_succeeded = profile.complete and not profile.exit_code
    if has_succeeded or not profile.sampled_lines:
        return False
    # A wrapper or torchrun's agent waits for as long as its children import.
    parents = {process.parent_pid for process in profile.processes if process.profiled}
    does_wait_count = [
        thread.is_main and profile.processes[thread.process].pid not in parents
        for thread in profile.threads
    ]
    work_s = import_s = 0.0
    for cost in profile.stack_costs:
        import_s += cost.import_cpu_s
        work_s += cost.steady_cpu_s
        if does_wait_count[cost.thread]:
            work_s += max(0.0, cost.wait_s - cost.import_wait_s - cost.waits_s.get("core", 0.0))
    return work_s < _LEAST_WORK_S + _LEAST_WORK_PER_IMPORT * import_s


class OutputChoice:
    """Names that the user gave are always written. The default ones may hold a better profile."""

    def __init__(self, outputs: list[Output], are_default: bool) -> None:
        self._outputs = outputs
        self._earlier = [each for each in outputs if are_default and os.path.exists(each.path)]
        self._spares = [
            Output(each.name.replace(".", "-failed.", 1), is_recording=False)
            for each in (outputs if self._earlier else ())
        ]
        self._has_worked = self._has_used_spares = False

    def outputs_for(self, profile: Profile) -> list[Output]:
        """For checkpoints too, since imports can outlast the first of them."""
        self._has_worked = self._has_worked or not self._earlier or not is_failed_start(profile)
        if self._has_worked or not self._is_earlier_worth_keeping:
            return self._outputs
        self._has_used_spares = True
        return self._spares

    def finish(self) -> None:
        """Once the final profile has been delivered."""
        if not self._has_used_spares:
            return
        if self._has_worked:
            for spare in self._spares:  # a checkpoint of the start
                with contextlib.suppress(OSError):
                    os.unlink(spare.path)
        else:
            kept = " and ".join(output.name for output in self._earlier)
            tell(
                f"kept the earlier {kept}, since the program failed before it did any work; "
                f"this run is in {self._spares[0].name}."
            )

    @functools.cached_property
    def _is_earlier_worth_keeping(self) -> bool:
        try:
            return not is_failed_start(load_profile(self._earlier[0].path))
        except UsageError:  # only the page is left, or it is of a later release
            return True
