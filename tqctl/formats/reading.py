"""Loads files as batches. This is the part of loading that is the same for every format."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqctl.failures import Code, Failure
from tqctl.formats.chunks import KEY, RESERVED, Chunk
from tqctl.formats.column_summary import Summaries, add_up
from tqctl.formats.extensions import FileFormat, format_of
from tqctl.formats.file_error import FileError
from tqctl.formats.keys_and_tags import MOST_NAMES_IN_HINT, KeyChecker, pop_tags
from tqctl.formats.progress import no_progress
from tqctl.formats.source import ColumnChoices, Source
from transfer_queue.admin import Batch, Column
from transfer_queue.errors import some

_PathName = str | os.PathLike[str]


def read(
    paths: Iterable[_PathName],
    key_column: str | None = None,
    on_progress: Callable[[int], None] = no_progress,
    types: Mapping[str, str] | None = None,
) -> "FileBatches":
    """Returns the rows of these files as an iterator of batches. The path `-` is JSON Lines on standard input.

    `on_progress` is called with the number of bytes done since its last call. `types` gives "text", "int", "float"
    or "json" for some of the columns.
    """
    return FileBatches(paths, ColumnChoices(key_column, types or {}), on_progress)


class FileBatches:
    """An iterator of batches. It opens no file, and has no `types` or `notes`, until the first batch is asked for."""

    def __init__(self, paths: Iterable[_PathName], choices: ColumnChoices, on_progress: Callable[[int], None]) -> None:
        self.types: dict[str, str] = {}  # The type that each field got, such as "list of int64".
        self.notes: dict[str, str] = {}  # By column: why its type may not be what the user expects.
        self._choices = choices
        self._batches = self._read(paths, on_progress)

    def __iter__(self) -> "FileBatches":
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def _read(self, paths: Iterable[_PathName], on_progress: Callable[[int], None]) -> Iterator[Batch]:
        with ExitStack() as stack:
            files = [_InputFile(path, self._choices, on_progress, stack) for path in paths]
            summaries = _survey(files)
            self._refuse_types_of_unknown_fields(summaries)
            self._describe(files, summaries)

            checker = KeyChecker(self._choices.key_column)
            keyed_file = self._file_with_exported_keys(files)
            for file in files:
                with _naming(file.name):
                    for chunk in file.source.chunks(summaries, file.report):
                        if keyed_file is not None and KEY not in file.source.summaries:
                            cause = f"the row has no key: {keyed_file} has keys, but this file has none"
                            raise FileError(cause, "Put the files one by one, or pass --key-column.", chunk.place(0))
                        keys = checker.pop_keys(chunk, file.name)
                        tags = pop_tags(chunk)
                        yield Batch(len(chunk.numbers), _fields(chunk), keys, tags)
                file.report(1)

    def _refuse_types_of_unknown_fields(self, summaries: Summaries) -> None:
        if not summaries:
            return
        fields = list(filter(self._choices.is_field, summaries))
        for name in self._choices.types:
            if name not in fields:
                cause = f"--type names {name!r}, which is not a field of these files"
                raise Failure(cause, f"Choose among {some(fields, MOST_NAMES_IN_HINT)}.", Code.USAGE)

    def _describe(self, files: "list[_InputFile]", summaries: Summaries) -> None:
        """Fills in `types` and `notes`."""
        for name, summary in summaries.items():
            if self._choices.is_field(name) and summary.sorts:
                self.types[name] = summary.describe()
        for file in files:
            for name, note in file.source.notes.items():
                self.notes.setdefault(name, f"{file.name}, {note}")

    def _file_with_exported_keys(self, files: "list[_InputFile]") -> str | None:
        """Returns the name of the first file that has keys from an export, unless a key column replaces them."""
        if self._choices.key_column is not None:
            return None
        for file in files:
            keys = file.source.summaries.get(KEY)
            if keys is not None and keys.sorts:
                return file.name
        return None


class _InputFile:
    """A source, with the name that messages give it and its share of the progress bar."""

    def __init__(
        self, given: _PathName, choices: ColumnChoices, on_progress: Callable[[int], None], stack: ExitStack
    ) -> None:
        if str(given) == "-":
            self.name = "standard input"
            with _naming(self.name):
                path = _copy_of_stdin(stack)
        else:
            self.name = str(given)
            path = Path(given)
        with _naming(self.name):
            self._size = path.stat().st_size
            if not path.is_file():
                raise FileError("it is not a regular file", "Name the files in a folder; pipe JSON Lines to `-`.")
            self.source = _open_source(path, choices)
        self._on_progress = on_progress
        self._reported_bytes = 0

    def report(self, share: float) -> None:
        done_bytes = int(self._size * min(share, 1))
        self._on_progress(done_bytes - self._reported_bytes)
        self._reported_bytes = done_bytes


def _open_source(path: Path, choices: ColumnChoices) -> Source:
    file_format = format_of(path)
    if file_format is FileFormat.PARQUET:
        from tqctl.formats.parquet_import import ParquetSource

        return ParquetSource(path, choices)
    if file_format is FileFormat.SAFETENSORS:
        from tqctl.formats.safetensors_import import SafetensorsSource

        return SafetensorsSource(path, choices)
    if file_format is FileFormat.CSV:
        from tqctl.formats.csv_import import CsvSource

        return CsvSource(path, choices)
    from tqctl.formats.json_import import JsonSource

    return JsonSource(path, choices)


def _survey(files: list[_InputFile]) -> Summaries:
    """Returns what each column holds in all the files together."""
    for file in files:
        with _naming(file.name):
            file.source.survey(file.report)
    first_view = add_up(file.source.summaries for file in files)
    for file in files:
        file.source.agree_with(first_view)
    return add_up(file.source.summaries for file in files)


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
    """Saves standard input in a temporary file, because text is read twice and a pipe can be read only once."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".jsonl"))  # noqa: SIM115
    shutil.copyfileobj(sys.stdin.buffer, copy)
    copy.flush()
    return Path(copy.name)


def _fields(chunk: Chunk) -> dict[str, Column]:
    """Returns the columns that some row has, from a chunk whose keys and tags have been removed."""
    for name in chunk.columns:
        if name.startswith(RESERVED):
            hint = "Rename it, or upgrade tqctl if it wrote the file."
            raise FileError(f"the column name {name!r} is reserved", hint)
    return {name: column for name, column in chunk.columns.items() if column.present.any()}
