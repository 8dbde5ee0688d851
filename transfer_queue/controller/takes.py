"""Handing rows to tasks."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from transfer_queue.controller import changes as ch
from transfer_queue.controller.partition import CONSUMED, DEALT, FRESH, TAKEN, Partition
from transfer_queue.controller.ready import ReadySet, Want
from transfer_queue.controller.rows import describe_rows, is_used_up, write_topics
from transfer_queue.controller.samplers import Samplers, as_builtin
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.stalls import Stalls
from transfer_queue.controller.store import Store
from transfer_queue.controller.waiting import Wait
from transfer_queue.errors import EndOfStream, LeaseLost, StorageKeyNotFoundError
from transfer_queue.sampler.builtin import BuiltinSampler, Turn
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.values import comparable, compile_where, encode, unwrap


class Choice(NamedTuple):
    partition: Partition
    given: Ints
    consumed: Ints


class Granted(NamedTuple):
    """A reply, and how to take it back if the client never gets it."""

    rows: m.Rows
    undo: ch.Mark | m.Settle | None


def _last_batch_size(want: Want, partition: Partition, ready: Ints) -> int:
    """A subclass of a group sampler can only be asked for as many rows as are in whole groups."""
    if not isinstance(want.sampler, BuiltinSampler):
        return len(ready)
    picker = want.sampler.picker(partition)
    picker.update(ready, np.ones(len(ready), bool))
    return picker.available


class Takes:
    def __init__(
        self, store: Store, settings: ControllerSettings, samplers: Samplers, stalls: Stalls, counters: Counter[str]
    ) -> None:
        self._store, self._settings, self._samplers = store, settings, samplers
        self._stalls, self._counters = stalls, counters

    def want(self, partition: str, task: str, fields: Sequence[str], count: int) -> Want:
        sampler = self._samplers.for_task(task)
        want = Want(partition, task, tuple(fields), count, sampler, as_builtin(sampler))
        if want.builtin:
            want.builtin.check_batch_size(count)
            want.fields = tuple(dict.fromkeys((*fields, *want.builtin.needs)))
        return want

    def take(self, request: m.Take, client: int) -> Granted | m.Rows | Wait:
        builtin = as_builtin(self._samplers.for_task(request.task))
        spare = request.count % builtin.group_size if builtin and request.whatever_is_ready else 0
        want = self.want(request.partition, request.task, request.fields, request.count - spare)
        want.where = request.where
        if request.config:  # only a user's own sampler is given what was pickled
            plain = {key: comparable(value) for key, value in request.config.items()}
            want.config = plain if want.builtin else unwrap(request.config)
        if want.where is not None:
            compile_where(want.where)
        if request.whatever_is_ready:
            return self._take_ready(request, want, client)
        turn = want.builtin.turn(want.config) if want.builtin else None
        if want.builtin and want.builtin.ranks > 1:
            want.count, want.ceiling = want.count * want.builtin.ranks, FRESH

        choice = self._replay(want, turn) if turn else None
        if choice is None:
            if isinstance(chosen := self.choose(want), Wait):
                return self._miss(request, want, chosen)
            choice = self._share(want, turn, chosen) if turn else chosen
        granted = self.grant(choice, want.task, request.fields, client, request.lease, request.max_attempts)
        # Rows that ranks share stay under their batch index, where the next to ask finds them.
        return granted._replace(undo=None) if turn and not request.lease else granted

    def _take_ready(self, request: m.Take, want: Want, client: int) -> Granted | m.Rows:
        if partition := self._store.partitions.get(want.partition):
            partition.task(want.task).fields = list(want.fields)
            ready = ReadySet.of(partition, want)
            choice = self._pick(want, partition, ready, cached=False, last=ready.picker.available < want.count)
            if len(choice.given):
                return self.grant(choice, want.task, request.fields, client, request.lease, request.max_attempts)
        return m.Rows(want.partition, self._store.books.epoch)

    def _miss(self, request: m.Take, want: Want, wait: Wait) -> m.Rows | Wait:
        if request.until_consumed:
            if is_used_up(self._store, want.partition, want.task, self._settings.expected_rows):
                raise self._stalls.end_of_stream(want)
            wait.topics = [*wait.topics, (want.partition, "task", want.task)]
        if self._settings.polling_mode and not request.wait:
            return m.Rows(want.partition, self._store.books.epoch)
        if want.builtin:
            wait.twin = want.partition, want.identity, want.count, encode(request.config), request.until_consumed
        return wait

    def choose(self, want: Want) -> Choice | Wait:
        """A full batch, or the last of a sealed partition. Raises EndOfStream after that."""
        partition, sealed = self._store.partitions.get(want.partition), self._store.policy(want.partition).sealed
        if partition is None and sealed:
            raise self._stalls.end_of_stream(want)
        if partition is not None:
            task = partition.task(want.task)
            task.fields, task.last_want = list(want.fields), want

        least = 1 if want.builtin and want.builtin.may_be_short else want.count
        scarce = [field for field in want.fields if (partition.count(field) if partition else 0) < least]
        cached = not want.builtin and self._samplers.has_cached_result(want)
        if partition is None or (scarce and not sealed and not cached):
            # Only more of the scarcest field can help, so other puts needn't wake this take.
            field = min(scarce, key=partition.count) if partition else scarce[-1] if scarce else None
            return self._wait(want, field)

        ready = ReadySet.of(partition, want)
        choice = self._pick(want, partition, ready, cached, last=False)
        if not len(choice.given) and sealed and not ready.unfinished().any():
            choice = self._pick(want, partition, ready, cached=False, last=True)
            if not len(choice.given) and (want.ceiling == FRESH or not ready.leased().any()):
                raise self._stalls.end_of_stream(want)
        return choice if len(choice.given) else self._wait(want, None)

    def _pick(self, want: Want, partition: Partition, ready: ReadySet, cached: bool, last: bool) -> Choice:
        if want.builtin:
            slots = ready.picker.pick(want.count, last)
            return Choice(partition, slots, slots)
        count, slots = want.count, ready.mask.nonzero()[0]
        if last:
            count = _last_batch_size(want, partition, slots)
        if not (0 < count < want.count if last else cached or len(slots) >= count):
            return Choice(partition, c.NOTHING, c.NOTHING)
        return Choice(partition, *self._samplers.sample(want, partition, slots, count))

    def _wait(self, want: Want, scarce: str | None) -> Wait:
        name = want.partition
        topics: list[Hashable] = [(name, "all", None), (name, "field", scarce)]
        if scarce is None:
            topics = [*write_topics(name, want.fields), (name, "task", want.task)]
        return Wait(topics, lambda: self._stalls.of_take(want), role="reader")

    def _replay(self, want: Want, turn: Turn) -> Choice | None:
        partition = self._store.partitions.get(want.partition)
        if partition is None or (task := partition.tasks.get(want.task)) is None:
            return None
        ids = task.replays.get(turn)
        if ids is None and turn.batch > task.forgotten.get(turn.rank, -1):
            return None
        slots, found = partition.find(c.ints(ids or b""))
        if ids is None or not found.all():
            raise StorageKeyNotFoundError(
                f"batch {turn.batch} of rank {turn.rank} in {want.partition!r} was given out, and rows of it have been"
                " cleared since; use a new batch_index, or call reset_consumption"
            )
        return Choice(partition, slots, slots[task.state[slots] <= DEALT])

    def _share(self, want: Want, turn: Turn, choice: Choice) -> Choice:
        assert want.builtin
        partition, shares = choice.partition, {turn.rank: choice.given}
        if want.builtin.ranks > 1:
            shares = dict(enumerate(want.builtin.split(partition, choice.given)))
            self._store.record(ch.Mark(partition.name, want.task, partition.ids[choice.given].tobytes(), DEALT))
        for rank, slots in shares.items():
            if len(slots):
                self._store.record(
                    ch.Remember(partition.name, want.task, rank, turn.batch, partition.ids[slots].tobytes())
                )
        if not len(mine := shares[turn.rank]):
            raise EndOfStream(f"the last rows of {partition.name!r} went to other ranks")
        return Choice(partition, mine, mine)

    def grant(
        self, choice: Choice, task: str, fields: Sequence[str], client: int, lease: bool, max_attempts: int | None
    ) -> Granted:
        store, partition = self._store, choice.partition
        rows = describe_rows(store, partition, choice.given, fields)
        rows.tags = partition.tags[choice.given].tolist()
        if not any(rows.tags):
            rows.tags = None
        ids = partition.ids[choice.consumed].tobytes()
        self._counters["rows_taken"] += len(choice.given)
        if lease:
            rows.lease = store.books.next_lease
            store.record(ch.Lease(client, partition.name, task, ids, max_attempts, store.now))
            return Granted(rows, m.Settle(rows.lease, "untried"))
        rows.receipt = task in store.policy(partition.name).clear_when_consumed_by
        store.record(ch.Mark(partition.name, task, ids, TAKEN if rows.receipt else CONSUMED))
        return Granted(rows, ch.Mark(partition.name, task, ids, FRESH))

    def undo(self, undo: ch.Mark | m.Settle) -> None:
        if isinstance(undo, m.Settle):
            self.release(undo)
        else:
            self._move(undo.partition, undo.task, undo.ids, (TAKEN, CONSUMED), FRESH)

    def finish(self, notice: m.Finish) -> None:
        self._move(notice.rows.partition, notice.task, notice.rows.ids or b"", (TAKEN,), CONSUMED)

    def _move(self, name: str, task: str, ids: bytes, old: tuple[int, ...], new: int) -> None:
        if partition := self._store.partitions.get(name):
            slots = partition.surviving(ids)
            if len(slots := slots[np.isin(partition.task(task).state[slots], old)]):
                self._store.record(ch.Mark(name, task, partition.ids[slots].tobytes(), new))

    def release(self, notice: m.Settle) -> None:
        if notice.lease in self._store.books.leases:
            self._store.record(notice)

    def settle(self, request: m.Settle) -> None:
        lease = self._store.books.leases.get(request.lease)
        if lease is None:
            raise LeaseLost("the lease ended before it was acknowledged: its rows are handed out again")
        partition = self._store.partitions.get(lease.partition)
        # A plan's step is rightly leased twice when processes share a rank, and reset when another rank ends first.
        if partition and lease.max_attempts is not None:
            states = partition.task(lease.task).state[partition.surviving(lease.ids)]
            if (states != request.lease).any():
                self._store.record(m.Settle(request.lease, "untried"))
                raise LeaseLost(f"rows of {lease.partition!r} leased to {lease.task!r} were handed out again meanwhile")
        self._store.record(request)

    def reset(self, request: m.Reset) -> None:
        if request.partition in self._store.partitions:
            self._store.record(request)
