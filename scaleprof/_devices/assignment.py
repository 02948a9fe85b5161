"""The device that a rank is meant to use, for where the driver's list of processes is no help."""

from collections.abc import Mapping, Sequence

from scaleprof._devices.backend import Visibility
from scaleprof._ranks import rank_in

# A rank's number on its host counts along these lists, in whatever order they have.
_DEVICE_LISTS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def assigned_device(
    environment: Mapping[str, str], visibility: Visibility, device_ids: Sequence[str]
) -> str | None:
    """`device_ids` are all of the vendor's, in order."""
    rank = rank_in(environment)
    if rank is None:
        return None
    narrowed, place = dict(environment), rank.on_host or 0
    for name in _DEVICE_LISTS:
        entries = environment.get(name, "").split(",")
        if rank.on_host is not None and entries != [""] and place < len(entries):
            narrowed[name] = entries[place]
    visible_ids = visibility.visible_ids(narrowed)
    visible = [device_id for device_id in device_ids if device_id in visible_ids]
    if len(visible) == 1:
        return visible[0]
    return visible[place] if rank.on_host is not None and place < len(visible) else None
