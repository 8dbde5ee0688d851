"""Safetensors. A tensor is a field and its first axis counts the rows, unless an export's manifest says otherwise."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from tqctl.formats.common import BATCH_BYTES, BATCH_ROWS, RESERVED, Chunk, FileError, Progress, tensors
from tqctl.formats.contents import STRUCTURE, TEXT, Contents
from tqctl.formats.layout import METADATA_KEY, PARTS, SHAPES, VERSION, Layout, Manifest, pack, reading_as, unpack
from tqctl.formats.sources import BinarySource
from tqctl.formats.spool import Spool
from transfer_queue.codec.columns import Column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Bools, Ints

_PRESENT = RESERVED + "present:"  # before a field's name: which rows have it
_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64", "I8": "int8", "I16": "int16",
    "I32": "int32", "I64": "int64", "F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
# Safetensors 0.7 refuses a file that names these, so an export writes them as uint8.
_NEWER_DTYPES = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")
_WRITTEN_AS = {dtype: code for code, dtype in _DTYPES.items() if code not in _NEWER_DTYPES}
# The bytes with which msgpack starts a string, and an extension, which here is a tensor.
_MSGPACK_TEXT = {*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB}
_MSGPACK_EXTENSION = {0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9)}


class _Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: NDArray[np.uint8]


class _Field(NamedTuple):
    layout: Layout
    data: NDArray[np.uint8]
    shapes: Ints
    present: Bools
    offsets: Ints

    def contents(self) -> Contents:
        """Safetensors has no text, so an export packs it. The first byte of each cell tells what was packed."""
        if self.layout.form == "packed":
            first_bytes = set(self.data[self.offsets[:-1][self.present]].tolist())
            if first_bytes <= _MSGPACK_TEXT:
                return Contents.of_plain(TEXT)
            if not first_bytes & _MSGPACK_EXTENSION:
                return Contents.of_plain(STRUCTURE)
        return self.layout.contents()

    def column(self, start: int, stop: int) -> Column:
        present, offsets = self.present[start:stop], self.offsets[start : stop + 1]
        if self.layout.form == "packed":
            column = unpack([self.data[a:b].data for a, b in zip(offsets[:-1][present], offsets[1:][present])])
        else:
            data = self.data[offsets[0] : offsets[-1]].data
            column = tensors(data, self.layout.dtype, self.shapes[start:stop][present], self.layout.nested_axis)
        return column.spread(present)


class Reader(BinarySource):
    def declared_contents(self) -> dict[str, Contents]:
        with reading_as("safetensors", safetensors.SafetensorError):
            rows, fields = _open(self.path)
            if not rows:
                return {name: Contents() for name in fields}
            return {name: field.contents() for name, field in fields.items()}

    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        with reading_as("safetensors", safetensors.SafetensorError):
            rows, fields = _open(self.path)
            offsets = sum((field.offsets for field in fields.values()), np.zeros(rows + 1, np.int64))
            start = 0
            while start < rows:
                stop = min(int(offsets.searchsorted(offsets[start] + BATCH_BYTES)), start + BATCH_ROWS, rows)
                columns = {name: field.column(start, stop) for name, field in fields.items()}
                yield Chunk(columns, range(start + 1, stop + 1))
                progress(stop / rows)
                start = stop


def _open(path: Path) -> tuple[int, dict[str, _Field]]:
    """The number of rows, and the fields."""
    stored, metadata = _map(path)
    manifest = Manifest.parse(metadata[METADATA_KEY]) if METADATA_KEY in metadata else _describe(stored)
    fields = {name: _field(name, layout, stored, manifest.rows) for name, layout in manifest.fields.items()}
    return manifest.rows, fields


def _map(path: Path) -> tuple[dict[str, _Tensor], dict[str, str]]:
    """The library checks the file, but gives types such as bfloat16 only through torch; so we map the bytes."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    whole = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    stored = {}
    for name, entry in json.loads(whole[8:start].tobytes()).items():
        if name != "__metadata__":
            if entry["dtype"] not in _DTYPES:
                raise FileError(f"{name!r} has dtype {entry['dtype']}, which can't be stored", "Save it as uint8.")
            stored[name] = _Tensor(
                _DTYPES[entry["dtype"]], entry["shape"], whole[start:][slice(*entry["data_offsets"])]
            )
    return stored, metadata


