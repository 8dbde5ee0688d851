"""CSV and TSV. DuckDB finds the delimiter; the csv module reads, because it knows each row's line."""

import csv
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from tqctl.files import text
from tqctl.files.common import KEY, TAG, Chunk, FileError, Progress
from tqctl.files.plain import json_fields
from tqctl.files.spool import Spool

_SAMPLE_LINES = 200
_MISSING = {"", "na", "n/a", "#n/a", "null"}  # in a column that is not text
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")  # a leading zero makes it text
_DECIMAL = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|nan|inf|infinity)", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(([, \xa0\u202f])[0-9]{3})(\2[0-9]{3})*(\.[0-9]+)?")
_WIDE_DIGITS = str.maketrans("０１２３４５６７８９＋－−．", "0123456789+--.")
_ACCOUNTING = re.compile(r"\(([0-9].*)\)|([0-9].*)-")  # a negative number in a ledger, but elsewhere a label
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.I)
_SHEET_ERRORS = {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")


def _number(cell: str) -> int | float:
    if _INTEGER.fullmatch(cell) and -(1 << 63) <= int(cell) < 1 << 64:
        return int(cell)
    if _INTEGER.fullmatch(cell) or not _DECIMAL.fullmatch(cell):
        raise ValueError(cell)
    return float(cell)


def _point_number(cell: str) -> int | float:
    cell = cell if cell.isascii() else cell.translate(_WIDE_DIGITS)
    grouped = _GROUPED.fullmatch(cell)
    return _number(cell.replace(grouped[2], "") if grouped else cell)


def _comma_number(cell: str) -> int | float:
    return _point_number(cell.translate(_WIDE_DIGITS).translate({ord(","): ".", ord("."): ","}))


def _boolean(cell: str) -> bool:
    return bool(["false", "true"].index(cell.lower()))


def _structure(cell: str) -> Any:
    if cell[0] not in "[{":
        raise ValueError(cell)
    return text.decoder.decode(cell)


def _reads(parse: Callable[[str], Any], cell: str) -> bool:
    with suppress(ValueError, RecursionError):
        parse(cell)
        return True
    return False


def _splits_evenly(head: list[str], numbers: list[int], delimiter: str) -> bool:
    """The first line that has it reads as a header, and all records from there have as many cells."""
    first = next((index for index, line in enumerate(head[:-1]) if delimiter in line), None)
    if first is None or head[first].count(delimiter) <= (commas := head[first].count(",")):
        return False
    is_even = len(set(map(len, csv.reader(head[first:], delimiter=delimiter)))) == 1
    if is_even and first and 0 < commas == head[first - 1].count(","):  # it could be a record of commas too
        if numbers[first] > numbers[first - 1] + 1:
            raise _two_headers(numbers[first - 1], numbers[first])
        return False
    return is_even


def _two_headers(upper: int, lower: int) -> FileError:
    hint = "Remove the title, or else the empty line below the header."
    return FileError(f"either this or line {lower} could be the header", hint, f"line {upper}")


def _delimiter(path: Path) -> str:
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    sample = {number: line for number, line in enumerate(islice(text.lines(path), _SAMPLE_LINES), 1) if line.strip()}
    head = [line.rstrip("\r\n") + "\n" for line in sample.values()]
    if not head or re.match(rf'"?\w*"?{default}"?\w+"?[{default}\n]', head[0]):  # a plain header leaves no doubt
        return default
    # Given as many decimal commas in every row, DuckDB would split there, and take the header for a title.
    if found := next((delimiter for delimiter in ";\t|" if _splits_evenly(head, list(sample), delimiter)), None):
        return found
    import duckdb

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    # A copy, because DuckDB takes names as patterns, and reads only UTF-8 with one kind of line end.
    with tempfile.NamedTemporaryFile(suffix=".csv") as copy, duckdb.connect(config=config) as database:
        Path(copy.name).write_text("".join(head), "utf-8")
        options = """quote='"', escape='"', all_varchar=true, ignore_errors=true"""
        query = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {options})"
        with suppress(duckdb.InvalidInputException):  # reading with the default then names the line
            ((delimiter, width),) = database.execute(query, [copy.name]).fetchall()
            return str(delimiter) if width > 1 else default
    return default


