"""A torch IterableDataset that takes batches from one partition, and yields them in micro-batches."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from transfer_queue.checks import at_least
from transfer_queue.client.api import TransferQueueClient
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.takes import describe_take, take
from transfer_queue.codec.slicing import split_batch
from transfer_queue.errors import EndOfStream, InvalidRequest, TimedOut, Unreachable
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import messages as m

Pair = tuple[Any, BatchMeta]  # A batch, usually a TensorDict, and its meta.

# A hook may be waiting for something other than the store, so it is asked again at least this often.
_HOOK_SECONDS = 0.5


def warn_of_rows_left_out(end: EndOfStream) -> None:
    """Warns if a stream has ended without rows that it should have had, such as those that were lost."""
    if end.left_out:
        warnings.warn(str(end), stacklevel=3)


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: Sequence[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: Mapping[str, Any],
    batch_index: int,
) -> Pair | tuple[None, None]:
    """A `fetch_batch_fn` that takes rows as the dataset does without one, for hooks to build on."""
    config = {**sampling_config, "partition_id": partition_id, "batch_index": batch_index}
    request = describe_take(data_fields, batch_size, partition_id, task_name, config)
    return _read(tq_client, request) or (None, None)


def _read(client: TransferQueueClient, request: m.Take) -> Pair | None:
    """Takes a batch and reads it. Returns None if no rows are ready yet."""
    try:
        meta = run(take(client.connection, request, None))
    except Unreachable:  # This is a TimedOut too, but it means that the controller has gone.
        raise
    except TimedOut:  # The stream is only idle.
        return None
    if not meta.size:
        return None
    return client.get_data(meta), meta


def chunk_batch_fn(batch: Any, batch_meta: BatchMeta, micro_batch_size: int = 1) -> list[Pair]:
    """The default `process_batch_fn`, which splits a batch into micro-batches."""
    if batch_meta.size <= micro_batch_size:
        return [(batch.copy(), batch_meta)]  # With a copy, popping a field leaves the buffered batch whole.
    parts = [slice(first, first + micro_batch_size) for first in range(0, batch_meta.size, micro_batch_size)]
    metas = [batch_meta[part] for part in parts]
    return list(zip(split_batch(batch, parts), metas))


class StreamingDataset(IterableDataset[Pair]):
    """Yields (TensorDict, BatchMeta) micro-batches until the partition is sealed and has no more.

    With `should_check_consumption_status` it also ends once the task has consumed every row. Fetched batches are
    kept in `buffer`, for `reset`, until `step`. The position persists from one `iter()` to the next.
    """

    def __init__(
        self,
        config: Any,
        batch_size: int,
        micro_batch_size: int,
        data_fields: Sequence[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., tuple[Any, Any]] | None = None,
        process_batch_fn: Callable[..., list[Pair]] | None = None,
    ) -> None:
        if not data_fields:
            raise InvalidRequest(f"data_fields must be a list with at least one field name, got {data_fields}")
        if micro_batch_size < 1:
            raise InvalidRequest(f"micro_batch_size must be >= 1, got {micro_batch_size}")
        self.config = config
        self.data_fields = data_fields
        self.partition_id = partition_id
        self.task_name = task_name
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.micro_batch_size = micro_batch_size
        self.dp_rank = at_least(0, "dp_rank", dp_rank)
        self.should_check_consumption_status = should_check_consumption_status
        self.fetch_batch_fn = fetch_batch_fn
        self.process_batch_fn = process_batch_fn or chunk_batch_fn
        self.sampling_config: dict[str, Any] = {
            "dp_rank": dp_rank,
            "task_name": task_name,
            "partition_id": partition_id,
        }
        self.buffer: list[Pair] = []
        self.batch_index = 0
        self._unsent: list[Pair] = []  # The micro-batches that are left of the batch in hand, last first.
        self.resets = 0  # A StreamingDataLoader with workers notices a reset by this count.
        self._client: TransferQueueClient | None = None

    def __iter__(self) -> Iterator[Pair]:
        while True:
            while self._unsent:
                yield self._unsent.pop()
            try:
                batch, meta = self._next_batch()
            except EndOfStream as end:
                warn_of_rows_left_out(end)
                return
            micro_batches = list(self.process_batch_fn(batch, meta, micro_batch_size=self.micro_batch_size))
            self._unsent = micro_batches[::-1]
            self.batch_index += 1

    def reset(self) -> None:
        """Starts again from the first batch fetched."""
        self.batch_index = 0
        self._unsent = []
        self.resets += 1

    def step(self, partition_id: str) -> None:
        """Drops what has been fetched, and moves on to this partition."""
        self.partition_id = partition_id
        self.sampling_config["partition_id"] = partition_id
        self.buffer = []
        self.reset()

    @property
    def client(self) -> TransferQueueClient:
        if self._client is None:
            settings: Mapping[str, Any] = self.config.get("client") or {}
            info = self.config["controller"]["zmq_info"]
            self._client = TransferQueueClient(f"{self.task_name} rank {self.dp_rank}", info, **settings)
        return self._client

    def _next_batch(self) -> Pair:
        """After a reset, the batch comes from the buffer. Otherwise it is fetched."""
        if self.batch_index < len(self.buffer):
            return self.buffer[self.batch_index]
        pair = self._fetch()
        # Nothing can reset a DataLoader worker's copy of the dataset, so that copy keeps no batches.
        if self.batch_index == len(self.buffer) and get_worker_info() is None:
            self.buffer.append(pair)
        return pair

    def _fetch(self) -> Pair:
        """Waits for the next batch, however long that takes. Raises EndOfStream if there will be none."""
        index = self.batch_index
        worker = get_worker_info()
        if worker is not None:
            # DataLoader workers each have a copy of this dataset, and no two may ask for the same batch.
            index = self.batch_index * worker.num_workers + worker.id
        ask = self._take
        if self.fetch_batch_fn:
            ask = self._ask_hook
        while True:
            pair = ask(index)
            if pair is not None:
                return pair

    def _take(self, index: int) -> Pair | None:
        config = {**self.sampling_config, "batch_index": index}
        request = describe_take(self.data_fields, self.batch_size, self.partition_id, self.task_name, config)
        request.wait = True
        request.until_consumed = self.should_check_consumption_status
        return _read(self.client, request)

    def _ask_hook(self, index: int) -> Pair | None:
        """Calls `fetch_batch_fn`. If that has no batch, this waits briefly for the partition to change."""
        assert self.fetch_batch_fn
        client = self.client
        batch, meta = self.fetch_batch_fn(
            tq_client=client,
            data_fields=self.data_fields,
            batch_size=self.batch_size,
            partition_id=self.partition_id,
            task_name=self.task_name,
            sampling_config=dict(self.sampling_config),
            batch_index=index,
        )
        if batch is not None:
            return batch, meta
        is_consumed = m.Progress(self.partition_id, task=self.task_name, count_cleared=True)
        if self.should_check_consumption_status and run(client.connection.call(is_consumed, bool, None)):
            raise EndOfStream
        with contextlib.suppress(TimedOut):
            run(client.connection.call(m.AwaitChange(self.partition_id, list(self.data_fields)), None, _HOOK_SECONDS))
        return None
