"""A deployment's terms, kept in the key-value store of Ray's head."""

import time
from collections.abc import Callable
from typing import TypeVar

import msgspec
import ray
from ray.experimental import internal_kv  # Ray has no public call that writes a key only if it is absent.

from transfer_queue.protocol.standby import Term

T = TypeVar("T")

_NAMESPACE = "transfer_queue"
_RETRY_SECONDS = 0.5


class RayWitness:
    """`first_actor` is the id of the actor that the deployment's controller started in."""

    def __init__(self, first_actor: str) -> None:
        self._prefix = f"{first_actor}/"

    def latest(self) -> Term | None:
        keys = _patiently(lambda: internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE))
        if not keys:
            return None
        return self._read(max(keys))

    def claim(self, term: Term) -> bool:
        key = f"{self._prefix}{term.number:012}".encode()
        value = msgspec.msgpack.encode(term)
        _patiently(lambda: internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE))
        # Ray may have sent the write twice, so its reply does not tell whose it was.
        return self._read(key) == term

    def forget(self) -> None:
        """For a deployment that has ended. Until then every term stays, so that no number can be claimed again."""
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def _read(self, key: bytes) -> Term | None:
        value = _patiently(lambda: internal_kv._internal_kv_get(key, namespace=_NAMESPACE))
        if value is None:
            return None
        return msgspec.msgpack.decode(value, type=Term)


def _patiently(call: Callable[[], T]) -> T:
    while True:
        try:
            return call()
        except ray.exceptions.RayError:  # The head is away. If it stays away, Ray ends this process.
            time.sleep(_RETRY_SECONDS)
