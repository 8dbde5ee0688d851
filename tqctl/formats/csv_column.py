"""Works out from its cells how one CSV column is to be read, since CSV has no types."""

import re
from typing import Any

from tqctl.formats.chunks import KEY
from tqctl.formats.csv_parsers import (
    MISSING_MARKS,
    Parser,
    can_parse,
    parse_boolean,
    parse_comma_number,
    parse_exported_number,
    parse_point_number,
    parse_structure,
)
from tqctl.formats.csv_spelling import CsvCell, Spelling
from tqctl.formats.file_error import FileError
from tqctl.formats.source import ColumnChoices

# A cell such as 1,500 is a fraction in some countries, and thousands in others.
_FRACTION_OR_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# A cell such as (12) or 12- is a negative number in a ledger, but elsewhere a label.
_LEDGER_NEGATIVE = re.compile(r"\((?P<bracketed>[0-9].*)\)|(?P<before_minus>[0-9].*)-")
_SPREADSHEET_ERRORS = {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_NUMBER_PARSERS = {parse_exported_number, parse_point_number, parse_comma_number}


class CsvColumn:
    """One column of one file.

    It starts with all the parsers that could apply, and `observe` drops each one that fails on some cell. The first
    of those that are left reads the column. With none left, the column is text.
    """

    def __init__(self, name: str, choices: ColumnChoices, is_export: bool) -> None:
        self.name = name
        self._chosen_type = choices.types.get(name)
        self._is_export = is_export

        self.parsers: list[Parser]
        if name in (KEY, choices.key_column) or self._chosen_type in ("text", "json"):
            self.parsers = []
        elif is_export:
            self.parsers = [parse_exported_number, parse_boolean, parse_structure]
        else:
            self.parsers = [parse_point_number, parse_comma_number, parse_boolean, parse_structure]

        self.first_ambiguous: CsvCell | None = None  # The first cell like 1,500.
        self.first_ledger_negative: CsvCell | None = None
        self._has_values = False  # Some cell is not empty, a mark such as NA, or a ledger's negative.
        self._has_missing_marks = False
        self._spelling = Spelling()

    def observe(self, cell: str, line: int) -> None:
        """Learns from one cell."""
        if not self._is_export:
            cell = cell.strip()
            if cell in _SPREADSHEET_ERRORS and self._chosen_type != "text":
                hint = "Correct the formula, or empty the cell."
                raise FileError(f"{self.name!r} holds the spreadsheet error {cell}", hint, f"line {line}")
        if not cell or not self.parsers:
            return
        if self._is_missing(cell):
            self._has_missing_marks = True
        else:
            self._observe_value(cell, line)

    def _observe_value(self, cell: str, line: int) -> None:
        negative = _LEDGER_NEGATIVE.fullmatch(cell)
        if negative and not self._is_export:
            self.first_ledger_negative = self.first_ledger_negative or CsvCell(line, cell)
            cell = negative["bracketed"] or negative["before_minus"]
        else:
            self._has_values = True

        self.parsers = [parse for parse in self.parsers if can_parse(parse, cell)]
        self._spelling.add(cell, line)
        if self.first_ambiguous is None and _FRACTION_OR_THOUSANDS.fullmatch(cell):
            self.first_ambiguous = CsvCell(line, cell)

    def finish_observing(self) -> None:
        if not self._has_values:
            self.parsers = []

    @property
    def has_only_missing_marks(self) -> bool:
        """Whether it holds only marks such as NA. The put's other files then decide whether those are text."""
        return self._has_missing_marks and not self._has_values and self.first_ledger_negative is None

    def weigh_spelling(self) -> str | None:
        """Makes a column of numbers text if their spelling may mean something. Returns a note for the user, if any."""
        if self._chosen_type is not None or _NUMBER_PARSERS.isdisjoint(self.parsers):
            return None
        decimal_mark = "."
        if self.parsers[0] is parse_comma_number:
            decimal_mark = ","

        odd = self._spelling.odd_cell(decimal_mark)
        if odd is not None:
            self.parsers = []
            return (
                f"line {odd.line}: {self.name!r} is text, because as a number {odd.text:.40} would lose its spelling. "
                f"Pass --type {self.name}=float for numbers."
            )
        padded = self._spelling.padded_cell(decimal_mark)
        if padded is not None:
            return (
                f"line {padded.line}: {padded.text:.40} in {self.name!r} is the number {self.value_of(padded.text)}. "
                f"Pass --type {self.name}=text to keep its spelling."
            )
        return None

    def value_of(self, cell: str) -> Any:
        """Reads a cell. It returns None if the row lacks this field."""
        if not self.parsers and self._chosen_type in (None, "text"):
            return cell or None
        if self._is_missing(cell):
            return None
        if not self.parsers:
            return cell  # It is converted later, to the type that the user chose.
        return self.parsers[0](cell.strip())

    def _is_missing(self, cell: str) -> bool:
        """Whether the cell stands for no value, given that the column is not text."""
        if self._is_export:
            return not cell
        return cell.strip().lower() in MISSING_MARKS
