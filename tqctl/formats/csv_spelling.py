"""Tells whether a CSV column holds quantities, or text that looks like numbers, such as the answer `3.10`.

A program writes a whole column in one style: each number as briefly as it can (0.5, 18, 1e-05), or all with the same
number of decimals (0.50, 18.00). A cell that fits neither style was spelled that way on purpose.
"""

import math
import re
from decimal import Decimal
from typing import NamedTuple

_MOST_DIGITS = 17  # This many digits tell any float from its neighbours.
# A program would write 1e5 with a sign or a point, as 1e+05 or 1.0e5.
_BARE_EXPONENT = re.compile(r"[+-]?[0-9]+e[0-9]+", re.I)
_WITH_EXPONENT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)e[+-]?[0-9]{1,3}", re.I)


class CsvCell(NamedTuple):
    """A cell that a message may have to point to."""

    line: int
    text: str


class Spelling:
    """Takes a column's cells one by one. Which of "." and "," is its decimal mark is known only afterwards."""

    def __init__(self) -> None:
        self._odd_exponent: CsvCell | None = None
        # For each possible mark, these hold the numbers of decimals seen, and the first cell with spare digits.
        self._decimals: dict[str, set[int]] = {".": set(), ",": set()}
        self._first_padded: dict[str, CsvCell] = {}

    def add(self, cell: str, line: int) -> None:
        if not cell[-1].isdigit():
            return  # A word such as "nan" fits either style.
        if "e" in cell or "E" in cell:
            if self._odd_exponent is None and _has_odd_exponent(cell):
                self._odd_exponent = CsvCell(line, cell)
            return
        for mark, counts in self._decimals.items():
            _, _, fraction = cell.partition(mark)
            counts.add(len(fraction))
            if fraction and mark not in self._first_padded and _has_spare_digits(cell, fraction):
                self._first_padded[mark] = CsvCell(line, cell)

    def odd_cell(self, decimal_mark: str) -> CsvCell | None:
        """Returns the first cell that fits neither style."""
        if self._odd_exponent is not None:
            return self._odd_exponent
        decimals_vary = len(self._decimals[decimal_mark]) > 1
        if decimals_vary:
            return self.padded_cell(decimal_mark)
        return None

    def padded_cell(self, decimal_mark: str) -> CsvCell | None:
        """Returns the first cell with digits that its float doesn't keep, such as the last one of 0.50."""
        return self._first_padded.get(decimal_mark)


def _has_spare_digits(cell: str, fraction: str) -> bool:
    if len(fraction) > 1 and fraction.endswith("0"):
        return True
    if len(cell) <= _MOST_DIGITS:
        return False
    digits = "".join(filter(str.isdigit, cell))
    return len(digits.lstrip("0")) > _MOST_DIGITS


def _has_odd_exponent(cell: str) -> bool:
    """Whether the cell has an exponent that no program would write for a float, as an id such as 12e345 does."""
    if _BARE_EXPONENT.fullmatch(cell):
        return True
    if not _WITH_EXPONENT.fullmatch(cell):
        return False
    number = float(cell)
    is_too_small = number == 0 and Decimal(cell) != 0
    return math.isinf(number) or is_too_small
