"""Finds the header and the rows of a CSV file, with every cell still as text.

A record is the cells of one line, or of several if a quoted cell holds a line end. Python's csv module reads them,
because it knows each record's line, which error messages need.
"""

import csv
from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from pathlib import Path

from tqctl.formats.chunks import KEY, TAG
from tqctl.formats.csv_delimiter import find_delimiter, two_headers_error
from tqctl.formats.csv_formulas import unescape_formula
from tqctl.formats.csv_parsers import MISSING_MARKS, can_parse, parse_plain_number
from tqctl.formats.file_error import FileError
from tqctl.formats.progress import Progress, no_progress
from tqctl.formats.text_lines import read_lines

CsvRecord = tuple[int, list[str]]  # The line on which it starts, and its cells.

_MOST_CELL_CHARACTERS = 1 << 28
_RECORDS_SEARCHED_FOR_HEADER = 20
_RECORDS_SEARCHED_FOR_SECOND_HEADER = 40


class CsvTable:
    """The header of a CSV file, and the rows below it. `text_columns` are those that the user said are text."""

    def __init__(self, path: Path, text_columns: Collection[str]) -> None:
        csv.field_size_limit(_MOST_CELL_CHARACTERS)
        self._path = path
        self.delimiter = find_delimiter(path)
        self.is_export = False  # In a file that tqctl wrote, spaces and words such as NA are real values.
        self._is_padded = False  # In a padded file, a space follows each delimiter, as in `a, b, c`.

        _, header = self._find_header()
        self._is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        # The header is read again, because a quote after a space counts as one only in a padded file.
        self._header_line, self._header = self._find_header()
        self.is_export = self._header[:2] == [KEY, TAG]
        self.names = self._column_names()
        if not self.is_export:
            self._refuse_second_header(text_columns)

    def rows(self, progress: Progress) -> Iterator[CsvRecord]:
        """Yields the records below the header. Each has a cell for every column, and perhaps blank ones after them."""
        width = len(self.names)
        for line, cells in self._records(progress):
            if line <= self._header_line:
                continue
            if len(cells) != width:
                self._check_width(cells, line)
            if width > 1 and cells == self._header:
                raise FileError("the header appears again", "Remove it, or load the parts as files.", f"line {line}")
            if self.is_export:
                cells = list(map(unescape_formula, cells))
            yield line, cells

    def _check_width(self, cells: list[str], line: int) -> None:
        width = len(self.names)
        if len(cells) < width or _has_content(cells[width:]):
            cause = f"the row has {len(cells)} cells, but the header on line {self._header_line} has {width}"
            hint = (
                f"Give every row the same cells, and put those that hold {self.delimiter!r} in quotes. "
                "A title is one cell, with an empty line below it."
            )
            raise FileError(cause, hint, f"line {line}")

    def _records(self, progress: Progress = no_progress) -> Iterator[CsvRecord]:
        """Yields each record that is not blank."""
        lines = read_lines(self._path, progress)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self._is_padded, strict=True)
        line = 1
        try:
            for cells in reader:
                if _has_content(cells) or (self.is_export and any(cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            hint = 'Put a cell that holds a quote in quotes, and double the quote: "5"" disk".'
            raise FileError(f"the quotes don't match: {error}", hint, f"line {line}") from error

    def _find_header(self) -> CsvRecord:
        """Returns the first record that has more than a first cell. Any records above it are titles."""
        records = list(islice(self._records(), _RECORDS_SEARCHED_FOR_HEADER))
        if not records:
            return 0, []
        if len(records) > 1 and _heads_one_column(records[0], records[1]):
            return records[0]
        for line, cells in records[:-1]:
            if _has_content(cells[1:]):
                return line, cells
        return records[0]

    def _column_names(self) -> list[str]:
        place = f"line {self._header_line}"
        if self.is_export:
            names = list(map(unescape_formula, self._header))
        else:
            names = [cell.strip() or f"column{number}" for number, cell in enumerate(self._header, 1)]
            for name in names:
                # The first test lets a column be named "inf" or "nan".
                if name[-1].isdigit() and _is_number(name):
                    raise FileError(f"the header has the number {name}", "Add a line that names the columns.", place)
        if len(set(names)) < len(names):
            raise FileError(f"two columns are named {max(names, key=names.count)!r}", "Rename one.", place)
        return names

    def _refuse_second_header(self, text_columns: Collection[str]) -> None:
        """Refuses a file whose first row has words above columns of numbers.

        That happens if the header has two lines, or if a title that holds the delimiter was taken for the header.
        """
        rows = self._first_records_below_header()
        if len(rows) < 2:
            return
        first_line, first_cells = rows[0]
        second_line, _ = rows[1]
        later_rows = [cells for _, cells in rows[1:]]
        headed_columns = self._count_words_above_numbers(first_cells, later_rows, text_columns)
        if headed_columns == 0 or any(map(_is_number, first_cells)):
            return

        if self._is_placed_like_header(first_line, second_line) and all(map(_is_filled, first_cells)):
            raise two_headers_error(self._header_line, first_line)
        if len(later_rows) > 1 and (headed_columns > 1 or self._header_has_merged_cells()):
            hint = "Keep one line that names the columns, and none of units."
            raise FileError("this looks like a second line of the header", hint, f"line {first_line}")

    def _first_records_below_header(self) -> list[CsvRecord]:
        records = islice(self._records(), _RECORDS_SEARCHED_FOR_SECOND_HEADER)
        return [(line, cells) for line, cells in records if line > self._header_line]

    def _is_placed_like_header(self, line: int, next_line: int) -> bool:
        """Whether an empty line parts this record from the header, while the next record follows it at once."""
        return line > self._header_line + 1 and next_line == line + 1

    def _count_words_above_numbers(
        self, first_row: list[str], later_rows: list[list[str]], text_columns: Collection[str]
    ) -> int:
        count = 0
        for name, first_cell, *later_cells in zip(self.names, first_row, *later_rows):
            if name not in text_columns and _is_filled(first_cell) and all(map(_is_number, later_cells)):
                count += 1
        return count

    def _header_has_merged_cells(self) -> bool:
        """Whether the header has a gap between two names, as a spreadsheet leaves for a name that spans columns."""
        return any(not left.strip() and right.strip() for left, right in pairwise(self._header[1:]))


def _heads_one_column(first: CsvRecord, second: CsvRecord) -> bool:
    """Whether the first record is a lone name with a record right below it.

    The file then has one column, even if later lines hold the delimiter: those cells lack their quotes.
    """
    first_line, cells = first
    second_line, _ = second
    return len(cells) == 1 and cells[0].isidentifier() and second_line == first_line + 1


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _is_filled(cell: str) -> bool:
    return cell.strip().lower() not in MISSING_MARKS


def _is_number(cell: str) -> bool:
    return can_parse(parse_plain_number, cell.strip().replace(",", "."))
