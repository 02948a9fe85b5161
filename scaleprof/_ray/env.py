"""The setting that a driver gives to `ray.init`."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from scaleprof._api.paths import Paths, names_in
from scaleprof._errors import UsageError
from scaleprof._messages import tell
from scaleprof._model import Profile
from scaleprof._outputs import DEFAULT_OUTPUTS, Output
from scaleprof._ray.hook import setup_hook
from scaleprof._ray.mailbox import STOP, Mailbox
from scaleprof._ray.tidy import DriverSources
from scaleprof._record.settings import Settings, checked_rate

_HOOK_KEY = "worker_process_setup_hook"
_JOB_VARIABLE = "SCALEPROF_RAY_JOB"


class RayEnv(dict[str, Any]):
    """A runtime environment that profiles a Ray job's tasks and actors on every node.

        ray.init(runtime_env=scaleprof.RayEnv())

    It holds all of `runtime_env`, and serves one call of `ray.init`. The profile goes to `output`
    at `ray.shutdown()` or at exit. `include`, `exclude`, `memory`, `rate` and `quiet` are as on
    the command line. Raises ValueError if `output` cannot be written, or `rate` is out of range.
    """

    def __init__(
        self,
        runtime_env: Mapping[str, Any] | None = None,
        *,
        output: Paths = DEFAULT_OUTPUTS,
        include: Paths = (),
        exclude: Paths = (),
        watch_devices: bool = True,
        memory: bool = False,
        rate: int | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__(runtime_env or {})
        self._outputs = _checked_outputs(output)
        with _usage_errors_as_value_errors():
            recording = Settings(
                None if watch_devices else [], bool(memory), rate_hz=checked_rate(rate)
            )
        self._quiet = quiet
        self._job = os.urandom(8).hex()
        self._driver_pid = os.getpid()
        self._requests = 0
        self._has_ended = False
        self._final: Profile | None = None
        script: str | None = getattr(sys.modules.get("__main__"), "__file__", None)
        self._sources = DriverSources(script)

        settings = {
            "include": _patterns(include),
            "exclude": _patterns(exclude),
            "script": script,
            "recording": recording._asdict(),
        }
        self[_HOOK_KEY] = setup_hook(json.dumps(settings), self._job, self.get(_HOOK_KEY))
        self["env_vars"] = {**(self.get("env_vars") or {}), _JOB_VARIABLE: self._job}
        _before_disconnect(self._finish)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # Ray copies it, and needs only the entries

    def save(self, output: Paths | None = None) -> None:
        """Saves the profile so far, or the whole after `ray.shutdown()`. The job runs on.

        Raises RuntimeError before `ray.init`, and ValueError or OSError for an unwritable file.
        """
        outputs = self._outputs if output is None else _checked_outputs(output)
        if self._final:
            profile = self._final
        elif self._is_in_use():
            self._requests += 1
            profile = self._gather(str(self._requests))
        else:
            raise RuntimeError("there is no profile; give this to ray.init(runtime_env=...) first")
        for each in outputs:
            each.save(profile)

    def _is_in_use(self) -> bool:
        import ray

        if self._has_ended or os.getpid() != self._driver_pid or not ray.is_initialized():
            return False
        variables = ray.get_runtime_context().runtime_env.get("env_vars", {})
        return bool(variables.get(_JOB_VARIABLE) == self._job)

    def _gather(self, request: str) -> Profile:
        from scaleprof._ray.gather import gather

        return gather(Mailbox.of_this_process(self._job), request, self._sources)

    def _finish(self) -> None:
        """No fault of ours may keep Ray from shutting down."""
        try:
            if self._is_in_use():
                self._has_ended = True
                self._final = self._gather(STOP)
                self._deliver(self._final)
                Mailbox.of_this_process(self._job).clear()
        except Exception as error:
            tell(f"could not finish the profile of the Ray job ({error!r}).")

    def _deliver(self, profile: Profile) -> None:
        from scaleprof._delivery import deliver_in_program

        if not profile.processes:
            tell(" ".join(["no Ray worker was profiled, so nothing is saved.", *profile.warnings]))
            return
        deliver_in_program(profile, self._outputs, None if self._quiet else sys.stderr)


def _patterns(given: Paths) -> list[str]:
    """A relative path means nothing on a node, but the same word may also name a package."""
    names = names_in(given)
    return names + [os.path.abspath(name) for name in names if os.path.exists(name)]


def _checked_outputs(names: Paths) -> list[Output]:
    with _usage_errors_as_value_errors():
        return [Output(name) for name in names_in(names)]


@contextlib.contextmanager
def _usage_errors_as_value_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None


def _before_disconnect(finish: Callable[[], None]) -> None:
    """Ray has no hook for its shutdown, but each way there leads through this function."""
    try:
        from ray._private import worker
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("RayEnv needs Ray: pip install 'scaleprof[ray]'") from error
    disconnect = worker.disconnect

    @functools.wraps(disconnect)
    def finish_and_disconnect(*arguments: Any, **keywords: Any) -> Any:
        try:
            finish()
        finally:  # also after Ctrl-C
            result = disconnect(*arguments, **keywords)
        return result

    worker.disconnect = finish_and_disconnect
