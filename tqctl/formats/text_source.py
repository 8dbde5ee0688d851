"""What CSV and JSON files share: they give Python values row by row, and only those values tell a column's type."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tqctl.formats import chosen_types
from tqctl.formats.chunks import BATCH_BYTES, BATCH_ROWS, Chunk
from tqctl.formats.column_summary import Summaries
from tqctl.formats.file_error import FileError
from tqctl.formats.progress import Progress, part_of
from tqctl.formats.source import Source, ValuesByRow, column_of_values
from transfer_queue.admin import MAX_FIELDS

# Text can grow as it is loaded: a digit and a comma become the eight bytes of an int64.
_CHARACTERS_PER_CHUNK = BATCH_BYTES // 2

# A row's line number, its length in the file, and its values by column. None stands for a field that it lacks.
# It is a plain tuple, which is quicker to make than a named one, because every pass makes one for every row.
TextRow = tuple[int, int, dict[str, Any]]


class TextSource(Source):
    """A file that is parsed twice, once for the survey and once for the chunks, so that it need not fit in memory."""

    @abc.abstractmethod
    def rows(self, progress: Progress) -> Iterable[TextRow]:
        """Parses the file from its start."""

    def survey(self, progress: Progress) -> None:
        for lines, columns in self._gathered_rows(part_of(progress, 0, 0.5)):
            for name, values in columns.items():
                self._add_to_summary(name, values)
            fields = sum(map(self.choices.is_field, self.summaries))
            if fields > MAX_FIELDS:
                hint = "Put values whose names vary inside one field."
                raise FileError(f"there are more than {MAX_FIELDS:,} fields", hint, f"line {lines[-1]}")

    def chunks(self, all_files: Summaries, progress: Progress) -> Iterator[Chunk]:
        for lines, columns in self._gathered_rows(part_of(progress, 0.5, 1)):
            chunk = Chunk({}, lines, counted_in="line")
            for name, values in columns.items():
                chunk.columns[name] = column_of_values(chunk, name, values, all_files[name])
            yield chunk

    def _gathered_rows(self, progress: Progress) -> Iterator[tuple[list[int], dict[str, ValuesByRow]]]:
        """Yields a chunk's worth of rows at a time: their line numbers, and their values by column."""
        lines: list[int] = []
        columns: dict[str, ValuesByRow] = defaultdict(dict)
        characters = 0
        for line, length, values in self.rows(progress):
            if self.choices.types:
                self._convert_to_chosen_types(values, line)
            row = len(lines)
            for name, value in values.items():
                column = columns[name]  # This makes the column known even if all of its values are None.
                if value is not None:
                    column[row] = value
            lines.append(line)
            characters += length

            is_full = characters >= _CHARACTERS_PER_CHUNK or len(lines) == BATCH_ROWS
            if is_full or len(columns) > MAX_FIELDS:
                yield lines, columns
                lines = []
                columns = defaultdict(dict)
                characters = 0
        if lines:
            yield lines, columns

    def _convert_to_chosen_types(self, values: dict[str, Any], line: int) -> None:
        types = self.choices.types
        for name, value in values.items():
            if name in types and value is not None:
                values[name] = chosen_types.convert(value, name, types[name], f"line {line}")
