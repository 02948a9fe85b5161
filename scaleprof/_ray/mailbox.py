"""One job's entries in Ray's key-value store, which every node can reach."""

import json
import zlib
from typing import Any

from scaleprof._permissions import Restriction, Restrictions

# The driver's requests are numbers that count up, and at last this.
STOP = "stop"
# A collector answers with the request that its profile meets, and with this once it has ended.
FINAL = "final"

NAMESPACE = b"scaleprof"
TROUBLE = "out/trouble/"

_TIMEOUT_S = 10


class Mailbox:
    def __init__(self, client: Any, job: str) -> None:
        """Takes Ray's GcsClient."""
        self._client = client
        self._job = job

    @classmethod
    def of_this_process(cls, job: str) -> "Mailbox":
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        return cls(internal_kv_get_gcs_client(), job)

    def request(self) -> str:
        return (self._get("request") or b"").decode()

    def ask(self, request: str) -> None:
        self._put("request", request.encode())

    def announce(self, collector: str) -> None:
        self._put(f"out/answer/{collector}", b"", overwrite=False)

    def answer(
        self, collector: str, request: str, profile_json: str, restrictions: Restrictions
    ) -> None:
        self._put(f"out/restrictions/{collector}", json.dumps(list(restrictions)).encode())
        self._put(f"out/profile/{collector}", zlib.compress(profile_json.encode(), 1))
        self._put(f"out/answer/{collector}", request.encode())

    def answers(self) -> dict[str, str]:
        return self._texts("out/answer/")

    def profile_json(self, collector: str) -> bytes | None:
        packed = self._get(f"out/profile/{collector}")
        return zlib.decompress(packed) if packed else None

    def restrictions(self, collector: str) -> Restrictions:
        """Those on the node's source files, which the JSON of a profile does not hold."""
        listed = json.loads(self._get(f"out/restrictions/{collector}") or b"[]")
        return frozenset(Restriction(*each) for each in listed)

    def troubles(self) -> dict[str, str]:
        """Why workers were not profiled, by node."""
        return self._texts(TROUBLE)

    def clear(self) -> None:
        """The request stays, so that the workers of a detached actor start no collector."""
        self._client.internal_kv_del(self._key("out/"), True, NAMESPACE, timeout=_TIMEOUT_S)

    def _key(self, name: str) -> bytes:
        return f"{self._job}/{name}".encode()

    def _get(self, name: str) -> bytes | None:
        value = self._client.internal_kv_get(self._key(name), NAMESPACE, timeout=_TIMEOUT_S)
        return None if value is None else bytes(value)

    def _put(self, name: str, value: bytes, overwrite: bool = True) -> None:
        key = self._key(name)
        self._client.internal_kv_put(key, value, overwrite, NAMESPACE, timeout=_TIMEOUT_S)

    def _texts(self, folder: str) -> dict[str, str]:
        start = self._key(folder)
        keys = self._client.internal_kv_keys(start, NAMESPACE, timeout=_TIMEOUT_S)
        values = self._client.internal_kv_multi_get(keys, NAMESPACE, timeout=_TIMEOUT_S)
        return {key.removeprefix(start).decode(): value.decode() for key, value in values.items()}
