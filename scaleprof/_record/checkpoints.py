"""Saves the profile so far while the program runs, in case the launcher is killed too."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Sequence

from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._threads import start_thread

FIRST_AFTER_S = 10.0
PERIOD_S = 30.0

# Checkpoints of a huge profile are spaced out, so that they take about 1% of a core.
_REST_PER_WORK = 100


class Checkpoints:
    def __init__(
        self,
        snapshot: Callable[[], Profile],
        outputs: Sequence[Output],
        first_after_s: float = FIRST_AFTER_S,
        period_s: float = PERIOD_S,
        *,
        outputs_for: Callable[[Profile], Sequence[Output]] | None = None,
    ) -> None:
        """`outputs_for` may send a checkpoint to other files than `outputs`."""
        self._snapshot = snapshot
        self._outputs = outputs
        self._outputs_for = outputs_for or (lambda profile: outputs)
        self._first_after_s = first_after_s
        self._period_s = period_s
        self._stopping = threading.Event()
        self._waking = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._outputs:
            self._thread = start_thread(self._repeat, "scaleprof-checkpoints")

    def save_now(self) -> None:
        """Returns at once; the saving is the thread's."""
        self._waking.set()

    def stop(self) -> None:
        """Once this returns, no checkpoint can replace the final profile."""
        self._stopping.set()
        self._waking.set()
        if self._thread:
            self._thread.join()

    def _repeat(self) -> None:
        due_s = time.monotonic() + self._first_after_s
        is_first = True
        while self._wait_until(due_s):
            began_s, cpu_before_s = time.monotonic(), time.thread_time()
            with contextlib.suppress(Exception):
                self._save(self._snapshot())
            # Each leaves cycles behind, too few to set the collector off. They piled up to 15 MB.
            gc.collect(1)
            # The first one also pays for imports, which says nothing about the next.
            work_s = 0.0 if is_first else time.thread_time() - cpu_before_s
            due_s, is_first = began_s + max(self._period_s, work_s * _REST_PER_WORK), False

    def _wait_until(self, due_s: float) -> bool:
        """Returns whether to go on."""
        if not self._stopping.is_set() and self._waking.wait(due_s - time.monotonic()):
            self._waking.clear()
        return not self._stopping.is_set()

    def _save(self, profile: Profile) -> None:
        for output in self._outputs_for(profile):
            if not self._stopping.is_set():
                # The last good one stays. If the fault lasts, the final delivery tells of it.
                with contextlib.suppress(Exception):
                    output.save(profile)
