"""Handing rows to tasks."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from transfer_queue.controller.explain.why import Stalls
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.rows import describe_rows, is_used_up, write_topics
from transfer_queue.controller.handlers.samplers import Samplers, as_builtin
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, SET_ASIDE, TAKEN, BatchName, RankBatches
from transfer_queue.errors import EndOfStream, StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.values import comparable, compile_where, encode, unwrap
from transfer_queue.sampler.builtin import BuiltinSampler, RankBatch


class Choice(NamedTuple):
    partition: Partition
    given: Ints
    consumed: Ints


class Granted(NamedTuple):
    """A reply, and how to take it back if the client never gets it."""

    rows: m.Rows
    undo: ch.Mark | m.Settle | None


def _last_batch_size(want: TakeSpec, partition: Partition, ready: Ints) -> int:
    """A subclass of a group sampler can only be asked for as many rows as are in whole groups."""
    if not isinstance(want.sampler, BuiltinSampler):
        return len(ready)
    picker = want.sampler.picker(partition)
    picker.update(ready, np.ones(len(ready), bool))
    return picker.available


def _can_split(batches: RankBatches, ranks: int, index: int) -> bool:
    """Whether each rank will come for a share of this batch. If not, each that asks has a batch chosen for it alone."""
    if any(batches.was_given((rank, index)) for rank in range(ranks)):
        return False
    # A rank that has no batch before this one may find the stream ended there.
    had_the_last = [batches.was_given((rank, index - 1)) for rank in range(ranks)]
    return all(had_the_last) or not any(had_the_last)


class Takes:
    def __init__(
        self,
        store: State,
        settings: ControllerSettings,
        samplers: Samplers,
        capacity: Capacity,
        stalls: Stalls,
        counters: Counter[str],
    ) -> None:
        self._store = store
        self._settings = settings
        self._samplers = samplers
        self._capacity = capacity
        self._stalls = stalls
        self._counters = counters

    def want(self, partition: str, task: str, fields: Sequence[str], count: int) -> TakeSpec:
        if partition in self._store.partitions:
            self._capacity.check_new_task(self._store.partitions[partition], task)
        sampler = self._samplers.for_task(task)
        want = TakeSpec(partition, task, tuple(fields), count, sampler, as_builtin(sampler))
        if want.builtin:
            want.builtin.check_batch_size(count)
            want.fields = tuple(dict.fromkeys((*fields, *want.builtin.needs)))
        return want

    def _want_of(self, request: m.Take) -> TakeSpec:
        count = request.count
        builtin = as_builtin(self._samplers.for_task(request.task))
        if builtin and request.whatever_is_ready:
            count -= count % builtin.group_size
        want = self.want(request.partition, request.task, request.fields, count)
        if request.where is not None:
            compile_where(request.where)  # a bad one must fail now, even if there are no rows yet
            want.where = request.where
        if request.config and builtin:
            want.config = {key: comparable(value) for key, value in request.config.items()}
        elif request.config:  # only a user's own sampler is given what was pickled
            want.config = unwrap(request.config)
        return want

    def take(self, request: m.Take, caller: Caller) -> Granted | m.Rows | Wait:
        want = self._want_of(request)
        turn = None
        choice: Choice | Wait | None
        if request.whatever_is_ready:
            choice = self._choose_whatever_is_ready(want)
        elif want.builtin and (turn := want.builtin.turn(want.config)):
            choice = self._choose_for_rank(want, turn)
        else:
            choice = self.choose(want)
        if choice is None:
            return m.Rows(want.partition, self._store.books.epoch)
        if isinstance(choice, Wait):
            return self._miss(request, want, choice)
        if turn is None:
            self.take_from_batches(want, choice)
        if request.lease:
            return self.grant(choice, want.task, request.fields, caller.client, "lease", request.max_attempts, turn)
        granted = self.grant(choice, want.task, request.fields, caller.client, None)
        if turn:  # the rows stay under their batch index, where the next to ask finds them
            return Granted(granted.rows, None)
        return granted

    def _choose_whatever_is_ready(self, want: TakeSpec) -> Choice | None:
        partition = self._store.partitions.get(want.partition)
        if partition is None:
            return None
        partition.task(want.task).fields = list(want.fields)
        ready = ReadySet.of(partition, want)
        choice = self._pick(want, partition, ready, cached=False, last=ready.picker.available < want.count)
        return choice if len(choice.given) else None

    def _miss(self, request: m.Take, want: TakeSpec, wait: Wait) -> m.Rows | Wait:
        if request.until_consumed:
            if is_used_up(self._store, want.partition, want.task, self._settings.expected_rows):
                raise self._stalls.end_of_stream(want)
            wait.topics = [*wait.topics, (want.partition, "task", want.task)]
        if self._settings.polling_mode and not request.wait:
            return m.Rows(want.partition, self._store.books.epoch)
        if want.builtin:  # takes that ask for the same thing succeed or fail alike, so only the first need be tried
            wait.queue = want.partition, want.identity, want.count, encode(request.config), request.until_consumed
        return wait

    def choose(self, want: TakeSpec) -> Choice | Wait:
        """A full batch, or the last of a sealed partition. Raises EndOfStream after that."""
        partition = self._store.partitions.get(want.partition)
        sealed = self._store.policy(want.partition).sealed
        if partition is None:
            if sealed:
                raise self._stalls.end_of_stream(want)
            return self._wait(want, want.fields[-1] if want.fields else None)
        task = partition.task(want.task)
        task.fields = list(want.fields)
        task.last_want = want

        cached = not want.builtin and self._samplers.has_cached_result(want)
        least = 1 if want.builtin and want.builtin.may_be_short else want.count
        scarce = [field for field in want.fields if partition.count(field) < least]
        if scarce and not sealed and not cached:
            # Only more of the scarcest field can help, so other puts needn't wake this take.
            return self._wait(want, min(scarce, key=partition.count))

        ready = ReadySet.of(partition, want)
        choice = self._pick(want, partition, ready, cached, last=False)
        if not len(choice.given) and sealed and not ready.any_unfinished():
            choice = self._pick(want, partition, ready, cached=False, last=True)
            if not len(choice.given) and not self._rows_may_come_back(want):
                raise self._stalls.end_of_stream(want)
        if len(choice.given):
            return choice
        wait = self._wait(want, None)
        wait.keeps = ready
        return wait

    def _rows_may_come_back(self, want: TakeSpec) -> bool:
        if not want.waits_for_leases:
            return False
        leases = self._store.grants_of(want.partition, want.task, ("lease", "step"))
        return any(len(self._store.held_by(lease)) for lease in leases)

    def _pick(self, want: TakeSpec, partition: Partition, ready: ReadySet, cached: bool, last: bool) -> Choice:
        if want.builtin:
            slots = ready.picker.pick(want.count, last)
            return Choice(partition, slots, slots)
        nothing = Choice(partition, c.NOTHING, c.NOTHING)
        if not last and not cached and ready.picker.available < want.count:
            return nothing
        slots = ready.mask.nonzero()[0]
        count = want.count
        if last:
            count = _last_batch_size(want, partition, slots)
            if not 0 < count < want.count:  # the sampler has been asked for a full batch already
                return nothing
        return Choice(partition, *self._samplers.sample(want, partition, slots, count))

    def _wait(self, want: TakeSpec, scarce: str | None) -> Wait:
        name = want.partition
        topics: list[Hashable] = [(name, "all", None), (name, "field", scarce)]
        if scarce is None:
            topics = [*write_topics(name, want.fields), (name, "task", want.task)]
        return Wait(topics, lambda: self._stalls.of_take(want), role="reader", partition=name)

    # Batches that a rank can ask for again

    def _choose_for_rank(self, want: TakeSpec, turn: RankBatch) -> Choice | Wait:
        assert want.builtin
        ranks = want.builtin.ranks
        if ranks > 1:
            want.takes_dealt = False
            want.waits_for_leases = False
        partition = self._store.partitions.get(want.partition)
        if partition is None:
            want.count *= ranks
            return self.choose(want)
        if again := self._same_batch(want, partition, turn):
            return again

        batches = partition.task(want.task).batches
        is_split = ranks > 1 and _can_split(batches, ranks, turn.batch)
        passed_over = self._passed_over(want, partition, turn)
        if ranks > 1 and passed_over and self._store.policy(want.partition).sealed:
            # The other ranks may have reached the end and gone, so this one has its rows again, a batch at a time.
            is_split = False
            passed_over = passed_over[:1]
        for name in passed_over:
            self._forget_batch(want, name)
        if is_split:
            want.count *= ranks

        choice: Choice | Wait | None = None
        if batches.returned and want.takes_dealt:
            # Rows that a rank may try again go to another rank only if it would otherwise have none.
            others = dataclasses.replace(want, takes_dealt=False)
            choice = self._pick(others, partition, ReadySet.of(partition, others), cached=False, last=False)
        if choice is None or not len(choice.given):  # type: ignore[union-attr]
            choice = self.choose(want)
        if isinstance(choice, Wait):
            choice.topics = [*choice.topics, (want.partition, "task", want.task)]
            return choice
        self.take_from_batches(want, choice)
        return self._share(want, turn, choice, is_split)

    def _passed_over(self, want: TakeSpec, partition: Partition, turn: RankBatch) -> list[BatchName]:
        """The rank's earlier batches whose rows have come back, and which it has moved on from."""
        task = partition.task(want.task)
        passed_over = []
        for name in sorted(task.batches.returned):
            state = task.state[partition.surviving(task.batches.ids[name])]
            if not (state == DEALT).any():  # it has been tried again
                task.batches.returned.remove(name)
            elif name[0] == turn.rank and name[1] < turn.batch:
                passed_over.append(name)
        return passed_over

    def _same_batch(self, want: TakeSpec, partition: Partition, turn: RankBatch) -> Choice | None:
        assert want.builtin
        task = partition.task(want.task)
        if not task.batches.was_given(turn):
            return None
        ids = task.batches.ids.get(turn)
        slots, found = partition.find(c.ints(ids or b""))
        if not ids or not found.all():
            if (task.state[slots[found]] == DEALT).any():
                self._store.record(ch.ReturnBatch(want.partition, want.task, *turn))
            fate = "handed out again" if ids == b"" else "cleared"
            raise StorageKeyNotFoundError(
                f"batch {turn.batch} of rank {turn.rank} in {want.partition!r} was given out, and rows of it have been"
                f" {fate} since; use a new batch_index, or call reset_consumption"
            )
        state = task.state[slots]
        if want.builtin.ranks == 1 and (state == SET_ASIDE).any():
            self._forget_batch(want, turn)
            return None
        # Rows under a receipt pass to the latest to ask, whose reading then lets them go.
        return Choice(partition, slots, slots[(state <= DEALT) | (state == TAKEN)])

    def take_from_batches(self, want: TakeSpec, choice: Choice) -> None:
        """A row is in one batch at most, so a batch whose rows are chosen anew can't be asked for again."""
        for name in choice.partition.task(want.task).batches.having(choice.given):
            self._forget_batch(want, name)

    def _forget_batch(self, want: TakeSpec, name: BatchName) -> None:
        # A batch that was split among ranks can't be chosen anew for one of them.
        is_split = want.builtin is not None and want.builtin.ranks > 1
        self._store.record(ch.ForgetBatch(want.partition, want.task, *name, refuse_from_now=is_split))

    def _share(self, want: TakeSpec, turn: RankBatch, choice: Choice, is_split: bool) -> Choice:
        assert want.builtin
        partition = choice.partition
        shares = {turn.rank: choice.given}
        if is_split:
            shares = dict(enumerate(want.builtin.split(partition, choice.given)))
            self._store.record(ch.Mark(partition.name, want.task, partition.ids[choice.given].tobytes(), DEALT))
        for rank, slots in shares.items():
            if len(slots):
                ids = partition.ids[slots].tobytes()
                self._store.record(ch.RememberBatch(partition.name, want.task, rank, turn.batch, ids))
        mine = shares[turn.rank]
        if not len(mine):
            raise EndOfStream(f"the last rows of {partition.name!r} went to other ranks")
        return Choice(partition, mine, mine)

    # Granting

    def grant(
        self,
        choice: Choice,
        task: str,
        fields: Sequence[str],
        client: int,
        kind: ch.GrantKind | None,
        max_attempts: int = 0,
        batch: BatchName | None = None,
    ) -> Granted:
        """With no kind, the rows count as consumed at once."""
        store = self._store
        partition = choice.partition
        rows = describe_rows(store, partition, choice.given, fields)
        tags = partition.tags[choice.given].tolist()
        if any(tags):
            rows.tags = tags
        ids = partition.ids[choice.consumed].tobytes()
        self._counters["rows_taken"] += len(choice.given)
        grant_id = store.books.next_grant
        if kind is not None:
            rows.lease = grant_id
        elif task in store.policy(partition.name).clear_when_consumed_by:
            kind = "receipt"
            rows.receipt = grant_id
        else:
            store.record(ch.Mark(partition.name, task, ids, CONSUMED))
            return Granted(rows, ch.Mark(partition.name, task, ids, FRESH))
        store.record(ch.Grant(kind, client, partition.name, task, ids, store.now, max_attempts, batch, list(fields)))
        return Granted(rows, m.Settle(grant_id, "untried"))

    def reset(self, request: m.Reset) -> None:
        partition = self._store.partitions.get(request.partition)
        if partition is None:
            return
        for name, task in partition.tasks.items():
            sampler = as_builtin(self._samplers.for_task(name))
            if request.task in (None, name) and sampler and sampler.ranks > 1:
                # Split batches are made anew, or a fast rank's new batch could take the rows of a slow rank's old one.
                for rank, index in list(task.batches.ids):
                    self._store.record(ch.ForgetBatch(partition.name, name, rank, index, refuse_from_now=False))
        self._store.record(request)
