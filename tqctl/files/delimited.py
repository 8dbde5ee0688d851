"""CSV and TSV. DuckDB finds the delimiter; the csv module reads, because it knows each row's line."""

import csv
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqctl.files import text
from tqctl.files.common import KEY, TAG, Chunk, FileError, Progress
from tqctl.files.plain import json_fields
from tqctl.files.spool import Spool

_SAMPLE_LINES = 200
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}  # in a column that is not text
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")  # a leading zero makes it text
_DECIMAL = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|nan|inf|infinity)", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")


def _number(cell: str) -> int | float:
    if _INTEGER.fullmatch(cell) and -(1 << 63) <= int(cell) < 1 << 64:
        return int(cell)
    if _INTEGER.fullmatch(cell) or not _DECIMAL.fullmatch(cell):
        raise ValueError(cell)
    return float(cell)


def _comma_number(cell: str) -> int | float:
    return _number(cell.translate({ord(","): ".", ord("."): ","}))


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


def _delimiter(path: Path) -> str:
    import duckdb

    default = "\t" if path.suffix.lower() == ".tsv" else ","
    head = [line.rstrip("\r\n") + "\n" for line in islice(text.lines(path), _SAMPLE_LINES) if line.strip()]
    if head and head[0].startswith(KEY + default):
        return default
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    # A copy, because DuckDB takes names as patterns, and reads only UTF-8 with one kind of line end.
    with tempfile.NamedTemporaryFile(suffix=".csv") as sample, duckdb.connect(config=config) as database:
        Path(sample.name).write_text("".join(head), "utf-8")
        options = """quote='"', escape='"', all_varchar=true, ignore_errors=true"""
        query = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {options})"
        with suppress(duckdb.InvalidInputException):  # reading with the default then names the line
            ((delimiter, width),) = database.execute(query, [sample.name]).fetchall()
            return str(delimiter) if width > 1 else default
    return default


class _Table:
    def __init__(self, path: Path, key_column: str | None) -> None:
        self.path, self.delimiter = path, _delimiter(path)
        self.header_line, self.names = self._header()
        self.exported = self.names[:2] == [KEY, TAG]
        self.names = list(map(self._text, self.names))
        parsers = [_number, *([_comma_number] if self.delimiter != "," else []), _boolean, _structure]
        # The ways to read a column that all of its cells allow; with none left, it is text.
        self.parsers = {name: [] if name in (KEY, key_column) else parsers for name in self.names}

    def _records(self, progress: Progress = lambda _: None) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, and the line where it starts."""
        csv.field_size_limit(1 << 28)
        reader = csv.reader(text.lines(self.path, progress), delimiter=self.delimiter, strict=True)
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
        """The first record with more than a first cell; those above it are titles. Or the first, if none has more."""
        head = list(islice(self._records(), 20))
        wide = (record for record in head if any(map(str.strip, record[1][1:])))
        line, cells = next(chain(wide, head), (0, []))
        names = [cell.strip() or f"column{number}" for number, cell in enumerate(cells, 1)]
        if numbers := [name for name in names if name[-1].isdigit() and _reads(_number, name.replace(",", "."))]:
            raise FileError(
                f"the header has the number {numbers[0]}", "Add a line that names the columns.", f"line {line}"
            )
        if len(set(names)) < len(names):
            raise FileError(f"two columns are named {max(names, key=names.count)!r}", "Rename one.", f"line {line}")
        return line, names

    def _text(self, cell: str) -> str:
        return cell[1:] if self.exported and cell.startswith("'") and _FORMULA.match(cell) else cell

    def _body(self, progress: Progress) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for line, cells in self._records(progress):
            if line > self.header_line:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    cause = f"the row has {len(cells)} cells, but the header on line {self.header_line} has {width}"
                    hint = f"Give every row the same cells, and put those that hold {self.delimiter!r} in quotes."
                    raise FileError(cause, hint, f"line {line}")
                yield line, list(map(self._text, cells)) if self.exported else cells

    def survey(self, progress: Progress) -> None:
        filled, decimal = set(), set()
        doubts: dict[str, tuple[int, str]] = {}
        for line, cells in self._body(progress):
            for name, cell in zip(self.names, map(str.strip, cells)):
                if self.parsers[name] and cell.lower() not in _MISSING:
                    self.parsers[name] = [parse for parse in self.parsers[name] if _reads(parse, cell)]
                    filled.add(name)
                    if _THOUSANDS.fullmatch(cell):
                        doubts.setdefault(name, (line, cell))
                    elif "." in cell or "," in cell:
                        decimal.add(name)
        self.parsers = {name: parsers if name in filled else [] for name, parsers in self.parsers.items()}
        proven = {parse for name in decimal for parse in self.parsers[name]}
        if self.delimiter != ";" and _comma_number not in proven:
            proven.add(_number)
        for name, (line, cell) in doubts.items():
            if self.parsers[name] and self.parsers[name][0] not in proven:
                hint = f"Write {cell}0 for a fraction, or leave out the separator of thousands."
                raise FileError(f"{cell} in {name!r} could be a fraction or thousands", hint, f"line {line}")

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
    return text.chunks(table.rows, text.part_of(progress, 1 / 3, 1))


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
