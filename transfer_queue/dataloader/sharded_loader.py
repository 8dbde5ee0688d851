"""A loader that shares several partitions among data-parallel ranks.

The controller keeps a *plan* for the task, which says which rows each rank gets at each *step*. The loader only
remembers its position in that plan, takes each step under a lease, and acknowledges it when the next is asked for.
"""

import contextlib
import inspect
import itertools
import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tensordict import TensorDict

from transfer_queue.checks import as_batch_size, as_fields, as_name, as_names, at_least
from transfer_queue.client.api import AsyncTransferQueueClient
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Op
from transfer_queue.client.takes import Lease, take_lease
from transfer_queue.dataloader.prefetcher import Prefetcher
from transfer_queue.dataloader.streaming_dataset import warn_of_rows_left_out
from transfer_queue.errors import EndOfStream, InvalidRequest, StorageKeyNotFoundError, TimedOut
from transfer_queue.interface import get_client
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import messages as m

LoadedBatch = tuple[TensorDict, BatchMeta]

_STATE_VERSION = 1
# A prefetch's timeout is an error only if the consumer itself has waited for this much of it.
_MOST_OF_THE_TIMEOUT = 0.9


class _Position(NamedTuple):
    plan: int
    step: int  # The next step to yield.


class ShardedLoader:
    """Yields (TensorDict, BatchMeta). Ranks get disjoint rows, and the same number of steps from the same sources.

    A batch is acknowledged when the next is asked for, so one that was in hand at a crash comes again. The meta's
    `extra_info` has `source`, the partition, and `repeated`, which marks the rows that only fill a short step.
    """

    def __init__(
        self,
        sources: Sequence[str] | str,
        data_fields: Sequence[str],
        batch_size: int,
        task_name: str,
        rank: int,
        world_size: int,
        weights: Sequence[float] | Mapping[str, float] | None = None,
        cycle: bool = False,
        prefetch: int = 2,
        device: Any = None,
        tail: Literal["pad", "drop"] = "pad",
        *,
        client: AsyncTransferQueueClient | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        """`batch_size` is per rank. `options` are those of `get_data`."""
        source_names = as_names(sources, "source")
        world_size = at_least(1, "world_size", world_size)
        if not source_names or len(set(source_names)) < len(source_names):
            raise InvalidRequest(f"sources must name at least one partition, each once, not {source_names}")
        self._rank = at_least(0, "rank", rank)
        if self._rank >= world_size:
            raise InvalidRequest(f"rank {rank} is outside world_size {world_size}")
        if tail not in ("pad", "drop"):
            raise InvalidRequest(f"tail must be 'pad' or 'drop', not {tail!r}")
        self._spec = m.PlanSpec(
            task=as_name(task_name, "task_name"),
            sources=source_names,
            fields=as_fields(data_fields),
            count=as_batch_size(batch_size),
            world=world_size,
            weights=_as_weights(weights, source_names),
            pad=tail == "pad",
            cycle=bool(cycle),
        )
        self._prefetch = at_least(0, "prefetch", prefetch)
        self._given_client = client
        self._timeout = timeout
        self._read_options = {"device": device, **options}

        self._position: _Position | None = None
        self._first_step: int | None = None  # The step at which this loader's pass began.
        self._passes = 0
        self._finished = False
        # The reference is weak, so that leaving a `for` loop ends its iteration.
        self._iterator: weakref.ref[Generator[LoadedBatch, None, None]] | None = None

    def __len__(self) -> int:
        """The number of steps in one pass."""
        iterator = self._live_iterator()
        has_batch_in_hand = iterator is not None and inspect.getgeneratorstate(iterator) == inspect.GEN_SUSPENDED
        opened = self._open_plan(resume=not self._finished and not has_batch_in_hand)
        if opened.end is None:
            raise TypeError("the length is not known until every source is sealed")
        is_same_plan = self._position is not None and opened.plan == self._position.plan
        if is_same_plan and self._first_step is not None:
            return opened.end - self._first_step
        return opened.end - opened.step

    def __iter__(self) -> Iterator[LoadedBatch]:
        self.close()
        iterator = self._iterate()
        self._iterator = weakref.ref(iterator)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded. If the ranks step together, any rank's state serves for all."""
        position = self._position or self._join_plan()
        return {
            "version": _STATE_VERSION,
            "plan": position.plan,
            "step": position.step,
            "first": self._first_step,
            "passes": self._passes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration start where `state_dict` was called."""
        if state.get("version") != _STATE_VERSION:
            raise InvalidRequest(f"the loader's state has version {state.get('version')}, not {_STATE_VERSION}")
        self.close()
        self._position = _Position(state["plan"], state["step"])
        self._first_step = state["first"]
        self._passes = state["passes"]
        self._finished = False

    def close(self) -> None:
        """Ends an iteration in progress. What it had prefetched is handed out again."""
        iterator = self._live_iterator()
        if iterator is not None:
            iterator.close()

    def _client(self) -> AsyncTransferQueueClient:
        return self._given_client or get_client()

    def _live_iterator(self) -> Generator[LoadedBatch, None, None] | None:
        if self._iterator is None:
            return None
        return self._iterator()

    def _iterate(self) -> Generator[LoadedBatch, None, None]:
        position = self._join_plan()
        while True:
            yield from self._one_pass(position)
            if not self._spec.cycle:
                break
            opened = self._open_plan()
            if opened.first == opened.step:  # No step is left that could be taken again.
                break
            position = _Position(opened.plan, opened.first)
            self._position = position
            self._first_step = opened.first
            self._passes += 1
        self._finished = True

    def _join_plan(self) -> _Position:
        """Asks the controller at which step of which plan this loader goes on."""
        if self._finished:  # Rows may have been added or reset since, so the old position no longer applies.
            self._position = None
            self._first_step = None
            self._finished = False
        opened = self._open_plan()
        self._position = _Position(opened.plan, opened.step)
        if self._first_step is None:
            self._first_step = opened.step
        return self._position

    def _open_plan(self, resume: bool = True) -> m.OpenedPlan:
        """Resuming acknowledges every step before the position, so it must not be done while a batch is in hand."""
        request = m.OpenPlan(self._spec, self._rank)
        if resume and self._position is not None:
            request.resume = (self._position.plan, self._position.step)
        return run(self._client().connection.call(request, m.OpenedPlan, self._timeout))

    def _one_pass(self, start: _Position) -> Iterator[LoadedBatch]:
        latest: LoadedBatch | None = None  # The latest batch that had rows.
        with contextlib.closing(self._leases(start)) as leases:
            try:
                for next_step, lease in enumerate(leases, start.step + 1):
                    try:
                        if lease.meta.size:
                            latest = (lease.batch.copy(), lease.meta)
                            loaded = (lease.batch, lease.meta)
                        else:
                            loaded = _repeat(latest, lease.meta)
                        self._position = _Position(start.plan, next_step)
                        yield loaded
                    except BaseException:
                        lease.give_back()
                        raise
                    run(lease.acknowledge())
            except EndOfStream as end:
                warn_of_rows_left_out(end)

    def _leases(self, start: _Position) -> Generator[Lease, None, None]:
        """Yields this rank's share of each step, until the controller raises EndOfStream."""
        connection = self._client().connection
        _, first_deadline = run(connection.open(self._timeout))
        timeout = first_deadline.seconds

        def fetch(step: int) -> Op[Lease]:
            session, deadline = yield from connection.open(timeout)
            request = m.TakeStep(self._spec.task, start.plan, self._rank, step)
            return (yield from take_lease(session, request, deadline, **self._read_options))

        step = start.step
        if not self._prefetch:
            while True:
                yield run(fetch(step))
                step += 1
        while True:
            asked_at = None  # When the consumer asked for this step. For the first, it has been waiting all along.
            with contextlib.closing(Prefetcher(map(fetch, itertools.count(step)), self._prefetch)) as prefetcher:
                try:
                    while True:
                        yield prefetcher.next_lease()
                        step += 1
                        asked_at = time.monotonic()
                except TimedOut:
                    # A wait that ran out while the consumer was busy says nothing about the source now. In that case
                    # a new prefetcher tries the same step again.
                    if asked_at is None or time.monotonic() - asked_at > _MOST_OF_THE_TIMEOUT * timeout:
                        raise


def _as_weights(weights: Sequence[float] | Mapping[str, float] | None, sources: list[str]) -> list[float] | None:
    """One weight for each source, in their order."""
    if weights is None:
        return None
    if isinstance(weights, Mapping):
        in_order = [weights.get(source, 0) for source in sources]
    else:
        in_order = list(weights)
    are_positive = all(0 < weight < math.inf for weight in in_order)
    if len(in_order) != len(sources) or not are_positive:
        raise InvalidRequest(f"weights must be one positive number for each source, not {weights}")
    return [float(weight) for weight in in_order]


def _repeat(latest: LoadedBatch | None, empty: BatchMeta) -> LoadedBatch:
    """Repeats the rank's latest batch. This keeps the rank in step when the rows that it would have had are gone."""
    if latest is None:
        raise StorageKeyNotFoundError(f"a step's rows of {empty.extra_info['source']!r} have been lost or cleared")
    batch, meta = latest
    meta = meta.copy()
    meta.extra_info["repeated"] = [True] * meta.size
    return batch.copy(), meta
