"""One field of a batch as bytes, which is what the client writes and reads. This module loads without torch.

`protocol.cells` explains the matrix that describes a column's cells.
"""

import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from transfer_queue.codec import pickles
from transfer_queue.codec.arrays import array_bytes, array_code, build_array, numpy_dtype
from transfer_queue.errors import FieldError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, SHAPE, SIZE, Bools, Ints
from transfer_queue.protocol.values import (
    are_plain,
    bytes_header,
    encode,
    is_plain,
    list_header,
    text_header,
    type_name,
)
from transfer_queue.runtime.buffers import Buffer, allocate, copy_ranges, join_into, view_of_ascii
from transfer_queue.runtime.recycling import keep_heap_warm

_decode = msgspec.msgpack.Decoder().decode
_ONE_MORE_SHARER = c.make_kind(0, shared_by=1)  # adding this to a kind raises its `shared_by` by one

# Plain values are handled together, at the price of one more copy, while their average size is below these.
_JOIN_UP_TO_BYTES = 32 * 1024
_DECODE_TOGETHER_BELOW_BYTES = 4096
_FEW_TEXTS = 16

# From msgpack's specification: the lengths at which a string's header grows.
_STR_8_FROM = 32
_STR_16_FROM = 256
_STR_32_FROM = 65536


