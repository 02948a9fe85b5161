"""Which Intel cards a program can use, by Level Zero's ZE_AFFINITY_MASK."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MASK = "ZE_AFFINITY_MASK"
_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
_PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"


class Layout(NamedTuple):
    device_id: str
    tile_count: int
    is_integrated: bool


def visible_ids(cards: Sequence[Layout], environment: Mapping[str, str]) -> set[str]:
    mask = environment.get(_MASK, "").strip()
    if mask in ("", "default"):
        return {card.device_id for card in cards}
    if environment.get(_PCI_ORDER) != "1":
        cards = sorted(cards, key=lambda card: card.is_integrated)
    counts_cards = environment.get(_HIERARCHY) == "COMPOSITE"
    owners = [card.device_id for card in cards] if counts_cards else _tile_owners(cards)
    chosen = {entry.strip().partition(".")[0] for entry in mask.split(",")}
    return {owner for index, owner in enumerate(owners) if str(index) in chosen}


def confinement(cards: Sequence[Layout], device_ids: Sequence[str]) -> dict[str, str | None]:
    owners = _tile_owners(cards)
    # An empty mask hides nothing, so an index past the last stands for none.
    indices = [index for index, owner in enumerate(owners) if owner in device_ids] or [len(owners)]
    variables: dict[str, str | None] = {_MASK: ",".join(map(str, indices)), _PCI_ORDER: "1"}
    if len(owners) > len(cards):
        variables[_HIERARCHY] = "FLAT"
    return variables


def _tile_owners(cards: Sequence[Layout]) -> list[str]:
    return [card.device_id for card in cards for _ in range(card.tile_count)]
