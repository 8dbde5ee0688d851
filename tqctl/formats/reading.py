"""Files as batches: the part that is the same for every format."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqctl.failures import Code, Failure
from tqctl.formats.common import KEY, RESERVED, TAG, Chunk, FileError, format_of, joined
from tqctl.formats.contents import Contents, add_up
from tqctl.formats.sources import Choices, Source
from transfer_queue.codec.batch import Batch
from transfer_queue.errors import some


class Load:
    """The rows of some files, as an iterator of batches. `-` is JSON Lines on standard input."""

    def __init__(
        self, paths: Iterable[str | os.PathLike[str]], choices: Choices, on_progress: Callable[[int], None]
    ) -> None:
        # These two are known once the first batch has been asked for.
        self.types: dict[str, str] = {}
        self.notes: dict[str, str] = {}  # why a column's type may not be what the user expects
        self._choices = choices
        self._batches = self._read(paths, on_progress)

    def __iter__(self) -> "Load":
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def _read(self, paths: Iterable[str | os.PathLike[str]], on_progress: Callable[[int], None]) -> Iterator[Batch]:
        with ExitStack() as stack:
            files = [_File(path, self._choices, on_progress, stack) for path in paths]
            contents = self._survey(files)
            keys = _Keys(self._choices.key_column)
            keyed_files = []
            if self._choices.key_column is None:
                keyed_files = [file.name for file in files if file.source.contents.get(KEY, Contents()).sorts]
            for file in files:
                with _naming(file.name):
                    for chunk in file.source.chunks(contents, file.report):
                        if keyed_files and KEY not in file.source.contents:
                            cause = f"the row has no key: {keyed_files[0]} has keys, but this file has none"
                            raise FileError(cause, "Put the files one by one, or pass --key-column.", chunk.place(0))
                        chunk_keys = keys.take(chunk, file.name)
                        tags = _take_tags(chunk)
                        yield Batch(len(chunk.numbers), _fields(chunk), chunk_keys, tags)
                file.report(1)

    def _survey(self, files: "list[_File]") -> dict[str, Contents]:
        for file in files:
            with _naming(file.name):
                file.source.survey(file.report)
        first_view = add_up(file.source.contents for file in files)
        for file in files:
            file.source.agree_with(first_view)
        contents = add_up(file.source.contents for file in files)

        fields = [name for name in contents if not self._choices.is_label(name)]
        for name in self._choices.types:
            if contents and name not in fields:
                cause = f"--type names {name!r}, which is not a field of these files"
                raise Failure(cause, f"Choose among {some(fields, 20)}.", Code.USAGE)
        self.types = {name: contents[name].describe() for name in fields if contents[name].sorts}
        for file in files:
            for name, note in file.source.notes.items():
                self.notes.setdefault(name, f"{file.name}, {note}")
        return contents


def read(
    paths: Iterable[str | os.PathLike[str]],
    key_column: str | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
    types: Mapping[str, str] | None = None,
) -> Load:
    """`on_progress` gets the further bytes done. `types` gives text, int, float or json for some of the columns."""
    return Load(paths, Choices(key_column, types or {}), on_progress)


class _File:
    def __init__(
        self, given: str | os.PathLike[str], choices: Choices, on_progress: Callable[[int], None], stack: ExitStack
    ) -> None:
        is_stdin = str(given) == "-"
        self.name = "standard input" if is_stdin else str(given)
        with _naming(self.name):
            path = _copy_of_stdin(stack) if is_stdin else Path(given)
            self._size = path.stat().st_size
            if not path.is_file():
                raise FileError("it is not a regular file", "Name the files in a folder; pipe JSON Lines to `-`.")
            self.source: Source = format_of(path).Reader(path, choices)
        self._on_progress = on_progress
        self._reported = 0

    def report(self, share: float) -> None:
        done = int(self._size * min(share, 1))
        self._on_progress(done - self._reported)
        self._reported = done


@contextmanager
def _naming(file: str) -> Iterator[None]:
    """Puts the file's name in any error."""
    try:
        yield
    except FileError as error:
        raise error.within(file) from error
    except OSError as error:
        raise FileError(error.strerror or str(error), "Check the path, and the file.", file) from error


def _copy_of_stdin(stack: ExitStack) -> Path:
    """Text is read twice: for the columns' types, then for the rows."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".jsonl"))  # noqa: SIM115
    shutil.copyfileobj(sys.stdin.buffer, copy)
    copy.flush()
    return Path(copy.name)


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
    """Sees to it that no key repeats, and that with a key column every row has one.

    Without one, keys come from an export, which gives them as the store had them: some rows may have none.
    """

    def __init__(self, column: str | None) -> None:
        self.column = column
        self.seen: dict[str, tuple[str, int]] = {}

    def take(self, chunk: Chunk, file: str) -> list[str | None] | None:
        """Removes the keys from the chunk's columns."""
        column = chunk.columns.pop(KEY, None)
        if self.column not in (None, KEY):
            column = chunk.columns.pop(str(self.column), None)
        if self.column is not None and column is None:
            hint = f"Choose one of {some(list(chunk.columns), 20)}."
            raise FileError(f"there is no key column {self.column!r}", hint, chunk.place(0))
        if column is None or (self.column is None and not column.present.any()):
            return None
        keys = []
        source = f"{file}, {chunk.counted_in}"
        values = joined(column).tolist()
        for row, value in enumerate(values):
            key: Any = value.tolist() if hasattr(value, "tolist") else value
            if type(key) is int:
                key = str(key)
            if problem := self._problem(key):
                hint = "Give every row a key of its own, or choose another --key-column."
                raise FileError(problem, hint, chunk.place(row))
            if key is not None:
                self.seen[key] = source, chunk.numbers[row]
            keys.append(key)
        return keys

    def _problem(self, key: Any) -> str | None:
        is_blank = key is None or (type(key) is str and not key.strip())
        if is_blank and self.column is not None:
            return f"the key in {self.column!r} is missing or empty"
        if key is not None and type(key) is not str:
            return f"the key {key!r:.80} is neither text nor an integer"
        if key in self.seen:
            source, number = self.seen[key]
            return f"the key {key!r:.80} repeats that of {source} {number}"
        return None
