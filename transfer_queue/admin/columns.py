"""Building a `Column` from raw bytes and taking one apart, for a tool that reads and writes files of rows.

A column packs each cell's type into the bits of one number. These functions keep that layout private.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transfer_queue.codec.column import Column
from transfer_queue.protocol import cells as c

# Every dtype that a stored tensor can have, and the bytes that one value of it takes.
DTYPE_SIZES: dict[str, int] = dict(c.TYPES[c.PICKLE + 1 :])


class CellType(NamedTuple):
    """What a cell holds: a tensor if it has a `dtype`, and otherwise a pickle or a plain value."""

    dtype: str | None = None
    rank: int = 0
    nested_axis: int | None = None  # the ragged axis, if the cell was written as part of a nested tensor
    is_pickle: bool = False


class RawCell(NamedTuple):
    """A cell as it is stored. The `data` of a plain value is its msgpack."""

    type: CellType
    shape: tuple[int, ...]
    data: memoryview


def cell_types(column: Column) -> set[CellType]:
    """The types of the column's cells. Rows that lack the field don't count."""
    kinds = np.unique(column.cells[column.present, c.KIND])
    return {_type_of(kind) for kind in kinds.tolist()}


def raw_cells(column: Column) -> Iterator[RawCell]:
    """The cell of each row that has the field, in order."""
    data = column.joined().data
    types: dict[int, CellType] = {}
    for cell in column.cells[column.present].tolist():
        kind = cell[c.KIND]
        if kind not in types:
            types[kind] = _type_of(kind)
        start = cell[c.ADDRESS]
        yield RawCell(types[kind], c.shape_of(cell), data[start : start + cell[c.SIZE]])


def tensor_column(data: memoryview, dtype: str, shapes: NDArray[np.int64], nested_axis: int | None = None) -> Column:
    """A column with a tensor for each line of `shapes`. Their values lie end to end in the bytes of `data`."""
    value_size = DTYPE_SIZES[dtype]
    # Floats don't wrap around, as integers would if a damaged file gave huge shapes.
    total_size = shapes.prod(axis=1, dtype=float).sum() * value_size
    if (shapes < 0).any() or total_size != len(data):
        raise ValueError("the shapes of a field don't match its values")

    rows, rank = shapes.shape
    cells = np.empty((rows, c.SHAPE + rank), np.int64)
    cells[:, c.SIZE] = shapes.prod(axis=1) * value_size
    cells[:, c.ADDRESS] = c.starts(cells[:, c.SIZE])
    cells[:, c.KIND] = c.make_kind(c.CODES[dtype], rank, nested_axis)
    cells[:, c.SHAPE :] = shapes
    return Column(cells, [data])


def _type_of(kind: int) -> CellType:
    nested_axis = c.nested_axis_of(kind)
    if nested_axis < 0:
        nested_axis = None
    return CellType(c.dtype_of(kind), c.rank_of(kind), nested_axis, is_pickle=c.code_of(kind) == c.PICKLE)
