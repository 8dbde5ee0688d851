"""Loads CSV and TSV files.

`CsvTable` splits the file into cells, and a `CsvColumn` works out how to read each column. This module makes the
decisions that take more than one column, or more than one file. Where a file could mean two things, it is refused.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tqctl.formats.column_summary import TEXT, ColumnSummary, Summaries
from tqctl.formats.csv_column import CsvColumn
from tqctl.formats.csv_parsers import Parser, parse_comma_number, parse_plain_number, parse_point_number
from tqctl.formats.csv_spelling import CsvCell
from tqctl.formats.csv_table import CsvRecord, CsvTable
from tqctl.formats.file_error import FileError
from tqctl.formats.progress import Progress, no_progress, part_of
from tqctl.formats.source import ColumnChoices
from tqctl.formats.text_source import TextRow, TextSource

_TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum:?", re.I)
_TOTAL_TOLERANCE = 1e-3  # A spreadsheet adds up exact numbers, but saves rounded ones.
_DECIMAL_MARKS: list[Parser] = [parse_point_number, parse_comma_number]


class CsvSource(TextSource):
    """A CSV file is read once more than other text: the first pass chooses each column's parser."""

    def __init__(self, path: Path, choices: ColumnChoices) -> None:
        super().__init__(path, choices)
        text_columns = [name for name, chosen in choices.types.items() if chosen == "text"]
        self._table = CsvTable(path, text_columns)
        self._columns = [CsvColumn(name, choices, self._table.is_export) for name in self._table.names]

    def rows(self, progress: Progress) -> Iterator[TextRow]:
        for line, cells in self._table.rows(progress):
            values = {}
            for column, cell in zip(self._columns, cells):
                values[column.name] = column.value_of(cell)
            yield line, sum(map(len, cells)), values

    def survey(self, progress: Progress) -> None:
        self._choose_parsers(part_of(progress, 0, 0.25))
        # A text survey reports only up to a half, so this one moves the bar from 0.25 to 0.5.
        super().survey(part_of(progress, 0.25, 0.75))
        for column in self._columns:
            if column.name not in self.summaries or column.has_only_missing_marks:
                self.summaries[column.name] = ColumnSummary()

    def agree_with(self, all_files: Summaries) -> None:
        """Makes a column text if it would have been text with the cells of all the files in one."""
        for column in self._columns:
            name = column.name
            if not self.choices.is_field(name) or name in self.choices.types:
                continue
            is_text_here = not column.parsers and not column.has_only_missing_marks
            if is_text_here:
                continue
            if _must_be_text(all_files[name]):
                column.parsers = []
                self.summaries[name] = ColumnSummary.of_plain(TEXT)
                self.notes.pop(name, None)
            elif column.has_only_missing_marks:
                column.parsers = [parse_plain_number]  # With any parser, its marks count as missing values.

    def _choose_parsers(self, progress: Progress) -> None:
        last_row = self._observe_cells(progress)
        self._settle_decimal_marks()
        self._refuse_ledger_negatives()
        if last_row is not None and not self._table.is_export:
            self._refuse_totals(last_row)
        for column in self._columns:
            note = column.weigh_spelling()
            if note is not None:
                self.notes[column.name] = note

    def _observe_cells(self, progress: Progress) -> CsvRecord | None:
        """Shows each column all of its cells. Returns the last row."""
        last_row = None
        for last_row in self._table.rows(progress):
            line, cells = last_row
            for column, cell in zip(self._columns, cells):
                column.observe(cell, line)
        for column in self._columns:
            column.finish_observing()
        return last_row

    def _settle_decimal_marks(self) -> None:
        """Makes a column that reads either way, as 1,500 does, follow the columns that read only one way."""
        parsers_left = [column.parsers for column in self._columns]
        proven = [mark for mark in _DECIMAL_MARKS if [mark] in parsers_left]
        for column in self._columns:
            if column.first_ambiguous is not None and len(column.parsers) > 1:
                column.parsers = [self._decimal_mark_of(column.name, column.first_ambiguous, proven)]

        if self._table.delimiter == ",":
            for column in self._columns:
                if column.parsers == [parse_comma_number]:
                    column.parsers = []  # In such a file, "1,2" is as likely to be a pair as a fraction.

    def _decimal_mark_of(self, name: str, cell: CsvCell, proven: list[Parser]) -> Parser:
        """Returns the parser for a column with an ambiguous cell. `proven` are the marks that other columns use."""
        delimiter = self._table.delimiter
        if proven == [parse_point_number]:
            return parse_point_number
        # Semicolons are the delimiter of the countries that write a decimal comma.
        if proven == [parse_comma_number] and delimiter == ";":
            return parse_comma_number
        point_is_usual = delimiter == "," or (delimiter != ";" and "." in cell.text)
        if not proven and point_is_usual:
            return parse_point_number
        hint = f"Write {cell.text}0 for a fraction, or leave out the separator of thousands."
        raise FileError(f"{cell.text} in {name!r} could be a fraction or thousands", hint, f"line {cell.line}")

    def _refuse_ledger_negatives(self) -> None:
        for column in self._columns:
            cell = column.first_ledger_negative
            if cell is not None and column.parsers:
                cause = f"{cell.text} among the numbers in {column.name!r} could be negative or text"
                hint = "Write a negative number with a minus before it; or use JSON Lines, in which text has quotes."
                raise FileError(cause, hint, f"line {cell.line}")

    def _refuse_totals(self, last_row: CsvRecord) -> None:
        """Refuses a last row that has a label such as Total, if one of its numbers is the sum of those above."""
        line, cells = last_row
        if not any(_TOTAL_LABEL.fullmatch(cell.strip()) for cell in cells):
            return
        for name, total in self._sums_of_number_columns().items():
            position = self._table.names.index(name)
            last = self._columns[position].value_of(cells[position])
            # The total includes the last row. If that row is the sum of the others, the total is twice as much.
            if last and math.isclose(2 * last, total, rel_tol=_TOTAL_TOLERANCE):
                raise FileError(f"this row holds the total of {name!r}", "Remove it.", f"line {line}")

    def _sums_of_number_columns(self) -> dict[str, float]:
        sums = {column.name: 0.0 for column in self._columns if set(column.parsers) & set(_DECIMAL_MARKS)}
        for _, _, values in self.rows(no_progress):
            for name in sums:
                sums[name] += values[name] or 0
        return sums


def _must_be_text(all_files: ColumnSummary) -> bool:
    """Whether no one parser could read what the column holds in all the files."""
    if all_files.dtype is not None:
        return False
    return len(all_files.sorts) != 1 or TEXT in all_files.sorts
