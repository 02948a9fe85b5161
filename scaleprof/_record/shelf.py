"""Keeps the items that were used last, up to a total size."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Shelf(Generic[Item]):
    def __init__(self, most_bytes: int) -> None:
        self._free_bytes = most_bytes
        self._sizes: OrderedDict[Item, int] = OrderedDict()

    def put(self, item: Item, size_bytes: int) -> list[Item]:
        """Returns the items that made room for it. The latest stays, however large it is."""
        self._free_bytes += self._sizes.pop(item, 0) - size_bytes
        self._sizes[item] = size_bytes
        dropped = []
        while self._free_bytes < 0 and len(self._sizes) > 1:
            oldest, oldest_bytes = self._sizes.popitem(last=False)
            self._free_bytes += oldest_bytes
            dropped.append(oldest)
        return dropped

    def discard(self, item: Item) -> None:
        self._free_bytes += self._sizes.pop(item, 0)
