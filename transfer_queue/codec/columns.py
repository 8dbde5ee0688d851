"""One field of a batch as bytes: what the client writes and reads. It needs no torch."""

import math
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from transfer_queue.codec import objects
from transfer_queue.errors import FieldError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, SHAPE, SIZE, Bools, Ints
from transfer_queue.protocol.values import encode, is_plain, type_name
from transfer_queue.runtime.buffers import Buffer, allocate, copy_ranges, join_into

_decode = msgspec.msgpack.Decoder().decode
_ONE_MORE_SHARER = c.make_kind(0, shared_by=1)


class Column:
    """Cells, whose addresses count from the start of `parts` laid end to end. One that was read has one part."""

    __slots__ = ("cells", "nbytes", "parts", "varying")

    def __init__(self, cells: Ints, parts: list[Buffer], varying: int = 0) -> None:
        self.cells, self.parts, self.varying = cells, parts, varying
        self.nbytes = sum(map(len, parts))

    def __len__(self) -> int:
        return len(self.cells)

    @classmethod
    def dense(cls, array: NDArray[Any], dtype: str | None = None) -> "Column":
        """A tensor per row, all of one shape. `dtype` names what the bits mean, where numpy has no such type."""
        return cls.of_shape(_raw(array), _code(array, dtype), array.shape)

    @classmethod
    def ragged(cls, values: NDArray[Any], lengths: NDArray[Any], dtype: str | None = None) -> "Column":
        """A tensor per row: the next `lengths[i]` lines of `values`."""
        lengths = np.asarray(lengths, np.int64)
        if (lengths < 0).any() or lengths.sum() != len(values):
            raise FieldError(f"the lengths add up to {lengths.sum():,}, but there are {len(values):,} values")
        return cls.of_lengths([_raw(values)], _code(values, dtype), values.shape, 0, lengths)

    @classmethod
    def of_shape(cls, data: Buffer, code: int, shape: Sequence[int]) -> "Column":
        rows, *row_shape = shape
        size = math.prod(row_shape) * c.TYPES[code][1]
        cells = np.array([[0, size, c.make_kind(code, len(row_shape)), *row_shape]], np.int64)
        return cls(cells if rows == 1 else c.repeated(cells, rows), [data])

    @classmethod
    def of_lengths(cls, parts: list[Buffer], code: int, shape: Sequence[int], axis: int, lengths: Ints) -> "Column":
        """Rows that have this shape, but for their length on one axis."""
        step = math.prod(shape[:axis]) * math.prod(shape[axis + 1 :]) * c.TYPES[code][1]
        first = [0, 0, c.make_kind(code, len(shape), axis), *shape]
        if len(lengths) == 1:
            first[SHAPE + axis] = length = int(lengths[0])
            first[SIZE] = length * step
            return cls(np.array([first], np.int64), parts)
        cells = np.array([first], np.int64).repeat(len(lengths), axis=0)
        cells[:, SHAPE + axis] = lengths
        cells[:, SIZE] = lengths * step
        cells[:, ADDRESS] = c.starts(cells[:, SIZE])
        return cls(cells, parts)

    @classmethod
    def objects(cls, values: Sequence[Any]) -> "Column":
        """Any value per row. Tensors among them are stored as tensors."""
        if (sizes := _sizes_of_short_texts(values)) is not None:
            whole = memoryview(encode(list(values)))  # an array is a header, then its items end to end
            return cls._packed(sizes, [whole[-int(sizes.sum()) :]])
        if not all(map(is_plain, values)):
            return cls.concat([cls._single(value) for value in values])
        encoded = list(map(encode, values))
        if len(encoded) == 1:
            return cls(np.array([[0, len(encoded[0]), c.MSGPACK]], np.int64), [memoryview(encoded[0])])
        sizes = np.fromiter(map(len, encoded), np.int64)
        if sizes.sum() > len(sizes) << 15:
            return cls._packed(sizes, [memoryview(cell) for cell in encoded])
        return cls._packed(sizes, [memoryview(b"".join(encoded))])

    @classmethod
    def _packed(cls, sizes: Ints, parts: list[Buffer]) -> "Column":
        cells = np.full((len(sizes), SHAPE), c.MSGPACK, np.int64)
        cells[:, ADDRESS], cells[:, SIZE] = c.starts(sizes), sizes
        return cls(cells, parts)

    @classmethod
    def shared(cls, value: Any, rows: int) -> "Column":
        """One value for all rows, stored once."""
        single = cls._object(value)
        single.cells[0, KIND] = c.make_kind(int(single.cells[0, KIND]), shared_by=rows)
        return cls(single.cells.repeat(rows, axis=0), single.parts)

    @classmethod
    def absent(cls, rows: int) -> "Column":
        return cls(np.zeros((rows, SHAPE), np.int64), [])

    @classmethod
    def concat(cls, columns: Sequence["Column"]) -> "Column":
        if len(columns) == 1:
            return columns[0]
        cells = c.concat([column.cells for column in columns])
        bases = c.starts(np.array([column.nbytes for column in columns]))
        cells[:, ADDRESS] += bases.repeat([len(column.cells) for column in columns])
        return cls(cells, [part for column in columns for part in column.parts])

    @classmethod
    def _single(cls, value: Any) -> "Column":
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from transfer_queue.codec.tensors import tensor_cell

            if (column := tensor_cell(value)) is not None:
                return column
        return cls._object(value)

    @classmethod
    def _object(cls, value: Any) -> "Column":
        if is_plain(value):
            return cls.objects([value])
        try:
            parts: list[Buffer] = [*objects.dump(value)]
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise FieldError(f"a {type_name(value)} can't be pickled: {error}") from error
        return cls(np.array([[0, sum(map(len, parts)), c.PICKLE]], np.int64), parts)

    def spread(self, present: Bools) -> "Column":
        """This column's cells at the rows marked, and none at the others."""
        cells = np.zeros((len(present), self.cells.shape[1]), np.int64)
        cells[present] = self.cells
        return Column(cells, self.parts)

    def joined(self) -> "Column":
        """The same cells, with all their bytes in one part on the host."""
        if len(self.parts) == 1 and isinstance(self.parts[0], memoryview):
            return self
        data = allocate(self.nbytes)
        join_into(data, self.parts)
        return Column(self.cells, [data])

    def gathered(self) -> "Column":
        """As it would be read back: with one part, which holds only these cells' bytes."""
        cells = self.cells.copy()
        addresses, sizes, places, size = arrange(cells)
        data = allocate(size)
        copy_ranges(data, places, self.joined().data, addresses, sizes)
        return Column(cells, [data])

    def select(self, rows: Sequence[int]) -> "Column":
        """A copy of these rows."""
        cells = self.cells[list(rows)]
        # A shared value's size is split among the rows that have it, so those must be counted again.
        shared = c.shared_by(cells[:, KIND]) > 0
        _, value_of_row, counts = np.unique(cells[shared, ADDRESS], return_inverse=True, return_counts=True)
        cells[shared, KIND] += (counts[value_of_row] - c.shared_by(cells[shared, KIND])) * _ONE_MORE_SHARER
        return Column(cells, self.parts).gathered()

    # The rest is for columns that were read.

    @property
    def present(self) -> Bools:
        return self.cells[:, KIND] != c.ABSENT  # type: ignore[no-any-return]

    @property
    def dtype(self) -> str | None:
        """The dtype, if the rows that have this field are all tensors of one dtype and rank."""
        kinds = self.cells[self.present, KIND]
        same = len(kinds) and c.uniform(c.code_of(kinds)) and c.uniform(c.rank_of(kinds))
        return c.dtype_of(int(kinds[0])) if same else None

    @property
    def shapes(self) -> Ints:
        """A line per row, for a column that has a `dtype`; zeros where the row lacks the field."""
        return self.cells[:, SHAPE : SHAPE + int(c.rank_of(self.cells[:, KIND]).max(initial=0))]

    @property
    def data(self) -> memoryview:
        (data,) = self.parts  # `gathered` makes any column so
        assert isinstance(data, memoryview)
        return data

    def flat(self) -> NDArray[Any]:
        """All values of a column that has a `dtype`, row after row. Types that numpy lacks come as unsigned bits."""
        assert self.dtype is not None
        return np.frombuffer(self.data, numpy_dtype(self.dtype))

    def tolist(self, allow_pickle: bool = False, tensor: Any = None) -> list[Any]:
        """A value per row, None where absent. `tensor(data, dtype, shape)` builds tensors; by default, arrays."""
        data, build = self.data, tensor or _array
        if (self.cells[:, KIND] == c.MSGPACK).all() and len(data) < 4096 * len(self):
            return _decode(struct.pack(">BI", 0xDD, len(self)) + data)  # type: ignore[no-any-return]
        values: list[Any] = []
        shared: dict[int, Any] = {}
        for cell in self.cells.tolist():
            address, size, kind = cell[:SHAPE]
            view, code = data[address : address + size], c.code_of(kind)
            if code == c.ABSENT:
                values.append(None)
            elif code > c.PICKLE:
                values.append(build(view, c.TYPES[code][0], c.shape_of(cell)))
            else:
                if address not in shared:
                    shared[address] = _decode(view) if code == c.MSGPACK else objects.load(view, allow_pickle)
                values.append(shared[address])
        return values


