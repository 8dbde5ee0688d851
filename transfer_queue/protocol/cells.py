"""Describes cells: where each one's bytes are, and what they mean. A cell is one field of one row.

The cells of a field are described by an int64 matrix with a line for each row. For example, two float32 tensors of
the shapes (2, 3) and (5, 3), and then a row that lacks the field, are:

    ADDRESS  SIZE  KIND                            SHAPE...
    0        24    make_kind(CODES["float32"], 2)  2  3
    24       60    make_kind(CODES["float32"], 2)  5  3
    0        0     ABSENT                          0  0

In the store, an address has an extent's id in its high bits and an offset into that extent in its low bits. The extents
of one put have consecutive ids, so a cell may run on from one extent into the next.
"""

import contextlib
import math
import mmap
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, MAX_RANK
from transfer_queue.protocol.messages import Cells

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# The positions in a cell's line. The shape takes up the rest of the line.
ADDRESS = 0
SIZE = 1
KIND = 2
SHAPE = 3

LOST = -1  # the address of a cell whose bytes are gone


class StoredType(NamedTuple):
    """A way to store a value: as msgpack, as a pickle, or as a tensor of some dtype."""

    name: str
    itemsize: int


# A type's position here is its code. Checkpoints hold the codes, so add new types only at the end.
TYPES = (
    StoredType("absent", 0),
    StoredType("msgpack", 1),
    StoredType("pickle", 1),
    StoredType("bool", 1),
    StoredType("uint8", 1),
    StoredType("uint16", 2),
    StoredType("uint32", 4),
    StoredType("uint64", 8),
    StoredType("int8", 1),
    StoredType("int16", 2),
    StoredType("int32", 4),
    StoredType("int64", 8),
    StoredType("float16", 2),
    StoredType("float32", 4),
    StoredType("float64", 8),
    StoredType("complex64", 8),
    StoredType("complex128", 16),
    StoredType("bfloat16", 2),
    StoredType("complex32", 4),
    StoredType("float8_e4m3fn", 1),
    StoredType("float8_e4m3fnuz", 1),
    StoredType("float8_e5m2", 1),
    StoredType("float8_e5m2fnuz", 1),
    StoredType("float8_e8m0fnu", 1),
    StoredType("float4_e2m1fn_x2", 1),
)
CODES = {cell_type.name: code for code, cell_type in enumerate(TYPES)}
ABSENT = CODES["absent"]
MSGPACK = CODES["msgpack"]
PICKLE = CODES["pickle"]
FIRST_DTYPE = CODES["bool"]  # a cell with this code or a higher one is a tensor
FIRST_DTYPE_NOT_IN_NUMPY = CODES["bfloat16"]

NOTHING: Ints = np.zeros(0, np.int64)
NOT_NESTED = -1

# From its lowest byte up, a kind holds the code, the rank, and the nested axis plus one. The rest is `shared_by`.
_BYTE = 0xFF
_TWO_BYTES = 0xFFFF
_RANK_SHIFT = 8
_NESTED_AXIS_SHIFT = 16
_SHARED_BY_SHIFT = 24

_INT_BYTES = 8
_FEW_ROWS_TO_SEND = 16  # so few cells are sent in full, without looking for a pattern in them
_FEW_RANGES = 24  # for so few, numpy's fixed costs would be more than a loop in Python

_LEAST_BYTES_TO_RESERVE = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20
_BYTES_RESERVED = 2 << 30
_MAP_NORESERVE = 0x4000  # `mmap` names it only from Python 3.13
_random = random.Random()


def make_kind(code: int, rank: int = 0, nested_axis: int | None = None, shared_by: int = 0) -> int:
    """Packs what a cell's bytes mean into one number.

    `nested_axis` is the ragged axis, if the cell was written as a row of a nested tensor. `shared_by` is the number of
    rows that have these same bytes, if the value was written once for all of them.
    """
    kind = code | (rank << _RANK_SHIFT) | (shared_by << _SHARED_BY_SHIFT)
    if nested_axis is not None:
        kind |= (nested_axis + 1) << _NESTED_AXIS_SHIFT
    return kind


