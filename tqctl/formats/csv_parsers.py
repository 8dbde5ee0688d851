"""The ways of reading one CSV cell as something other than text. `csv_column.py` chooses one for each column."""

import json
import re
from collections.abc import Callable
from typing import Any

from tqctl.formats.arrays import INT64_LIMIT
from tqctl.formats.column_summary import NOT_FINITE, ColumnSummary
from tqctl.formats.json_decoders import decoder
from transfer_queue.admin import is_plain

# A parser raises ValueError for a cell that it can't read.
Parser = Callable[[str], Any]

# In a column that is not text, these cells stand for a missing value, in any case of letters.
MISSING_MARKS = {"", "na", "n/a", "#n/a", "null"}

_UINT64_LIMIT = 1 << 64
# A leading zero, as in 007, makes a cell text.
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)")
_DECIMAL = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|nan|inf|infinity)", re.I)
# This matches numbers with separators of thousands, such as 1,234,567.8 and 1 234.
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?P<separator>[, \xa0\u202f])[0-9]{3}((?P=separator)[0-9]{3})*(\.[0-9]+)?")
_FROM_WIDE_CHARACTERS = str.maketrans("０１２３４５６７８９＋－−．", "0123456789+--.")
_SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")


def can_parse(parse: Parser, cell: str) -> bool:
    try:
        parse(cell)
    except (ValueError, RecursionError):
        return False
    return True


def parse_plain_number(cell: str) -> int | float:
    """Reads a number as a program writes it, such as 1234.5."""
    if _INTEGER.fullmatch(cell):
        integer = int(cell)
        if -INT64_LIMIT <= integer < _UINT64_LIMIT:
            return integer
    elif _DECIMAL.fullmatch(cell):
        return float(cell)
    raise ValueError(cell)


def parse_point_number(cell: str) -> int | float:
    """Reads a number whose decimal mark is a point, such as 1,234.5."""
    if not cell.isascii():
        cell = cell.translate(_FROM_WIDE_CHARACTERS)
    grouped = _GROUPED.fullmatch(cell)
    if grouped:
        cell = cell.replace(grouped["separator"], "")
    return parse_plain_number(cell)


def parse_comma_number(cell: str) -> int | float:
    """Reads a number whose decimal mark is a comma, such as 1.234,5."""
    if not cell.isascii():
        cell = cell.translate(_FROM_WIDE_CHARACTERS)
    return parse_point_number(cell.translate(_SWAP_POINT_AND_COMMA))


def parse_exported_number(cell: str) -> int | float:
    """Reads a number only as an export writes it. Any other spelling was text when it was exported."""
    number = parse_plain_number(cell)
    if cell not in NOT_FINITE and cell.lower() != json.dumps(number):
        raise ValueError(cell)
    return number


def parse_boolean(cell: str) -> bool:
    word = cell.lower()
    if word not in ("true", "false"):
        raise ValueError(cell)
    return word == "true"


def parse_structure(cell: str) -> Any:
    """Reads a JSON list or object that can be stored without pickling."""
    if not cell.startswith(("[", "{")):
        raise ValueError(cell)
    value = decoder.decode(cell)
    if is_plain(value) or ColumnSummary.of_values([value]).dtype is not None:
        return value
    raise ValueError(cell)
