"""Requests that find and list rows. They consume nothing, and change nothing."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from transfer_queue.controller.handlers.listing import list_keys
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.matches import Matches
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.puts import missing_rows
from transfer_queue.controller.state.slices import Encoded, Work
from transfer_queue.controller.state.state import State
from transfer_queue.errors import RowsLost, StorageKeyNotFoundError, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, Ints
from transfer_queue.protocol.where import compile_where

_SLICES_WORTH_A_FORK = 16


def is_stale(state: State, epoch: int | None) -> bool:
    """Whether row ids of this epoch mean other rows now. Metadata that was built by hand has no epoch."""
    return epoch is not None and epoch != state.deployment.epoch


def check_epoch(state: State, epoch: int | None) -> None:
    if is_stale(state, epoch):
        raise StorageKeyNotFoundError(
            "this metadata is from another deployment, or from before a checkpoint was loaded"
        )


def existing_partition(state: State, name: str) -> Partition:
    if name not in state.partitions:
        raise StorageKeyNotFoundError(f"partition {name!r} not found")
    return state.partitions[name]


def rows_named(selection: m.Selection) -> int:
    """How many keys or ids it has."""
    if selection.keys is not None:
        return len(selection.keys)
    return len(selection.ids or b"") // c.NOTHING.itemsize


def describe_rows(state: State, partition: Partition, slots: Ints, fields: Iterable[str] | None) -> m.Rows:
    """The rows' ids, and the cells of those fields that the partition has. None means all of its fields."""
    rows = m.Rows(partition.name, state.deployment.epoch, partition.ids_of(slots))
    if fields is None:
        fields = partition.columns
    for field in fields:
        if field in partition.columns:
            rows.columns[field] = partition.columns[field].packed(slots)
    return rows


class Lookups:
    def __init__(self, state: State, counters: Counter[str]) -> None:
        self._state = state
        self._counters = counters

    def locate(self, request: m.Locate) -> m.Located:
        """The first half of a get: the rows' cells, and the units that hold those bytes."""
        check_epoch(self._state, request.epoch)
        if request.hold is None:  # a hold must be made in the controller itself
            self._state.read_aside(self._is_long(request))
        located = m.Located([], {})
        columns: list[Ints] = []
        for selection in request.rows:
            partition = self._state.partition_or_empty(selection.partition)
            slots = self._selected_slots(partition, selection, request)
            rows = describe_rows(self._state, partition, slots, request.fields)
            if request.with_labels:
                rows.keys = partition.labels.keys_to_send(slots)
                rows.tags = partition.labels.tags_to_send(slots)
            if request.with_extents:
                _check_not_lost(partition, slots, rows)
                self._counters["rows_read"] += len(slots)
                columns += map(c.lines_of, rows.columns.values())
            located.rows.append(rows)
        if columns:
            sizes = c.bytes_by_extent(columns)
            located.extents = self._state.catalog.locations(sizes)
            self._counters["bytes_read"] += sum(sizes.values())
        return located

    def _is_long(self, request: m.Locate) -> bool:
        rows = 0
        for selection in request.rows:
            if selection.keys is not None or selection.ids is not None:
                rows += rows_named(selection)
                continue
            partition = existing_partition(self._state, selection.partition)
            found = partition.rows
            if request.where:
                found = _caught_up_matches(partition, request).slots.count
            if request.limit is not None:
                found = min(found, request.limit)
            rows += found
        return rows > _SLICES_WORTH_A_FORK * slices.ROWS

    def _selected_slots(self, partition: Partition, selection: m.Selection, request: m.Locate) -> Ints:
        if selection.keys is None and selection.ids is None:
            return self._slots_of_partition(selection.partition, request)
        slots, exists = partition.select(selection)
        found = np.count_nonzero(exists)
        if found < len(exists):
            if found or not request.none_is_fine:
                raise missing_rows(selection, exists)
            return c.NOTHING
        if request.where is not None:
            slots = slots[partition.matching(slots, compile_where(request.where))]
        return slots[: request.limit]

    def _slots_of_partition(self, name: str, request: m.Locate) -> Ints:
        partition = existing_partition(self._state, name)
        most = partition.rows
        if request.limit is not None:
            most = min(most, request.limit)
        if request.where:
            return _caught_up_matches(partition, request).slots.first(most)
        return c.first_marked(partition.alive, most)

    def list_keys(self, request: m.ListKeys) -> Work[Encoded]:
        return list_keys(self._state, request)

    def list_partitions(self, request: m.ListPartitions) -> list[str]:
        return list(self._state.partitions)

    def keys_of(self, request: m.KeysOf) -> list[str | None]:
        partition = existing_partition(self._state, request.rows.partition)
        self._state.read_aside(rows_named(request.rows) > _SLICES_WORTH_A_FORK * slices.ROWS)
        slots, exists = partition.select(request.rows)
        keys = np.empty(len(slots), object)
        keys[exists] = partition.labels.keys(slots[exists])
        return list(keys)


def _check_not_lost(partition: Partition, slots: Ints, rows: m.Rows) -> None:
    """Only the cells that were asked for matter: a row's other fields can still be read."""
    if not partition.lost_rows:
        return
    is_lost = np.zeros(len(slots), bool)
    for packed in rows.columns.values():
        is_lost |= c.unpack(packed)[:, ADDRESS] == c.LOST
    lost = slots[is_lost]
    if len(lost):
        units = some(sorted(partition.lost_on))
        named = some(partition.names(lost))
        raise RowsLost(f"{len(lost):,} rows of {partition.name!r} were lost with {units}: {named}")


def _caught_up_matches(partition: Partition, request: m.Locate) -> Matches:
    matches = Matches.of(partition, request.where)
    matches.catch_up_now(request.limit)
    return matches
