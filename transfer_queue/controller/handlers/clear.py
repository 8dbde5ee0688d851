"""Removing rows: when asked to, and when their TTL has passed."""

from collections import Counter

import numpy as np

from transfer_queue.controller.handlers.lookup import is_stale, matching_slots
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.labels import large_tag_bytes
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints


class Clears:
    def __init__(self, state: State, samplers: Samplers, counters: Counter[str]) -> None:
        self._state = state
        self._samplers = samplers
        self._counters = counters

    def clear(self, request: m.Clear) -> m.Amount:
        """What is already gone is no error."""
        cleared = m.Amount(rows=0, bytes=0)
        if is_stale(self._state, request.epoch):
            return cleared
        for selection in request.rows:
            partition = self._state.partition_or_empty(selection.partition)
            slots, exists = partition.select(selection)
            slots = matching_slots(partition, np.unique(slots[exists]), request.where)
            if request.only_lost:
                slots = slots[partition.lost[slots]]
            cleared.rows += len(slots)
            if request.dry_run:
                cleared.bytes += _bytes_of(partition, slots)
            elif len(slots):
                cleared.bytes += self._drop(partition, slots, "rows_cleared")
        return cleared

    def clear_partition(self, request: m.ClearPartition) -> m.Amount:
        partition = self._state.partition_or_empty(request.partition)
        record(self._state, request)
        self._counters["rows_cleared"] += partition.rows
        self._samplers.forget(request.partition)
        return m.Amount(partition.rows, partition.nbytes)

    def expire(self) -> None:
        for name, policy in list(self._state.policies.items()):
            partition = self._state.partitions.get(name)
            if policy.ttl is None or partition is None:
                continue
            first_young = int(partition.born[: partition.size].searchsorted(self._state.now - policy.ttl, "right"))
            slots = partition.alive[:first_young].nonzero()[0]
            if len(slots):
                self._drop(partition, slots, "rows_expired")

    def _drop(self, partition: Partition, slots: Ints, counter: str) -> int:
        """Returns the bytes that the rows had."""
        bytes_before = partition.nbytes
        record(self._state, ch.Drop(partition.name, partition.ids_of(slots)))
        self._counters[counter] += len(slots)
        return bytes_before - partition.nbytes


def _bytes_of(partition: Partition, slots: Ints) -> int:
    in_fields = sum(c.weight(column.cells[slots]) for column in partition.columns.values())
    return in_fields + large_tag_bytes(partition.tag_sizes[slots].tolist())
