"""Checks a commit and works out its effect, changing nothing, so that applying it cannot fail."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transfer_queue.controller.state.partition import (
    ROW_OVERHEAD,
    Partition,
    key_memory,
    large_tag_bytes,
    tag_memory,
    tag_sizes,
)
from transfer_queue.errors import InvalidRequest, StorageKeyNotFoundError, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, KIND, SIZE, Bools, Ints
from transfer_queue.protocol.limits import EXTENT_BITS

_EMPTY = Partition("")


@dataclass(slots=True)
class Write:
    partition: str
    slots: Ints  # of distinct rows; applying fills in those of new rows
    is_new: Bools
    new_rows: int
    new_keys: Sequence[str | None] | None
    columns: dict[str, tuple[Ints | None, Ints]]  # which of the rows get the field (None for all), and their cells
    gets_field: Bools | slice
    tags: list[m.Tag] | None
    tag_sizes: list[int]
    live: dict[int, int]

    @property
    def large_tag_bytes(self) -> int:
        return large_tag_bytes(self.tag_sizes)

    @property
    def memory(self) -> int:
        """At most about this much is added to the controller's memory."""
        total = self.new_rows * ROW_OVERHEAD + tag_memory(self.tag_sizes)
        if self.new_keys:
            total += key_memory(list(filter(None, self.new_keys)))
        for _, cells in self.columns.values():
            total += cells.nbytes
        return total


def prepare(partitions: dict[str, Partition], commit: m.Commit) -> list[Write]:
    if not commit.puts or len({put.rows.partition for put in commit.puts}) < len(commit.puts):
        raise InvalidRequest("a commit must name each of its partitions once")
    return [_prepare(partitions.get(put.rows.partition, _EMPTY), put, commit.extents) for put in commit.puts]


def missing_rows(rows: m.Selection, found: Bools) -> StorageKeyNotFoundError:
    if rows.keys is not None:
        keys = list(dict.fromkeys(key for key, there in zip(rows.keys, found.tolist()) if not there))
        return StorageKeyNotFoundError(f"keys not found in partition {rows.partition!r}: {some(keys)}")
    ids = c.ints(rows.ids or b"")[~found].tolist()
    return StorageKeyNotFoundError(f"rows not found in partition {rows.partition!r}, or cleared from it: {some(ids)}")


def _prepare(partition: Partition, put: m.Put, extents: list[m.StoredExtent]) -> Write:
    rows, tags = put.rows, put.tags
    slots, found = _resolve(partition, put)
    if any(packed.rows > put.count for packed in put.columns.values()):
        raise InvalidRequest(f"a put's fields must each have {put.count} rows")
    columns = {field: c.unpack(packed) for field, packed in put.columns.items()}
    if any(len(cells) != put.count for cells in columns.values()) or (tags is not None and len(tags) != put.count):
        raise InvalidRequest(f"a put's fields and tags must each have {put.count} rows")
    if rows.ids is not None and not (slots[1:] > slots[:-1]).all():
        # A row that is named twice takes its last values.
        kept = np.sort(len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1])
        slots, found, columns = slots[kept], found[kept], {field: cells[kept] for field, cells in columns.items()}
        tags = tags and [tags[position] for position in kept.tolist()]

    written: dict[str, tuple[Ints | None, Ints]] = {}
    for field, cells in columns.items():
        if np.count_nonzero(cells[:, KIND]) == len(cells):
            written[field] = None, cells.copy()
        elif len(positions := cells[:, KIND].nonzero()[0]):
            written[field] = positions, cells[positions]
    gets_field: Bools | slice = slice(None)
    if all(positions is not None for positions, _ in written.values()):
        gets_field = np.zeros(len(slots), bool)
        for some_rows, _ in written.values():
            gets_field[some_rows] = True

    new_keys = None
    if rows.keys is not None:
        new_keys = [key for key, there in zip(_key_of_each_row(put), found.tolist()) if not there]
    new_rows = len(slots) - int(np.count_nonzero(found))
    live = _referred([cells for _, cells in written.values()], extents)
    return Write(
        rows.partition, slots, ~found, new_rows, new_keys, written, gets_field, tags, tag_sizes(tags or ()), live
    )


def _resolve(partition: Partition, put: m.Put) -> tuple[Ints, Bools]:
    rows = put.rows
    if not put.count:
        raise InvalidRequest("a put needs at least one row")
    if rows.keys is None and rows.ids is None:
        return np.zeros(put.count, np.int64), np.zeros(put.count, bool)
    if rows.keys is not None and len(set(rows.keys)) < len(rows.keys):
        repeated = [key for key, count in Counter(rows.keys).items() if count > 1]
        raise InvalidRequest(f"Got duplicated keys in one put: {some(repeated)}")
    slots, found = partition.select(rows)
    if put.has_key is not None:
        slots, found = _with_keyless_rows(put, slots, found)
    if len(slots) != put.count:
        raise InvalidRequest(f"the put has {put.count} rows, but names {len(slots)}")
    if rows.keys is None and not found.all():
        raise missing_rows(rows, found)
    return slots, found


def _with_keyless_rows(put: m.Put, keyed_slots: Ints, keyed_found: Bools) -> tuple[Ints, Bools]:
    has_key = np.frombuffer(put.has_key or b"", np.uint8) != 0
    if put.rows.keys is None or np.count_nonzero(has_key) != len(put.rows.keys):
        raise InvalidRequest("a put must have a key for each row that it marks as having one")
    slots = np.zeros(len(has_key), np.int64)
    slots[has_key] = keyed_slots
    found = np.zeros(len(has_key), bool)
    found[has_key] = keyed_found
    return slots, found


def _key_of_each_row(put: m.Put) -> Sequence[str | None]:
    keys = put.rows.keys or []
    if put.has_key is None:
        return keys
    remaining = iter(keys)
    return [next(remaining) if has_key else None for has_key in put.has_key]


def _referred(columns: list[Ints], extents: list[m.StoredExtent]) -> dict[int, int]:
    for cells in columns:
        numbers = cells[0].tolist() if len(cells) == 1 else [cells[:, ADDRESS].max(), cells[:, SIZE].max(), cells.min()]
        if min(numbers) < 0 or max(numbers[: SIZE + 1]) > len(extents) << EXTENT_BITS:
            raise InvalidRequest("a cell lies outside the put's extents")
    live = c.bytes_by_extent(columns)
    if max(live, default=-1) >= len(extents):
        raise InvalidRequest("a cell lies outside the put's extents")
    return live
