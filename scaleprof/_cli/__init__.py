"""The command line. Its imports wait until it is known that there is room for them."""

import errno
import sys

from scaleprof import _supervision
from scaleprof._errors import UsageError

# For each command, its module and the function in it.
COMMANDS = {name: name for name in ("run", "view", "merge", "diff", "devices", "monitor")}
COMMANDS["import"] = "import_traces"

_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def main() -> int:
    arguments = sys.argv[1:]
    command = COMMANDS[arguments.pop(0)] if arguments and arguments[0] in COMMANDS else "run"
    try:
        if command in ("run", "monitor") and sys.platform == "linux":
            return _launch(command, arguments)
        return _call(command, arguments)
    except UsageError as error:
        from scaleprof._messages import tell

        tell(f"{error}.")
        return 2
    except KeyboardInterrupt:
        return 130


def _call(command: str, arguments: list[str]) -> int:
    module = __import__(f"{__name__}.{command}", fromlist=[command])
    status: int = getattr(module, command)(arguments)
    return status


def _launch(command: str, arguments: list[str]) -> int:
    """For a command that starts a job, which no fault of ours may cost."""
    from scaleprof._cli.unprofiled import run_unprofiled

    try:
        from scaleprof import _limits

        shortage = _limits.shortage(is_sampled=command == "run")
        if not shortage:
            _limits.lift_own_limits()
            return _call(command, arguments)
    except BaseException as error:
        _supervision.give_up_if_started(error)
        if fault := _fault_behind(error):
            run_unprofiled(command, arguments, f"scaleprof failed with {_supervision.named(fault)}")
        raise
    run_unprofiled(command, arguments, f"{shortage} to profile it safely")
    return _call(command, arguments)


def _fault_behind(error: BaseException) -> BaseException | None:
    """None if it is the user's mistake or wish."""
    if not isinstance(error, UsageError):
        return error if isinstance(error, Exception) else None
    cause = error.__context__
    is_ours = isinstance(cause, ImportError) or getattr(cause, "errno", None) in _SHORTAGES
    return cause if is_ours else None
