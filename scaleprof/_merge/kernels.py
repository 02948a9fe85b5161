"""Joins what traces tell of a device and its kernels."""

import dataclasses
from collections import Counter, defaultdict

from scaleprof._merge.parts import Part
from scaleprof._merge.watches import Watch
from scaleprof._model import Device, Kernel, Place
from scaleprof._unknowns import total, weighted_mean


def join_kernel_figures(device: Device, watches: list[Watch]) -> None:
    """Each trace has only its own kernels, so these add up."""
    seen = [watch.device for watch in watches]
    device.kernel_count = total(each.kernel_count for each in seen)
    device.kernel_s = total(each.kernel_s for each in seen)
    device.copy_s = total(each.copy_s for each in seen)
    device.sm_efficiency_pct = weighted_mean(
        (watch.device.sm_efficiency_pct, watch.length_s) for watch in watches
    )
    device.occupancy_pct = weighted_mean((each.occupancy_pct, each.kernel_s or 0) for each in seen)
    device.unknown_occupancy_share_pct = weighted_mean(
        (each.unknown_occupancy_share_pct, each.kernel_s or 0) for each in seen
    )
    device.known_occupancy_pct = weighted_mean(
        (
            each.known_occupancy_pct,
            (each.kernel_s or 0) * (100 - (each.unknown_occupancy_share_pct or 0)),
        )
        for each in seen
    )


def join_kernels(parts: list[Part]) -> list[Kernel]:
    alike: defaultdict[tuple[str, str], list[Kernel]] = defaultdict(list)
    for part in parts:
        for kernel in part.profile.kernels:
            kernel.device = part.device_ids.get(kernel.device, kernel.device)
            alike[kernel.device, kernel.name].append(kernel)
    return sorted(map(_joined, alike.values()), key=lambda kernel: -kernel.total_s)


def _joined(kernels: list[Kernel]) -> Kernel:
    if len(kernels) == 1:
        return kernels[0]
    launched_s: Counter[tuple[str, int]] = Counter()
    for kernel in kernels:
        if place := kernel.launched_by:
            launched_s.update({(place.file, place.line): kernel.total_s})
    places = [Place(file=file, line=line) for (file, line), _ in launched_s.most_common(1)]
    return dataclasses.replace(
        kernels[0],
        count=sum(kernel.count for kernel in kernels),
        total_s=sum(kernel.total_s for kernel in kernels),
        longest_s=max(kernel.longest_s for kernel in kernels),
        blocks_per_sm=weighted_mean((each.blocks_per_sm, each.total_s) for each in kernels),
        occupancy_pct=weighted_mean((each.occupancy_pct, each.total_s) for each in kernels),
        launched_by=places[0] if places else None,
    )
