"""Gives an arena's large allocations huge pages, which every process then maps hundreds of times faster.

Most systems give shared memory no huge pages by themselves, but since Linux 6.1 they do when asked for a range.
Only the huge pages that lie wholly inside an allocation are asked for, so they never add to the memory in use.
"""

import os
import time

from transfer_queue.runtime import libc
from transfer_queue.runtime.mappings import HUGE_PAGE, AddressRange

# The kernel may search long for a huge page before it refuses, so after a refusal it is left alone for a while.
_SECONDS_AFTER_REFUSAL = 5.0


class HugePages:
    """Knows which parts of the file are huge pages already. `addresses` maps the whole file."""

    def __init__(self, descriptor: int, addresses: AddressRange) -> None:
        self._descriptor = descriptor
        self._addresses = addresses
        self._made: set[int] = set()  # the start of each
        self._next_try = 0.0

    def make(self, start: int, size: int) -> None:
        """Where the kernel refuses, the range keeps its small pages."""
        first = start + -start % HUGE_PAGE
        missing = [at for at in range(first, start + size - HUGE_PAGE + 1, HUGE_PAGE) if at not in self._made]
        if not missing or time.monotonic() < self._next_try:
            return
        if self._collapse(missing):
            self._made.update(missing)
        else:
            self._next_try = time.monotonic() + _SECONDS_AFTER_REFUSAL

    def forget(self, start: int, end: int) -> None:
        """Notes that the range has been punched out of the file, which splits any huge page that it touches."""
        self._made.difference_update(range(start - start % HUGE_PAGE, end, HUGE_PAGE))

    def _collapse(self, starts: list[int]) -> bool:
        try:
            for start in starts:
                os.posix_fallocate(
                    self._descriptor, start, 1
                )  # The kernel passes over a range that has no page at all.
        except OSError:
            return False
        return libc.collapse(self._addresses.address + starts[0], starts[-1] + HUGE_PAGE - starts[0])
