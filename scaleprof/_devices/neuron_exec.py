"""A script that becomes neuron-monitor: `python -I -S neuron_exec.py PARENT_PID TOOL CONFIG`.

These steps belong between fork and exec, where a process with threads cannot safely run Python.
"""

import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def _die_with_starting_thread() -> None:
    try:
        import ctypes
    except ImportError:
        return  # the tool then ends at its next line, of SIGPIPE
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _nameless_file(text: str) -> str:
    """Gives a path to a file that is gone with this process, however it ends."""
    try:
        descriptor = os.memfd_create("neuron-monitor.json")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as stream:
            descriptor = os.dup(stream.fileno())
    os.pwrite(descriptor, text.encode(), 0)
    os.set_inheritable(descriptor, True)
    return f"/proc/self/fd/{descriptor}"


def _become_monitor(parent_pid: str, tool: str, config: str) -> None:
    _die_with_starting_thread()
    if os.getppid() != int(parent_pid):
        return  # the parent ended before the request took hold
    # Python ignores SIGPIPE and the starting thread blocks every signal; both would outlast exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execv(tool, [tool, "-c", _nameless_file(config)])
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        sys.exit(126)


if __name__ == "__main__":
    _become_monitor(*sys.argv[1:])
