"""Checking a commit and working out its effect. This changes nothing, and once it has passed, applying can't fail."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transfer_queue.controller.state.labels import encode_tags, key_memory, large_tag_bytes
from transfer_queue.controller.state.partition import ROW_OVERHEAD, Partition
from transfer_queue.controller.state.tally import Tally, tally
from transfer_queue.errors import InvalidRequest, StorageKeyNotFoundError, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import KIND, Bools, Ints
from transfer_queue.protocol.limits import EXTENT_BITS

_NEW_PARTITION = Partition("")


class NewCells(NamedTuple):
    positions: Ints | None  # which of the put's rows get the field; None if all do
    cells: Ints
    tally: Tally


@dataclass(slots=True)
class PreparedPut:
    """The part of a commit that is for one partition. Each of its rows appears once."""

    partition: str
    slots: Ints  # applying the put fills in those of new rows
    is_new: Bools
    new_rows: int
    new_keys: Sequence[str | None] | None
    columns: dict[str, NewCells]
    gets_field: Bools | None  # which rows get at least one field; None if all do
    tags: list[m.Tag] | None
    encoded_tags: list[bytes]
    large_tag_bytes: int
    referred: dict[int, int]  # by an extent's position in the commit, how many of its bytes the cells refer to

    @property
    def is_all_new(self) -> bool:
        return self.new_rows == len(self.slots)

    def nbytes(self) -> int:
        """Its data: its fields, and its large tags."""
        return self.large_tag_bytes + sum(column.tally.nbytes for column in self.columns.values())

    def memory(self) -> int:
        """At most about this much is added to the controller's memory."""
        total = self.new_rows * ROW_OVERHEAD + sum(map(len, self.encoded_tags))
        if self.new_keys:
            keys = list(filter(None, self.new_keys))
            total += key_memory(len(keys), sum(map(len, keys)))
        for column in self.columns.values():
            total += column.cells.nbytes
        return total


def prepare(partitions: dict[str, Partition], commit: m.Commit) -> list[PreparedPut]:
    names = {put.rows.partition for put in commit.puts}
    if not commit.puts or len(names) < len(commit.puts):
        raise InvalidRequest("a commit must name each of its partitions once")
    return [
        _prepare(partitions.get(put.rows.partition, _NEW_PARTITION), put, len(commit.extents)) for put in commit.puts
    ]


def missing_rows(rows: m.Selection, found: Bools) -> StorageKeyNotFoundError:
    if rows.keys is not None:
        keys = list(dict.fromkeys(key for key, exists in zip(rows.keys, found.tolist()) if not exists))
        return StorageKeyNotFoundError(f"keys not found in partition {rows.partition!r}: {some(keys)}")
    ids = c.ints(rows.ids or b"")[~found].tolist()
    return StorageKeyNotFoundError(f"rows not found in partition {rows.partition!r}, or cleared from it: {some(ids)}")


def _prepare(partition: Partition, put: m.Put, extent_count: int) -> PreparedPut:
    slots, exists = _find_rows(partition, put)
    cells_by_field = _unpack_columns(put)
    tags = put.tags
    if tags is not None and len(tags) != put.count:
        raise InvalidRequest(f"a put's fields and tags must each have {put.count} rows")

    may_repeat_a_row = put.rows.ids is not None and not (slots[1:] > slots[:-1]).all()
    if may_repeat_a_row:
        kept = _last_of_each(slots)
        slots = slots[kept]
        exists = exists[kept]
        cells_by_field = {field: cells[kept] for field, cells in cells_by_field.items()}
        if tags:
            tags = [tags[position] for position in kept.tolist()]

    columns = _present_cells(cells_by_field)
    encoded_tags = encode_tags(tags or ())
    return PreparedPut(
        partition=put.rows.partition,
        slots=slots,
        is_new=~exists,
        new_rows=len(slots) - int(np.count_nonzero(exists)),
        new_keys=_new_keys(put, exists),
        columns=columns,
        gets_field=_rows_that_get_a_field(columns, len(slots)),
        tags=tags,
        encoded_tags=encoded_tags,
        large_tag_bytes=large_tag_bytes(list(map(len, encoded_tags))),
        referred=_bytes_referred(columns, extent_count),
    )


# The rows


