"""The Ray actor that writes or reads the rows, and times itself, so that the cost of calling it is not measured."""

import gc
import os
import time
import warnings
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from tqctl.bench.workload import STEP_FIELDS, Workload
from transfer_queue.admin import Admin, Endpoint, Reach

if TYPE_CHECKING:
    from transfer_queue import TransferQueueClient

_TASK = "tqctl-bench"
_PROBE_VALUES = 1 << 16  # A tensor of this size goes through Ray's object store, rather than inside a message.


class TimedCall(NamedTuple):
    """When a put or a get started and ended, by `time.monotonic` on the actor's host."""

    start: float
    end: float


class Made(NamedTuple):
    """What a writer is about to write."""

    bytes: int
    checksums: list[str]  # of what its reader should get, or in a step of what the scorer and the trainer should


class BenchActor:
    """A process that can be a writer, a reader, or the keeper that holds a batch for them in `ray-remote`."""

    def __init__(self) -> None:
        # They are imported here so that the command's own process does not import torch.
        from tqctl.bench import batches, rollouts

        self._batches = batches
        self._rollouts = rollouts
        self._written: Any = None
        self._chunks: list[Any] = []  # A step's rollouts, which `_written` has as TensorDicts for the store.
        self._read: list[Any] = []
        self._scores: Any = None
        self._reference: Any = None
        self._kept: Any = None
        self._client: TransferQueueClient | None = None
        warnings.filterwarnings("ignore", "Zero-copy tensor|The given NumPy array is not writable")
        gc.freeze()  # Otherwise a full collection over torch's modules would land in one repeat or another.

    def make_batch(self, workload: Workload, client: int, round_number: int) -> Made:
        self._written = self._batches.make(workload, client, round_number)
        return Made(self._batches.size(self._written), [self._batches.digest([self._written])])

    def make_rollouts(self, workload: Workload, round_number: int) -> Made:
        rollouts = self._rollouts
        self._chunks = rollouts.make(workload, round_number)
        self._written = [rollouts.whole([chunk], list(chunk.columns)) for chunk in self._chunks]

        to_score = rollouts.whole(self._chunks, [rollouts.SCORED_FIELD])
        order = rollouts.shuffled(workload.batch_size)
        to_train = list(rollouts.minibatches(self._chunks, rollouts.scores_of(to_score), order))
        size = sum(map(self._batches.size, to_train))
        return Made(size, [self._batches.digest([to_score]), self._batches.digest(to_train)])

    def checksum_read(self) -> str:
        return self._batches.digest(self._read)

    def drop_batches(self) -> None:
        self._written = None
        self._chunks = []
        self._read = []
        self._scores = None
        self._reference = None
        self._kept = None
        gc.collect()

    def _use(self, batch: Any) -> None:
        self._batches.touch(batch)
        self._read.append(batch)

    def _finish_get(self, batches: Iterable[Any], start: float) -> TimedCall:
        for batch in batches:
            self._use(batch)
        return TimedCall(start, time.monotonic())

    def _score_chunks(self, chunks: list[Any]) -> Any:
        batch = self._rollouts.whole(chunks, [self._rollouts.SCORED_FIELD])
        self._use(batch)
        return self._rollouts.scores_of(batch)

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
        return self._finish_get([batch], start)

    def ray_produce(self) -> TimedCall:
        start = time.monotonic()
        self._reference = [ray.put(chunk) for chunk in self._chunks]
        return TimedCall(start, time.monotonic())

    def ray_score(self, wrapped_chunks: list[Any]) -> TimedCall:
        start = time.monotonic()
        self._reference = ray.put(self._score_chunks(ray.get(wrapped_chunks[0])))
        return TimedCall(start, time.monotonic())

    def ray_train(self, wrapped_chunks: list[Any], wrapped_scores: list[Any], rows: int) -> TimedCall:
        order = self._rollouts.shuffled(rows)
        start = time.monotonic()
        scores, *chunks = ray.get([wrapped_scores[0], *wrapped_chunks[0]])
        return self._finish_get(self._rollouts.minibatches(chunks, scores, order), start)

    # The mode ray-remote uses these methods. Those that start with `keep` or `give` run in the keeper.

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
        return self._finish_get([batch], start)

    def ask_back(self, keeper: Any) -> TimedCall:
        """Asks once for a batch that several readers need, so that it comes back only once."""
        start = time.monotonic()
        self._reference = keeper.give.remote()
        return TimedCall(start, time.monotonic())

    def send_chunks(self, keeper: Any) -> TimedCall:
        start = time.monotonic()
        ray.get([keeper.keep_chunk.remote(chunk) for chunk in self._chunks])
        return TimedCall(start, time.monotonic())

    def keep_chunk(self, chunk: Any) -> None:
        self._chunks.append(chunk)

    def give_to_score(self) -> list[Any]:
        return [chunk.only(self._rollouts.SCORED_FIELD) for chunk in self._chunks]

    def keep_scores(self, scores: Any) -> None:
        self._scores = scores

    def give_to_train(self) -> tuple[list[Any], Any]:
        return self._chunks, self._scores

    def remote_score(self, keeper: Any) -> TimedCall:
        start = time.monotonic()
        scores = self._score_chunks(ray.get(keeper.give_to_score.remote()))
        ray.get(keeper.keep_scores.remote(scores))
        return TimedCall(start, time.monotonic())

    def remote_train(self, keeper: Any, rows: int) -> TimedCall:
        order = self._rollouts.shuffled(rows)
        start = time.monotonic()
        chunks, scores = ray.get(keeper.give_to_train.remote())
        return self._finish_get(self._rollouts.minibatches(chunks, scores, order), start)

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

    def tq_get(self, partition: str, fields: list[str], rows: int, mode: str, reader: int) -> TimedCall:
        assert self._client is not None
        start = time.monotonic()
        meta = self._client.get_meta(fields, rows, partition, mode, f"{_TASK}-{reader}")
        return self._finish_get([self._client.get_data(meta)], start)

    def tq_produce(self, partition: str) -> TimedCall:
        assert self._client is not None
        start = time.monotonic()
        for batch in self._written:
            self._client.put(batch, partition_id=partition)
        return TimedCall(start, time.monotonic())

    def tq_score(self, partition: str, rows: int, mode: str) -> TimedCall:
        assert self._client is not None
        start = time.monotonic()
        meta = self._client.get_meta([self._rollouts.SCORED_FIELD], rows, partition, mode, f"{_TASK}-score")
        batch = self._client.get_data(meta)
        self._use(batch)
        self._client.put(self._rollouts.score_field(batch), meta)
        return TimedCall(start, time.monotonic())

    def tq_train(self, partition: str, rows: int, mode: str) -> TimedCall:
        client = self._client
        assert client is not None
        order = self._rollouts.shuffled(rows)
        start = time.monotonic()
        meta = client.get_meta(STEP_FIELDS, rows, partition, mode, f"{_TASK}-train")
        minibatches = (client.get_data(meta.select_samples(positions)) for positions in order)
        return self._finish_get(minibatches, start)

    def reach(self, controller: Endpoint, settings: dict[str, Any]) -> dict[str, Reach]:
        """Says how a client here, with these settings, reaches each unit."""
        with closing(Admin(controller, **settings)) as admin:
            return admin.reach()