class Column:
    """The cells of one field, for a batch of rows.

    `cells` has a line for each row, which gives the address, size, kind and shape of its value. `parts` holds the
    bytes, and an address counts from the start of the parts as if they lay end to end. Bit `i` of `varying` is set if
    the field's rows differ in length on axis `i` anywhere in the partition.

    A column that was read from the store has exactly one part.
    """

    __slots__ = ("cells", "nbytes", "parts", "varying")

    def __init__(self, cells: Ints, parts: list[Buffer], varying: int = 0) -> None:
        self.cells = cells
        self.parts = parts
        self.varying = varying
        self.nbytes = sum(map(len, parts))

    def __len__(self) -> int:
        return len(self.cells)

    @classmethod
    def dense(cls, array: NDArray[Any], dtype: str | None = None) -> "Column":
        """Row `i` is the tensor `array[i]`. `dtype` names what the bits mean, where numpy has no such type."""
        return cls.of_shape(array_bytes(array), array_code(array, dtype), array.shape)

    @classmethod
    def ragged(cls, values: NDArray[Any], lengths: NDArray[Any], dtype: str | None = None) -> "Column":
        """Row `i` is a tensor of the next `lengths[i]` lines of `values`."""
        lengths = np.asarray(lengths, np.int64)
        if (lengths < 0).any() or lengths.sum() != len(values):
            raise FieldError(f"the lengths add up to {lengths.sum():,}, but there are {len(values):,} values")
        return cls.of_lengths([array_bytes(values)], array_code(values, dtype), values.shape, 0, lengths)

    @classmethod
    def of_shape(cls, data: Buffer, code: int, shape: Sequence[int]) -> "Column":
        """The rows of a dense tensor, given its bytes, the code of its dtype, and its shape."""
        rows, *row_shape = shape
        size = math.prod(row_shape) * c.TYPES[code].itemsize
        kind = c.make_kind(code, len(row_shape))
        cells = np.array([[0, size, kind, *row_shape]], np.int64)
        if rows != 1:
            cells = c.repeated(cells, rows)
        return cls(cells, [data])

    @classmethod
    def of_lengths(cls, parts: list[Buffer], code: int, shape: Sequence[int], axis: int, lengths: Ints) -> "Column":
        """Tensors that lie end to end and have this shape, except that row `i` has `lengths[i]` on `axis`."""
        bytes_per_step = math.prod(shape[:axis]) * math.prod(shape[axis + 1 :]) * c.TYPES[code].itemsize
        cell = [0, 0, c.make_kind(code, len(shape), axis), *shape]
        if len(lengths) == 1:  # for one row, plain Python is quicker than numpy
            length = lengths.item()
            cell[SHAPE + axis] = length
            cell[SIZE] = length * bytes_per_step
            return cls(np.array([cell], np.int64), parts)
        sizes = lengths * bytes_per_step
        cells = np.empty((len(lengths), len(cell)), np.int64)
        cells[:] = cell
        cells[:, SHAPE + axis] = lengths
        cells[:, SIZE] = sizes
        np.add.accumulate(sizes[:-1], out=cells[1:, ADDRESS])
        return cls(cells, parts)

    @classmethod
    def objects(cls, values: Sequence[Any]) -> "Column":
        """Row `i` is `values[i]`, which may be anything. Tensors among the values are stored as tensors."""
        keep_heap_warm()
        if _are_many_ascii_texts(values):
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            if lengths.max() < _STR_32_FROM:
                return cls._of_ascii_texts(values, lengths)
        if are_plain(values):
            return cls._of_plain_values(values)
        return cls.concat([cls._of_one_value(value) for value in values])

    @classmethod
    def _of_ascii_texts(cls, texts: Sequence[str], lengths: Ints) -> "Column":
        """Encodes all the texts in one call. A msgpack array is a header, and then its items end to end."""
        header_sizes = 1 + (lengths >= _STR_8_FROM) + (lengths >= _STR_16_FROM)
        sizes = lengths + header_sizes
        array = memoryview(encode(list(texts)))
        items = array[-int(sizes.sum()) :]
        return cls._of_msgpack(sizes, [items])

    @classmethod
    def _of_plain_values(cls, values: Sequence[Any]) -> "Column":
        if len(values) and all(map(_is_long_text_or_bytes, values)):
            return cls._of_long_texts_or_bytes(values)
        encoded = list(map(encode, values))
        if len(encoded) == 1:  # for one row, plain Python is quicker than numpy
            cells = np.array([[0, len(encoded[0]), c.MSGPACK]], np.int64)
            return cls(cells, [memoryview(encoded[0])])
        sizes = np.fromiter(map(len, encoded), np.int64)
        if sizes.sum() > len(sizes) * _JOIN_UP_TO_BYTES:
            return cls._of_msgpack(sizes, [memoryview(cell) for cell in encoded])
        return cls._of_msgpack(sizes, [memoryview(b"".join(encoded))])

    @classmethod
    def _of_long_texts_or_bytes(cls, values: Sequence[str | bytes]) -> "Column":
        """In msgpack such a value is a header and then its own bytes, which therefore need no copy."""
        parts: list[Buffer] = []
        for value in values:
            if isinstance(value, str):
                parts += memoryview(text_header(len(value))), view_of_ascii(value)
            else:
                parts += memoryview(bytes_header(len(value))), memoryview(value)
        header_size = len(parts[0])
        return cls._of_msgpack(np.fromiter(map(len, values), np.int64) + header_size, parts)

    @classmethod
    def _of_msgpack(cls, sizes: Ints, parts: list[Buffer]) -> "Column":
        cells = np.full((len(sizes), SHAPE), c.MSGPACK, np.int64)
        cells[:, ADDRESS] = c.starts(sizes)
        cells[:, SIZE] = sizes
        return cls(cells, parts)

    @classmethod
    def _of_one_value(cls, value: Any) -> "Column":
        # A process that has not imported torch can hold no tensor.
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from transfer_queue.codec import tensors

            if tensors.is_dense(value):
                data, code = tensors.bytes_and_code(value)
                return cls.of_shape(data, code, (1, *value.shape))
        return cls._of_one_object(value)

    @classmethod
    def _of_one_object(cls, value: Any) -> "Column":
        if is_plain(value):
            return cls._of_plain_values([value])
        try:
            parts: list[Buffer] = [*pickles.dump(value)]
        except (pickle.PicklingError, TypeError, RecursionError) as error:
            raise FieldError(f"a {type_name(value)} can't be pickled: {error}") from error
        size = sum(map(len, parts))
        return cls(np.array([[0, size, c.PICKLE]], np.int64), parts)

    @classmethod
    def shared(cls, value: Any, rows: int) -> "Column":
        """Every row has the same value, which is stored once."""
        single = cls._of_one_object(value)
        code = int(single.cells[0, KIND])
        single.cells[0, KIND] = c.make_kind(code, shared_by=rows)
        return cls(single.cells.repeat(rows, axis=0), single.parts)

    @classmethod
    def absent(cls, rows: int) -> "Column":
        """None of the rows has the field."""
        return cls(np.zeros((rows, SHAPE), np.int64), [])

    @classmethod
    def concat(cls, columns: Sequence["Column"]) -> "Column":
        """The rows of all these columns, in order. Their bytes are not copied."""
        if len(columns) == 1:
            return columns[0]
        cells = c.concat([column.cells for column in columns])
        first_addresses = c.starts(np.array([column.nbytes for column in columns]))
        cells[:, ADDRESS] += first_addresses.repeat([len(column.cells) for column in columns])
        parts: list[Buffer] = []
        for column in columns:
            parts += column.parts
        return cls(cells, parts)

    def spread(self, present: Bools) -> "Column":
        """A longer column, in which the rows marked in `present` have these cells and the others lack the field."""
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
        """The column as it would be read back: it has one part, which holds only these cells' bytes."""
        cells = self.cells.copy()
        ranges = arrange(cells)
        data = allocate(ranges.buffer_size)
        copy_ranges(data, ranges.places, self.joined().data, ranges.addresses, ranges.sizes)
        return Column(cells, [data])

    def select(self, rows: Sequence[int]) -> "Column":
        """A copy of these rows."""
        cells = self.cells[list(rows)]
        # A shared value's size is split among the rows that have it, so those must be counted again.
        shared = c.shared_by(cells[:, KIND]) > 0
        _, value_of_row, rows_per_value = np.unique(cells[shared, ADDRESS], return_inverse=True, return_counts=True)
        change = rows_per_value[value_of_row] - c.shared_by(cells[shared, KIND])
        cells[shared, KIND] += change * _ONE_MORE_SHARER
        return Column(cells, self.parts).gathered()

    # The methods below are for a column that was read from the store, or that `gathered` returned.

    @property
    def present(self) -> Bools:
        """Which rows have the field."""
        return self.cells[:, KIND] != c.ABSENT  # type: ignore[no-any-return]

    @property
    def dtype(self) -> str | None:
        """The dtype, if the rows that have this field are all tensors of one dtype and rank."""
        kinds = self.cells[self.present, KIND]
        if len(kinds) and c.uniform(c.code_of(kinds)) and c.uniform(c.rank_of(kinds)):
            return c.dtype_of(int(kinds[0]))
        return None

    @property
    def shapes(self) -> Ints:
        """Each row's shape, for a column that has a `dtype`. A row that lacks the field has zeros."""
        rank = int(c.rank_of(self.cells[:, KIND]).max(initial=0))
        return self.cells[:, SHAPE : SHAPE + rank]

    @property
    def data(self) -> memoryview:
        """The bytes of all the cells."""
        (data,) = self.parts
        assert isinstance(data, memoryview)
        return data

    def flat(self) -> NDArray[Any]:
        """All values of a column that has a `dtype`, row after row. Types that numpy lacks come as unsigned bits."""
        assert self.dtype is not None
        return np.frombuffer(self.data, numpy_dtype(self.dtype))

    def tolist(self, allow_pickle: bool = False, tensor: Any = None) -> list[Any]:
        """Each row's value, or None for a row that lacks the field.

        A pickled value comes as an `Unopened` unless `allow_pickle` is true. A tensor comes as a numpy array, or as
        what `tensor(data, dtype, shape)` returns if that function is given.
        """
        keep_heap_warm()
        data = self.data
        all_plain = (self.cells[:, KIND] == c.MSGPACK).all()
        if all_plain and len(data) < _DECODE_TOGETHER_BELOW_BYTES * len(self):
            # The cells lie end to end, so a header in front makes them one msgpack array.
            return _decode(list_header(len(self)) + data)  # type: ignore[no-any-return]

        build = tensor or build_array
        values: list[Any] = []
        by_address: dict[int, Any] = {}  # rows that share a value get the very same object
        for cell in self.cells.tolist():
            address, size, kind = cell[:SHAPE]
            cell_bytes = data[address : address + size]
            code = c.code_of(kind)
            if code == c.ABSENT:
                values.append(None)
            elif code >= c.FIRST_DTYPE:
                values.append(build(cell_bytes, c.TYPES[code].name, c.shape_of(cell)))
            else:
                if address not in by_address:
                    by_address[address] = _load_object(cell_bytes, code, allow_pickle)
                values.append(by_address[address])
        return values


