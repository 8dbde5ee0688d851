"""Choosing a batch from a task's ready rows, or finding that the take must wait, or that the stream has ended."""

from collections.abc import Sequence

import numpy as np

from transfer_queue.controller.explain.stalls import Stalls
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.grants import Choice, GrantKeeper
from transfer_queue.controller.handlers.samplers import Samplers, as_builtin
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.protocol.cells import Ints
from transfer_queue.sampler.builtin import BuiltinSampler


class Chooser:
    """It records no grant. A picker counts on hearing again of the rows that it gave, so the caller must make one."""

    def __init__(
        self, state: State, samplers: Samplers, grants: GrantKeeper, capacity: Capacity, stalls: Stalls
    ) -> None:
        self._state = state
        self._samplers = samplers
        self._grants = grants
        self._capacity = capacity
        self._stalls = stalls

    def spec(self, partition: str, task: str, fields: Sequence[str], count: int) -> TakeSpec:
        self._capacity.limits.check_new_task(partition, task)
        sampler = self._samplers.for_task(task)
        spec = TakeSpec(partition, task, tuple(fields), count, sampler, as_builtin(sampler))
        if spec.builtin:
            spec.builtin.check_batch_size(count)
            spec.fields = tuple(dict.fromkeys((*fields, *spec.builtin.needs)))
        return spec

    def choose(self, spec: TakeSpec) -> Choice | Wait:
        """A full batch, or the last of a sealed partition. Raises EndOfStream after that."""
        partition = self._state.partitions.get(spec.partition)
        sealed = self._state.policy(spec.partition).sealed
        if partition is None:
            return self._wait_for_first_put(spec, sealed)
        task = partition.task(spec.task)
        task.fields = list(spec.fields)
        task.last_take = spec

        is_remembered = not spec.builtin and self._samplers.has_cached_result(spec)
        if not sealed and not is_remembered:
            scarce = _scarcest_field(partition, spec)
            if scarce is not None:
                return self._wait_for_field(spec, scarce)

        ready = ReadySet.of(partition, spec, spec.enough)
        choice = self.full_batch(spec, partition, ready, is_remembered)
        if choice is None and sealed:
            choice = self._last_batch_or_end(spec, partition, ready)
        if choice is None:
            return self._wait_for_any_change(spec, ready)
        return choice

    def whatever_is_ready(self, spec: TakeSpec) -> Choice | None:
        """Up to a full batch, without waiting."""
        partition = self._state.partitions.get(spec.partition)
        if partition is None:
            return None
        partition.task(spec.task).fields = list(spec.fields)
        ready = ReadySet.of(partition, spec, spec.enough)
        if ready.picker.available < spec.count:
            return self._short_batch(spec, partition, ready)
        return self.full_batch(spec, partition, ready)

    def full_batch(
        self, spec: TakeSpec, partition: Partition, ready: ReadySet, is_remembered: bool = False
    ) -> Choice | None:
        """A user's sampler that remembers the batch is asked even if too few rows are ready."""
        if spec.builtin:
            return _choice(partition, ready.picker.pick(spec.count, last=False))
        if ready.picker.available < spec.count and not is_remembered:
            return None
        return self._ask_users_sampler(spec, partition, ready.mask.nonzero()[0], spec.count)

    def _last_batch_or_end(self, spec: TakeSpec, partition: Partition, ready: ReadySet) -> Choice | None:
        """For a sealed partition that has no full batch. None while more rows may still become ready."""
        if ready.any_unfinished():
            return None
        choice = self._short_batch(spec, partition, ready)
        if choice is not None:
            return choice
        if spec.waits_for_leases and self._grants.any_leased(spec.partition, spec.task):
            return None
        raise self._stalls.end_of_stream(spec)

    def _short_batch(self, spec: TakeSpec, partition: Partition, ready: ReadySet) -> Choice | None:
        if spec.builtin:
            return _choice(partition, ready.picker.pick(spec.count, last=True))
        slots = ready.mask.nonzero()[0]
        count = _rows_to_ask_for(spec, partition, slots)
        if count == 0 or count >= spec.count:  # the sampler has been asked for a full batch already
            return None
        return self._ask_users_sampler(spec, partition, slots, count)

    def _ask_users_sampler(self, spec: TakeSpec, partition: Partition, ready: Ints, count: int) -> Choice | None:
        given, consumed = self._samplers.sample(spec, partition, ready, count)
        if not len(given):
            return None
        return Choice(partition, given, consumed)

    # Waiting

    def _wait_for_first_put(self, spec: TakeSpec, sealed: bool) -> Wait:
        if sealed:
            raise self._stalls.end_of_stream(spec)
        if spec.fields:
            return self._wait_for_field(spec, spec.fields[-1])  # the last is likeliest to be written last
        return self._wait_for_any_change(spec, ready=None)

    def _wait_for_field(self, spec: TakeSpec, field: str) -> Wait:
        """Only more of this field can help, so puts of other fields needn't wake the take."""
        return self._wait(spec, [topics.anything(spec.partition), topics.field_written(spec.partition, field)])

    def _wait_for_any_change(self, spec: TakeSpec, ready: ReadySet | None) -> Wait:
        awaited = topics.of_writes(spec.partition, spec.fields)
        awaited.append(topics.task_changed(spec.partition, spec.task))
        wait = self._wait(spec, awaited)
        wait.keeps = ready
        return wait

    def _wait(self, spec: TakeSpec, awaited: list[topics.Topic]) -> Wait:
        return Wait(awaited, lambda: self._stalls.of_take(spec), role="reader", partitions=[spec.partition])


def _choice(partition: Partition, slots: Ints) -> Choice | None:
    if not len(slots):
        return None
    return Choice(partition, given=slots, granted=slots)


def _scarcest_field(partition: Partition, spec: TakeSpec) -> str | None:
    """Of the fields that too few rows have for a batch, the one that fewest have."""
    least = spec.count
    if spec.builtin and spec.builtin.may_be_short:
        least = 1
    scarce = [field for field in spec.fields if partition.count(field) < least]
    return min(scarce, key=partition.count, default=None)


def _rows_to_ask_for(spec: TakeSpec, partition: Partition, ready: Ints) -> int:
    """A subclass of a group sampler can only be asked for as many rows as are in whole groups."""
    if not isinstance(spec.sampler, BuiltinSampler):
        return len(ready)
    picker = spec.sampler.picker(partition)
    picker.update(ready, np.ones(len(ready), bool))
    return picker.available
