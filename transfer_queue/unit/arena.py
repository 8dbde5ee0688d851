"""A sparse file divided into allocations, with exact accounts of its pages."""

import bisect
import os
import sys
from array import array

import numpy as np

from transfer_queue.runtime import libc

PAGE = 4096
_ALIGNMENT = 64
_ONE_MORE, _ONE_FEWER = (bytes((count + change) % 256 for count in range(256)) for change in (1, -1))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class FreeList:
    """Hands out the lowest free address: those pages are the likeliest to be warm, in every process."""

    def __init__(self, size: int) -> None:
        self._starts, self._sizes = array("q", [0]), array("q", [size])

    def take(self, size: int) -> int | None:
        if not self._sizes:
            return None
        hole = 0 if self._sizes[0] >= size else int((np.frombuffer(self._sizes, np.int64) >= size).argmax())
        start, left = self._starts[hole], self._sizes[hole] - size
        if left < 0:
            return None
        if left:
            self._starts[hole], self._sizes[hole] = start + size, left
        else:
            del self._starts[hole], self._sizes[hole]
        return start

    def give(self, start: int, size: int) -> None:
        at = bisect.bisect(self._starts, start)
        if at < len(self._starts) and self._starts[at] == start + size:
            size += self._sizes[at]
            del self._starts[at], self._sizes[at]
        if at and self._starts[at - 1] + self._sizes[at - 1] == start:
            self._sizes[at - 1] += size
        else:
            self._starts.insert(at, start)
            self._sizes.insert(at, size)


class Arena:
    """Keeps at most `capacity` bytes of the file's pages. Freed pages stay warm until `trim`."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        self.descriptor, self.capacity = descriptor, capacity
        # Addresses are free, so there are spare ones: holes between extents must not make the space look full.
        self.size = (2 * capacity // PAGE + 1) * PAGE
        os.ftruncate(descriptor, self.size)
        self.allocated = 0  # bytes handed out
        self.used = 0  # bytes of the pages that those lie in
        self.resident = 0  # and of the free pages that are kept warm
        self._free = FreeList(self.size)
        # A byte or a number per page. These are not numpy arrays, whose fixed costs would double a small write's.
        self._users, self._is_resident, self._freed_at = bytearray(), bytearray(), array("I")

    def allocate(self, size: int, limit: int) -> int | None:
        """None if `used` would pass the limit, or the machine has no room."""
        start = self._free.take(_aligned(size)) if self.used + size <= limit else None
        if start is None:
            return None
        self.allocated += _aligned(size)
        pages = _pages(start, size)
        if (short := pages.stop - len(self._users)) > 0:
            self._users += bytes(short)
            self._is_resident += bytes(short)
            self._freed_at += array("I", [0]) * short
        self.used += self._users.count(0, pages.start, pages.stop) * PAGE
        self._users[pages] = self._users[pages].translate(_ONE_MORE)
        if cold := self._is_resident.count(0, pages.start, pages.stop) * PAGE:
            if self.resident + cold > self.capacity:
                self.trim(freed_before=1 << 31)
            try:
                # Touching a page that the kernel can't supply would be a SIGBUS in the client.
                _reserve(self.descriptor, pages)
            except OSError:
                self.free(start, size, 0)
                return None
            self._is_resident[pages] = b"\1" * (pages.stop - pages.start)
            self.resident += cold
        return start

    def free(self, start: int, size: int, now: float) -> None:
        pages = _pages(start, size)
        self._users[pages] = self._users[pages].translate(_ONE_FEWER)
        self.used -= self._users.count(0, pages.start, pages.stop) * PAGE
        self._freed_at[pages] = array("I", [int(now)]) * (pages.stop - pages.start)
        self.allocated -= _aligned(size)
        self._free.give(start, _aligned(size))

    def trim(self, freed_before: float) -> None:
        if self.resident == self.used:
            return
        idle = np.frombuffer(self._is_resident, bool) & (np.frombuffer(self._users, np.uint8) == 0)
        idle &= np.frombuffer(self._freed_at, np.uint32) <= freed_before
        edges = np.flatnonzero(np.diff(idle, prepend=False, append=False)).tolist()
        for first, last in zip(edges[::2], edges[1::2]):
            if not _punch(self.descriptor, slice(first, last)):
                return  # the pages stay with this file, and are simply used again
            self._is_resident[first:last] = bytes(last - first)
            self.resident -= (last - first) * PAGE


def _pages(start: int, size: int) -> slice:
    return slice(start // PAGE, (start + size - 1) // PAGE + 1)


def _reserve(descriptor: int, pages: slice) -> None:
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)


def _punch(descriptor: int, pages: slice) -> bool:
    if sys.platform != "linux":
        return False
    return libc.punch_hole(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)
