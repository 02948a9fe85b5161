"""What to fix first. Findings come from the profile alone, so a merged one gets its own."""

from scaleprof._model import Finding, Profile

LEAST_LOST_S = 0.15  # no finding about time is made of less


def find_all(profile: Profile) -> list[Finding]:
    is_brief = profile.elapsed_s is not None and profile.elapsed_s < LEAST_LOST_S
    has_piles = any(line.memory_piled_bytes for line in profile.lines)
    if is_brief and not has_piles and not profile.devices:
        return []
    from scaleprof._findings.search import search  # a brief run would notice the import

    return search(profile)
