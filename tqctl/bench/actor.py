"""The Ray actor that writes or reads a batch, and times itself, so that the cost of calling it is not measured."""

import gc
import os
import time
import warnings
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from tqctl.bench.plan import Workload
from transfer_queue.admin import Admin, Endpoint

if TYPE_CHECKING:
    from transfer_queue import TransferQueueClient

_TASK = "tqctl-bench"
_PROBE_VALUES = 1 << 16  # A tensor of this size goes through Ray's object store, rather than inside a message.


class TimedCall(NamedTuple):
    """When a put or a get started and ended, by `time.monotonic` on the actor's host."""

    start: float
    end: float


class UnitRoute(NamedTuple):
    """How a reader reaches one unit."""

    same_host: bool
    shared_memory: bool
    transport: str


class BenchActor:
    """A process that can be a writer, a reader, or the keeper that holds a batch for them in `ray-remote`."""

    def __init__(self) -> None:
        # It is imported here so that the command's own process does not import torch.
        from tqctl.bench import batches

        self._batches = batches
        self._written: Any = None
        self._read: Any = None
        self._reference: Any = None
        self._kept: Any = None
        self._client: TransferQueueClient | None = None
        warnings.filterwarnings("ignore", "Zero-copy tensor|The given NumPy array is not writable")
        gc.freeze()  # Otherwise a full collection over torch's modules would land in one repeat or another.

    def make_batch(self, workload: Workload, client: int, round_number: int) -> tuple[str, int]:
        """Makes the batch that this actor will write. Returns its checksum and its size."""
        self._written = self._batches.make(workload, client, round_number)
        return self._batches.digest(self._written), self._batches.size(self._written)

    def checksum_read(self) -> str:
        return self._batches.digest(self._read)

    def drop_batches(self) -> None:
        self._written = None
        self._read = None
        self._reference = None
        self._kept = None
        gc.collect()

    def _finish_get(self, batch: Any, start: float) -> TimedCall:
        self._batches.touch(batch)
        self._read = batch
        return TimedCall(start, time.monotonic())

    def shares_tensors(self) -> bool:
        """Whether Ray's zero-copy setting is in effect here: if so, two gets of a tensor give the same memory."""
        import torch

        reference = ray.put(torch.zeros(_PROBE_VALUES))
        first = ray.get(reference)
        second = ray.get(reference)
        return first.data_ptr() == second.data_ptr()

    # The mode ray-obj-store uses these methods.

    def ray_put(self) -> TimedCall:
        start = time.monotonic()
        self._reference = ray.put(self._written)
        return TimedCall(start, time.monotonic())

    def wrapped_reference(self) -> list[Any]:
        """Returns the reference in a list. Given a bare one, Ray would fetch it before the reader's clock starts."""
        return [self._reference]

    def ray_get(self, wrapped_reference: list[Any]) -> TimedCall:
        start = time.monotonic()
        batch = ray.get(wrapped_reference[0])
        return self._finish_get(batch, start)

    # The mode ray-remote uses these methods. `keep` and `give` run in the keeper.

    def send(self, keeper: Any) -> TimedCall:
        start = time.monotonic()
        ray.get(keeper.keep.remote(self._written))
        return TimedCall(start, time.monotonic())

    def keep(self, batch: Any) -> None:
        self._kept = batch

    def give(self) -> Any:
        return self._kept

    def receive(self, keeper: Any) -> TimedCall:
        start = time.monotonic()
        batch = ray.get(keeper.give.remote())
        return self._finish_get(batch, start)

    # The modes tq-normal and tq-remote use these methods.

    def connect(self, controller: Endpoint, settings: dict[str, Any]) -> None:
        from transfer_queue import TransferQueueClient, ZMQServerInfo

        self._client = TransferQueueClient(f"{_TASK}-{os.getpid()}", ZMQServerInfo(controller), **settings)

    def disconnect(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    def tq_put(self, partition: str) -> TimedCall:
        assert self._client is not None
        start = time.monotonic()
        self._client.put(self._written, partition_id=partition)
        return TimedCall(start, time.monotonic())

    def tq_get(self, partition: str, fields: list[str], rows: int, mode: str) -> TimedCall:
        assert self._client is not None
        start = time.monotonic()
        meta = self._client.get_meta(fields, rows, partition, mode, _TASK)
        batch = self._client.get_data(meta)
        return self._finish_get(batch, start)

    def routes(self, controller: Endpoint, settings: dict[str, Any], partition: str) -> list[UnitRoute]:
        """Says how a client here, with these settings, reaches each unit that holds some of the partition."""
        with closing(Admin(controller, **settings)) as admin:
            reach = admin.reach()
            held_by_unit = admin.partition(partition).units
            # Bytes from other hosts come through a unit of this one, if it has any.
            from_afar = "zmq"
            if any(route.shared_memory for route in reach.values()):
                from_afar = admin.status().unit_transport
        routes = []
        for unit, held in held_by_unit.items():
            if held:
                transport = from_afar
                if reach[unit].shared_memory:
                    transport = "shm"
                routes.append(UnitRoute(reach[unit].same_host, reach[unit].shared_memory, transport))
        return routes
