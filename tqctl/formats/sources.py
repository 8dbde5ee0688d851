"""A file that is being loaded.

All the files of a put are first surveyed, to learn what each column holds, and only then read. So a column has one
type from the first row of the first file to the last row of the last.
"""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tqctl.formats import chosen_types
from tqctl.formats.common import (
    BATCH_BYTES,
    BATCH_ROWS,
    KEY,
    TAG,
    Chunk,
    FileError,
    Progress,
    joined,
    part_of,
    tensors,
)
from tqctl.formats.contents import EXACT_IN_FLOAT64, Contents
from tqctl.formats.plain import plain
from transfer_queue.codec.columns import Column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.limits import MAX_DEPTH, MAX_FIELDS
from transfer_queue.protocol.values import is_plain

Cells = dict[int, Any]  # a column's values in one batch, by row; a row that lacks the field is left out


@dataclass
class Choices:
    """What the user said about the columns."""

    key_column: str | None
    types: Mapping[str, str]

    def is_label(self, name: str) -> bool:
        """Whether the column holds keys or tags rather than a field."""
        return name in (KEY, TAG, self.key_column)


class Source(abc.ABC):
    def __init__(self, path: Path, choices: Choices) -> None:
        self.path = path
        self.choices = choices
        self.contents: dict[str, Contents] = {}  # filled in by `survey`
        self.notes: dict[str, str] = {}  # why a column's type may not be what the user expects

    @abc.abstractmethod
    def survey(self, progress: Progress) -> None:
        """Finds out what each column of this file holds."""

    def agree_with(self, all_files: dict[str, Contents]) -> None:  # noqa: B027
        """Lets a format that has no types of its own change `contents`, knowing what the other files hold."""

    @abc.abstractmethod
    def chunks(self, all_files: dict[str, Contents], progress: Progress) -> Iterator[Chunk]:
        """The rows, with each column in the type that suits all the files."""

    def _note_values(self, name: str, values: list[Any]) -> None:
        contents = Contents.of_values(values)
        if self.choices.is_label(name) or self.choices.types.get(name) in ("text", "json"):
            contents.is_regular = False
        self.contents.setdefault(name, Contents()).add(contents)


class Row(NamedTuple):
    line: int
    length: int  # in the file
    values: dict[str, Any]


class TextSource(Source):
    """A file whose rows are parsed into Python values."""

    @abc.abstractmethod
    def rows(self, progress: Progress) -> Iterable[Row]: ...

    def survey(self, progress: Progress) -> None:
        for lines, columns in self._batches(part_of(progress, 0, 0.5)):
            for name, cells in columns.items():
                self._note_values(name, list(cells.values()))
            if sum(not self.choices.is_label(name) for name in self.contents) > MAX_FIELDS:
                hint = "Put values whose names vary inside one field."
                raise FileError(f"there are more than {MAX_FIELDS:,} fields", hint, f"line {lines[-1]}")

    def chunks(self, all_files: dict[str, Contents], progress: Progress) -> Iterator[Chunk]:
        for lines, columns in self._batches(part_of(progress, 0.5, 1)):
            chunk = Chunk({}, lines, "line")
            for name, cells in columns.items():
                chunk.columns[name] = _column_of_cells(chunk, name, cells, all_files[name])
            yield chunk

    def _batches(self, progress: Progress) -> Iterator[tuple[list[int], dict[str, Cells]]]:
        """A batch's line numbers, and its cells. A null is a field that the row lacks."""
        lines: list[int] = []
        columns: dict[str, Cells] = defaultdict(dict)
        size = 0
        chosen = self.choices.types
        for row in self.rows(progress):
            for name, value in row.values.items():
                cells = columns[name]
                if value is not None and name in chosen:
                    value = chosen_types.convert(value, name, chosen[name], f"line {row.line}")
                if value is not None:
                    cells[len(lines)] = value
            lines.append(row.line)
            size += row.length
            is_large = size >= BATCH_BYTES // 2  # a digit and a comma become eight bytes
            if is_large or len(lines) == BATCH_ROWS or len(columns) > MAX_FIELDS:
                yield lines, columns
                lines = []
                columns = defaultdict(dict)
                size = 0
        if lines:
            yield lines, columns


class BinarySource(Source):
    """A file that has a type for each column. Columns that need no other type are passed on as they are."""

    @abc.abstractmethod
    def declared_contents(self) -> dict[str, Contents]: ...

    @abc.abstractmethod
    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        """The rows, with each column in the file's own type."""

    def survey(self, progress: Progress) -> None:
        self.contents = self.declared_contents()
        chosen = [name for name in self.contents if name in self.choices.types]
        if not chosen:
            return
        for name in chosen:
            self.contents[name] = Contents()
        for chunk in self.stored_chunks(lambda _: None):
            for name in chosen:
                self._note_values(name, list(self._cells(chunk, name).values()))

    def chunks(self, all_files: dict[str, Contents], progress: Progress) -> Iterator[Chunk]:
        for chunk in self.stored_chunks(progress):
            for name, column in chunk.columns.items():
                if column.present.any() and not self.choices.is_label(name):
                    chunk.columns[name] = self._converted(chunk, name, all_files[name])
            yield chunk

    def _converted(self, chunk: Chunk, name: str, wanted: Contents) -> Column:
        if name not in self.choices.types:
            if wanted.is_mixed_export or wanted.dtype == self.contents[name].dtype:
                return chunk.columns[name]
            if wanted.dtype is not None and self.contents[name].dtype is not None:
                return _widened(chunk, name, wanted.dtype)
        return _column_of_cells(chunk, name, self._cells(chunk, name), wanted)

    def _cells(self, chunk: Chunk, name: str) -> Cells:
        column = joined(chunk.columns[name])
        cells: Cells = {}
        for row, stored in compress(enumerate(column.tolist()), column.present):
            value = plain(stored, str)
            if value is not None and name in self.choices.types:
                value = chosen_types.convert(value, name, self.choices.types[name], chunk.place(row))
            if value is not None:
                cells[row] = value
        return cells


def _column_of_cells(chunk: Chunk, name: str, cells: Cells, contents: Contents) -> Column:
    if contents.dtype is None:
        for row, value in cells.items():
            if not is_plain(value):
                faults = f"an integer beyond 64 bits, half a character, or over {MAX_DEPTH} levels of nesting"
                hint = "Write that value as valid text, in quotes."
                raise FileError(f"{name!r} holds {faults}", hint, chunk.place(row))
    present = np.zeros(len(chunk.numbers), bool)
    present[list(cells)] = True
    if not cells:
        return Column.absent(len(present))
    return contents.column(list(cells.values())).spread(present)


def _widened(chunk: Chunk, name: str, dtype: str) -> Column:
    """A column of tensors in the wider dtype that another file needs."""
    column = joined(chunk.columns[name])
    numbers = column.flat()
    if column.dtype == "bfloat16":
        numbers = (numbers.astype(np.uint32) << 16).view(np.float32)
    if numbers.dtype.kind in "iu" and np.dtype(dtype).kind not in "iu":
        extremes = [int(numbers.min(initial=0)), int(numbers.max(initial=0))]
        if max(map(abs, extremes)) > EXACT_IN_FLOAT64:
            cause = f"{name!r} holds floats in another file, and here integers that a float can't hold"
            raise FileError(cause, f"Pass --type {name}=json to keep both as they are.")
    nested_axis = int(c.nested_axis_of(column.cells[column.present, c.KIND][0]))
    data = numbers.astype(dtype).view(np.uint8).data
    widened = tensors(data, dtype, column.shapes[column.present], nested_axis if nested_axis >= 0 else None)
    return widened.spread(column.present)