def _describe(stored: dict[str, _Tensor]) -> Manifest:
    first = next(iter(stored), "")
    for name, tensor in stored.items():
        if not tensor.shape or tensor.shape[0] != stored[first].shape[0]:
            other = f", but {first!r} has {stored[first].shape}" if tensor.shape else ""
            hint = "Every tensor's first axis must count the same rows."
            raise FileError(f"{name!r} has shape {tensor.shape}{other}", hint)
    layouts = {name: Layout("tensor", tensor.dtype, len(tensor.shape) - 1) for name, tensor in stored.items()}
    return Manifest(VERSION, stored[first].shape[0] if stored else 0, layouts)


def _field(name: str, layout: Layout, stored: dict[str, _Tensor], rows: int) -> _Field:
    if SHAPES + name in stored:
        shapes = stored[SHAPES + name].data.view(np.int64).reshape(rows, layout.rank)
    else:
        shapes = np.broadcast_to(np.array(stored[name].shape[1 : 1 + layout.rank], np.int64), (rows, layout.rank))
    present = stored[_PRESENT + name].data.reshape(rows) != 0 if _PRESENT + name in stored else np.ones(rows, bool)
    offsets = np.append(0, (shapes.prod(axis=1) * present * c.TYPES[c.CODES[layout.dtype]][1]).cumsum())
    if (shapes < 0).any() or offsets[-1] != len(stored[name].data):
        raise ValueError(f"the shapes of {name!r} don't match its values")
    return _Field(layout, stored[name].data, shapes, present, offsets)


def write(spool: Spool, path: Path) -> None:
    layouts = {name: Layout.of(kinds) for name, kinds in spool.kinds.items()}
    files = {name: path.with_name(str(number)) for number, name in enumerate(layouts)}
    shapes = {name: [np.zeros((0, layout.rank), np.int64)] for name, layout in layouts.items()}
    present = {name: [np.zeros(0, bool)] for name in layouts}
    for batch in spool:
        for name, column in batch.columns.items():
            shapes[name].append(_append(column, layouts[name], files[name]))
            present[name].append(column.present)
    stored: dict[str, _Tensor] = {}
    for name, layout in layouts.items():
        data: NDArray[np.uint8] = np.zeros(0, np.uint8)
        if spool.rows and files[name].stat().st_size:
            data = np.memmap(files[name], np.uint8, "r")
        stored |= _tensors(name, layout, data, np.concatenate(shapes[name]), np.concatenate(present[name]))
    _save(stored, Manifest(VERSION, spool.rows, layouts).metadata(), path)


def _save(stored: dict[str, _Tensor], metadata: dict[str, str], path: Path) -> None:
    """The header's length, the header, then the bytes. The library's raw writer differs between its releases."""
    # With the widest dtypes first, every tensor is aligned.
    names = sorted(stored, key=lambda name: -c.TYPES[c.CODES[stored[name].dtype]][1])
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name in names:
        dtype, shape, data = stored[name]
        header[name] = {"dtype": _WRITTEN_AS[dtype], "shape": shape, "data_offsets": [start, start + data.nbytes]}
        start += data.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little"))
        file.write(encoded)
        for name in names:
            file.write(stored[name].data.data)


def _append(column: Column, layout: Layout, path: Path) -> Ints:
    """Adds the column's bytes to its field's file, and gives each row's shape."""
    shapes = np.zeros((len(column), layout.rank), np.int64)
    with path.open("ab") as file:
        if layout.form == "packed":
            file.writelines(packed := pack(column))
            shapes[column.present, 0] = list(map(len, packed))
        elif column.present.any():
            file.write(column.data)
            shapes[:] = column.shapes
    return shapes


def _tensors(name: str, layout: Layout, data: NDArray[np.uint8], shapes: Ints, present: Bools) -> dict[str, _Tensor]:
    """Rows of one shape are stacked. Others lie end to end, beside their shapes."""
    stored = {}
    row_shape = [0] * layout.rank
    if present.any():
        row_shape = shapes[present][0].tolist()
    shape = [int(present.sum()), *row_shape]
    if not present.all():
        stored[_PRESENT + name] = _Tensor("bool", [len(present)], present.view(np.uint8))
    if not c.uniform(shapes[present]):
        stored[SHAPES + name] = _Tensor("int64", list(shapes.shape), shapes.reshape(-1).view(np.uint8))
        shape = [sum(map(math.prod, shapes[present].tolist()))]
    if layout.dtype in _WRITTEN_AS:
        return {name: _Tensor(layout.dtype, shape, data), **stored}
    if layout.dtype in PARTS:
        return {name: _Tensor(PARTS[layout.dtype], [*shape, 2], data), **stored}
    return {name: _Tensor("uint8", shape, data), **stored}
