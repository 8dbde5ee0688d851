"""Which rows a take could be given.

A row is ready for a take if the task has not had it, it has the take's fields, and its tag matches the take's `where`.
Takes that agree on those share a ready set, whose picker chooses a batch without looking at the other rows.
"""

import random
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.index import Index
from transfer_queue.controller.state.matches import Matches
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.task import DEALT, FRESH, SET_ASIDE
from transfer_queue.protocol.cells import Bools, Ints, grown
from transfer_queue.protocol.messages import Tag
from transfer_queue.protocol.values import encode
from transfer_queue.protocol.where import compile_where
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.builtin import BuiltinSampler
from transfer_queue.sampler.pickers import Oldest

# Of the ready sets that no parked take holds, a partition keeps those used last: at least this many,
_FEWEST_SETS_KEPT = 16
# and more while they fit in this many bytes. Without its set, a take reads every row again.
_BYTES_OF_SETS_KEPT = 32 << 20
_SET_OVERHEAD = 32 << 10  # which also bounds their number

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclass(slots=True)
class TakeSpec:
    """What a take asks for, with its task's sampler."""

    partition: str
    task: str
    fields: tuple[str, ...]
    count: int
    sampler: BaseSampler
    builtin: BuiltinSampler | None  # the sampler again, if the controller can serve it from an index
    where: Tag | None = None
    takes_dealt: bool = True  # whether it may have rows that are kept for a rank
    waits_for_leases: bool = True  # whether, at the end of a stream, it waits for leased rows that may come back
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def enough(self) -> int | None:
        """How many of the oldest ready rows will do to choose from. A user's sampler is shown them all."""
        if self.builtin:
            return self.count
        return None

    @property
    def identity(self) -> Hashable:
        """The same for takes that can share a ready set."""
        return self.task, self.fields, encode(self.where or None), self.takes_dealt


