"""The slots of a partition that have changed lately.

A write only appends to this log. Each ready set catches up from it when it is next asked, so a write costs the same
however many tasks there are, and a take costs only as much as has changed since the last.
"""

import numpy as np

from transfer_queue.protocol.cells import NOTHING, Ints, grown


class ChangeLog:
    def __init__(self) -> None:
        self._slots: Ints = NOTHING
        self._dropped = 0  # how many entries came before the first that is kept
        self._kept = 0

    @property
    def position(self) -> int:
        """How many entries there have ever been."""
        return self._dropped + self._kept

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def add(self, slots: Ints, partition_size: int) -> None:
        if self._kept > 2 * partition_size + 4096:
            # A reader that is further behind than this would as cheaply read every row.
            half = self._kept // 2
            self._slots = self._slots[half:].copy()
            self._dropped += half
            self._kept -= half
        end = self._kept + len(slots)
        self._slots = grown(self._slots, end)
        self._slots[self._kept : end] = slots
        self._kept = end

    def since(self, position: int | None, partition_size: int) -> Ints:
        """Distinct slots, ascending. A reader that is new, or far behind, gets every slot."""
        if position is None or position < self._dropped or self.position - position > partition_size:
            return np.arange(partition_size)
        slots = self._slots[position - self._dropped : self._kept]
        if (slots[1:] > slots[:-1]).all():
            return slots
        return np.unique(slots)
