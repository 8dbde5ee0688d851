"""Pages whose extent has gone, but which a client still has locked (`runtime/range_locks.py`).

A result that maps the arena shows whatever is written to its pages later, so they must stay as they are for as long
as it lives. They are then that reader's memory, as a copy would have been: the unit sets them aside, counts them as
`mapped` and not against its capacity, and frees them when it finds the lock gone. Only the locked pages are kept, and
not the rest of their extent.

The same goes for a writer that was stopped in mid-copy while the unit restarted. It may still write to its pages.
"""

import time
from collections import deque

from transfer_queue.runtime.range_locks import locked_parts
from transfer_queue.unit.arena import LARGEST_SMALL, PAGE, Arena, padded

# The kernel does not say when a lock ends, and each question costs it a pass over all the locks. So one look gives up
# after this many ranges that are still locked, and the next goes on from there.
_RANGES_IN_A_LOOK = 512
_RANGES_IN_A_BRIEF_LOOK = 64
_SECONDS_BETWEEN_BRIEF_LOOKS = 0.01


class LockedPages:
    """Frees ranges of the arena in memory. Without `honours_locks`, clients have been told to rely on no lock."""

    def __init__(self, arena: Arena, honours_locks: bool) -> None:
        self._arena = arena
        self._honours_locks = honours_locks
        self._set_aside: deque[tuple[int, int]] = deque()  # the start and the end of each range
        self._next_brief_look = 0.0

    def free(self, start: int, size: int) -> None:
        """Frees an allocation, except for those of its pages that are locked."""
        self._arena.free(start, size, time.monotonic())
        if size > LARGEST_SMALL:  # Clients lock no small allocation.
            self._keep_what_is_locked(start, start + padded(size))

    def find_all(self) -> None:
        """Finds the pages that the unit's last process had set aside, or had lent to a writer."""
        for start, end in self._arena.free_pages():
            self._keep_what_is_locked(start, end)

    def look_again(self, most: int = _RANGES_IN_A_LOOK) -> None:
        """Frees the pages whose locks have ended."""
        now = time.monotonic()
        for _ in range(len(self._set_aside)):
            start, end = self._set_aside.popleft()
            self._arena.take_back(start, end - start, now)
            most -= self._keep_what_is_locked(start, end)
            if most <= 0:
                return

    def look_again_briefly(self) -> None:
        """Is cheap enough to call for every write."""
        if time.monotonic() >= self._next_brief_look:
            self.look_again(_RANGES_IN_A_BRIEF_LOOK)
            self._next_brief_look = time.monotonic() + _SECONDS_BETWEEN_BRIEF_LOOKS

    def _keep_what_is_locked(self, start: int, end: int) -> int:
        """Sets aside the locked parts of these free pages, and counts them."""
        if not self._honours_locks:
            return 0
        count = 0
        for part_start, part_end in locked_parts(self._arena.descriptor, start, end):
            # Our clients lock whole pages. A lock on less is nobody's pin.
            first = part_start + -part_start % PAGE
            last = part_end - part_end % PAGE
            if first < last:
                self._arena.set_aside(first, last - first)
                self._set_aside.append((first, last))
                count += 1
        return count