class _Table:
    def __init__(self, path: Path, key_column: str | None) -> None:
        csv.field_size_limit(1 << 28)
        self.path, self.delimiter, self.padded = path, _delimiter(path), False
        self.header_line, self.header = self._header()
        self.padded = len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])
        self.header_line, self.header = self._header()
        self.exported = self.header[:2] == [KEY, TAG]
        self.names = self._names()
        self._refuse_second_header()
        parsers = [*([_number] if self.exported else [_point_number, _comma_number]), _boolean, _structure]
        # The ways to read a column that all of its cells allow; with none left, it is text.
        self.parsers = {name: [] if name in (KEY, key_column) else parsers for name in self.names}

    def _records(self, progress: Progress = lambda _: None) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, and the line where it starts."""
        lines = text.lines(self.path, progress)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            hint = 'Put a cell that holds a quote in quotes, and double the quote: "5"" disk".'
            raise FileError(f"the quotes don't match: {error}", hint, f"line {line}") from error

    def _header(self) -> tuple[int, list[str]]:
        """The first record with more than a first cell, below any titles."""
        head = list(islice(self._records(), 20))
        # A lone name with a record right below it heads one column, whose cells may lack their quotes.
        if len(head) > 1 and len(head[0][1]) == 1 and head[0][1][0].isidentifier() and head[1][0] == head[0][0] + 1:
            return head[0]
        wide = (record for record in head[:-1] if any(map(str.strip, record[1][1:])))
        return next(chain(wide, head), (0, []))

    def _names(self) -> list[str]:
        names = [self._text(cell.strip()) or f"column{number}" for number, cell in enumerate(self.header, 1)]
        place = f"line {self.header_line}"
        if numbers := [name for name in names if name[-1].isdigit() and _reads(_number, name.replace(",", "."))]:
            raise FileError(f"the header has the number {numbers[0]}", "Add a line that names the columns.", place)
        if len(set(names)) < len(names):
            raise FileError(f"two columns are named {max(names, key=names.count)!r}", "Rename one.", place)
        return names

    def _refuse_second_header(self) -> None:
        """A title that holds the delimiter, or a header of two lines, leaves words above columns of numbers."""
        below = [record for record in islice(self._records(), 40) if record[0] > self.header_line]
        if len(below) < 2 or self.exported:
            return
        (line, first), (next_line, _) = below[:2]
        is_number = [[_reads(_number, cell.strip().replace(",", ".")) for cell in cells] for _, cells in below]
        is_word = [cell.strip().lower() not in _MISSING for cell in first]
        headed = sum(word and all(rest) for word, *rest in zip(is_word, *is_number[1:]))
        if any(is_number[0]) or not headed:
            return
        if line > self.header_line + 1 and next_line == line + 1 and all(is_word):
            raise _two_headers(self.header_line, line)
        has_merged_cells = any(not a.strip() and b.strip() for a, b in pairwise(self.header[1:]))
        if len(below) > 2 and (headed > 1 or has_merged_cells):
            hint = "Keep one line that names the columns, and none of units."
            raise FileError("this looks like a second line of the header", hint, f"line {line}")

    def _text(self, cell: str) -> str:
        return cell[1:] if self.exported and cell.startswith("'") and _FORMULA.match(cell) else cell

    def _body(self, progress: Progress) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for line, cells in self._records(progress):
            if line > self.header_line:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    cause = f"the row has {len(cells)} cells, but the header on line {self.header_line} has {width}"
                    hint = f"Give every row the same cells, and put those that hold {self.delimiter!r} in quotes."
                    raise FileError(cause, f"{hint} A title is one cell, with an empty line below it.", f"line {line}")
                if width > 1 and cells == self.header:
                    raise FileError(
                        "the header appears again", "Remove it, or load the parts as files.", f"line {line}"
                    )
                yield line, list(map(self._text, cells)) if self.exported else cells

    def survey(self, progress: Progress) -> None:
        filled, last = set(), None
        doubts: dict[str, tuple[int, str]] = {}
        negatives: dict[str, tuple[int, str]] = {}
        for last in self._body(progress):
            line, cells = last
            for name, cell in zip(self.names, map(str.strip, cells)):
                if cell in _SHEET_ERRORS and not self.exported:
                    hint = "Correct the formula, or empty the cell."
                    raise FileError(f"{name!r} holds the spreadsheet error {cell}", hint, f"line {line}")
                if self.parsers[name] and cell.lower() not in _MISSING:
                    if not self.exported and (negative := _ACCOUNTING.fullmatch(cell)):
                        negatives.setdefault(name, (line, cell))
                        cell = negative[1] or negative[2]
                    else:
                        filled.add(name)
                    self.parsers[name] = [parse for parse in self.parsers[name] if _reads(parse, cell)]
                    if _THOUSANDS.fullmatch(cell):
                        doubts.setdefault(name, (line, cell))
        self.parsers = {name: parsers if name in filled else [] for name, parsers in self.parsers.items()}
        self._settle_decimal_mark(doubts)
        self._refuse_negatives(negatives)
        if last and not self.exported:
            self._refuse_totals(*last)

    def _refuse_negatives(self, negatives: dict[str, tuple[int, str]]) -> None:
        for name, (line, cell) in negatives.items():
            if self.parsers[name]:
                hint = "Write a negative number with a minus before it; or use JSON Lines, in which text has quotes."
                raise FileError(f"{cell} among the numbers in {name!r} could be negative or text", hint, f"line {line}")

    def _refuse_totals(self, line: int, last: list[str]) -> None:
        """A last record with a label such as Total is a row only if none of its numbers is the sum of those above."""
        if not any(_TOTAL.fullmatch(cell.strip()) for cell in last):
            return
        sums = {name: 0.0 for name, parsers in self.parsers.items() if {_point_number, _comma_number} & {*parsers}}
        for _, _, row in self.rows(lambda _: None):
            sums = {name: total + (row[name] or 0) for name, total in sums.items()}
        for name, total in sums.items():
            if row[name] and math.isclose(2 * row[name], total, rel_tol=1e-3):
                raise FileError(f"this row holds the total of {name!r}", "Remove it.", f"line {line}")

    def _settle_decimal_mark(self, doubts: dict[str, tuple[int, str]]) -> None:
        """A column that reads either way, as 1,500 does, follows the columns that don't."""
        proven = [mark for mark in (_point_number, _comma_number) if [mark] in self.parsers.values()]
        for name, (line, cell) in doubts.items():
            if len(self.parsers[name]) > 1:
                usual = not proven and (self.delimiter == "," or (self.delimiter != ";" and "." in cell))
                settled = proven == [_point_number] or (proven == [_comma_number] and self.delimiter == ";")
                if not (usual or settled):
                    hint = f"Write {cell}0 for a fraction, or leave out the separator of thousands."
                    raise FileError(f"{cell} in {name!r} could be a fraction or thousands", hint, f"line {line}")
                self.parsers[name] = proven or [_point_number]
        if self.delimiter == ",":  # here "1,2" is as likely a pair as a fraction
            self.parsers |= {name: [] for name, parsers in self.parsers.items() if parsers == [_comma_number]}

    def rows(self, progress: Progress) -> Iterator[text.Row]:
        for line, cells in self._body(progress):
            yield line, sum(map(len, cells)), {name: self._value(name, cell) for name, cell in zip(self.names, cells)}

    def _value(self, name: str, cell: str) -> Any:
        if not self.parsers[name]:
            return cell or None
        return None if cell.strip().lower() in _MISSING else self.parsers[name][0](cell.strip())


def read(path: Path, key_column: str | None, progress: Progress) -> Iterator[Chunk]:
    table = _Table(path, key_column)
    table.survey(text.part_of(progress, 0, 1 / 3))
    return text.chunks(table.rows, key_column, text.part_of(progress, 1 / 3, 1))


def _cell(value: Any) -> str:
    if type(value) is str:
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def write(spool: Spool, path: Path) -> None:
    names = list(dict.fromkeys([KEY, TAG, *spool.kinds]))
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerow(map(_cell, names))
        for batch in spool:
            writer.writerows([_cell(row.get(name)) for name in names] for row in json_fields(batch.columns, batch.size))
