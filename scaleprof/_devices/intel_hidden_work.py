"""Notices an Intel card that works for clients whose fdinfo we may not read."""

from scaleprof._devices.drm_cards import Card
from scaleprof._devices.drm_descriptors import DescriptorIndex
from scaleprof._devices.drm_usage import Usage
from scaleprof._devices.sysfs import read_integer

FAULT = "it also worked for processes that scaleprof may not read, such as other users'"
# A card stays awake for a moment after its last work, and each of our own reads can wake it.
_SHORTEST_STRETCH_NS = 500 * 10**6
_MOST_AWAKE_SHARE = 0.25


class HiddenWork:
    """Any user may read how long the card has slept (RC6). It sleeps when no client has work."""

    def __init__(self, card: Card, index: DescriptorIndex) -> None:
        self._index = index
        self._paths = (
            f"{card.device_folder}/tile0/gt0/gtidle/idle_residency_ms",
            f"{card.folder}/gt/gt0/rc6_residency_ms",
            f"{card.folder}/power/rc6_residency_ms",
        )
        self._quiet_since: tuple[int, int] | None = None  # the clock, and the sleep until then
        self._is_suspected = False
        self.was_seen = False

    def look(self, usage: Usage, now_ns: int) -> None:
        is_quiet = all(use.utilization_pct == 0 for use in usage.processes or ())
        may_show = is_quiet and not (self._index.is_complete or self.was_seen)
        # The counter stays at 0 where sleep is turned off.
        if not (may_show and (slept_ms := read_integer(*self._paths))):
            self._quiet_since, self._is_suspected = None, False
            return
        since_ns, earlier_ms = self._quiet_since = self._quiet_since or (now_ns, slept_ms)
        if now_ns - since_ns < _SHORTEST_STRETCH_NS:
            return
        self._quiet_since = now_ns, slept_ms
        asleep_share = (slept_ms - earlier_ms) * 10**6 / (now_ns - since_ns)
        if not 0 <= asleep_share < 1 - _MOST_AWAKE_SHARE:
            self._is_suspected = False
        elif self._is_suspected:
            self.was_seen = not self._index.owes_full_search
        else:  # the work may be that of a readable client that has not been found yet
            self._is_suspected = True
            self._index.search_all_soon()
