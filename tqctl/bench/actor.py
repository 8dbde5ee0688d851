"""The process that writes or reads a batch. Each timed call returns its span on its own host's clock."""

import gc
import os
import time
import warnings
from typing import TYPE_CHECKING, Any

import ray

from tqctl.bench.plan import Workload
from transfer_queue.client.admin import Admin
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo

if TYPE_CHECKING:
    from transfer_queue.client.api import TransferQueueClient

Span = tuple[float, float]
_TASK = "tqctl-bench"


class BenchActor:
    def __init__(self) -> None:
        from tqctl.bench import batches  # here, so that the command itself does not import torch

        self._batches = batches
        self._client: TransferQueueClient | None = None
        self._written: Any = None
        self._read: Any = None
        self._held: Any = None
        warnings.filterwarnings("ignore", "Zero-copy tensor|The given NumPy array is not writable")
        gc.freeze()  # a full collection over torch's modules would land in one repeat or another

    def make_batch(self, workload: Workload, client: int, serial: int) -> tuple[str, int]:
        """Returns its checksum and its size."""
        self._written = self._batches.make(workload, client, serial)
        return self._batches.digest(self._written), self._batches.size(self._written)

    def checksum_read(self) -> str:
        return self._batches.digest(self._read)

    def drop_batches(self) -> None:
        self._written = self._read = self._held = None
        gc.collect()

    def _finish_get(self, batch: Any, start: float) -> Span:
        self._batches.touch(batch)
        self._read = batch
        return start, time.monotonic()

    # Ray

    def shares_tensors(self) -> bool:
        """Whether Ray's zero-copy setting is in effect here: if so, two gets of a tensor give the same memory."""
        import torch

        reference = ray.put(torch.zeros(1 << 16))
        first, second = ray.get(reference), ray.get(reference)
        return first.data_ptr() == second.data_ptr()

    def ray_put(self) -> Span:
        start = time.monotonic()
        self._held = ray.put(self._written)
        return start, time.monotonic()

    def reference(self) -> list[Any]:
        return [self._held]  # in a list, or Ray would fetch it before the reader's clock starts

    def ray_get(self, reference: list[Any]) -> Span:
        start = time.monotonic()
        return self._finish_get(ray.get(reference[0]), start)

    def send(self, keeper: Any) -> Span:
        start = time.monotonic()
        ray.get(keeper.keep.remote(self._written))
        return start, time.monotonic()

    def keep(self, batch: Any) -> None:
        self._held = batch

    def give(self) -> Any:
        return self._held

    def receive(self, keeper: Any) -> Span:
        start = time.monotonic()
        return self._finish_get(ray.get(keeper.give.remote()), start)

    # The store

    def connect(self, controller: Endpoint, settings: dict[str, Any]) -> None:
        from transfer_queue.client.api import TransferQueueClient

        self._client = TransferQueueClient(f"{_TASK}-{os.getpid()}", ZMQServerInfo(controller), **settings)

    def disconnect(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def tq_put(self, partition: str) -> Span:
        assert self._client
        start = time.monotonic()
        self._client.put(self._written, partition_id=partition)
        return start, time.monotonic()

    def tq_get(self, partition: str, fields: list[str], rows: int, mode: str) -> Span:
        assert self._client
        start = time.monotonic()
        meta = self._client.get_meta(fields, rows, partition, mode, _TASK)
        return self._finish_get(self._client.get_data(meta), start)

    def routes(self, partition: str) -> list[tuple[bool, bool]]:
        """For each unit that holds some of the partition: is it on this host, and is its memory shared?"""
        assert self._client
        admin = Admin.of(self._client.connection)
        reach, held = admin.reach(), admin.partition(partition).units
        return [(reach[unit].same_host, reach[unit].shared_memory) for unit in held if held[unit]]
