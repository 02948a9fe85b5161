"""What a seccomp filter lets the sampler do, for a process that is the program itself."""

import functools
import os
import subprocess
import sys

from scaleprof._record import procfs

_PROBE = "from scaleprof._record.extension import *; print(load_extension().probe_filter())"


@functools.cache
def probe_filter_apart() -> str:
    """In a new process, since a fork of this one would cost it a page fault for every page."""
    if not procfs.has_seccomp_filter():
        return ""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        command = [sys.executable, "-c", _PROBE]
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            close_fds=False,  # which would call close_range
            timeout=20,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""  # the sampler then tries nothing that a filter may kill for
