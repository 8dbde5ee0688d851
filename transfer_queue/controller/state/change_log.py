"""The slots of a partition that have changed lately.

A write only appends to this log. Each index catches up from it when it is next asked, so a write costs the same
however many tasks there are, and a take costs only as much as has changed since the last.
"""

import numpy as np

from transfer_queue.protocol.cells import NOTHING, Ints, grown

_LEAST_ENTRIES_KEPT = 4096
_MOST_ENTRIES_KEPT = 1 << 19


class ChangeLog:
    def __init__(self) -> None:
        self._slots: Ints = NOTHING
        self.start = 0  # how many entries came before the first that is kept
        self.end = 0  # how many there have ever been

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def add(self, slots: Ints, partition_size: int) -> None:
        kept = self.end - self.start
        # A reader that is further behind than this would as cheaply read every row.
        if kept > min(2 * partition_size + _LEAST_ENTRIES_KEPT, _MOST_ENTRIES_KEPT):
            half = kept // 2
            self._slots[: kept - half] = self._slots[half:kept]
            self.start += half
            kept -= half
        self._slots = grown(self._slots, kept + len(slots))
        self._slots[kept : kept + len(slots)] = slots
        self.end += len(slots)

    def between(self, first: int, end: int) -> Ints:
        """The distinct slots of these entries, ascending."""
        slots = self._slots[first - self.start : end - self.start]
        if len(slots) < 2 or (slots[1:] > slots[:-1]).all():
            return slots
        return np.unique(slots)
