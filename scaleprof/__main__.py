"""The entry point of ``python -m scaleprof`` and of the ``scaleprof`` script."""

import atexit
import gc
import os
import sys

# Imports make some 100,000 objects and no garbage, and by default are searched for it 150 times.
_COLLECTION_THRESHOLDS = (50_000, 2, 2)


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
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    from scaleprof import _cli

    try:
        return _cli.main()
    except SystemExit as request:  # after --help or --version
        return int(request.code or 0)


def main_then_exit() -> None:
    """Skips the interpreter's shutdown, which is slow and has nothing of ours to do.

    With PYTHONINSPECT or -i, which are meant for the program, it would also show a prompt.
    """
    status = main()
    try:
        atexit._run_exitfuncs()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:  # noqa: SIM105 (a user's contextlib.py could be imported at the top)
                stream.flush()
            except OSError:
                pass
    finally:
        os._exit(status)


if __name__ == "__main__":
    main_then_exit()