def _sizes_of_short_texts(values: Sequence[Any]) -> Ints | None:
    """What each takes in msgpack, if they are many short ASCII strings: those can be encoded in one call."""
    if len(values) <= 16 or set(map(type, values)) != {str} or not all(map(str.isascii, values)):
        return None
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return lengths + 1 + (lengths >= 32) + (lengths >= 256) if lengths.max() < 1 << 16 else None


def arrange(cells: Ints) -> tuple[Ints, Ints, Ints, int]:
    """Gives the cells their places in a buffer of their own, by changing their addresses.

    Returns the ranges to copy (old address, size, new address) and the buffer's size. Cells of one type lie end to
    end; any others are aligned, and a shared value is copied once.
    """
    addresses, sizes, kinds = cells[:, ADDRESS].copy(), cells[:, SIZE], cells[:, KIND]
    top = int(kinds.max(initial=0))
    code, of_cell = c.code_of(top), None
    packed = code != c.PICKLE and not c.shared_by(top) and (c.uniform(kinds) or c.uniform(c.code_of(kinds[kinds > 0])))
    if c.shared_by(top):
        labels = np.where(c.shared_by(kinds) > 0, addresses, -1 - np.arange(len(cells)))
        _, firsts, of_cell = np.unique(labels, return_index=True, return_inverse=True)
        addresses, sizes = addresses[firsts], sizes[firsts]
    room = sizes if packed else sizes + -sizes % objects.ALIGNMENT
    ends = room.cumsum()
    places = ends - room
    cells[:, ADDRESS] = places if of_cell is None else places[of_cell]
    return addresses, sizes, places, int(ends[-1]) if len(ends) else 0


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    code = c.CODES[dtype]
    return np.dtype(dtype if code < c.CODES["bfloat16"] else f"u{c.TYPES[code][1]}")


def _array(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    """Types that numpy lacks are widened; the rare ones by torch."""
    if numpy_dtype(dtype).name == dtype:
        return np.frombuffer(data, dtype).reshape(shape)
    if dtype == "bfloat16":  # the top half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    from transfer_queue.codec.tensors import widened

    return widened(data, dtype, shape)


def _raw(array: NDArray[Any]) -> memoryview:
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return native.reshape(-1).view(np.uint8).data


def _code(array: NDArray[Any], dtype: str | None) -> int:
    code = c.CODES.get(dtype or array.dtype.name, c.ABSENT)
    if code <= c.PICKLE or c.TYPES[code][1] != array.itemsize:
        raise FieldError(f"an array of {array.dtype} can't be stored as a tensor of {dtype or array.dtype}")
    return code
