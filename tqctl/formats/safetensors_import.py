"""Loads safetensors files.

Each tensor is a field, and its first axis counts the rows, unless an export's manifest says otherwise.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from tqctl.formats.arrays import Bools, Ints
from tqctl.formats.binary_source import BinarySource
from tqctl.formats.chunks import BATCH_BYTES, BATCH_ROWS, Chunk
from tqctl.formats.column_summary import STRUCTURE, TEXT, ColumnSummary, Summaries
from tqctl.formats.file_error import FileError, reading_as
from tqctl.formats.manifest import METADATA_KEY, SHAPES_PREFIX, VERSION, ExportManifest, FieldLayout
from tqctl.formats.packed_cells import FIRST_BYTES_OF_TENSOR, FIRST_BYTES_OF_TEXT, unpack
from tqctl.formats.progress import Progress
from tqctl.formats.safetensors_file import PRESENT_PREFIX, FileTensor, map_tensors
from transfer_queue.admin import DTYPE_SIZES, Column, tensor_column


class SafetensorsSource(BinarySource):
    def declared_summaries(self) -> Summaries:
        with reading_as("safetensors", SafetensorError):
            rows, fields = _open(self.path)
            if not rows:
                return {name: ColumnSummary() for name in fields}
            return {name: field.summary() for name, field in fields.items()}

    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        with reading_as("safetensors", SafetensorError):
            rows, fields = _open(self.path)
            bytes_before_row = np.zeros(rows + 1, np.int64)
            for field in fields.values():
                bytes_before_row += field.offsets
            start = 0
            while start < rows:
                stop_by_size = int(bytes_before_row.searchsorted(bytes_before_row[start] + BATCH_BYTES))
                stop = min(stop_by_size, start + BATCH_ROWS, rows)
                columns = {name: field.column(start, stop) for name, field in fields.items()}
                yield Chunk(columns, range(start + 1, stop + 1))
                progress(stop / rows)
                start = stop


class _MappedField:
    """One field of the file: its bytes, and where each row lies in them."""

    def __init__(self, name: str, layout: FieldLayout, tensors: dict[str, FileTensor], rows: int) -> None:
        self._layout = layout
        self._data = tensors[name].data
        self._shapes = _row_shapes(name, layout.rank, tensors, rows)
        self._present = _present_rows(name, tensors, rows)
        sizes = self._shapes.prod(axis=1) * self._present * DTYPE_SIZES[layout.dtype]
        self.offsets: Ints = np.append(0, sizes.cumsum())  # Where each row starts, and then where the last one ends.
        if (self._shapes < 0).any() or self.offsets[-1] != len(self._data):
            raise ValueError(f"the shapes of {name!r} don't match its values")

    def summary(self) -> ColumnSummary:
        # Safetensors has no text, so an export packs it. The first byte of each cell tells what was packed.
        if self._layout.form == "packed":
            starts = self.offsets[:-1][self._present]
            first_bytes = set(self._data[starts].tolist())
            if first_bytes <= FIRST_BYTES_OF_TEXT:
                return ColumnSummary.of_plain(TEXT)
            if first_bytes.isdisjoint(FIRST_BYTES_OF_TENSOR):
                return ColumnSummary.of_plain(STRUCTURE)
        return self._layout.summary()

    def column(self, start: int, stop: int) -> Column:
        """Returns the rows from `start` up to `stop`."""
        present = self._present[start:stop]
        offsets = self.offsets[start : stop + 1]
        if self._layout.form == "packed":
            cell_starts = offsets[:-1][present]
            cell_ends = offsets[1:][present]
            column = unpack(self._data[first:end].data for first, end in zip(cell_starts, cell_ends))
        else:
            data = self._data[offsets[0] : offsets[-1]].data
            shapes = self._shapes[start:stop][present]
            column = tensor_column(data, self._layout.dtype, shapes, self._layout.nested_axis)
        return column.spread(present)


def _row_shapes(name: str, rank: int, tensors: dict[str, FileTensor], rows: int) -> Ints:
    if SHAPES_PREFIX + name in tensors:
        return tensors[SHAPES_PREFIX + name].data.view(np.int64).reshape(rows, rank)
    shape = np.array(tensors[name].shape[1 : 1 + rank], np.int64)
    return np.broadcast_to(shape, (rows, rank))


def _present_rows(name: str, tensors: dict[str, FileTensor], rows: int) -> Bools:
    if PRESENT_PREFIX + name in tensors:
        return tensors[PRESENT_PREFIX + name].data.reshape(rows).astype(bool)
    return np.ones(rows, bool)


def _open(path: Path) -> tuple[int, dict[str, _MappedField]]:
    """Returns the number of rows, and the fields."""
    tensors, metadata = map_tensors(path)
    if METADATA_KEY in metadata:
        manifest = ExportManifest.parse(metadata[METADATA_KEY])
    else:
        manifest = _manifest_of_foreign_file(tensors)
    fields = {name: _MappedField(name, layout, tensors, manifest.rows) for name, layout in manifest.fields.items()}
    return manifest.rows, fields


def _manifest_of_foreign_file(tensors: dict[str, FileTensor]) -> ExportManifest:
    """Describes a file that another program wrote as an export would have."""
    if not tensors:
        return ExportManifest(VERSION, rows=0, fields={})
    first_name, first = next(iter(tensors.items()))
    hint = "Every tensor's first axis must count the same rows."
    layouts = {}
    for name, tensor in tensors.items():
        if not tensor.shape:
            raise FileError(f"{name!r} has shape {tensor.shape}", hint)
        if tensor.shape[0] != first.shape[0]:
            raise FileError(f"{name!r} has shape {tensor.shape}, but {first_name!r} has {first.shape}", hint)
        layouts[name] = FieldLayout("tensor", tensor.dtype, rank=len(tensor.shape) - 1)
    return ExportManifest(VERSION, rows=first.shape[0], fields=layouts)
