"""The lines whose live memory keeps growing, as `--memory` finds them."""

from scaleprof._findings.naming import place_name
from scaleprof._model import Finding, Line, Profile
from scaleprof._reports.figures import size

_LEAST_BYTES = 5 << 20
_LEAST_PEAK_SHARE = 0.005  # of the largest process's resident memory
_MOST_FINDINGS = 5


def leaks(profile: Profile) -> list[Finding]:
    """Largest first."""
    peak_bytes = max((process.peak_rss_bytes or 0 for process in profile.processes), default=0)
    least_bytes = max(_LEAST_BYTES, _LEAST_PEAK_SHARE * peak_bytes)
    lines = [line for line in profile.lines if (line.memory_piled_bytes or 0) >= least_bytes]
    lines.sort(key=lambda line: -(line.memory_piled_bytes or 0))
    return [_finding(profile, line) for line in lines[:_MOST_FINDINGS]]


def _finding(profile: Profile, line: Line) -> Finding:
    text = (
        f"The memory allocated on {place_name(profile, line.file, line.line)} keeps growing: "
        f"{size(line.memory_piled_bytes)} has piled up, with no sign of levelling off. "
        "Look for what holds on to it, such as a list or a cache with no bound."
    )
    return Finding(kind="memory_growth", file=line.file, line=line.line, text=text)
