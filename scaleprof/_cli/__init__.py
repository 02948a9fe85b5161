"""The command line."""

import importlib
import sys

from scaleprof._errors import UsageError
from scaleprof._messages import tell

# For each command, its module and the function in it.
COMMANDS = {name: name for name in ("run", "view", "merge", "diff", "devices", "monitor")}
COMMANDS["import"] = "import_traces"


def main() -> int:
    arguments = sys.argv[1:]
    command = COMMANDS[arguments.pop(0)] if arguments and arguments[0] in COMMANDS else "run"
    try:
        status: int = getattr(importlib.import_module(f"{__name__}.{command}"), command)(arguments)
        return status
    except UsageError as error:
        tell(f"{error}.")
        return 2
    except KeyboardInterrupt:
        return 130
