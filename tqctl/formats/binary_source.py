"""What Parquet and safetensors files share: they declare each column's type, so most columns need no conversion."""

import abc
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqctl.formats import chosen_types
from tqctl.formats.arrays import EXACT_IN_FLOAT64, bfloat16_as_float32
from tqctl.formats.chunks import Chunk
from tqctl.formats.column_summary import ColumnSummary, Summaries
from tqctl.formats.file_error import FileError
from tqctl.formats.plain_values import as_plain
from tqctl.formats.progress import Progress, no_progress
from tqctl.formats.source import Source, ValuesByRow, column_of_values
from transfer_queue.admin import Column, cell_types, tensor_column


class BinarySource(Source):
    """A file with typed columns. A column is converted only if `--type` or another file calls for another type."""

    @abc.abstractmethod
    def declared_summaries(self) -> Summaries:
        """Returns what the file says of its columns."""

    @abc.abstractmethod
    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        """Yields the rows, with each column in the file's own type."""

    def survey(self, progress: Progress) -> None:
        self.summaries = self.declared_summaries()
        # For a column that the user gave a type, only the converted values tell what it holds.
        chosen = [name for name in self.summaries if name in self.choices.types]
        if not chosen:
            return
        for name in chosen:
            self.summaries[name] = ColumnSummary()
        for chunk in self.stored_chunks(no_progress):
            for name in chosen:
                self._add_to_summary(name, self._python_values(chunk, name))

    def chunks(self, all_files: Summaries, progress: Progress) -> Iterator[Chunk]:
        for chunk in self.stored_chunks(progress):
            for name, column in chunk.columns.items():
                if self.choices.is_field(name) and column.present.any():
                    chunk.columns[name] = self._converted(chunk, name, all_files[name])
            yield chunk

    def _converted(self, chunk: Chunk, name: str, wanted: ColumnSummary) -> Column:
        if name not in self.choices.types:
            own_dtype = self.summaries[name].dtype
            if wanted.is_mixed_export or wanted.dtype == own_dtype:
                return chunk.columns[name]
            if wanted.dtype is not None and own_dtype is not None:
                return _widened(chunk.columns[name].joined(), name, wanted.dtype)
        return column_of_values(chunk, name, self._python_values(chunk, name), wanted)

    def _python_values(self, chunk: Chunk, name: str) -> ValuesByRow:
        """Returns a column's values as a text file would give them, in the type that the user chose, if any."""
        column = chunk.columns[name].joined()
        chosen = self.choices.types.get(name)
        values: ValuesByRow = {}
        for row, stored in compress(enumerate(column.tolist()), column.present):
            value = as_plain(stored, otherwise=str)
            if value is not None and chosen is not None:
                value = chosen_types.convert(value, name, chosen, chunk.place(row))
            if value is not None:
                values[row] = value
        return values


def _widened(column: Column, name: str, dtype: str) -> Column:
    """Returns a column of tensors in the wider dtype that another file needs."""
    numbers = column.flat()
    if column.dtype == "bfloat16":
        numbers = bfloat16_as_float32(numbers)
    integers_become_floats = np.issubdtype(numbers.dtype, np.integer) and not np.issubdtype(dtype, np.integer)
    if integers_become_floats and _largest_magnitude(numbers) > EXACT_IN_FLOAT64:
        cause = f"{name!r} holds floats in another file, and here integers that a float can't hold"
        raise FileError(cause, f"Pass --type {name}=json to keep both as they are.")

    (cell_type,) = cell_types(column)  # A file gives all the tensors of a column the same type.
    data = numbers.astype(dtype).view(np.uint8).data
    widened = tensor_column(data, dtype, column.shapes[column.present], cell_type.nested_axis)
    return widened.spread(column.present)


def _largest_magnitude(integers: NDArray[Any]) -> int:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0)))