def _are_many_ascii_texts(values: Sequence[Any]) -> bool:
    if len(values) <= _FEW_TEXTS:
        return False
    return set(map(type, values)) == {str} and all(map(str.isascii, values))


def _is_long_text_or_bytes(value: Any) -> bool:
    has_own_bytes = type(value) is bytes or (type(value) is str and value.isascii())
    return has_own_bytes and len(value) >= _STR_32_FROM


def _load_object(cell_bytes: memoryview, code: int, allow_pickle: bool) -> Any:
    if code == c.MSGPACK:
        return _decode(cell_bytes)
    return pickles.load(cell_bytes, allow_pickle)


class Arrangement(NamedTuple):
    """The copies that fill a buffer: `sizes[i]` bytes go from `addresses[i]` to `places[i]` in the buffer."""

    addresses: Ints
    sizes: Ints
    places: Ints
    buffer_size: int


def arrange(cells: Ints) -> Arrangement:
    """Gives the cells places in a buffer of their own, and overwrites their addresses with those places.

    Cells of one type lie end to end, so that they can be used as one array. Any others are aligned. A value that
    several rows share gets one place.
    """
    addresses = cells[:, ADDRESS].copy()
    sizes = cells[:, SIZE]
    kinds = cells[:, KIND]
    highest_kind = int(kinds.max(initial=0))
    # `shared_by` is in a kind's highest bits, so the highest kind has it if any has.
    any_shared = c.shared_by(highest_kind) > 0
    if any_shared:
        # Rows that share a value get its address as their label. Every other row gets a negative label of its own.
        labels = np.where(c.shared_by(kinds) > 0, addresses, -1 - np.arange(len(cells)))
        _, first_rows, value_of_row = np.unique(labels, return_index=True, return_inverse=True)
        addresses = addresses[first_rows]
        sizes = sizes[first_rows]

    room = sizes
    if any_shared or c.code_of(highest_kind) == c.PICKLE or not _have_one_code(kinds):
        room = sizes + -sizes % pickles.ALIGNMENT
    ends = room.cumsum()
    places = ends - room

    if any_shared:
        cells[:, ADDRESS] = places[value_of_row]
    else:
        cells[:, ADDRESS] = places
    buffer_size = 0
    if len(ends):
        buffer_size = int(ends[-1])
    return Arrangement(addresses, sizes, places, buffer_size)


def _have_one_code(kinds: Ints) -> bool:
    """Whether the cells that are present all have one type. The first test is quick, and usually settles it."""
    return c.uniform(kinds) or c.uniform(c.code_of(kinds[kinds != c.ABSENT]))
