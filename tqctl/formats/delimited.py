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

from tqctl.formats import text
from tqctl.formats.common import KEY, TAG, FileError, Progress, part_of
from tqctl.formats.contents import NOT_FINITE, TEXT, Contents
from tqctl.formats.plain import json_fields
from tqctl.formats.sources import Choices, Row, TextSource
from tqctl.formats.spelling import Spelling
from tqctl.formats.spool import Spool
from transfer_queue.protocol.values import is_plain

_Parser = Callable[[str], Any]  # raises ValueError for a cell that it can't read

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
    value = text.decoder.decode(cell)
    if not is_plain(value) and Contents.of_values([value]).dtype is None:
        raise ValueError(cell)
    return value


def _exported_number(cell: str) -> int | float:
    """An export writes each number in one way, so any other spelling was text."""
    number = _number(cell)
    if cell not in NOT_FINITE and cell.lower() != json.dumps(number):
        raise ValueError(cell)
    return number


_NUMBER_PARSERS = {_exported_number, _point_number, _comma_number}


def _reads(parse: _Parser, cell: str) -> bool:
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


class Reader(TextSource):
    def __init__(self, path: Path, choices: Choices) -> None:
        super().__init__(path, choices)
        csv.field_size_limit(1 << 28)
        self.delimiter = _delimiter(path)
        self.padded = False
        self.exported = False
        self.header_line, self.header = self._header()
        self.padded = len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])
        self.header_line, self.header = self._header()
        self.exported = self.header[:2] == [KEY, TAG]
        self.names = self._names()
        self._refuse_second_header()
        # The ways to read a column that all of its cells allow; with none left, it is text.
        self.parsers: dict[str, list[_Parser]] = {name: self._possible_parsers(name) for name in self.names}
        self.unfilled: set[str] = set()  # the columns that hold only marks such as NA

    def _possible_parsers(self, name: str) -> list[_Parser]:
        chosen = self.choices.types.get(name)
        if name in (KEY, self.choices.key_column) or chosen in ("text", "json"):
            return []
        if self.exported:
            return [_exported_number, _boolean, _structure]
        return [_point_number, _comma_number, _boolean, _structure]

    def _is_missing(self, cell: str) -> bool:
        """For a column that is not text."""
        if self.exported:
            return not cell
        return cell.strip().lower() in _MISSING

    def _records(self, progress: Progress = lambda _: None) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, and the line where it starts."""
        lines = text.lines(self.path, progress)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) or (self.exported and any(cells)):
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
        place = f"line {self.header_line}"
        if self.exported:
            names = list(map(self._text, self.header))
        else:
            names = [cell.strip() or f"column{number}" for number, cell in enumerate(self.header, 1)]
            for name in names:
                if name[-1].isdigit() and _reads(_number, name.replace(",", ".")):
                    raise FileError(f"the header has the number {name}", "Add a line that names the columns.", place)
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
        headed = 0
        for name, word, *rest in zip(self.names, is_word, *is_number[1:]):
            if word and all(rest) and self.choices.types.get(name) != "text":
                headed += 1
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
        self._choose_parsers(part_of(progress, 0, 0.25))
        super().survey(part_of(progress, 0.25, 0.75))  # it reports up to a half
        for name in self.names:
            if name not in self.contents or name in self.unfilled:
                self.contents[name] = Contents()

    def agree_with(self, all_files: dict[str, Contents]) -> None:
        """A column is text if its cells in all the files together would have been."""
        for name in self.names:
            if self.choices.is_label(name) or name in self.choices.types:
                continue
            sorts = all_files[name].sorts
            is_text = all_files[name].dtype is None and (len(sorts) != 1 or TEXT in sorts)
            if is_text and (name in self.unfilled or self.parsers[name]):
                self.contents[name] = Contents.of_plain(TEXT)
                self.parsers[name] = []
                self.notes.pop(name, None)
            elif name in self.unfilled:
                self.parsers[name] = [_number]  # any parser makes its marks absent

    def _choose_parsers(self, progress: Progress) -> None:
        filled = set()  # the columns with a cell that a parser has to read
        marked = set()  # those with a mark such as NA
        doubts: dict[str, tuple[int, str]] = {}
        negatives: dict[str, tuple[int, str]] = {}
        spellings = {name: Spelling() for name in self.names}
        last = None
        for last in self._body(progress):
            line, cells = last
            for name, cell in zip(self.names, cells):
                if not self.exported:
                    cell = cell.strip()
                    self._refuse_sheet_error(name, cell, line)
                if not (cell and self.parsers[name]):
                    continue
                if self._is_missing(cell):
                    marked.add(name)
                    continue
                if not self.exported and (negative := _ACCOUNTING.fullmatch(cell)):
                    negatives.setdefault(name, (line, cell))
                    cell = negative[1] or negative[2]
                else:
                    filled.add(name)
                self.parsers[name] = [parse for parse in self.parsers[name] if _reads(parse, cell)]
                spellings[name].add(cell, line)
                if _THOUSANDS.fullmatch(cell):
                    doubts.setdefault(name, (line, cell))
        for name in self.names:
            if name not in filled:
                self.parsers[name] = []
        self.unfilled = marked - filled - negatives.keys()
        self._settle_decimal_mark(doubts)
        self._refuse_negatives(negatives)
        if last and not self.exported:
            self._refuse_totals(*last)
        for name, spelling in spellings.items():
            if name not in self.choices.types and _NUMBER_PARSERS.intersection(self.parsers[name]):
                self._weigh_spelling(name, spelling)

    def _refuse_sheet_error(self, name: str, cell: str, line: int) -> None:
        if cell in _SHEET_ERRORS and self.choices.types.get(name) != "text":
            hint = "Correct the formula, or empty the cell."
            raise FileError(f"{name!r} holds the spreadsheet error {cell}", hint, f"line {line}")

    def _weigh_spelling(self, name: str, spelling: Spelling) -> None:
        """A column of numbers stays text if the way in which they are written may mean something."""
        decimal_mark = "," if self.parsers[name][0] is _comma_number else "."
        if odd := spelling.odd_cell(decimal_mark):
            self.parsers[name] = []
            self.notes[name] = (
                f"line {odd.line}: {name!r} is text, because as a number {odd.text:.40} would lose its spelling. "
                f"Pass --type {name}=float for numbers."
            )
        elif padded := spelling.padded_cell(decimal_mark):
            self.notes[name] = (
                f"line {padded.line}: {padded.text:.40} in {name!r} is the number {self._value(name, padded.text)}. "
                f"Pass --type {name}=text to keep its spelling."
            )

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
        proven: list[_Parser] = [mark for mark in (_point_number, _comma_number) if [mark] in self.parsers.values()]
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

    def rows(self, progress: Progress) -> Iterator[Row]:
        for line, cells in self._body(progress):
            values = {name: self._value(name, cell) for name, cell in zip(self.names, cells)}
            yield Row(line, sum(map(len, cells)), values)

    def _value(self, name: str, cell: str) -> Any:
        parsers = self.parsers[name]
        is_text = not parsers and self.choices.types.get(name, "text") == "text"
        if is_text:
            return cell or None
        if self._is_missing(cell):
            return None
        if not parsers:
            return cell  # its chosen type will read it
        return parsers[0](cell.strip())


def _cell(value: Any, column: str) -> str:
    if value is None:
        return ""
    if type(value) is not str:
        return json.dumps(value, ensure_ascii=False)
    if "\0" in value:
        raise FileError(f"{column!r} holds a NUL character, which CSV can't", "Write Parquet or JSON Lines.")
    if _FORMULA.match(value):
        return f"'{value}"
    return value


def write(spool: Spool, path: Path) -> None:
    names = list(dict.fromkeys([KEY, TAG, *spool.kinds]))
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerow(_cell(name, name) for name in names)
        for batch in spool:
            for row in json_fields(batch.columns, batch.size):
                cells = [_cell(row.get(name), name) for name in names]
                if not any(cells):
                    cells[names.index(TAG)] = "{}"  # an import skips a blank record
                writer.writerow(cells)
