"""How one field of one row, a cell, is described.

A column of cells is an int64 matrix with a line per row: address, size, kind, then the shape.
An address is an extent's id followed by an offset. One put's extents have consecutive ids,
so a cell may run on from one into the next.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, MAX_RANK
from transfer_queue.protocol.messages import Cells

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Objects = NDArray[np.object_]

ADDRESS, SIZE, KIND, SHAPE = range(4)
LOST = -1  # the address of a cell whose bytes are gone

# A type's position is its code in checkpoints: only append.
TYPES: tuple[tuple[str, int], ...] = (
    ("absent", 0), ("msgpack", 1), ("pickle", 1), ("bool", 1), ("uint8", 1), ("uint16", 2), ("uint32", 4),
    ("uint64", 8), ("int8", 1), ("int16", 2), ("int32", 4), ("int64", 8), ("float16", 2), ("float32", 4),
    ("float64", 8), ("complex64", 8), ("complex128", 16), ("bfloat16", 2), ("complex32", 4), ("float8_e4m3fn", 1),
    ("float8_e4m3fnuz", 1), ("float8_e5m2", 1), ("float8_e5m2fnuz", 1), ("float8_e8m0fnu", 1),
    ("float4_e2m1fn_x2", 1),
)  # fmt: skip
ABSENT, MSGPACK, PICKLE = range(3)
CODES = {name: code for code, (name, _) in enumerate(TYPES)}

NOTHING: Ints = np.zeros(0, np.int64)


def make_kind(code: int, rank: int = 0, nested_axis: int | None = None, shared_by: int = 0) -> int:
    """`nested_axis` is the ragged axis of the nested tensor written; `shared_by` counts rows with the same bytes."""
    return code | rank << 8 | (0 if nested_axis is None else nested_axis + 1) << 16 | shared_by << 24


# These four take a kind or an array of kinds.
def code_of(kind: Any) -> Any:
    return kind & 255


def rank_of(kind: Any) -> Any:
    return kind >> 8 & 255


def nested_axis_of(kind: Any) -> Any:
    """-1 if the cell was not written nested."""
    return (kind >> 16 & 255) - 1


def shared_by(kind: Any) -> Any:
    return kind >> 24


def dtype_of(kind: int) -> str | None:
    """The name of a tensor's dtype; None for an object."""
    code: int = code_of(kind)
    return TYPES[code][0] if code > PICKLE else None


def shape_of(cell: Sequence[int]) -> tuple[int, ...]:
    return tuple(cell[SHAPE : SHAPE + rank_of(cell[KIND])])


