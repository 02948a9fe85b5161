"""How the launcher's helper processes have ended."""

from scaleprof import _supervision


def reaped_exit_code(pid: int) -> int | None:
    """For a child that cannot be waited for, since the launcher has reaped it among the orphans."""
    code: int | None = _supervision.supervisor and _supervision.supervisor.reaped_exit_code(pid)
    return code
