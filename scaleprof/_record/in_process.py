"""Records the calling process and its new children, for the Python API."""

import atexit
import contextlib
import functools
import linecache
import os
import sys
import threading
import time
from collections.abc import Sequence

from scaleprof._devices.attribution import load_fit
from scaleprof._devices.inventory import open_inventory, split_choices
from scaleprof._errors import UsageError
from scaleprof._masking.profiles import Masker
from scaleprof._model import Profile
from scaleprof._outputs import Output
from scaleprof._record.border import Border
from scaleprof._record.checkpoints import Checkpoints
from scaleprof._record.extension import load_extension
from scaleprof._record.filters import probe_filter_apart
from scaleprof._record.recording import Recording
from scaleprof._record.settings import Settings
from scaleprof._variables import set_variables

_OWN_THREADS = "scaleprof-"  # src/native/threads.c leaves threads with such names unsampled
_LONGEST_JOIN_S = 2.0

_current: list["InProcess"] = []


class InProcess:
    def __init__(
        self,
        device_words: list[str] | None,
        settings: Settings,
        include: list[str],
        exclude: list[str],
    ) -> None:
        self.pid = os.getpid()
        self._native = load_extension()
        self._refuse_a_second()
        self._settings = settings._replace(
            device_ids=_device_ids(device_words), filter_flags=probe_filter_apart()
        )
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self._border = Border(include, exclude, None if _notebook() else script)
        self._earlier_threads = set(threading.enumerate())
        self._replaced_variables: dict[str, str | None] = {}
        self._owns_sampler = False
        self._ended_s: float | None = None

    def start(self, outputs: Sequence[Output]) -> None:
        _follow_forks_and_exit()
        command = [sys.executable, *sys.orig_argv[1:]]
        recording = Recording(command, os.environ, self._border, self._settings)
        self._recording = recording
        self._checkpoints = Checkpoints(recording.snapshot, outputs)
        _current.append(self)
        try:
            self._refuse_a_second()
            recording.collector.sources.in_memory = {
                file: found for file in list(linecache.cache) if (found := _source_in_memory(file))
            }
            recording.companion.start()
            if recording.companion.wait_for_discovery():
                load_fit()  # now, since a fork in mid-import would leave NumPy locked in the child
            variables = recording.sampling_variables()
            self._replaced_variables = {name: os.environ.get(name) for name in variables}
            os.environ.update(variables)
            recording.follow_this_process()
            recording.guarded(self._checkpoints.start)
            self._owns_sampler = True
            self._start_sampler()
            recording.admit_now()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> Profile:
        """If it is interrupted, it can be called again."""
        if self._owns_sampler:
            self._native.stop()
            self._owns_sampler = False
        self._ended_s = self._ended_s or time.monotonic()
        try:
            return self._dismantle(self._ended_s)
        except Exception as error:  # the program comes first
            warning = f"The profile is empty: scaleprof failed with {error!r}."
            empty = Profile(command=sys.orig_argv, elapsed_s=None, lines=[], warnings=[warning])
            return Masker().masked(empty)

    def close_in_child(self) -> None:
        self._recording.doorway.close()

    def _refuse_a_second(self) -> None:
        if self._native.is_sampling() or _current not in ([], [self]):
            by = "another scaleprof.profile()" if _current else "scaleprof, as part of a job"
            raise UsageError(f"this process is being profiled already, by {by}; use one of the two")

    def _start_sampler(self) -> None:
        doorway, folder = self._recording.doorway, "/"
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        libraries = os.path.dirname(os.__file__), os.path.join(sys.prefix, "bin")
        fields = [doorway.secret, folder, *libraries, sys.executable, *sys.orig_argv[1:]]
        greeting = b"\0".join(map(os.fsencode, fields))
        threads = [
            (thread.native_id, thread.ident, thread.name.encode(errors="replace"))
            for thread in threading.enumerate()
            if thread.native_id and thread.ident
        ]
        self._native.start_here(doorway.address, greeting, self._settings.for_sampler(), threads)

    def _dismantle(self, ended_s: float) -> Profile:
        try:
            self._restore_variables()
            self._checkpoints.stop()
            return self._recording.finish(ended_s)
        finally:
            if self in _current:
                _current.remove(self)
            deadline_s = time.monotonic() + _LONGEST_JOIN_S  # a driver may hang
            for thread in set(threading.enumerate()) - self._earlier_threads:
                if thread.name.startswith(_OWN_THREADS) and thread.is_alive():
                    thread.join(max(0.0, deadline_s - time.monotonic()))

    def _restore_variables(self) -> None:
        """The program may have added to PYTHONPATH meanwhile."""
        variables = self._replaced_variables
        if not variables:
            return
        ours = self._recording.sampling_variables()["PYTHONPATH"].split(os.pathsep)[0]
        paths = [
            path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != ours
        ]
        if any(paths):
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        set_variables(os.environ, variables)


def _device_ids(words: list[str] | None) -> list[str] | None:
    if words is None:
        return None
    if split_choices(words) == ["none"]:
        return []
    with open_inventory() as inventory:
        return [each.id for each in inventory.choose(words)]


@functools.cache
def _follow_forks_and_exit() -> None:
    """Neither can be undone, and neither does anything between blocks."""
    native = load_extension()

    def in_child() -> None:
        while _current:
            _current.pop().close_in_child()

    os.register_at_fork(after_in_child=in_child)
    os.register_at_fork(after_in_child=native.after_fork)
    atexit.register(native.before_finalization)


def _notebook() -> object:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _source_in_memory(file: str) -> tuple[str, str] | None:
    """The name to show and the text of a notebook's cell, or of other code that has no file."""
    entry = linecache.cache.get(file)
    if not entry or len(entry) < 4 or entry[1] is not None:  # a real file has a time
        return None
    text = "".join(entry[2])
    if text.startswith("get_ipython().run_cell_magic("):  # all that is left of such a cell
        return "<cell magic>", text
    name_of = getattr(getattr(_notebook(), "compile", None), "format_code_name", None)
    words = name_of(file) if name_of else None
    return " ".join(words) if words else file, text
