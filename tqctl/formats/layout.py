"""What Parquet and safetensors exports record so that an import gives the same rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
import numpy as np

from tqctl.formats.common import RESERVED, FileError, tensors
from tqctl.formats.contents import STRUCTURE, Contents
from transfer_queue.codec.columns import Column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.limits import MAX_DEPTH
from transfer_queue.protocol.values import encode, is_plain

VERSION = 1
METADATA_KEY = "tqctl"
SHAPES = RESERVED + "shape:"  # before a field's name: the shape of each row
# The real type that stands for a complex one, on one more axis of length 2, in formats that lack it.
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Layout(msgspec.Struct, omit_defaults=True):
    """How a field is written: as tensors of one dtype and rank, the format's own values, JSON, or `pack`ed."""

    form: Literal["tensor", "native", "json", "packed"]
    dtype: str = "uint8"
    rank: int = 1
    nested_axis: int | None = None

    def __post_init__(self) -> None:
        if c.CODES.get(self.dtype, c.ABSENT) <= c.PICKLE or not 0 <= (self.nested_axis or 0) < max(self.rank, 1):
            raise ValueError(f"no tensor has dtype {self.dtype!r} and ragged axis {self.nested_axis}")

    @classmethod
    def of(cls, kinds: set[int]) -> "Layout":
        (dtype, rank), *others = {(c.dtype_of(kind), c.rank_of(kind)) for kind in kinds}
        if others or dtype is None:
            return cls("packed")
        axis, *others = {c.nested_axis_of(kind) for kind in kinds}
        return cls("tensor", dtype, rank, None if others or axis < 0 else axis)

    def contents(self) -> Contents:
        if self.form == "tensor":
            return Contents.of_tensors(self.dtype, self.rank)
        contents = Contents.of_plain(STRUCTURE)
        contents.is_mixed_export = self.form == "packed"
        return contents


class Manifest(msgspec.Struct):
    version: int
    rows: int
    fields: dict[str, Layout]

    @classmethod
    def parse(cls, text: str | bytes) -> "Manifest":
        try:
            version = msgspec.json.decode(text, type=dict).get("version")
            if version != VERSION:
                raise FileError(f"it has tqctl's format {version!r}; this release reads {VERSION}", "Upgrade tqctl.")
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            cause = f"its metadata entry {METADATA_KEY!r} is not what an export writes: {error}"
            raise FileError(cause, "Save the file without that entry.") from error

    def metadata(self) -> dict[str, str]:
        return {METADATA_KEY: msgspec.json.encode(self).decode()}


class _Tensor(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    nested_axis: int | None
    data: bytes


def pack(column: Column) -> list[bytes]:
    """Each cell that is present as msgpack. A tensor is extension 1, which no plain value uses."""
    packed = []
    for cell in column.cells[column.present].tolist():
        data, axis = bytes(column.data[cell[c.ADDRESS] :][: cell[c.SIZE]]), c.nested_axis_of(cell[c.KIND])
        if dtype := c.dtype_of(cell[c.KIND]):
            tensor = _Tensor(dtype, list(c.shape_of(cell)), None if axis < 0 else axis, data)
            data = encode(msgspec.msgpack.Ext(1, encode(tensor)))
        packed.append(data)
    return packed


def unpack(packed: list[bytes] | list[memoryview]) -> Column:
    values = [msgspec.msgpack.decode(cell, ext_hook=_unpack_tensor) for cell in packed]
    if not any(isinstance(value, Column) for value in values):
        return objects(values)
    return Column.concat([value if isinstance(value, Column) else objects([value]) for value in values])


def _unpack_tensor(code: int, data: memoryview) -> Column:
    tensor = msgspec.msgpack.decode(data, type=_Tensor)
    layout = Layout("tensor", tensor.dtype, len(tensor.shape), tensor.nested_axis)
    return tensors(memoryview(tensor.data), layout.dtype, np.array([tensor.shape], np.int64), layout.nested_axis)


def objects(values: list[object]) -> Column:
    """A file's values. They never become pickles, which a later reader would open."""
    if not all(map(is_plain, values)):
        raise ValueError(f"a value is not plain data, or is nested more than {MAX_DEPTH} deep")
    return Column.objects(values)


@contextmanager
def reading_as(name: str, library_error: type[Exception]) -> Iterator[None]:
    """Turns what a damaged file makes a library raise into a FileError."""
    try:
        yield
    except FileError:
        raise
    except (ValueError, KeyError, OverflowError, RecursionError, msgspec.DecodeError, library_error) as error:
        raise FileError(f"it can't be read as {name}: {error}", "Check that the file is complete.") from error
