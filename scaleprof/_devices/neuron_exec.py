"""A script that becomes neuron-monitor: `python -I -S neuron_exec.py PARENT_PID TOOL CONFIG`.

These steps belong between fork and exec, where a process with threads cannot safely run Python.
"""

import os
import signal
import sys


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
    sys.path.append(os.path.dirname(__file__))
    from lifetime import end_with_starting_thread  # type: ignore[import-not-found]

    end_with_starting_thread(int(parent_pid))
    os.setpgid(0, 0)  # so that a time-out reaches its children
    # Python ignores SIGPIPE and the helper process blocks most signals; both would outlast exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execv(tool, [tool, "-c", _nameless_file(config)])
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        sys.exit(126)


if __name__ == "__main__":
    _become_monitor(*sys.argv[1:])
