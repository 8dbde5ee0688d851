"""Requests that find and list rows. They consume nothing, and change nothing."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.puts import missing_rows
from transfer_queue.controller.state.state import State
from transfer_queue.errors import RowsLost, StorageKeyNotFoundError, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, Ints
from transfer_queue.protocol.where import compile_where

_KEYS_AT_ONCE = 4096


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


def matching_slots(partition: Partition, slots: Ints, where: m.Tag | None) -> Ints:
    if where is None:
        return slots
    return slots[partition.matching(slots, compile_where(where))]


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
        located = m.Located([], {})
        columns: list[Ints] = []
        for selection in request.rows:
            partition = self._state.partition_or_empty(selection.partition)
            slots = self._selected_slots(partition, selection, request)
            rows = describe_rows(self._state, partition, slots, request.fields)
            if request.with_labels:
                rows.keys = partition.keys[slots].tolist()
                rows.tags = partition.tags[slots].tolist()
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

    def _selected_slots(self, partition: Partition, selection: m.Selection, request: m.Locate) -> Ints:
        if selection.keys is None and selection.ids is None:
            existing_partition(self._state, selection.partition)
        slots, exists = partition.select(selection)
        found = np.count_nonzero(exists)
        if found < len(exists):
            if found or not request.none_is_fine:
                raise missing_rows(selection, exists)
            return c.NOTHING
        return matching_slots(partition, slots, request.where)[: request.limit]

    def list_keys(self, request: m.ListKeys) -> dict[str, dict[str, m.Tag]]:
        partitions = self._state.partitions
        names = list(partitions)
        if request.partition is not None:
            names = list(partitions.keys() & {request.partition})
        return {name: _listing(partitions[name], request) for name in names}

    def list_partitions(self, request: m.ListPartitions) -> list[str]:
        return list(self._state.partitions)

    def keys_of(self, request: m.KeysOf) -> list[str | None]:
        partition = existing_partition(self._state, request.rows.partition)
        slots, exists = partition.select(request.rows)
        keys = np.empty(len(slots), object)
        keys[exists] = partition.keys[slots[exists]]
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
        named = some(partition.labels(lost))
        raise RowsLost(f"{len(lost):,} rows of {partition.name!r} were lost with {units}: {named}")


def _listing(partition: Partition, request: m.ListKeys) -> dict[str, m.Tag]:
    if not partition.id_of_key:
        return {}
    # A piece at a time, because a listing with a limit stops early.
    pieces = (_keys_and_tags(partition, first) for first in range(0, partition.size, _KEYS_AT_ONCE))
    pairs: Iterator[tuple[str, m.Tag]] = itertools.chain.from_iterable(pieces)
    prefix = request.prefix
    if prefix:
        pairs = ((key, tag) for key, tag in pairs if key.startswith(prefix))
    if request.where is not None:
        matches = compile_where(request.where)
        pairs = ((key, tag) for key, tag in pairs if matches(tag))
    return dict(itertools.islice(pairs, request.limit))


def _keys_and_tags(partition: Partition, first: int) -> Iterator[tuple[str, m.Tag]]:
    """Usually every row has both, and then no Python code runs for each."""
    piece = slice(first, min(first + _KEYS_AT_ONCE, partition.size))
    keys = partition.keys[piece].tolist()
    tags = partition.tags[piece].tolist()
    if not all(tags):
        tags = [tag or {} for tag in tags]
    if all(keys):
        return zip(keys, tags)
    return ((key, tag) for key, tag in zip(keys, tags) if key is not None)
