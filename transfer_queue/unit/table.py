"""The table of where each extent lies. It is in shared memory, so the unit's next process can read it.

The process may be killed at any instruction. So every change to the table takes effect by one store of one aligned
word, which the processor makes whole or not at all:

    a record is added      its key and its place are stored first, and its size last
    an extent moves        its bytes are copied first, then its place is stored, and only then is the old place freed
    a record is removed    its size becomes 0, and only then is its place freed
"""

import mmap
import os
from array import array

import numpy as np

from transfer_queue.unit.arena import PAGE, Allocation, reserve

# A record is three words, and is named by the index of its first.
_KEY = 0
_PLACE = 1
_SIZE = 2
_RECORD_WORDS = 3
_WORD_BYTES = 8

# A place is the allocation's start. That is always aligned, which leaves its lowest bits for these flags.
_SPILLED = 1
_WHOLE = 2
_FLAGS = _SPILLED | _WHOLE

_FIRST_BYTES = _RECORD_WORDS * PAGE


class ExtentTable:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._words = self._map(os.fstat(descriptor).st_size or _FIRST_BYTES)
        self._unused = array("q")  # records; `load` finds them

    def load(self) -> list[Allocation]:
        """Returns what the table holds. This is called once, before any change."""
        records = np.frombuffer(self._words, np.uint64).reshape(-1, _RECORD_WORDS)
        is_used = records[:, _SIZE] != 0
        self._unused = array("q", (np.flatnonzero(~is_used)[::-1] * _RECORD_WORDS).tolist())
        names = np.flatnonzero(is_used) * _RECORD_WORDS
        allocations = []
        for record, (extent_key, place, size) in zip(names.tolist(), records[is_used].tolist()):
            allocation = Allocation(extent_key, place & ~_FLAGS, size, is_readable=True, record=record)
            allocation.spilled = bool(place & _SPILLED)
            allocation.is_whole = bool(place & _WHOLE)
            allocations.append(allocation)
        return allocations

    def make_room(self) -> bool:
        """Sees to it that a record can be added. Returns False if the machine has no memory for one."""
        if self._unused:
            return True
        words = len(self._words)
        try:
            self._words = self._map(2 * words * _WORD_BYTES)
        except OSError:
            return False
        self._unused.extend(reversed(range(words, 2 * words, _RECORD_WORDS)))
        return True

    def add(self, allocation: Allocation) -> None:
        if not self.make_room():
            raise MemoryError("the table of extents can't grow")
        record = self._unused.pop()
        allocation.record = record
        self._words[record + _KEY] = allocation.extent_key
        self.update(allocation)
        self._words[record + _SIZE] = allocation.size

    def update(self, allocation: Allocation) -> None:
        """Stores where the allocation is now, and whether it is whole. Does nothing if it has no record."""
        if allocation.record is None:
            return
        place = allocation.start
        if allocation.spilled:
            place |= _SPILLED
        if allocation.is_whole:
            place |= _WHOLE
        self._words[allocation.record + _PLACE] = place

    def remove(self, allocation: Allocation) -> None:
        if allocation.record is not None:
            self._words[allocation.record + _SIZE] = 0
            self._unused.append(allocation.record)
            allocation.record = None

    def _map(self, size: int) -> memoryview:
        os.ftruncate(self._descriptor, size)
        reserve(self._descriptor, slice(0, size // PAGE))
        return memoryview(mmap.mmap(self._descriptor, size)).cast("Q")
