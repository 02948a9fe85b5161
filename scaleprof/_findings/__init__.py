"""What to fix first. Findings come from the profile alone, so a merged one gets its own."""

from scaleprof._findings.device_idle import idle_devices
from scaleprof._model import Finding, Profile


def find_all(profile: Profile) -> list[Finding]:
    """Device findings first, then by the seconds lost."""
    return idle_devices(profile)
