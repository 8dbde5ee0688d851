"""Removing rows: when asked to, and when their TTL has passed.

However many rows a clear has, they go at one instant. Finding them beforehand is done in slices, and so is sweeping up
afterwards.
"""

from collections import Counter

import numpy as np

from transfer_queue.controller.handlers.lookup import is_stale, rows_named
from transfer_queue.controller.handlers.rows_to_clear import RowsToClear, bytes_of
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.slices import Work
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Bools, Ints
from transfer_queue.protocol.where import compile_where


class Clears:
    def __init__(self, state: State, samplers: Samplers, counters: Counter[str]) -> None:
        self._state = state
        self._samplers = samplers
        self._counters = counters

    def clear(self, request: m.Clear) -> m.Amount | Work[m.Amount]:
        """What is already gone is no error."""
        if request.key_pages or sum(map(self._most_rows, request.rows)) > slices.ROWS_AT_ONCE:
            return self._clear_many(request)
        cleared = m.Amount(rows=0, bytes=0)
        if is_stale(self._state, request.epoch):
            return cleared
        for selection in request.rows:
            partition = self._state.partition_or_empty(selection.partition)
            slots, exists = partition.select(selection)
            slots = np.unique(slots[exists])
            if request.where is not None:
                slots = slots[partition.matching(slots, compile_where(request.where))]
            if request.only_lost:
                slots = slots[partition.lost[slots]]
            cleared.rows += len(slots)
            if request.dry_run:
                cleared.bytes += int(bytes_of(partition, slots).sum())
            elif len(slots):
                cleared.bytes += self._drop(partition, slots)
        return cleared

    def clear_partition(self, request: m.ClearPartition) -> m.Amount:
        partition = self._state.partition_or_empty(request.partition)
        cleared = m.Amount(partition.rows, partition.nbytes)
        record(self._state, request)
        self._counters["rows_cleared"] += cleared.rows
        self._samplers.forget(request.partition)
        return cleared

    def expire(self) -> None:
        for name, policy in list(self._state.policies.items()):
            partition = self._state.partitions.get(name)
            if policy.ttl is None or partition is None:
                continue
            first_young = int(partition.born[: partition.size].searchsorted(self._state.now - policy.ttl, "right"))
            if partition.alive[:first_young].any():
                is_old = np.zeros(partition.size, bool)
                is_old[:first_young] = True
                self._drop_marked(partition, is_old, "rows_expired")

    def _most_rows(self, selection: m.Selection) -> int:
        if selection.keys is not None or selection.ids is not None:
            return rows_named(selection)
        return self._state.partition_or_empty(selection.partition).rows

    def _clear_many(self, request: m.Clear) -> Work[m.Amount]:
        searches: dict[Partition, RowsToClear] = {}

        def finish_searches() -> list[RowsToClear]:
            """A partition may be created or replaced between two slices."""
            finished = []
            for name in dict.fromkeys(selection.partition for selection in request.rows):
                partition = self._state.partition_or_empty(name)
                if partition not in searches:
                    searches[partition] = RowsToClear(partition, request)
                searches[partition].catch_up_now()
                finished.append(searches[partition])
            return finished

        found = yield from slices.retried(finish_searches)
        cleared = m.Amount(rows=0, bytes=0)
        for search in found:
            if is_stale(self._state, request.epoch):
                continue
            cleared.rows += int(np.count_nonzero(search.is_chosen))
            cleared.bytes += search.nbytes
            if not request.dry_run:
                self._drop_marked(search.partition, search.is_chosen[: search.partition.size], "rows_cleared")
        return cleared

    def _drop(self, partition: Partition, slots: Ints) -> int:
        """Returns the bytes that the rows had."""
        bytes_before = partition.nbytes
        record(self._state, ch.Drop(partition.name, partition.ids_of(slots)))
        self._counters["rows_cleared"] += len(slots)
        return bytes_before - partition.nbytes

    def _drop_marked(self, partition: Partition, is_marked: Bools, counter: str) -> None:
        """The mask has an entry for each slot."""
        alive = partition.alive[: partition.size]
        is_marked = is_marked & alive
        count = int(np.count_nonzero(is_marked))
        self._counters[counter] += count
        if count > slices.ROWS_AT_ONCE:
            record(self._state, ch.DropMany(partition.name, np.packbits(is_marked[alive]).tobytes()))
        elif count:
            record(self._state, ch.Drop(partition.name, partition.ids_of(is_marked.nonzero()[0])))
