"""The script of a collector, which detached.py starts. It loads the scaleprof that it lies in."""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`, and time counts
import os
import sys

_GIVEN_DESCRIPTOR = 3  # see src/native/detached.h


def _main() -> None:
    # A scheduler signals all of a job's processes, and the profile is wanted then too.
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        _signal.signal(getattr(_signal, name), lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [_signal.SIGWINCH])  # the API polls for it
    os.set_inheritable(_GIVEN_DESCRIPTOR, False)
    # Our small matrices need no pool of threads that spin beside the program.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

    extensions_folder, *path = os.environ.pop("SCALEPROF_COLLECTOR_PATH").split("\n")
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    import scaleprof

    sys.path[:] = sys.path[1:] + path
    if extensions_folder not in scaleprof.__path__:
        scaleprof.__path__.append(extensions_folder)
    from scaleprof._limits import lift_own_limits

    lift_own_limits()
    __import__(sys.argv[1], fromlist=["main"]).main(_GIVEN_DESCRIPTOR, *sys.argv[2:])


if __name__ == "__main__":
    try:
        _main()
    finally:
        os._exit(0)  # a driver's or Ray's threads can hold up the interpreter's shutdown
