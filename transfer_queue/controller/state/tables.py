"""A value for each row of a partition, in memory that follows the values and not the rows."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import KIND, Bools, Ints

# A table is a plain array while at least one slot in this many has a value.
_SLOTS_PER_VALUE = 32
# An array this short is never worth replacing with a list of slots.
_ALWAYS_PLAIN = 256
_VALUES_SAMPLED = 4096


class SlotTable:
    """Maps slots to numbers, or to cells. A slot that has not been set reads as zero.

    Most tables are one array, indexed by slot. A field that few rows have, or a task that has taken few, instead lists
    the slots that have a value. Either way the array ends with a zero, which stands for every other slot.
    """

    def __init__(self, dtype: DTypeLike, width: int | None = None) -> None:
        """With a width, each value is a cell of that many numbers."""
        self._values: NDArray[Any] = np.zeros(1, dtype)
        if width is not None:
            self._values = np.zeros((1, width), dtype)
        self._listed: Ints | None = None  # ascending; None while the table is indexed by slot

    @property
    def nbytes(self) -> int:
        if self._listed is None:
            return self._values.nbytes
        return self._values.nbytes + self._listed.nbytes

    @property
    def is_untouched(self) -> bool:
        """True only if every slot is zero, and cheap to ask."""
        return len(self._values) == 1

    @property
    def width(self) -> int:
        return int(self._values.shape[1])

    def widen(self, width: int) -> None:
        if width > self.width:
            wider = c.growable_zeros((len(self._values), width), self._values.dtype)
            wider[:, : self.width] = self._values
            self._values = wider

    def __getitem__(self, slots: Ints | slice) -> NDArray[Any]:
        """The result of a slice may be a view, and must not be changed."""
        if isinstance(slots, slice):
            if self._listed is None and slots.stop <= len(self._values):
                return self._values[slots]
            return self._spread(slots.start or 0, slots.stop)
        if self._listed is None:
            return self._values.take(slots, axis=0, mode="clip")  # a slot past the end reads the final zero
        positions, found = c.find(self._listed, slots)
        positions[~found] = len(self._listed)
        return self._values.take(positions, axis=0)

    def __setitem__(self, slots: Ints | slice, values: Any) -> None:
        """Sets values other than zero. `erase` sets zeros."""
        if isinstance(slots, slice):
            end = slots.stop
            count = end - slots.start
        elif len(slots):
            end = int(slots.max()) + 1
            count = len(slots)
        else:
            return
        if self._listed is None and end >= len(self._values):
            self._make_room(end, count)
        if self._listed is None:
            self._values[slots] = values
        elif isinstance(slots, slice):
            self._set_listed(np.arange(slots.start, end), values)
        else:
            self._set_listed(slots, values)

    def erase(self, slots: Ints) -> None:
        if self._listed is None:
            self._values[np.minimum(slots, len(self._values) - 1)] = 0
            return
        positions, found = c.find(self._listed, slots)
        if found.any():
            self._listed = np.delete(self._listed, positions[found])
            self._values = np.delete(self._values, positions[found], axis=0)

    def entries(self, first: int = 0, end: int | None = None) -> tuple[Ints, NDArray[Any]]:
        """The slots in this range that have a value, ascending, and a copy of their values."""
        if self._listed is None:
            slots = _is_set(self._values[first:end]).nonzero()[0] + first
            return slots, self._values.take(slots, axis=0)
        start = int(self._listed.searchsorted(first))
        stop = len(self._listed)
        if end is not None:
            stop = int(self._listed.searchsorted(end))
        return self._listed[start:stop].copy(), self._values[start:stop].copy()

    def copy_from(self, source: "SlotTable", source_slots: Ints, slots: Ints) -> None:
        """The slots must be empty."""
        if source.is_untouched:
            return
        values = source[source_slots]
        if values.ndim > 1:
            self.widen(source.width)
            values = c.widen(values, self.width)
        is_set = _is_set(values)
        self[slots[is_set]] = values[is_set]

    def _zeros(self, length: int) -> NDArray[Any]:
        return np.zeros((length, *self._values.shape[1:]), self._values.dtype)

    def _spread(self, first: int, end: int) -> NDArray[Any]:
        """A new array with a value for every slot in the range."""
        spread = self._zeros(end - first)
        if self._listed is None:
            held = self._values[first:end]
            spread[: len(held)] = held
        else:
            slots, values = self.entries(first, end)
            spread[slots - first] = values
        return spread

    def _make_room(self, end: int, incoming: int) -> None:
        """For values that lie past the array's end: grows the array, or changes to a list of slots."""
        # To count a long array's values would take a while, and one in so many of them usually settles it.
        step = len(self._values) // _VALUES_SAMPLED + 1
        if _fills(self._count(step) + incoming, end) or _fills(self._count(step=1) + incoming, end):
            self._values = c.grown(self._values, end + 1)
        else:
            slots, values = self.entries()
            self._listed = slots
            self._values = np.concatenate([values, self._zeros(1)])

    def _count(self, step: int) -> int:
        """About how many values the array has, judged from one slot in `step`."""
        return step * int(np.count_nonzero(_is_set(self._values[::step])))

    def _set_listed(self, slots: Ints, values: Any) -> None:
        assert self._listed is not None
        _, is_listed = c.find(self._listed, slots)
        new = np.unique(slots[~is_listed])
        if len(new):
            places = self._listed.searchsorted(new)
            self._listed = np.insert(self._listed, places, new)
            self._values = np.insert(self._values, places, 0, axis=0)
        self._values[self._listed.searchsorted(slots)] = values
        end = int(self._listed[-1]) + 1
        # Twice as full as it need be, so that a table at the margin does not change its form at every write.
        if _fills(len(self._listed) // 2, end):
            values = c.growable_zeros((end + 1, *self._values.shape[1:]), self._values.dtype)
            values[self._listed] = self._values[:-1]
            self._values = values
            self._listed = None


def _fills(values: int, slots: int) -> bool:
    """Whether this many values are worth an array of this many slots."""
    return slots <= max(_ALWAYS_PLAIN, values * _SLOTS_PER_VALUE)


def _is_set(values: NDArray[Any]) -> Bools:
    if values.ndim > 1:
        values = values[:, KIND]  # a cell's other numbers may well be zero
    is_set: Bools = values != 0
    return is_set
