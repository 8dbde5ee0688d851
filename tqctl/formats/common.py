"""What all formats share."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tqctl.failures import Failure
from tqctl.output.printer import printable
from transfer_queue.codec.columns import Column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Ints

RESERVED = "_tq_"
KEY, TAG = "_tq_key", "_tq_tag"
BATCH_BYTES = 8 << 20
BATCH_ROWS = 8192

Progress = Callable[[float], None]  # takes the share of one file that is done

_MODULES = {
    ".parquet": "parquet", ".pq": "parquet", ".jsonl": "json_text", ".ndjson": "json_text", ".json": "json_text",
    ".csv": "delimited", ".tsv": "delimited", ".safetensors": "tensor_file",
}  # fmt: skip


class FileError(Failure, ValueError):
    """A file can't be read or written. The message is one line; `hint` says what to try."""

    def __init__(self, cause: str, hint: str, place: str = "") -> None:
        self.cause, self.place = cause, place
        line = " ".join((f"{place}: {cause}" if place else cause).splitlines())
        super().__init__(printable(line), hint)

    def within(self, file: object) -> "FileError":
        return FileError(self.cause, self.hint, f"{file}, {self.place}" if self.place else str(file))


class Chunk(NamedTuple):
    """Some rows of a file, with keys and tags still among the columns."""

    columns: dict[str, Column]
    numbers: Sequence[int]  # where each row is in the file
    counted_in: str = "row"

    def place(self, row: int) -> str:
        return f"{self.counted_in} {self.numbers[row]}"


def part_of(progress: Progress, start: float, stop: float) -> Progress:
    return lambda share: progress(start + share * (stop - start))


def has_known_extension(path: Path) -> bool:
    return path.suffix.lower() in _MODULES


def format_of(path: Path) -> ModuleType:
    """The module that has the class `Reader`, a `Source`, and `write(spool, path)` for this file."""
    if not has_known_extension(path):
        raise FileError("the name doesn't tell the format", f"Use a name that ends in {', '.join(_MODULES)}.")
    return importlib.import_module(f"{__package__}.{_MODULES[path.suffix.lower()]}")


def joined(column: Column) -> Column:
    """The column in one part, which reading its values needs."""
    return column if len(column.parts) == 1 else Column(column.cells, [memoryview(b"".join(column.parts))])  # type: ignore[arg-type]


def tensors(data: memoryview, dtype: str, shapes: Ints, nested_axis: int | None) -> Column:
    """A tensor per line of `shapes`, their values end to end in `data`."""
    code = c.CODES[dtype]
    cells = np.empty((len(shapes), c.SHAPE + shapes.shape[1]), np.int64)
    cells[:, c.SIZE] = shapes.prod(axis=1) * c.TYPES[code][1]
    cells[:, c.ADDRESS] = c.starts(cells[:, c.SIZE])
    cells[:, c.KIND] = c.make_kind(code, shapes.shape[1], nested_axis)
    cells[:, c.SHAPE :] = shapes
    if (shapes < 0).any() or shapes.prod(axis=1, dtype=float).sum() * c.TYPES[code][1] != len(data):
        raise ValueError("the shapes of a field don't match its values")
    return Column(cells, [data])


def list_shapes(rows: int, levels: Sequence[Ints]) -> Ints | None:
    """Each row's shape, from the lengths of nested lists at each depth. None unless all rows are rectangular."""
    shapes = np.zeros((rows, len(levels)), np.int64)
    owners = np.arange(rows)
    for axis, lengths in enumerate(levels):
        if axis:
            owners = owners.repeat(levels[axis - 1])
        shapes[owners, axis] = lengths
        if (shapes[owners, axis] != lengths).any():
            return None
    return shapes


def jagged_axis(rank: int) -> int | None:
    """Flat lists are jagged even where their lengths agree. Which axis of nested ones varies is left to the rows."""
    return 0 if rank == 1 else None
