"""Lists each physical device once, however many launchers watched it."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from scaleprof._merge.kernels import join_kernel_figures
from scaleprof._merge.parts import Part
from scaleprof._merge.watches import Span, Watch, joined_gaps, joined_timeline, length, share_out
from scaleprof._model import Device
from scaleprof._unknowns import largest, total, weighted_mean, weighted_total

# Quartiles cannot be joined, so one watch's statistics stand for all if it saw this much.
_LEAST_SHARE_FOR_STATISTICS = 0.95


class JoinedDevice(NamedTuple):
    device: Device
    holders: list[Watch]  # whose lines answer for it
    holder_share: float  # of their lines' seconds and joules, so that none is counted twice


def join_devices(parts: list[Part]) -> list[JoinedDevice]:
    watches: defaultdict[Hashable, list[Watch]] = defaultdict(list)
    for part in parts:
        uuids = Counter((device.host, device.uuid) for device in part.profile.devices)
        for device in part.profile.devices:
            # Where each rank sees only its own GPU, they all call it nvidia:0.
            is_unique = device.uuid and uuids[device.host, device.uuid] == 1
            key: Hashable = device.host, device.uuid, None if is_unique else _local_id(device)
            if part.traced:  # it has no UUID, and only the work of its own process
                key = part.traced, device.id
            watches[key].append(Watch(part, device))

    has_several_hosts = len(set().union(*(part.hosts for part in parts))) > 1
    end_s = max(part.end_s for part in parts)
    joined = [_join(alike, end_s) for alike in watches.values()]
    uses: Counter[str] = Counter()
    for (device, _, _), alike in zip(joined, watches.values(), strict=True):
        name = _local_id(device)
        if has_several_hosts and device.host:
            name = f"{device.host}/{name}"
        uses[name] += 1
        device.id = name if uses[name] == 1 else f"{name}#{uses[name]}"
        for watch in alike:
            watch.part.device_ids[watch.device.id] = device.id
    return joined


def _local_id(device: Device) -> str:
    return device.id.removeprefix(f"{device.host}/").partition("#")[0]


def _certainty(watch: Watch) -> tuple[bool, ...]:
    """That the watch's own lines hold the device."""
    device = watch.device
    is_held, may_be_held = device.used_by_job is True, device.used_by_job is None
    return watch.part.profile.sampled_lines, is_held, device.follows_job, may_be_held


def _join(watches: list[Watch], end_s: float) -> JoinedDevice:
    best = max(map(_certainty, watches))
    holders = [watch for watch in watches if _certainty(watch) == best]
    shares = share_out(watches)
    device = dataclasses.replace(holders[0].device, timeline=joined_timeline(shares, end_s))
    device.gaps, device.gap_s = joined_gaps(watches)
    if len(watches) == 1:
        return JoinedDevice(device, holders, 1.0)

    _join_readings(device, shares)
    join_kernel_figures(device, watches)
    device.peak_memory_bytes = largest(watch.device.peak_memory_bytes for watch in watches)
    watched_s = sum(map(length, shares.values()))
    longest = next(iter(shares))
    stands_for_all = longest.length_s >= _LEAST_SHARE_FOR_STATISTICS * watched_s
    device.statistics = longest.device.statistics if stands_for_all else {}
    _join_job_figures(device, holders, watched_s)

    held_s = sum(map(length, share_out(holders).values()))
    claimed_s = sum(watch.length_s for watch in holders)
    return JoinedDevice(device, holders, held_s / claimed_s if claimed_s else 1 / len(holders))


def _join_readings(device: Device, shares: dict[Watch, list[Span]]) -> None:
    energies_j, busy_s, seen_s, weighted = [], [], [], []
    for watch, spans in shares.items():
        seen = watch.device
        energies_j.append((seen.energy_j, watch.share(spans, "power_w")))
        busy_s.append((seen.busy_s, watch.share(spans, "utilization_pct")))
        seen_s.append((total([seen.busy_s, seen.idle_s]), watch.share(spans)))
        weighted.append((seen, length(spans)))
    device.energy_j, device.busy_s = weighted_total(energies_j), weighted_total(busy_s)
    device.idle_s = None
    device.utilization_pct = weighted_mean((each.utilization_pct, s) for each, s in weighted)
    if device.busy_s is not None and (all_s := weighted_total(seen_s)) is not None:
        device.idle_s = max(0.0, all_s - device.busy_s)
        if all_s and len(shares) > 1:
            device.utilization_pct = min(100.0, 100 * device.busy_s / all_s)
    device.mean_power_w = weighted_mean((each.mean_power_w, s) for each, s in weighted)
    device.mean_voltage_v = weighted_mean((each.mean_voltage_v, s) for each, s in weighted)


def _join_job_figures(device: Device, holders: list[Watch], watched_s: float) -> None:
    """Each launcher tells the part of its own processes, so these add up."""
    job_pct = weighted_total(
        (watch.device.job_utilization_pct, watch.length_s / watched_s if watched_s else 1.0)
        for watch in holders
    )
    device.job_utilization_pct = None if job_pct is None else min(100.0, job_pct)
    peak_bytes = largest(
        total(
            other.device.job_peak_memory_bytes
            for other in holders
            if other is watch or other.part.offset_s <= watch.part.offset_s < other.part.end_s
        )
        for watch in holders
    )
    # A sum that the device never held shows that their peaks did not come together.
    if len(holders) > 1 and (peak_bytes or 0) > (device.peak_memory_bytes or math.inf):
        peak_bytes = None
    device.job_peak_memory_bytes = peak_bytes
