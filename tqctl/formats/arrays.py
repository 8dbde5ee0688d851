"""The numpy work that the formats share as they turn a file's numbers into tensors, which they do without torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

EXACT_IN_FLOAT64 = 1 << 53  # A float64 holds every integer up to this one.
INT64_LIMIT = 1 << 63  # This is the first integer that is too large for an int64.

# numpy has no bfloat16. Its bits are the upper half of those of the equal float32.
_HALF_BITS = 16
_LOWER_HALF = 0xFFFF


def list_shapes(rows: int, levels: Sequence[Ints]) -> Ints | None:
    """Returns each row's shape, or None if some row is not rectangular.

    `levels` has the lengths of all the lists at each depth. For the rows `[[1, 2]]` and `[[3], [4]]`, the levels
    are `[1, 2]` and `[2, 1, 1]`, and the shapes are `[1, 2]` and `[2, 1]`.
    """
    shapes = np.zeros((rows, len(levels)), np.int64)
    row_of_list = np.arange(rows)
    for axis, lengths in enumerate(levels):
        if axis > 0:
            row_of_list = row_of_list.repeat(levels[axis - 1])
        # A row keeps only one of the lengths assigned to it, so reading them back shows whether they all agree.
        shapes[row_of_list, axis] = lengths
        if (shapes[row_of_list, axis] != lengths).any():
            return None
    return shapes


def nested_axis_of_lists(rank: int) -> int | None:
    """Returns the nested axis to record for a column of lists that are `rank` deep.

    Flat lists are read back as a jagged tensor, even where their lengths agree. Deeper lists record no axis, so the
    rows that a reader takes decide which one varies.
    """
    if rank == 1:
        return 0
    return None


def bfloat16_as_float32(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << _HALF_BITS).view(np.float32)


def float32_as_bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Returns the bits of the equal bfloat16 values. It refuses to round."""
    bits = values.view(np.uint32)
    if (bits & _LOWER_HALF).any():
        raise ValueError("it was exported as bfloat16, but has been changed to values that bfloat16 can't hold")
    return (bits >> _HALF_BITS).astype(np.uint16)
