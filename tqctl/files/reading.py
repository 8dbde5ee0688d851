"""Files as batches: the part that is the same for every format."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqctl.files.common import KEY, RESERVED, TAG, Chunk, FileError, format_of, joined
from transfer_queue.codec.batch import Batch
from transfer_queue.errors import some


def read(
    paths: Iterable[str | os.PathLike[str]],
    key_column: str | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Iterator[Batch]:
    """The rows of these files; `-` is JSON Lines on standard input. `on_progress` gets the further bytes done."""
    keys = _Keys(key_column)
    for path in paths:
        name = "standard input" if path == "-" or path == Path("-") else str(path)
        try:
            with ExitStack() as stack:
                file = Path(path) if name == str(path) else _copy_of_stdin(stack)
                for chunk in _chunks(file, key_column, on_progress):
                    found, tags = keys.take(chunk, name), _take_tags(chunk)
                    yield Batch(len(chunk.numbers), _fields(chunk), found, tags)
        except FileError as error:
            raise error.within(name) from error
        except OSError as error:
            raise FileError(error.strerror or str(error), "Check the path, and the file.", name) from error


def _copy_of_stdin(stack: ExitStack) -> Path:
    """Text is read twice: for the columns' types, then for the rows."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".jsonl"))  # noqa: SIM115
    shutil.copyfileobj(sys.stdin.buffer, copy)
    copy.flush()
    return Path(copy.name)


def _chunks(path: Path, key_column: str | None, on_progress: Callable[[int], None]) -> Iterator[Chunk]:
    size, reported = path.stat().st_size, 0
    if not path.is_file():
        raise FileError("it is not a regular file", "Name the files in a folder; pipe JSON Lines to `-`.")

    def progress(share: float) -> None:
        nonlocal reported
        on_progress(int(size * share) - reported)
        reported = int(size * share)

    yield from format_of(path).read(path, key_column, progress)
    progress(1)


def _fields(chunk: Chunk) -> dict[str, Any]:
    for name in chunk.columns:
        if name.startswith(RESERVED):
            raise FileError(
                f"the column name {name!r} is reserved", "Rename it, or upgrade tqctl if it wrote the file."
            )
    return {name: column for name, column in chunk.columns.items() if column.present.any()}


def _take_tags(chunk: Chunk) -> list[dict[Any, Any]] | None:
    if TAG not in chunk.columns:
        return None
    tags: list[Any] = [{} if tag is None else tag for tag in joined(chunk.columns.pop(TAG)).tolist()]
    for row, tag in enumerate(tags):
        if type(tag) is not dict:
            raise FileError(f"{TAG} is not an object", 'Write a tag as {"name": value}.', chunk.place(row))
    return tags


class _Keys:
    """Sees to it that all rows of an import have keys, each its own, or that none has."""

    def __init__(self, column: str | None) -> None:
        self.column = column
        self.seen: dict[str, tuple[str, int]] = {}
        self.keyless: str | None = None  # the first row without a key

    def take(self, chunk: Chunk, file: str) -> list[str] | None:
        name = KEY if self.column is None else self.column
        column = chunk.columns.pop(name, None)
        chunk.columns.pop(KEY, None)
        if column is None and self.column is not None:
            hint = f"Choose one of {some(list(chunk.columns), 20)}."
            raise FileError(f"there is no key column {name!r}", hint, chunk.place(0))
        if self.column is None and not self.seen and (column is None or not column.present.any()):
            self.keyless = self.keyless or f"{file}, {chunk.place(0)}"
            return None
        values: list[Any] = [None] * len(chunk.numbers) if column is None else joined(column).tolist()
        keys, source = [], f"{file}, {chunk.counted_in}"
        for row, value in enumerate(values):
            key: Any = value.tolist() if hasattr(value, "tolist") else value
            key = str(key) if type(key) is int else key
            if problem := self._problem(key):
                hint = "Give every row a key of its own, or choose another --key-column."
                raise FileError(problem, hint, chunk.place(row))
            self.seen[key] = source, chunk.numbers[row]
            keys.append(key)
        return keys

    def _problem(self, key: Any) -> str | None:
        if key is None or (type(key) is str and not key.strip()):
            return "the row has no key" if self.column is None else f"the key in {self.column!r} is missing or empty"
        if type(key) is not str:
            return f"the key {key!r:.80} is neither text nor an integer"
        if key in self.seen:
            return "the key {!r:.80} repeats that of {} {}".format(key, *self.seen[key])
        return self.keyless and f"the row has a key, but that at {self.keyless} has none"
