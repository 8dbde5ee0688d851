"""What some cells of one field add up to. Every put and every clear works this out for each of its fields."""

import operator
from typing import NamedTuple

import numpy as np

from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, SHAPE, SIZE, Ints

_FEW_CELLS = 32  # for so few, numpy's fixed costs would be more than a loop in Python


class Tally(NamedTuple):
    """A writer may send absurd numbers. So check `least` and `farthest`, before trusting the rest."""

    nbytes: int  # as `cells.weight` counts them
    moments: list[tuple[int, int]]  # for each axis, the sum of the cells' lengths and the sum of their squares
    least: int  # of all the numbers
    farthest: int  # the greatest address or size


def tally(cells: Ints) -> Tally:
    """There must be at least one cell."""
    if len(cells) <= _FEW_CELLS:
        return _tally_few(cells)
    numbers = np.ascontiguousarray(cells.T)  # numpy is much quicker along a line than across lines
    greatest = numbers.max(axis=1).tolist()
    sums = numbers.sum(axis=1).tolist()
    nbytes = sums[SIZE]
    if c.shared_by(greatest[KIND]):
        nbytes = c.weight(cells)
    moments = []
    for line in range(SHAPE, len(numbers)):
        if len(cells) * greatest[line] ** 2 < 1 << 63:
            moments.append((sums[line], int(numbers[line].dot(numbers[line]))))
        else:  # Python's ints can't overflow.
            moments.append(_moments_of(numbers[line].tolist()))
    return Tally(nbytes, moments, int(numbers.min()), max(greatest[ADDRESS], greatest[SIZE]))


def _tally_few(cells: Ints) -> Tally:
    numbers = cells.T.tolist()
    addresses, sizes, kinds, *lengths = numbers
    nbytes = sum(sizes)
    if c.shared_by(max(kinds)):
        nbytes = c.weight(cells)
    return Tally(nbytes, list(map(_moments_of, lengths)), min(map(min, numbers)), max(addresses + sizes))


def _moments_of(lengths: list[int]) -> tuple[int, int]:
    return sum(lengths), sum(map(operator.mul, lengths, lengths))
