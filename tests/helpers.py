"""Small things that many tests share."""

import textwrap
import time
from pathlib import Path


def script(*parts):
    return "\n".join(textwrap.dedent(part) for part in parts)


# Spinning by the thread's own clock keeps the expected figures true on a busy machine.
SPIN = script(
    """
    import time

    def spin(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end: [n * n % 7 for n in range(3000)]  # spinning
    """
)


def cpu(row):
    return row["python_s"] + row["native_s"] + row["system_s"]


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def is_running(pid):
    return state_of(pid) not in ("gone", "Z")


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def assert_refused(run, *words):
    """One sentence on stderr, status 2, and nothing else."""
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.startswith("scaleprof: ")
    assert run.stderr.count("\n") == 1, run.stderr
    for word in words:
        assert word in run.stderr


# The ring's head counts the words written so far. It is at byte 128; see spool_format.h.
BYTES_WRITTEN = """
    def bytes_written():
        import ctypes
        (mapping,) = [line for line in open("/proc/self/maps") if "memfd:scaleprof" in line]
        return 8 * ctypes.c_uint64.from_address(int(mapping.partition("-")[0], 16) + 128).value
"""
