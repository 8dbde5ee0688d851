"""Finds the character that separates the cells of a CSV or TSV file. The unclear cases go to DuckDB."""

import csv
import re
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from tqctl.formats.file_error import FileError
from tqctl.formats.text_lines import read_lines

_SAMPLE_LINES = 200


def find_delimiter(path: Path) -> str:
    usual = usual_delimiter(path)
    numbers = []
    lines = []
    for number, line in enumerate(islice(read_lines(path), _SAMPLE_LINES), 1):
        if line.strip():
            numbers.append(number)
            lines.append(line.rstrip("\r\n") + "\n")
    if not lines or _starts_with_two_names(lines[0], usual):
        return usual
    # Given as many decimal commas in every row, DuckDB would split there, and take the header for a title.
    for delimiter in ";\t|":
        if _splits_evenly(lines, numbers, delimiter):
            return delimiter
    return _ask_duckdb(lines) or usual


def usual_delimiter(path: Path) -> str:
    """Returns the delimiter that the file's name suggests."""
    if path.suffix.lower() == ".tsv":
        return "\t"
    return ","


def two_headers_error(upper_line: int, lower_line: int) -> FileError:
    hint = "Remove the title, or else the empty line below the header."
    return FileError(f"either this or line {lower_line} could be the header", hint, f"line {upper_line}")


def _starts_with_two_names(line: str, delimiter: str) -> bool:
    """Whether the line is a plain header, such as `id,prompt`, which leaves no doubt about the delimiter."""
    return re.match(rf'"?\w*"?{delimiter}"?\w+"?[{delimiter}\n]', line) is not None


def _splits_evenly(lines: list[str], numbers: list[int], delimiter: str) -> bool:
    """Whether the first line with this delimiter reads as a header, and all the records below have as many cells.

    `lines` are the file's first lines that are not empty, and `numbers` are their line numbers.
    """
    candidates = [index for index, line in enumerate(lines[:-1]) if delimiter in line]
    if not candidates:
        return False
    header = candidates[0]
    if lines[header].count(delimiter) <= lines[header].count(","):
        return False
    widths = {len(record) for record in csv.reader(lines[header:], delimiter=delimiter)}
    return len(widths) == 1 and not _is_row_of_commas(lines, numbers, header)


def _is_row_of_commas(lines: list[str], numbers: list[int], index: int) -> bool:
    """Whether a line that looks like a header is rather a row, because the line above has as many commas.

    With an empty line between the two, it could be either, and the file is refused.
    """
    commas = lines[index].count(",")
    if index == 0 or commas == 0 or commas != lines[index - 1].count(","):
        return False
    follows_empty_line = numbers[index] > numbers[index - 1] + 1
    if follows_empty_line:
        raise two_headers_error(numbers[index - 1], numbers[index])
    return True


def _ask_duckdb(lines: list[str]) -> str | None:
    """Returns the delimiter with which DuckDB finds several columns in these lines, if there is one."""
    import duckdb

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    options = """quote='"', escape='"', all_varchar=true, ignore_errors=true"""
    query = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {options})"
    # DuckDB gets a copy, because it takes names as patterns, and reads only UTF-8 with one kind of line end.
    with tempfile.NamedTemporaryFile(suffix=".csv") as copy, duckdb.connect(config=config) as database:
        Path(copy.name).write_text("".join(lines), "utf-8")
        try:
            delimiter, columns = database.execute(query, [copy.name]).fetchall()[0]
        except duckdb.InvalidInputException:
            return None  # Reading with the usual delimiter then gives an error that names the faulty line.
    if columns > 1:
        return str(delimiter)
    return None
