"""Which rows a take could be given."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from transfer_queue.controller.partition import DEALT, FIRST_LEASE, SET_ASIDE, Partition
from transfer_queue.controller.rows import matching
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.builtin import BuiltinSampler
from transfer_queue.sampler.pickers import Oldest
from transfer_queue.wire.cells import Bools, Ints, grown
from transfer_queue.wire.messages import Tag
from transfer_queue.wire.values import encode

_READY_SETS_KEPT = 64
_OUTSIDE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclass(slots=True)
class Want:
    partition: str
    task: str
    fields: tuple[str, ...]
    count: int
    sampler: BaseSampler
    builtin: BuiltinSampler | None  # the sampler again, if the controller can serve it from an index
    where: Tag | None = None
    ceiling: int = DEALT  # the highest task state that counts as not taken
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def identity(self) -> Hashable:
        return self.task, self.fields, encode(self.where) if self.where else None, self.ceiling


class ReadySet:
    def __init__(self, partition: Partition, want: Want) -> None:
        self._partition, self._want = partition, want
        self._position: int | None = None
        self.picker = want.builtin.picker(partition) if want.builtin else Oldest(partition)

    @classmethod
    def of(cls, partition: Partition, want: Want) -> "ReadySet":
        """The partition's set for this want, brought up to date."""
        sets, identity = partition.ready_sets, want.identity
        if identity not in sets:
            if len(sets) >= _READY_SETS_KEPT:
                sets.popitem(last=False)
            sets[identity] = cls(partition, want)
        sets.move_to_end(identity)
        self: ReadySet = sets[identity]
        self._refresh()
        return self

    @property
    def mask(self) -> Bools:
        return grown(self.picker.ready.mask, self._partition.size)[: self._partition.size]

    def untaken(self, slots: Ints | slice) -> Bools:
        partition = self._partition
        state = partition.task(self._want.task).state[slots]
        return (state <= self._want.ceiling) & partition.alive[slots] & ~partition.lost[slots]

    def leased(self) -> Bools:
        partition, used = self._partition, slice(self._partition.size)
        return (partition.task(self._want.task).state[used] >= FIRST_LEASE) & partition.alive[used]

    def unfinished(self) -> Bools:
        """Rows that lack a field and may yet get it."""
        partition, used = self._partition, slice(self._partition.size)
        lacking = self.untaken(used) & ~partition.having(self._want.fields, np.arange(partition.size))
        if lacking.any():
            # No stage will finish a row that is lost, stale or set aside by one of them, nor the rest of its group.
            hopeless = partition.lost[used].copy()
            if self._want.where:
                hopeless[lacking] = self._stale(lacking.nonzero()[0], self._want.where)
            for task in partition.tasks.values():
                hopeless |= (task.state[used] == SET_ASIDE) & lacking
            lacking &= ~self.picker.with_groups(hopeless)
        return lacking

    def _stale(self, slots: Ints, where: Tag) -> Bools:
        """Rows that are outside a bound. Other conditions, as on a status, are often met only with the last field."""
        stale = np.zeros(len(slots), bool)
        for key, wanted in where.items():
            for name in wanted.keys() & _OUTSIDE.keys() if type(wanted) is dict else ():
                stale |= matching(self._partition, slots, {key: {_OUTSIDE[name]: wanted[name]}})
        return stale

    def _refresh(self) -> None:
        partition = self._partition
        if self._position != partition.log_position:
            slots = partition.changed_since(self._position)
            self.picker.update(slots, self._evaluate(slots))
            self._position = partition.log_position

    def _evaluate(self, slots: Ints) -> Bools:
        ready = self.untaken(slots)
        if ready.any():
            ready &= self._partition.having(self._want.fields, slots)
            if self._want.where:
                ready[ready] = matching(self._partition, slots[ready], self._want.where)
        return ready

    def check_invariants(self) -> None:
        self._refresh()
        slots = np.arange(self._partition.size)
        ready = self._evaluate(slots)
        assert (self.mask == ready).all() and self.picker.ready.count == ready.sum()
        rebuilt = ReadySet(self._partition, self._want)
        rebuilt._refresh()
        assert rebuilt.picker.available == self.picker.available
