"""The entry point of ``python -m scaleprof`` and of the ``scaleprof`` script."""

import os
import sys


def _prefer_own_imports() -> None:
    """Keeps a user's json.py or rich.py from replacing what the launcher imports."""
    try:
        if __name__ == "__main__" and sys.path[0] == os.getcwd():  # put there by -m
            sys.path.append(sys.path.pop(0))
    except OSError:
        pass
    standard_library = os.path.dirname(os.__file__)
    built_modules = os.path.join(standard_library, "lib-dynload")
    sys.path.sort(key=lambda entry: entry not in (standard_library, built_modules))


def main() -> int:
    _prefer_own_imports()
    from scaleprof import _cli

    return _cli.main()


if __name__ == "__main__":
    sys.exit(main())
