"""Whether the numbers in a CSV column are quantities, or text that looks like numbers, such as the answer `3.10`.

A program writes a whole column in one style: each number as briefly as it can (0.5, 18, 1e-05), or all with the same
number of decimals (0.50, 18.00). A cell that fits neither style was spelled that way on purpose.
"""

import math
import re
from decimal import Decimal
from typing import NamedTuple

_MOST_DIGITS = 17  # that it takes to tell any float from its neighbours
_BARE_EXPONENT = re.compile(r"[+-]?[0-9]+e[0-9]+", re.I)  # programs give it a sign, or the number a point
_WITH_EXPONENT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)e[+-]?[0-9]{1,3}", re.I)


class Cell(NamedTuple):
    line: int
    text: str


class Spelling:
    """Takes a column's cells one by one. Which of "." and "," is its decimal mark is known only afterwards."""

    def __init__(self) -> None:
        self._unusual: Cell | None = None
        self._decimals: dict[str, set[int]] = {".": set(), ",": set()}
        self._first_padded: dict[str, Cell] = {}

    def add(self, cell: str, line: int) -> None:
        if not cell[-1].isdigit():  # such as nan
            return
        if "e" in cell or "E" in cell:
            if self._unusual is None and (_BARE_EXPONENT.fullmatch(cell) or _is_out_of_range(cell)):
                self._unusual = Cell(line, cell)
            return
        for mark, counts in self._decimals.items():
            fraction = cell.partition(mark)[2]
            counts.add(len(fraction))
            if fraction and mark not in self._first_padded and _has_spare_digits(cell, fraction):
                self._first_padded[mark] = Cell(line, cell)

    def odd_cell(self, decimal_mark: str) -> Cell | None:
        """The first cell that fits neither style."""
        if self._unusual is None and len(self._decimals[decimal_mark]) > 1:
            return self.padded_cell(decimal_mark)
        return self._unusual

    def padded_cell(self, decimal_mark: str) -> Cell | None:
        """The first cell with digits that its float doesn't keep."""
        return self._first_padded.get(decimal_mark)


def _has_spare_digits(cell: str, fraction: str) -> bool:
    if len(fraction) > 1 and fraction.endswith("0"):
        return True
    if len(cell) <= _MOST_DIGITS:
        return False
    digits = "".join(filter(str.isdigit, cell))
    return len(digits.lstrip("0")) > _MOST_DIGITS


def _is_out_of_range(cell: str) -> bool:
    if not _WITH_EXPONENT.fullmatch(cell):
        return False
    number = float(cell)
    return math.isinf(number) or (number == 0 and Decimal(cell) != 0)
