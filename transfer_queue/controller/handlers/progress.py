"""How far a partition has come: which rows have their fields, and which a task has consumed."""

import random

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import Task
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Bools

Flags = tuple[bytes, bytes]  # row ids, and a matrix of 0 and 1 with a line for each


class ProgressReports:
    def __init__(self, state: State, expected_rows: int) -> None:
        """A partition is not complete before it has had `expected_rows`, however few it has yet."""
        self._state = state
        self._expected_rows = expected_rows

    def progress(self, request: m.Progress) -> Flags | bool | None:
        partition = self._state.partitions.get(request.partition)
        if partition and not request.summary and not request.count_cleared:
            self._state.read_aside(partition.size > 4 * slices.ARRAY_ROWS)
        if request.task is None:
            if request.summary:
                return self._is_produced(partition, request.fields)
            return _production_flags(partition, request.fields)
        if request.count_cleared:
            return self.is_used_up(request.partition, request.task)
        if request.summary:
            return self._is_consumed(partition, request.task)
        return _consumption_flags(partition, request.task)

    def is_used_up(self, name: str, task: str) -> bool:
        """Whether the task has consumed every row, also if that has emptied a partition that clears itself."""
        partition = self._state.partitions.get(name)
        if partition and not partition.rows and task in self._state.policy(name).clear_when_consumed_by:
            return partition.added >= self._expected_rows
        return self._is_consumed(partition, task)

    def _is_produced(self, partition: Partition | None, fields: list[str]) -> bool:
        if partition is None or not partition.rows or not fields or partition.added < self._expected_rows:
            return False
        return all(_live_count(partition, field) == partition.rows for field in fields)

    def _is_consumed(self, partition: Partition | None, task: str) -> bool:
        if partition is None or not partition.rows or partition.added < self._expected_rows:
            return False
        return task in partition.tasks and not _any_unconsumed(partition, partition.tasks[task])


def _live_count(partition: Partition, field: str) -> int:
    if partition.unswept:
        return int(np.count_nonzero(partition.with_field(field)))
    return partition.count(field)


def _any_unconsumed(partition: Partition, task: Task) -> bool:
    """One row is enough to say yes, so it remembers one. A random one lasts longest: see `any_unfinished`."""
    slot = task.unconsumed_slot
    if slot is not None and _unconsumed(partition, task, slice(slot, slot + 1)).any():
        return True
    slots = _unconsumed(partition, task, slice(partition.size)).nonzero()[0]
    if not len(slots):
        return False
    task.unconsumed_slot = int(slots[random.randrange(len(slots))])
    return True


def _unconsumed(partition: Partition, task: Task, slots: slice) -> Bools:
    """Lost rows don't count: nobody can ever take them."""
    return partition.alive[slots] & ~partition.lost[slots] & ~task.consumed(slots)


def _production_flags(partition: Partition | None, fields: list[str]) -> Flags | None:
    if partition is None or not fields or not all(_live_count(partition, field) for field in fields):
        return None
    slots = partition.live_slots()
    flags = np.stack([partition.columns[field].present(slots) for field in fields], axis=1)
    return partition.ids_of(slots), flags.tobytes()


def _consumption_flags(partition: Partition | None, task: str) -> Flags | None:
    if partition is None:
        return None
    slots = partition.live_slots()
    flags: Bools = np.zeros(len(slots), bool)
    if task in partition.tasks:
        flags = partition.tasks[task].consumed(slots)
    return partition.ids_of(slots), flags.tobytes()
