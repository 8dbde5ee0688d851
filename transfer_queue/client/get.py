"""A get: ask the controller where the rows' cells are, and copy or map their bytes from the units.

Extents never change, so a get needs no lock. But a row may be overwritten or moved between the two steps, and its old
extent freed. The get then starts again. It also does so, until its deadline, while a unit that it needs is away.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Backoff, Op
from transfer_queue.client.mapped_reads import SMALLEST_MAPPED_FIELD
from transfer_queue.client.ranges import BUFFER_BITS
from transfer_queue.client.read_extents import ExtentMissing, read_cells, read_ranges
from transfer_queue.client.row_set import RowSet
from transfer_queue.client.session import Session
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.column import Column, arrange
from transfer_queue.errors import TimedOut, UnitUnavailable, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, KIND, SIZE, Ints
from transfer_queue.runtime import buffers
from transfer_queue.runtime.buffers import Buffer

_ROW_ID_BYTES = 8


@dataclass(slots=True)
class LocatedColumn:
    """Where one field of the rows is stored."""

    cells: Ints
    varying: int  # A bit for each axis on which the partition's whole column varies.

    @property
    def kinds(self) -> Ints:
        """A number for each row, which is 0 if the row lacks the field."""
        return self.cells[:, KIND]


LocatedColumns = dict[str, LocatedColumn]
# Is given a field's name, its cells, its `varying` and a size in bytes. Returns the buffer to read the field into.
Allocator = Callable[[str, Ints, int, int], Buffer]


def _allocate_on_host(field: str, cells: Ints, varying: int, size: int) -> Buffer:
    return buffers.allocate(size)


def get(
    session: Session,
    rows: RowSet,
    fields: list[str] | None,
    deadline: Deadline,
    choose: Callable[[LocatedColumns], LocatedColumns],
    allocate: Allocator = _allocate_on_host,
    with_labels: bool = False,
) -> Op[Batch]:
    """Reads these fields of the rows, or all their fields.

    `choose` sees which rows have which fields. It returns the columns to read, or raises. `with_labels` also fetches
    the keys and tags, and is only for rows of one partition.
    """
    started = time.monotonic()
    tries = Backoff(deadline)
    request = m.Locate(rows.selections, fields, rows.epoch, with_labels=with_labels)
    try:
        while True:
            located: m.Located = yield from session.call(request, m.Located, deadline)
            chosen = choose(_columns_in_order(rows, located.rows))
            try:
                columns = _read_columns(
                    session, chosen, located.extents, allocate, deadline, is_first_try=request.hold is None
                )
                break
            except ExtentMissing as missing:
                if not (yield from tries.pause()):
                    raise _why_unread(rows, missing) from None
            # Some of what was copied may be older than the rest, so everything is read again. This time the controller
            # holds the extents, or a row that is overwritten often could outrun a long read for ever.
            if request.hold is None:
                request.hold = session.new_number()
    finally:
        if request.hold is not None:
            session.notify(m.ReleaseHold(request.hold))
    session.record_time("get", started)
    return _as_batch(located.rows, columns)


def _columns_in_order(rows: RowSet, located: list[m.Rows]) -> LocatedColumns:
    """The controller answers partition by partition. This puts each field's cells back in the caller's order."""
    if rows.positions is None:
        return {field: LocatedColumn(c.unpack(packed), packed.varying) for field, packed in located[0].columns.items()}

    columns: LocatedColumns = {}
    size = sum(map(len, rows.positions))
    for partition_rows, positions in zip(located, rows.positions):
        for field, packed in partition_rows.columns.items():
            if field not in columns:
                columns[field] = LocatedColumn(Column.absent(size).cells, varying=0)
            column = columns[field]
            column.cells = c.widen(column.cells, packed.width)
            column.cells[positions, : packed.width] = c.unpack(packed)
            column.varying |= packed.varying
    return columns


def _read_columns(
    session: Session,
    located: LocatedColumns,
    extents: dict[int, m.StoredExtent],
    allocate: Allocator,
    deadline: Deadline,
    is_first_try: bool,
) -> dict[str, Column]:
    """Reads each field into one buffer. The cells of the columns that it returns have addresses in those buffers."""
    if not located:
        return {}
    if _is_one_small_row(located):
        return _read_one_row(session, located, extents, allocate, deadline)

    cells_by_field = {}
    field_buffers: list[Buffer] = []
    ranges_by_field = []
    for field, stored in located.items():
        cells = stored.cells.copy()
        addresses, sizes, offsets, total = arrange(cells)
        places = offsets + (len(field_buffers) << BUFFER_BITS)
        ranges_by_field.append((addresses, sizes, places))
        field_buffers.append(allocate(field, stored.cells, stored.varying, total))
        cells_by_field[field] = cells
    if len(ranges_by_field) == 1:
        addresses, sizes, places = ranges_by_field[0]
    else:
        addresses, sizes, places = map(np.concatenate, zip(*ranges_by_field))
    read_ranges(
        session, field_buffers, addresses, sizes, places, extents, deadline, may_map=True, may_use_spares=is_first_try
    )
    columns = {}
    for (field, cells), buffer in zip(cells_by_field.items(), field_buffers):
        columns[field] = Column(cells, [buffer], located[field].varying)
    return columns


def _is_one_small_row(located: LocatedColumns) -> bool:
    for stored in located.values():
        if len(stored.cells) != 1 or stored.cells.item(SIZE) >= SMALLEST_MAPPED_FIELD:
            return False
    return True


def _read_one_row(
    session: Session,
    located: LocatedColumns,
    extents: dict[int, m.StoredExtent],
    allocate: Allocator,
    deadline: Deadline,
) -> dict[str, Column]:
    """The fast path for one row. A single cell needs no arranging, and numpy's fixed costs would be most of the get."""
    columns = {}
    wanted = []
    for field, stored in located.items():
        address = stored.cells.item(ADDRESS)
        size = stored.cells.item(SIZE)
        buffer = allocate(field, stored.cells, stored.varying, size)
        cells = stored.cells.copy()
        cells[0, ADDRESS] = 0
        columns[field] = Column(cells, [buffer], stored.varying)
        if size:
            wanted.append((buffer, address))
    read_cells(session, wanted, extents, deadline)
    return columns


def _as_batch(located: list[m.Rows], columns: dict[str, Column]) -> Batch:
    size = sum(len(rows.ids) for rows in located) // _ROW_ID_BYTES
    batch = Batch(size, columns, located[0].keys)
    if located[0].tags is not None:
        batch.tags = [tag or {} for tag in located[0].tags]
    return batch


def _why_unread(rows: RowSet, missing: ExtentMissing) -> Exception:
    selection = rows.selections[0]
    keys_or_ids = selection.keys or c.ints(selection.ids or b"").tolist()
    named = f"{some(keys_or_ids)} of {selection.partition!r}"
    if missing.silent_unit is None:
        return TimedOut(f"rows {named} kept changing while they were read")
    return UnitUnavailable(f"{missing.silent_unit!r} does not answer, and has the only copy of some of rows {named}")
