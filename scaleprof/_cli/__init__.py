"""The command line."""

import importlib
import sys

from scaleprof._cli.options import tell
from scaleprof._errors import UsageError

# Each is a function of that name in a module of that name.
_COMMANDS = ("run", "view", "merge", "devices", "monitor")


def main() -> int:
    arguments = sys.argv[1:]
    command = arguments.pop(0) if arguments and arguments[0] in _COMMANDS else "run"
    try:
        status: int = getattr(importlib.import_module(f"{__name__}.{command}"), command)(arguments)
        return status
    except UsageError as error:
        tell(f"{error}.")
        return 2
    except KeyboardInterrupt:
        return 130
