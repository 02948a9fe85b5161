"""Puts the merged profile together."""

import signal
from collections.abc import Callable
from itertools import pairwise

from scaleprof._findings import find_all
from scaleprof._masking.profiles import Masker
from scaleprof._merge import notes
from scaleprof._merge.devices import join_devices
from scaleprof._merge.kernels import join_kernels
from scaleprof._merge.lines import join_lines
from scaleprof._merge.moments import join_moments
from scaleprof._merge.parts import Part, Register, align
from scaleprof._merge.processes import join_processes
from scaleprof._merge.stacks import PackedStacks, Packer, StackPool, take_tables
from scaleprof._merge.versions import Versions
from scaleprof._model import Profile, sample_rate_hz, total_energy_j
from scaleprof._unknowns import largest, total


class Merger:
    """Takes profiles one at a time, so that what they have in common is held only once."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._register = Register()
        self._stacks = StackPool()
        self._versions = Versions()
        self._masker = Masker()  # which also keeps one copy of each text

    def add(self, name: str, profile: Profile, stacks: PackedStacks | None = None) -> None:
        """Uses the profile up. Raises UsageError if it holds a run that was added before."""
        profile = self._masker.masked(profile)
        self._register.enter(name, profile)
        packed = stacks or Packer().pack(take_tables(profile))
        renamed = self._versions.enter(name, profile)
        profile.stack_costs, moments = self._stacks.add(packed, renamed)
        self._parts.append(Part(name, profile, moments))

    def finish(
        self,
        *,
        ran_together: bool = True,
        when_costs_joined: Callable[[Profile], None] | None = None,
    ) -> Profile:
        """Once, after one profile or more. Parts that `ran_together` are expected to overlap."""
        parts = sorted(self._parts, key=lambda part: part.order)
        profiles = [part.profile for part in parts]
        started_unix_s = align(parts)
        devices = join_devices(parts)
        is_timed = any(profile.elapsed_s is not None for profile in profiles)
        merged = Profile(
            command=next((profile.command for profile in profiles if profile.command), []),
            exit_code=_exit_code(parts),
            complete=all(profile.complete for profile in profiles),
            started_unix_s=started_unix_s,
            elapsed_s=max(part.end_s for part in parts) if is_timed else None,
            cpu_s=total(profile.cpu_s for profile in profiles),
            unattributed_cpu_s=total(profile.unattributed_cpu_s for profile in profiles),
            peak_memory_bytes=_peak_bytes(parts, "peak_memory_bytes"),
            peak_private_bytes=_peak_bytes(parts, "peak_private_bytes"),
            sampled_on_ticks=any(profile.sampled_on_ticks for profile in profiles),
            from_trace=any(profile.from_trace for profile in profiles),
            sampled_lines=any(profile.sampled_lines for profile in profiles),
            watched_devices=any(profile.watched_devices for profile in profiles),
            lines=join_lines(parts, devices),
            devices=[joined.device for joined in devices],
            kernels=join_kernels(parts),
            frames=self._stacks.frames(),
            stacks=self._stacks.stacks(),
            sources=self._versions.sources,
            restrictions=frozenset().union(*(profile.restrictions for profile in profiles)),
        )
        merged = self._masker.masked(merged)  # for the frames of parts that came packed
        merged.sample_rate_hz = sample_rate_hz(merged.lines)
        merged.energy_j = total_energy_j(merged.devices, with_unused=not merged.sampled_lines)
        join_processes(merged, parts)
        if when_costs_joined:
            when_costs_joined(merged)
        merged.moments = join_moments(parts, merged.threads)
        if ran_together:
            merged.warnings += [*notes.warnings_about_fit(parts), *notes.about_unfinished(parts)]
        merged.warnings += notes.about_sources(self._versions.differing)
        merged.warnings += notes.carried_warnings(parts)
        merged.findings = find_all(merged)
        return merged


def _exit_code(parts: list[Part]) -> int | None:
    """That of the first to fail. Its starter then ends the others with SIGTERM."""
    if failed := [part for part in parts if part.profile.exit_code]:
        first = min(
            failed, key=lambda part: (part.profile.exit_code == -signal.SIGTERM, part.end_s)
        )
        return first.profile.exit_code
    have_ended = all(part.profile.complete for part in parts)
    return 0 if have_ended and any(part.profile.exit_code == 0 for part in parts) else None


def _peak_bytes(parts: list[Part], name: str) -> int | None:
    """Unknown where runs overlap: they may share pages, and need not peak together."""
    runs = sorted((part for part in parts if part.profile.processes), key=lambda run: run.offset_s)
    peaks: list[int | None] = [getattr(run.profile, name) for run in runs]
    do_overlap = any(later.offset_s < earlier.end_s for earlier, later in pairwise(runs))
    return None if do_overlap or None in peaks else largest(peaks)
