"""How the launcher's helper processes have ended."""

import subprocess

from scaleprof import _supervision


def exit_code_of(process: "subprocess.Popen[bytes]") -> int | None:
    """In place of `returncode`, which is 0 if the launcher has reaped it among the orphans."""
    supervisor = _supervision.supervisor
    if process.returncode == 0 and supervisor:
        return supervisor.reaped_exit_code(process.pid) or 0
    return process.returncode