# Each of the next five functions takes a kind, or an array of kinds.
def code_of(kind: Any) -> Any:
    return kind & _BYTE


def rank_of(kind: Any) -> Any:
    return (kind >> _RANK_SHIFT) & _BYTE


def code_and_rank_of(kind: Any) -> Any:
    """Both as one number, so that they can be compared in one step."""
    return kind & _TWO_BYTES


def nested_axis_of(kind: Any) -> Any:
    """The ragged axis of the nested tensor that the cell was written in, or else NOT_NESTED."""
    return ((kind >> _NESTED_AXIS_SHIFT) & _BYTE) - 1


def shared_by(kind: Any) -> Any:
    return kind >> _SHARED_BY_SHIFT


def dtype_of(kind: int) -> str | None:
    """The name of a tensor's dtype, or None if the cell is not a tensor."""
    code: int = code_of(kind)
    if code < FIRST_DTYPE:
        return None
    return TYPES[code].name


def shape_of(cell: Sequence[int]) -> tuple[int, ...]:
    return tuple(cell[SHAPE : SHAPE + rank_of(cell[KIND])])


def weight(cells: Ints) -> int:
    """The bytes that these cells account for. The size of a shared value is split among the rows that share it."""
    any_shared = shared_by(cells[:, KIND].max(initial=0))
    if not any_shared:
        return int(cells[:, SIZE].sum())
    sharers = np.maximum(shared_by(cells[:, KIND]), 1)
    return int((cells[:, SIZE] // sharers).sum())


def uniform(values: NDArray[Any]) -> bool:
    """Whether all lines are equal."""
    return len(values) < 2 or not np.count_nonzero(values != values[0])


def pack(cells: Ints, varying: int = 0) -> Cells:
    """The matrix in the form that a message carries."""
    return Cells(cells.tobytes(), cells.shape[1], varying)


def pack_briefly(cells: Ints) -> Cells:
    """As `pack`, but sends only the first cell if the others follow from it, as a dense tensor's do.

    Sending the others would be most of the cost of such a put.
    """
    rows = len(cells)
    packed = pack(cells)
    if rows <= _FEW_ROWS_TO_SEND:
        return packed
    # This quick test rules out most other columns, before all the cells are compared.
    last_is_in_step = cells[-1, ADDRESS] - cells[0, ADDRESS] == (rows - 1) * cells[0, SIZE]
    if last_is_in_step and repeated(cells[:1], rows).tobytes() == packed.data:
        return Cells(cells[0].tobytes(), cells.shape[1], repeat=rows)
    return packed


def repeated(cell: Ints, rows: int) -> Ints:
    """Given a matrix of one cell, returns this many cells like it, whose bytes lie end to end."""
    cells = cell.repeat(rows, axis=0)
    cells[:, ADDRESS] += np.arange(rows) * cell[0, SIZE]
    return cells


def pack_sparse(cells: Ints, positions: Ints, rows: int, varying: int = 0) -> Cells:
    """Packs a column of this many rows, of which only those at these positions have a cell."""
    return Cells(cells.tobytes(), cells.shape[1], varying, positions=positions.tobytes(), rows=rows)


def lines_of(cells: Cells) -> Ints:
    """The cells that a packed column holds. If it is sparse, there is no line for a row that lacks the field."""
    width_is_valid = SHAPE <= cells.width <= SHAPE + MAX_RANK
    if not width_is_valid or len(cells.data) % (_INT_BYTES * cells.width):
        raise InvalidRequest("a column's description is malformed")
    matrix = np.frombuffer(cells.data, np.int64).reshape(-1, cells.width)
    if cells.repeat and len(matrix):
        return repeated(matrix[:1], cells.repeat)
    return matrix


def unpack(cells: Cells) -> Ints:
    """The matrix of a packed column, with a line for every row. A row that lacks the field has zeros."""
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
    """The int64 numbers that a message carries as bytes."""
    if len(data) % _INT_BYTES:
        raise InvalidRequest("a list of numbers is malformed")
    return np.frombuffer(data, np.int64)


def widen(cells: Ints, width: int) -> Ints:
    """The matrix with at least this width, to make room for shapes of a higher rank."""
    if cells.shape[1] >= width:
        return cells
    wider = np.zeros((len(cells), width), np.int64)
    wider[:, : cells.shape[1]] = cells
    return wider


def concat(columns: Sequence[Ints]) -> Ints:
    width = max(column.shape[1] for column in columns)
    return np.concatenate([widen(column, width) for column in columns])


def starts(sizes: Ints) -> Ints:
    """Where ranges of these sizes start when they are laid end to end: [3, 2, 4] gives [0, 3, 5]."""
    ends: Ints = sizes.cumsum()
    return ends - sizes


def edges(breaks: Bools) -> Ints:
    """Where each run of items starts, and then where the last run ends.

    `breaks[i]` says whether a new run starts after item `i`. For four items, [False, True, False] gives [0, 2, 4].
    """
    marks = np.empty(len(breaks) + 2, bool)
    marks[0] = True
    marks[-1] = True
    marks[1:-1] = breaks
    return marks.nonzero()[0]


def runs(values: Ints) -> Ints:
    """The `edges` of the runs of equal values: [7, 7, 9, 9] gives [0, 2, 4]."""
    return edges(values[1:] != values[:-1])


def cut(addresses: Ints, sizes: Ints, bits: int = EXTENT_BITS) -> tuple[Ints | None, Ints, Ints]:
    """Cuts ranges, none of them empty, into pieces that each lie within one extent of `2 ** bits` bytes.

    Returns three arrays with an item for each piece: the position of the range that it came from, its address, and its
    size. The first is None if no range had to be cut.
    """
    offsets = addresses & ((1 << bits) - 1)
    cuts = (offsets + sizes - 1) >> bits
    if not cuts.any():
        return None, addresses, sizes
    pieces = cuts + 1
    range_of_piece = np.repeat(np.arange(len(sizes)), pieces)
    number_in_range = np.arange(len(range_of_piece)) - starts(pieces)[range_of_piece]
    extent_ids = (addresses >> bits)[range_of_piece] + number_in_range
    piece_starts = np.maximum(addresses[range_of_piece], extent_ids << bits)
    piece_ends = np.minimum((addresses + sizes)[range_of_piece], (extent_ids + 1) << bits)
    return range_of_piece, piece_starts, piece_ends - piece_starts


def bytes_by_extent(columns: Sequence[Ints]) -> dict[int, int]:
    """How many bytes of each extent these cells refer to, by the extent's id."""
    if sum(map(len, columns)) <= _FEW_RANGES:
        return _bytes_by_extent_of_few(cell[:KIND] for column in columns for cell in column.tolist())
    addresses, sizes = ranges(columns)
    if not len(sizes):
        return {}

    # Cells that were put together and are still in order make a few long ranges.
    ends = addresses + sizes
    lasts = (addresses[1:] != ends[:-1]).nonzero()[0]
    if len(lasts) < _FEW_RANGES:
        firsts = [addresses.item(0), *addresses[lasts + 1].tolist()]
        pairs = zip(firsts, [*ends[lasts].tolist(), ends.item(-1)])
        return _bytes_by_extent_of_few((first, end - first) for first, end in pairs)

    _, addresses, sizes = cut(addresses, sizes)
    extent_ids = addresses >> EXTENT_BITS
    order = extent_ids.argsort()
    extent_ids = extent_ids[order]
    run_starts = runs(extent_ids)[:-1]
    return dict(zip(extent_ids[run_starts].tolist(), np.add.reduceat(sizes[order], run_starts).tolist()))


def _bytes_by_extent_of_few(addresses_and_sizes: Iterable[Sequence[int]]) -> dict[int, int]:
    totals: dict[int, int] = {}
    for address, size in addresses_and_sizes:
        while size:
            extent_id = address >> EXTENT_BITS
            piece = min(size, EXTENT_BYTES - address % EXTENT_BYTES)
            totals[extent_id] = totals.get(extent_id, 0) + piece
            address += piece
            size -= piece
    return totals


def touching(cells: Ints, extent_ids: Sequence[int]) -> Bools:
    """Which cells have bytes in one of these extents."""
    wanted = np.sort(np.array(extent_ids, np.int64))
    first_extents = cells[:, ADDRESS] >> EXTENT_BITS
    last_extents = (cells[:, ADDRESS] + cells[:, SIZE] - 1) >> EXTENT_BITS
    any_wanted_between = wanted.searchsorted(first_extents) < wanted.searchsorted(last_extents, "right")
    return any_wanted_between & (cells[:, SIZE] > 0)


def ranges(columns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """The addresses and sizes of the cells that hold bytes."""
    addresses = np.concatenate([NOTHING] + [column[:, ADDRESS] for column in columns])
    sizes = np.concatenate([NOTHING] + [column[:, SIZE] for column in columns])
    if np.count_nonzero(sizes) == len(sizes):
        return addresses, sizes
    has_bytes = sizes > 0
    return addresses[has_bytes], sizes[has_bytes]


def distinct_ranges(columns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """As `ranges`, but in address order and with each shared value once. A move or a checkpoint copies these."""
    addresses, sizes = ranges(columns)
    addresses, first = np.unique(addresses, return_index=True)
    return addresses, sizes[first]


def find(haystack: Ints, needles: Ints) -> tuple[Ints, Bools]:
    """The positions of values in a sorted array, and which of them are there."""
    if not len(haystack):
        return np.zeros(len(needles), np.int64), np.zeros(len(needles), bool)
    positions = np.minimum(haystack.searchsorted(needles), len(haystack) - 1)
    return positions, haystack[positions] == needles


def first_marked(mask: Bools, count: int) -> Ints:
    """The positions of the mask's first so many marks. It reads little more of the mask than it must."""
    if not count or not len(mask):
        return NOTHING
    first = int(mask.argmax())
    window = 2 * count
    while True:
        found = mask[first : first + window].nonzero()[0]
        if len(found) >= count or first + window >= len(mask):
            return found[:count] + first
        window *= 4


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """The array if it has at least this many lines, or else a longer one that starts with it, and then holds zeros."""
    if length <= len(array):
        return array
    shape = (max(length, 2 * len(array)), *array.shape[1:])
    reservation = array.base
    if isinstance(reservation, _Reservation) and math.prod(shape) * array.itemsize <= reservation.room:
        return np.ndarray(shape, array.dtype, reservation, reservation.offset)
    larger = growable_zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger


class _Reservation(mmap.mmap):
    """Addresses for an array to grow into. A page takes memory only once it is written."""

    offset: int  # where the array starts

    @property
    def room(self) -> int:
        return len(self) - self.offset


def growable_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A large array gets addresses for many times its size, so that `grown` need not pause to copy it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES_TO_RESERVE:
        return np.zeros(shape, dtype)
    try:
        reservation = _Reservation(-1, max(_BYTES_RESERVED, 8 * size), mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError:  # the host limits addresses, and not only memory
        return np.zeros(shape, dtype)
    # With huge pages, a fork has far fewer to share. But the first write to one can take milliseconds. So an array has
    # none until it is large, and starts at a random place, so that a partition's arrays don't all need one at once.
    reservation.offset = mmap.PAGESIZE * _random.randrange(_HUGE_PAGE_BYTES // mmap.PAGESIZE)
    with contextlib.suppress(OSError, AttributeError):  # the system has no huge pages
        reservation.madvise(mmap.MADV_HUGEPAGE, 2 * _HUGE_PAGE_BYTES)
    return np.ndarray(shape, dtype, reservation, reservation.offset)