def weight(cells: Ints) -> int:
    """The bytes that these cells account for: each pays its share of a shared value."""
    if len(cells) == 1:
        return int(cells.item(SIZE) // max(shared_by(cells.item(KIND)), 1))
    if not shared_by(cells[:, KIND].max(initial=0)):
        return int(cells[:, SIZE].sum())
    return int((cells[:, SIZE] // np.maximum(shared_by(cells[:, KIND]), 1)).sum())


def uniform(values: NDArray[Any]) -> bool:
    """Whether all lines are equal."""
    return len(values) < 2 or bool((values == values[0]).all())


def pack(cells: Ints, varying: int = 0) -> Cells:
    return Cells(cells.tobytes(), cells.shape[1], varying)


def pack_briefly(cells: Ints) -> Cells:
    """A dense tensor's column is all in its first cell, and most of a put's cost would be sending the rest."""
    rows, packed = len(cells), pack(cells)
    evenly_spaced = rows > 16 and cells[-1, ADDRESS] - cells[0, ADDRESS] == (rows - 1) * cells[0, SIZE]
    if evenly_spaced and repeated(cells[:1], rows).tobytes() == packed.data:
        return Cells(cells[0].tobytes(), cells.shape[1], repeat=rows)
    return packed


def repeated(cell: Ints, rows: int) -> Ints:
    """From a column of one, a column of cells like it, end to end."""
    cells = cell.repeat(rows, axis=0)
    cells[:, ADDRESS] += np.arange(rows) * cell[0, SIZE]
    return cells


def pack_sparse(cells: Ints, positions: Ints, rows: int, varying: int = 0) -> Cells:
    """A column of this many rows, of which only those at these positions have a cell."""
    return Cells(cells.tobytes(), cells.shape[1], varying, positions=positions.tobytes(), rows=rows)


def lines_of(cells: Cells) -> Ints:
    """The cells that a column holds, without saying whose they are."""
    if not SHAPE <= cells.width <= SHAPE + MAX_RANK or len(cells.data) % (8 * cells.width):
        raise InvalidRequest("a column's description is malformed")
    matrix = np.frombuffer(cells.data, np.int64).reshape(-1, cells.width)
    return repeated(matrix[:1], cells.repeat) if cells.repeat and len(matrix) else matrix


def unpack(cells: Cells) -> Ints:
    """A line for every row; zeros for one that lacks the field."""
    if cells.positions is None:
        return lines_of(cells)
    positions, lines = unpack_present(cells)
    matrix = np.zeros((cells.rows, cells.width), np.int64)
    matrix[positions] = lines
    return matrix


def unpack_present(cells: Cells) -> tuple[Ints, Ints]:
    """The positions of the rows that have the field, and their cells."""
    lines = lines_of(cells)
    if cells.positions is None:
        positions = lines[:, KIND].nonzero()[0]
        return positions, lines[positions]
    positions = ints(cells.positions)
    if len(positions) != len(lines) or not ascending(positions, cells.rows) or not lines[:, KIND].all():
        raise InvalidRequest("a column's description is malformed")
    return positions, lines


def ascending(values: Ints, limit: int) -> bool:
    """Whether each value is above the one before it, and all are from 0 up to the limit."""
    if not len(values):
        return True
    return bool(values[0] >= 0 and values[-1] < limit and (values[1:] > values[:-1]).all())


def ints(data: bytes) -> Ints:
    if len(data) % 8:
        raise InvalidRequest("a list of numbers is malformed")
    return np.frombuffer(data, np.int64)


def widen(cells: Ints, width: int) -> Ints:
    if cells.shape[1] >= width:
        return cells
    wider = np.zeros((len(cells), width), np.int64)
    wider[:, : cells.shape[1]] = cells
    return wider


def concat(columns: Sequence[Ints]) -> Ints:
    width = max(column.shape[1] for column in columns)
    return np.concatenate([widen(column, width) for column in columns])


def starts(sizes: Ints) -> Ints:
    """Where each of these lies when they are laid end to end."""
    ends: Ints = sizes.cumsum()
    return ends - sizes


def edges(breaks: Bools) -> Ints:
    """Where runs start, and where the last ends, given for each item but the first whether it starts one."""
    marks = np.ones(len(breaks) + 2, bool)
    marks[1:-1] = breaks
    return marks.nonzero()[0]


def runs(values: Ints) -> Ints:
    """The `edges` of runs of equal values."""
    return edges(values[1:] != values[:-1])


def cut(addresses: Ints, sizes: Ints, bits: int = EXTENT_BITS) -> tuple[Ints | None, Ints, Ints]:
    """Cuts non-empty ranges at extent boundaries. Gives each piece's range (None if nothing was cut), address, size."""
    extra = ((addresses & ((1 << bits) - 1)) + sizes - 1) >> bits
    if not extra.any():
        return None, addresses, sizes
    owner = np.repeat(np.arange(len(sizes)), extra + 1)
    extent = (addresses >> bits)[owner] + np.arange(len(owner)) - starts(extra + 1)[owner]
    first = np.maximum(addresses[owner], extent << bits)
    last = np.minimum((addresses + sizes)[owner], (extent + 1) << bits)
    return owner, first, last - first


def bytes_by_extent(columns: Sequence[Ints]) -> dict[int, int]:
    """How many bytes of each extent these cells refer to."""
    totals: dict[int, int] = {}
    if sum(map(len, columns)) <= 32:  # numpy's fixed costs would dominate
        for address, size, *_ in (cell for column in columns for cell in column.tolist()):
            while size:
                piece = min(size, EXTENT_BYTES - address % EXTENT_BYTES)
                totals[address >> EXTENT_BITS] = totals.get(address >> EXTENT_BITS, 0) + piece
                address, size = address + piece, size - piece
        return totals
    addresses, sizes = ranges(columns)
    _, addresses, sizes = cut(addresses, sizes)
    extents = addresses >> EXTENT_BITS
    firsts = runs(extents)[:-1]
    for extent, size in zip(extents[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()) if len(sizes) else ():
        totals[extent] = totals.get(extent, 0) + size
    return totals


def touching(cells: Ints, extent_ids: Sequence[int]) -> Bools:
    """Which cells have bytes in one of these extents."""
    wanted = np.sort(np.array(extent_ids, np.int64))
    first, last = cells[:, ADDRESS] >> EXTENT_BITS, (cells[:, ADDRESS] + cells[:, SIZE] - 1) >> EXTENT_BITS
    return (wanted.searchsorted(first) < wanted.searchsorted(last, "right")) & (cells[:, SIZE] > 0)


def ranges(columns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """The addresses and sizes of the cells that hold bytes."""
    addresses = np.concatenate([NOTHING, *(column[:, ADDRESS] for column in columns)])
    sizes = np.concatenate([NOTHING, *(column[:, SIZE] for column in columns)])
    return (addresses, sizes) if sizes.all() else (addresses[sizes > 0], sizes[sizes > 0])


def distinct_ranges(columns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """As `ranges`, in address order and with shared values once: what a move or a checkpoint copies."""
    addresses, sizes = ranges(columns)
    addresses, first = np.unique(addresses, return_index=True)
    return addresses, sizes[first]


def find(haystack: Ints, needles: Ints) -> tuple[Ints, Bools]:
    """The positions of values in a sorted array, and which of them are there."""
    if not len(haystack):
        return np.zeros(len(needles), np.int64), np.zeros(len(needles), bool)
    at = np.minimum(haystack.searchsorted(needles), len(haystack) - 1)
    return at, haystack[at] == needles


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """The array, or a copy with at least this many lines; new ones are zero, or None."""
    if length <= len(array):
        return array
    shape = (max(length, 2 * len(array)), *array.shape[1:])
    larger = np.empty(shape, object) if array.dtype == object else np.zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger
