"""Rows of text files as columns. A file is read twice, so that a column has one type from its first row to its last."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tqctl.files.common import (
    BATCH_BYTES,
    BATCH_ROWS,
    KEY,
    Chunk,
    FileError,
    Progress,
    jagged_axis,
    list_shapes,
    tensors,
)
from transfer_queue.codec.columns import Column
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.limits import MAX_DEPTH, MAX_FIELDS
from transfer_queue.wire.values import is_plain, is_text

Row = tuple[int, int, dict[str, Any]]  # its line, its length in the file and its values
_NOT_FINITE = {"NaN", "Infinity", "-Infinity"}  # as exports spell them


def lines(path: Path, progress: Progress = lambda _: None) -> Iterator[str]:
    size, hint = path.stat().st_size, "Save the file as UTF-8."
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(file, 1):
                if "\0" in line or not (line.isascii() or is_text(line)):
                    raise FileError("this is not UTF-8 text", hint, f"line {number}")
                if number % 256 == 0:
                    progress(os.lseek(file.fileno(), 0, os.SEEK_CUR) / size)
                yield line
        except UnicodeError as error:
            raise FileError(f"this is not text: {error}", hint) from error


def part_of(progress: Progress, start: float, stop: float) -> Progress:
    return lambda share: progress(start + share * (stop - start))


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"an object has {next(a for a, b in zip(names, names[1:]) if a == b)!r:.80} twice")  # noqa: RUF007
    return members


decoder = json.JSONDecoder(object_pairs_hook=_members)


def _levels(values: list[Any]) -> tuple[list[Ints], list[Any]]:
    """The lengths of nested lists at each depth, and what is inside them."""
    levels: list[Ints] = []
    while set(map(type, values)) == {list} and len(levels) < MAX_DEPTH:
        levels.append(np.fromiter(map(len, values), np.int64))
        values = list(chain.from_iterable(values))
    return levels, values


@dataclass
class _Survey:
    """What a column holds in the whole file."""

    types: set[type] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)  # the depths at which there are values
    depth: int = 0
    magnitude: int = 0  # of the integers
    regular: bool = True

    def add(self, values: list[Any]) -> None:
        levels, leaves = _levels(values)
        types = set(map(type, leaves))
        self.types |= types
        self.ranks |= {len(levels)} if leaves else set()
        self.depth = max(self.depth, len(levels))
        self.regular &= list_shapes(len(values), levels) is not None
        if str in types:
            self.regular &= all(leaf in _NOT_FINITE for leaf in leaves if type(leaf) is str)
        if int in types:
            integers = leaves if len(types) == 1 else [leaf for leaf in leaves if type(leaf) is int]
            self.magnitude = max(self.magnitude, max(integers), ~min(integers))

    def dtype(self) -> str | None:
        if not self.regular or self.ranks != {self.depth}:
            return None
        if self.types == {bool}:
            return "bool"
        if self.types == {int}:
            return "int64" if self.magnitude < 1 << 63 else None
        return (
            "float64" if float in self.types and self.types <= {int, float, str} and self.magnitude < 1 << 53 else None
        )

    def column(self, values: list[Any]) -> Column:
        dtype = self.dtype()
        if dtype is None:
            return Column.objects(values)
        levels, leaves = _levels(values)
        shapes = list_shapes(len(values), levels + [np.zeros(0, np.int64)] * (self.depth - len(levels)))
        assert shapes is not None
        return tensors(np.array(leaves, dtype).view(np.uint8).data, dtype, shapes, jagged_axis(self.depth))


def chunks(rows: Callable[[Progress], Iterable[Row]], key_column: str | None, progress: Progress) -> Iterator[Chunk]:
    surveys: dict[str, _Survey] = defaultdict(_Survey, {key_column or KEY: _Survey(regular=False)})
    for numbers, columns in _transposed(rows(part_of(progress, 0, 0.5))):
        for name, cells in columns.items():
            surveys[name].add(list(cells.values()))
        if len(surveys) > MAX_FIELDS:
            hint = "Put values whose names vary inside one field."
            raise FileError(f"there are more than {MAX_FIELDS:,} fields", hint, f"line {numbers[-1]}")
    for numbers, columns in _transposed(rows(part_of(progress, 0.5, 1))):
        built = {}
        for name, cells in columns.items():
            if surveys[name].dtype() is None:
                _check_plain(name, cells, numbers)
            present = np.zeros(len(numbers), bool)
            present[list(cells)] = True
            built[name] = surveys[name].column(list(cells.values())).spread(present)
        yield Chunk(built, numbers, "line")


def _check_plain(name: str, cells: dict[int, Any], numbers: list[int]) -> None:
    for row, value in cells.items():
        if not is_plain(value):
            cause = f"{name!r} holds an integer beyond 64 bits, half a character, or over {MAX_DEPTH} levels of nesting"
            raise FileError(cause, "Write that value as valid text, in quotes.", f"line {numbers[row]}")


def _transposed(rows: Iterable[Row]) -> Iterator[tuple[list[int], dict[str, dict[int, Any]]]]:
    """A batch's line numbers, and each field's values by row. A null is a field that the row lacks."""
    numbers: list[int] = []
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    size = 0
    for number, length, row in rows:
        for name, value in row.items():
            cells = columns[name]
            if value is not None:
                cells[len(numbers)] = value
        numbers.append(number)
        size += length
        # A digit and a comma become eight bytes.
        if size >= BATCH_BYTES // 2 or len(numbers) == BATCH_ROWS or len(columns) > MAX_FIELDS:
            yield numbers, columns
            numbers, columns, size = [], defaultdict(dict), 0
    if numbers:
        yield numbers, columns