def _find_rows(partition: Partition, put: m.Put) -> tuple[Ints, Bools]:
    """A slot for each of the put's rows, and whether the row exists already."""
    rows = put.rows
    if not put.count:
        raise InvalidRequest("a put needs at least one row")
    if rows.keys is None and rows.ids is None:
        return np.zeros(put.count, np.int64), np.zeros(put.count, bool)
    if rows.keys is not None:
        _check_distinct(rows.keys)
    slots, exists = partition.select(rows)
    if put.has_key is not None:
        slots, exists = _with_keyless_rows(put, slots, exists)
    if len(slots) != put.count:
        raise InvalidRequest(f"the put has {put.count} rows, but names {len(slots)}")
    if rows.keys is None and not exists.all():  # a put by key creates its row, but an id is never given anew
        raise missing_rows(rows, exists)
    return slots, exists


def _check_distinct(keys: list[str]) -> None:
    if len(set(keys)) < len(keys):
        repeated = [key for key, count in Counter(keys).items() if count > 1]
        raise InvalidRequest(f"Got duplicated keys in one put: {some(repeated)}")


def _with_keyless_rows(put: m.Put, keyed_slots: Ints, keyed_exists: Bools) -> tuple[Ints, Bools]:
    has_key = np.frombuffer(put.has_key or b"", np.uint8) != 0
    if put.rows.keys is None or np.count_nonzero(has_key) != len(put.rows.keys):
        raise InvalidRequest("a put must have a key for each row that it marks as having one")
    slots = np.zeros(len(has_key), np.int64)
    slots[has_key] = keyed_slots
    exists = np.zeros(len(has_key), bool)
    exists[has_key] = keyed_exists
    return slots, exists


def _last_of_each(slots: Ints) -> Ints:
    """The position at which each slot last appears, ascending. A row that is named twice takes its last values."""
    _, positions_from_the_end = np.unique(slots[::-1], return_index=True)
    return np.sort(len(slots) - 1 - positions_from_the_end)


def _new_keys(put: m.Put, exists: Bools) -> list[str | None] | None:
    if put.rows.keys is None:
        return None
    keys: Sequence[str | None] = put.rows.keys
    if put.has_key is not None:
        spread = np.empty(put.count, object)  # None for a row that has no key
        spread[np.frombuffer(put.has_key, np.uint8) != 0] = keys
        keys = spread.tolist()
    if not np.count_nonzero(exists):
        return list(keys)
    return [key for key, row_exists in zip(keys, exists.tolist()) if not row_exists]


# The cells


def _unpack_columns(put: m.Put) -> dict[str, Ints]:
    cells_by_field = {}
    for field, packed in put.columns.items():
        if packed.rows <= put.count:  # checked first, because unpacking allocates for that many
            cells = c.unpack(packed)
            if len(cells) == put.count:
                cells_by_field[field] = cells
                continue
        raise InvalidRequest(f"a put's fields and tags must each have {put.count} rows")
    return cells_by_field


def _present_cells(cells_by_field: dict[str, Ints]) -> dict[str, NewCells]:
    """Leaves out the rows that lack a field, and a field that every row lacks."""
    columns = {}
    for field, cells in cells_by_field.items():
        present = np.count_nonzero(cells[:, KIND])
        if present == len(cells):
            columns[field] = NewCells(None, cells.copy(), tally(cells))  # applying the put changes the addresses
        elif present:
            positions = cells[:, KIND].nonzero()[0]
            present_cells = cells[positions]
            columns[field] = NewCells(positions, present_cells, tally(present_cells))
    return columns


def _rows_that_get_a_field(columns: dict[str, NewCells], rows: int) -> Bools | None:
    for column in columns.values():
        if column.positions is None:
            return None
    gets_field = np.zeros(rows, bool)
    for column in columns.values():
        gets_field[column.positions] = True
    return gets_field


def _bytes_referred(columns: dict[str, NewCells], extent_count: int) -> dict[int, int]:
    for column in columns.values():
        # First that no number is absurd, since adding up a cell's extents takes time in proportion to its size.
        if column.tally.least < 0 or column.tally.farthest > extent_count << EXTENT_BITS:
            raise InvalidRequest("a cell lies outside the put's extents")
    referred = c.bytes_by_extent([column.cells for column in columns.values()])
    if max(referred, default=-1) >= extent_count:
        raise InvalidRequest("a cell lies outside the put's extents")
    return referred
