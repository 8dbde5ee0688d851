"""The packed form of a field, in which each cell is msgpack. Exports use it where no ordinary form will do.

It holds any mixture of plain values and tensors. A tensor is a msgpack extension, which no plain value uses.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from msgspec import msgpack

from tqctl.formats.manifest import FieldLayout
from transfer_queue.admin import MAX_DEPTH, Column, is_plain, raw_cells, tensor_column

_TENSOR_EXTENSION = 1

# msgpack starts a string, and an extension, with one of these bytes.
FIRST_BYTES_OF_TEXT = {*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB}
FIRST_BYTES_OF_TENSOR = {0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9)}


class _PackedTensor(msgspec.Struct, array_like=True):
    """The content of the extension. Files store these fields by position, so their order must not change."""

    dtype: str
    shape: list[int]
    nested_axis: int | None
    data: bytes


def pack(column: Column) -> list[bytes]:
    """Returns the bytes of each cell that is present. The column must hold no pickles."""
    packed = []
    for cell in raw_cells(column):
        if cell.type.dtype is None:
            packed.append(bytes(cell.data))  # The store keeps a plain value as msgpack already.
        else:
            tensor = _PackedTensor(cell.type.dtype, list(cell.shape), cell.type.nested_axis, bytes(cell.data))
            extension = msgpack.Ext(_TENSOR_EXTENSION, msgpack.encode(tensor))
            packed.append(msgpack.encode(extension))
    return packed


def unpack(packed: Iterable[bytes | memoryview]) -> Column:
    """Returns a column with a row for each of these packed cells."""
    values = [msgpack.decode(cell, ext_hook=_unpack_tensor) for cell in packed]
    if not any(isinstance(value, Column) for value in values):
        return plain_column(values)
    rows = []
    for value in values:
        if isinstance(value, Column):
            rows.append(value)
        else:
            rows.append(plain_column([value]))
    return Column.concat(rows)


def _unpack_tensor(code: int, data: memoryview) -> Column:
    tensor = msgpack.decode(data, type=_PackedTensor)
    # Making a layout checks the dtype and the axis, which come from a file.
    layout = FieldLayout("tensor", tensor.dtype, len(tensor.shape), tensor.nested_axis)
    shapes = np.array([tensor.shape], np.int64)
    return tensor_column(memoryview(tensor.data), layout.dtype, shapes, layout.nested_axis)


def plain_column(values: list[Any]) -> Column:
    """Returns a column of values from a file. They must never become pickles, which a later reader would open."""
    if not all(map(is_plain, values)):
        raise ValueError(f"a value is not plain data, or is nested more than {MAX_DEPTH} deep")
    return Column.objects(values)