class ReadySet(Index):
    def __init__(self, partition: Partition, spec: TakeSpec) -> None:
        self._builtin = spec.builtin
        self.picker = self._new_picker(partition)
        self.task_name = spec.task
        self._task = partition.task(spec.task)
        self._fields = spec.fields
        self._highest_untaken = FRESH
        if spec.takes_dealt:
            self._highest_untaken = DEALT
        self._matches = None
        if spec.where:
            self._matches = compile_where(spec.where)
        self._out_of_bounds = _opposite_bounds(spec.where or {})
        self._unfinished_slot: int | None = None
        super().__init__(partition, reads_labels=bool(spec.where) or self.picker.READS_TAGS)

    @classmethod
    def of(cls, partition: Partition, spec: TakeSpec, enough: int | None = None) -> "ReadySet":
        """The partition's set for this take, brought up to date. Raises `NotYet` if that would take long.

        With `enough`, it may know only of the oldest rows, if that many of those are available.
        """
        identity = spec.identity
        recent = partition.recent_ready_sets
        self: ReadySet | None = recent.get(identity)
        if self is not None:
            recent.move_to_end(identity)
            self.catch_up_now(enough)
            return self
        self = partition.ready_sets.get(identity) or cls(partition, spec)
        partition.ready_sets[identity] = recent[identity] = self
        sets_that_fit = _BYTES_OF_SETS_KEPT // (self.picker.nbytes_for(partition.size) + _SET_OVERHEAD)
        while len(recent) > max(_FEWEST_SETS_KEPT, sets_that_fit):
            recent.popitem(last=False)
        self.catch_up_now(enough)
        return self

    @property
    def nbytes(self) -> int:
        return self.picker.nbytes

    @property
    def mask(self) -> Bools:
        """For every slot, whether its row is ready."""
        return grown(self.picker.ready.mask, self.partition.size)[: self.partition.size]

    def untaken(self, slots: Ints | slice) -> Bools:
        """Which of these rows the task could still be given, whatever fields they have."""
        partition = self.partition
        return (self._task.state[slots] <= self._highest_untaken) & partition.alive[slots] & ~partition.lost[slots]

    def unfinished(self) -> Bools:
        """Rows that lack a field and may yet get it. This reads every row, and may raise `NotYet`."""
        partition = self.partition
        everything = slice(0, partition.size)
        has_fields = np.ones(partition.size, bool)
        for name in self._fields:
            has_fields &= partition.with_field(name)
        lacking = self.untaken(everything) & ~has_fields
        if not lacking.any():
            return lacking
        is_stale = np.zeros(partition.size, bool)
        for where in self._out_of_bounds:
            stale = Matches.of(partition, where)
            stale.catch_up_now()
            is_stale |= stale.mask()
        hopeless = self._hopeless(everything, lacking, is_stale)
        if hopeless.any():
            lacking &= ~self.picker.with_groups(hopeless)
        return lacking

    def any_unfinished(self) -> bool:
        """Remembers one such row, and looks at the others again only once that row is settled.

        The row is chosen at random, so that in whatever order n rows are finished, this reads them about log n times.
        """
        if self._unfinished_slot is None:
            slots = self.unfinished().nonzero()[0]
            if len(slots):
                self._unfinished_slot = int(slots[random.randrange(len(slots))])
        return self._unfinished_slot is not None

    def _new_picker(self, partition: Partition) -> Oldest:
        if self._builtin:
            return self._builtin.picker(partition)
        return Oldest(partition)

    def _lacking(self, slots: Ints) -> Bools:
        return self.untaken(slots) & ~self.partition.having(self._fields, slots)

    def _hopeless(self, slots: Ints | slice, lacking: Bools, is_stale: Bools) -> Bools:
        """Rows that no stage will finish: lost ones, and those that lack a field and are stale or set aside."""
        given_up = is_stale.copy()
        for task in self.partition.tasks.values():
            given_up |= task.state[slots] == SET_ASIDE
        hopeless: Bools = self.partition.lost[slots] | (given_up & lacking)
        return hopeless

    # As an index

    def __del__(self) -> None:
        self._discard_picker()

    def _discard_picker(self) -> None:
        if self.picker.READS_TAGS and self.picker.ready.count > slices.ROWS_AT_ONCE:
            slices.leftovers.append(self.picker.taking_apart(slices.ROWS_AT_ONCE))

    def _forget(self) -> None:
        self._discard_picker()
        self.picker = self._new_picker(self.partition)
        self._unfinished_slot = None

    def _candidates(self, slots: slice) -> Bools:
        is_candidate = self.untaken(slots)
        for name in self._fields:
            if self.partition.count(name) < self.partition.rows:
                is_candidate &= self.partition.having([name], np.arange(slots.start, slots.stop))
        return is_candidate

    def _count(self) -> int:
        if self.picker.READS_TAGS:
            return 0
        return self.picker.available

    def _update(self, slots: Ints) -> None:
        self.picker.update(slots, self._evaluate(slots))
        if self._unfinished_slot is not None and self._may_settle(self._unfinished_slot, slots):
            self._unfinished_slot = None

    def _may_settle(self, unfinished: int, changed: Ints) -> bool:
        """Whether these changes could have finished the row, or left its group without hope."""
        if unfinished in changed:
            return True
        is_stale = np.zeros(len(changed), bool)
        for where in self._out_of_bounds:
            is_stale |= self.partition.matching(changed, compile_where(where))
        hopeless = changed[self._hopeless(changed, self._lacking(changed), is_stale)]
        return self.picker.shares_a_group(unfinished, hopeless)

    def _evaluate(self, slots: Ints) -> Bools:
        ready = self.untaken(slots)
        if ready.any():
            ready &= self.partition.having(self._fields, slots)
            if self._matches and ready.any():
                ready[ready] = self.partition.matching(slots[ready], self._matches)
        return ready

    def check_invariants(self) -> None:
        slices.at_once(self.catch_up())
        slots = np.arange(self.partition.size)
        ready = self._evaluate(slots)
        assert (self.mask == ready).all()
        assert self.picker.ready.count == ready.sum()
        rebuilt = self._new_picker(self.partition)
        rebuilt.update(slots, ready)
        assert rebuilt.available == self.picker.available
        if self._unfinished_slot is not None:
            assert slices.at_once(slices.retried(self.unfinished))[self._unfinished_slot]


def _opposite_bounds(where: Tag) -> list[Tag]:
    """For each bound in a `where`, the condition that a stale row meets.

    Only bounds make a row stale. Other conditions, as on a status, are often met only when the last field comes.
    """
    opposites = []
    for key, conditions in where.items():
        if type(conditions) is dict:
            for operator in conditions.keys() & _OPPOSITE.keys():
                opposites.append({key: {_OPPOSITE[operator]: conditions[operator]}})
    return opposites
