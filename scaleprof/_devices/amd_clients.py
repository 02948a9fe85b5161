"""The local processes that use an AMD card, from the fdinfo of its render nodes.

KFD lists ROCm's processes under the host's pids. fdinfo has the pids of our own namespace.
"""

from collections.abc import Collection, Iterable

from scaleprof._devices.backend import ProcessUse
from scaleprof._devices.drm_cards import PciAddress
from scaleprof._devices.drm_descriptors import Descriptor, DescriptorIndex
from scaleprof._devices.drm_fdinfo import Client, parse_client
from scaleprof._devices.sysfs import read_text

_KFD_NODE = "/dev/kfd"
# ROCm opens every card that it can see, and keeps page tables and little else on the unused ones.
_BARE_CLIENT_BYTES = 16 * 2**20


def client_index(proc_root: str, drivers: tuple[str, ...]) -> DescriptorIndex:
    return DescriptorIndex(proc_root, drivers, other_nodes=(_KFD_NODE,))


class CardClients:
    def __init__(
        self,
        index: DescriptorIndex,
        address: PciAddress | None,
        render_minors: Iterable[int],
        uses_host_memory: bool,
    ) -> None:
        self._index = index
        self._address = address
        self._nodes = {f"/dev/dri/renderD{minor}" for minor in render_minors}
        self._uses_host_memory = uses_host_memory
        self._kfd_pids: set[int] = set()

    def joined_with(
        self, kfd_uses: tuple[ProcessUse, ...] | None
    ) -> tuple[tuple[ProcessUse, ...] | None, tuple[int, ...] | None]:
        """A reading's `processes` and `unlisted_pids`."""
        index = self._index
        kfd_pids = {use.pid for use in kfd_uses or ()}
        descriptors = index.descriptors()
        if kfd_pids - self._kfd_pids and not index.has_host_pids:
            index.search_all_soon()
        self._kfd_pids = kfd_pids
        if not index.sees_processes or not (self._address or self._nodes):
            return kfd_uses, None
        kfd_names_them = index.has_host_pids and kfd_uses is not None
        uses = self._uses(descriptors, kfd_pids if kfd_names_them else ())
        if kfd_uses is not None and (kfd_names_them or not uses):  # else they would count twice
            uses = (*kfd_uses, *uses)
        unlisted = () if kfd_names_them else self._unlisted_pids()
        return uses or (None if kfd_uses is None else ()), unlisted

    def _uses(
        self, descriptors: Iterable[Descriptor], listed_pids: Collection[int]
    ) -> tuple[ProcessUse, ...]:
        bytes_by_pid: dict[int, int] = {}
        counted: set[str] = set()  # forked workers repeat their parent's clients
        for descriptor in descriptors:
            key = descriptor.client_id or descriptor.fdinfo_path
            if key in counted or not self._is_mine(descriptor):
                continue
            if descriptor.pid in listed_pids:
                counted.add(key)
                continue
            client = parse_client(read_text(descriptor.fdinfo_path) or "")
            if client and (client.address, client.id) == (descriptor.address, descriptor.client_id):
                counted.add(key)
                if (size := self._bytes_if_in_use(client)) is not None:
                    bytes_by_pid[descriptor.pid] = bytes_by_pid.get(descriptor.pid, 0) + size
        return tuple(
            ProcessUse(pid=pid, own_pid=pid, memory_bytes=size or None)
            for pid, size in bytes_by_pid.items()
        )

    def _is_mine(self, descriptor: Descriptor) -> bool:
        if self._address and descriptor.address:
            return descriptor.address == self._address
        return descriptor.node in self._nodes

    def _bytes_if_in_use(self, client: Client) -> int | None:
        size = sum(client.device_bytes) + (client.host_bytes or 0) * self._uses_host_memory
        has_worked = any(counter.busy for counter in client.engines.values())
        return size if has_worked or size > _BARE_CLIENT_BYTES else None

    def _unlisted_pids(self) -> tuple[int, ...]:
        """Those that may have the card open with no fdinfo to go by, as under an old kernel."""
        return tuple(
            pid
            for pid, nodes in self._index.silent_nodes.items()
            if nodes is None or nodes & self._nodes or _KFD_NODE in nodes
        )
