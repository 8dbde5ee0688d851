"""Several partitions, shared among data-parallel ranks."""

import contextlib
import inspect
import itertools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

from tensordict import TensorDict

from transfer_queue.checks import as_batch_size, as_fields, as_name, as_names, at_least
from transfer_queue.client.api import AsyncTransferQueueClient
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Bell, Op
from transfer_queue.client.takes import Lease, take_lease
from transfer_queue.dataloader.streaming_dataset import warn_of_rows_left_out
from transfer_queue.errors import EndOfStream, InvalidRequest, StorageKeyNotFoundError, TimedOut
from transfer_queue.interface import get_client
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import messages as m

_STATE_VERSION = 1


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
        names, world = as_names(sources, "source"), at_least(1, "world_size", world_size)
        if not names or len(set(names)) < len(names):
            raise InvalidRequest(f"sources must name at least one partition, each once, not {names}")
        if at_least(0, "rank", rank) >= world:
            raise InvalidRequest(f"rank {rank} is outside world_size {world}")
        if tail not in ("pad", "drop"):
            raise InvalidRequest(f"tail must be 'pad' or 'drop', not {tail!r}")
        shares = [weights.get(name, 0) for name in names] if isinstance(weights, Mapping) else weights
        if shares is not None and (len(shares) != len(names) or not all(0 < share < float("inf") for share in shares)):
            raise InvalidRequest(f"weights must be one positive number for each source, not {weights}")
        self._sharding = m.PlanSpec(
            as_name(task_name, "task_name"),
            names,
            as_fields(data_fields),
            as_batch_size(batch_size),
            world,
            None if shares is None else list(map(float, shares)),
            tail == "pad",
            bool(cycle),
        )
        self._rank, self._prefetch = int(rank), at_least(0, "prefetch", prefetch)
        self._client, self._timeout, self._options = client, timeout, {"device": device, **options}
        self._position: tuple[int, int] | None = None  # the plan, and the next step to yield
        self._passes = 0
        self._first: int | None = None  # the step at which this loader's pass began
        self._finished = False
        self._active: Callable[[], Generator[Any, None, None] | None] = lambda: None

    def __len__(self) -> int:
        """The steps in one pass."""
        iterating = (iterator := self._active()) and inspect.getgeneratorstate(iterator) == inspect.GEN_SUSPENDED
        opened = self._open(resume=not (self._finished or iterating))
        if opened.end is None:
            raise TypeError("the length is not known until every source is sealed")
        return opened.end - (opened.step if self._first is None or self._restarted(opened) else self._first)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded. Any rank's serves for all, if they step together."""
        if self._position is None:
            self._begin()
        assert self._position
        plan, step = self._position
        return {"version": _STATE_VERSION, "plan": plan, "step": step, "first": self._first, "passes": self._passes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise InvalidRequest(f"the loader's state has version {state.get('version')}, not {_STATE_VERSION}")
        self.close()
        self._position, self._first, self._passes = (state["plan"], state["step"]), state["first"], state["passes"]
        self._finished = False

    def close(self) -> None:
        """Ends an iteration in progress. What it had prefetched is handed out again."""
        if iterator := self._active():
            iterator.close()

    def __iter__(self) -> Iterator[tuple[TensorDict, BatchMeta]]:
        self.close()
        iterator = self._iterate()
        self._active = weakref.ref(iterator)  # weak, so that leaving a loop ends it
        return iterator

    def _iterate(self) -> Generator[tuple[TensorDict, BatchMeta], None, None]:
        self._begin()
        while True:
            yield from self._one_pass()
            if not self._sharding.cycle or (opened := self._open()).first == opened.step:
                self._finished = True
                return
            self._position, self._first, self._passes = (opened.plan, opened.first), opened.first, self._passes + 1

    def _restarted(self, opened: m.OpenedPlan) -> bool:
        return self._position is None or opened.plan != self._position[0]

    def _begin(self) -> None:
        if self._finished:  # rows may have been added or reset since
            self._position, self._first, self._finished = None, None, False
        opened = self._open()
        self._position = opened.plan, opened.step
        self._first = opened.step if self._first is None else self._first

    def _open(self, resume: bool = True) -> m.OpenedPlan:
        """Resuming acknowledges the steps before the position, so it is not for while a batch is in hand."""
        request = m.OpenPlan(self._sharding, self._rank, self._position if resume else None)
        return run((self._client or get_client()).connection.call(request, m.OpenedPlan, self._timeout))

    def _one_pass(self) -> Iterator[tuple[TensorDict, BatchMeta]]:
        assert self._position
        (plan, first), filler = self._position, None
        with contextlib.closing(self._leases(plan, first)) as leases:
            try:
                for step, lease in enumerate(leases, first + 1):
                    try:
                        if lease.meta.size:
                            filler = lease.batch.copy(), lease.meta
                        pair = (lease.batch, lease.meta) if lease.meta.size else _repeat(filler, lease.meta)
                        self._position = plan, step
                        yield pair
                    except BaseException:
                        lease.give_back()
                        raise
                    run(lease.acknowledge())
            except EndOfStream as end:
                warn_of_rows_left_out(end)

    def _leases(self, plan: int, step: int) -> Generator[Lease, None, None]:
        client = self._client or get_client()
        timeout = run(client.connection.open(self._timeout))[1].seconds

        def fetch(step: int) -> Op[Lease]:
            session, deadline = yield from client.connection.open(timeout)
            take = m.TakeStep(self._sharding.task, plan, self._rank, step)
            return (yield from take_lease(session, take, deadline, **self._options))

        while not self._prefetch:
            yield run(fetch(step))
            step += 1
        while True:
            asked = None
            with contextlib.closing(_ahead(map(fetch, itertools.count(step)), self._prefetch)) as leases:
                try:
                    for lease in leases:
                        yield lease
                        step, asked = step + 1, time.monotonic()
                except TimedOut:
                    # A wait that ran out while the consumer was busy says nothing about the source now.
                    if asked is None or time.monotonic() - asked > 0.9 * timeout:
                        raise


def _repeat(earlier: tuple[TensorDict, BatchMeta] | None, empty: BatchMeta) -> tuple[TensorDict, BatchMeta]:
    """Keeps a rank in step when the rows that it would have borrowed are gone."""
    if earlier is None:
        raise StorageKeyNotFoundError(f"a step's rows of {empty.extra_info['source']!r} have been lost or cleared")
    batch, meta = earlier[0].copy(), earlier[1].copy()
    meta.extra_info["repeated"] = [True] * meta.size
    return batch, meta


def _ahead(fetches: Iterator[Op[Lease]], depth: int) -> Generator[Lease, None, None]:
    """Runs the fetches in order on another thread, at most `depth` ahead. Closing gives back what was not taken."""
    results: queue.SimpleQueue[Lease | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    stop = Bell()

    def fetch() -> None:
        try:
            while room.acquire() and not stop.has_rung:
                results.put(run(next(fetches), stop))
        except BaseException as error:  # noqa: BLE001 - raised in the consumer
            results.put(error)

    thread = threading.Thread(target=fetch, name="tq-prefetch", daemon=True)
    thread.start()
    try:
        while isinstance(result := results.get(), Lease):
            room.release()
            yield result
        raise result
    finally:
        stop.ring()
        room.release()
        if not sys.is_finalizing() and thread is not threading.current_thread():
            thread.join()
        while not results.empty():
            if isinstance(left := results.get(), Lease):
                left.give_back()
