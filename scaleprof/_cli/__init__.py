"""The command line."""

import sys

from scaleprof._cli.options import tell
from scaleprof._errors import UsageError


def main() -> int:
    arguments = sys.argv[1:]
    try:
        if arguments[:1] == ["view"]:
            from scaleprof._cli.view import view

            return view(arguments[1:])
        from scaleprof._cli.run import run

        return run(arguments[1:] if arguments[:1] == ["run"] else arguments)
    except UsageError as error:
        tell(f"{error}.")
        return 2
    except KeyboardInterrupt:
        return 130
