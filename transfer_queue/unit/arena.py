"""An arena is a sparse file that is divided into allocations, with an exact account of the pages that they use.

A unit has one arena in memory, which the clients on its host map. If it spills, it has a second one on disk.
An arena knows nothing of extents: `extents.py` decides when to allocate and when to free.
"""

import bisect
import math
import os
import sys
import tempfile
from array import array

import numpy as np
from msgspec import Struct

from transfer_queue.runtime import libc

PAGE = 4096
_ALIGNMENT = 64  # so at most 64 allocations share a page, and one byte can count them

# With these tables, `bytearray.translate` changes the counts of a whole run of pages in one call.
_ADD_ONE = bytes((count + 1) % 256 for count in range(256))
_SUBTRACT_ONE = bytes((count - 1) % 256 for count in range(256))


class Allocation(Struct, gc=False):
    """Where the bytes of one extent lie. Spilling and repacking change `start`, but only while there is no pin."""

    start: int
    size: int
    spilled: bool = False  # whether `start` is in the arena on disk
    pins: int = 0  # how many copies into it or out of it are in progress
    freed: bool = False  # whether its extent is gone, so that only its pins keep it


class FreeList:
    """Hands out the lowest free address: those pages are the likeliest to be warm, in every process."""

    def __init__(self, size: int) -> None:
        # The holes, in the order of their addresses. No two of them touch.
        self._starts = array("q", [0])
        self._sizes = array("q", [size])

    def take(self, size: int) -> int | None:
        """Returns the start of `size` free bytes, or None if no hole is large enough."""
        if not self._sizes:
            return None
        hole = 0
        if self._sizes[0] < size:
            hole = int((np.frombuffer(self._sizes, np.int64) >= size).argmax())
        start = self._starts[hole]
        left_over = self._sizes[hole] - size
        if left_over < 0:
            return None
        if left_over:
            self._starts[hole] = start + size
            self._sizes[hole] = left_over
        else:
            del self._starts[hole]
            del self._sizes[hole]
        return start

    def give_back(self, start: int, size: int) -> None:
        """Makes the range a hole, and merges it with the holes that it touches."""
        after = bisect.bisect(self._starts, start)
        before = after - 1
        touches_next = after < len(self._starts) and self._starts[after] == start + size
        if touches_next:
            size += self._sizes[after]
            del self._starts[after]
            del self._sizes[after]
        touches_previous = before >= 0 and self._starts[before] + self._sizes[before] == start
        if touches_previous:
            self._sizes[before] += size
        else:
            self._starts.insert(after, start)
            self._sizes.insert(after, size)


class Arena:
    """Keeps at most `capacity` bytes of the file's pages.

    A freed page stays warm, which is to say in the file, until `trim` gives it back to the system.
    """

    def __init__(self, descriptor: int, capacity: int) -> None:
        self.descriptor = descriptor
        self.capacity = capacity
        # Addresses cost nothing, so the file has twice as many as it needs. Holes then don't make it look full.
        self.size = (2 * capacity // PAGE + 1) * PAGE
        os.ftruncate(descriptor, self.size)

        self.allocated = 0  # the bytes of all allocations
        self.used = 0  # the bytes of the pages that allocations lie in
        self.resident = 0  # `used`, and the free pages that are kept warm
        self._free_list = FreeList(self.size)

        # Each has one entry for a page. They are not numpy arrays, whose fixed costs would double a small write's.
        self._users = bytearray()  # how many allocations lie in the page
        self._is_resident = bytearray()
        self._freed_at = array("I")  # in whole seconds of `time.monotonic`

    def allocate(self, size: int, limit: int) -> int | None:
        """Returns the start of a new allocation, or None if `used` would pass `limit` or the machine has no room."""
        if self.used + size > limit:
            return None
        aligned_size = _aligned(size)
        start = self._free_list.take(aligned_size)
        if start is None:
            return None
        self.allocated += aligned_size

        pages = _pages_of(start, size)
        if pages.stop > len(self._users):
            self._track_more_pages(pages.stop - len(self._users))
        self.used += self._users.count(0, pages.start, pages.stop) * PAGE
        self._users[pages] = self._users[pages].translate(_ADD_ONE)

        cold_bytes = self._is_resident.count(0, pages.start, pages.stop) * PAGE
        if cold_bytes and not self._make_resident(pages, cold_bytes):
            self.free(start, size, now=0)
            return None
        return start

    def free(self, start: int, size: int, now: float) -> None:
        """Lets the next allocation reuse this range. `now` is the time that `trim` will go by."""
        pages = _pages_of(start, size)
        self._users[pages] = self._users[pages].translate(_SUBTRACT_ONE)
        self.used -= self._users.count(0, pages.start, pages.stop) * PAGE
        self._freed_at[pages] = array("I", [int(now)]) * (pages.stop - pages.start)
        aligned_size = _aligned(size)
        self.allocated -= aligned_size
        self._free_list.give_back(start, aligned_size)

    def trim(self, freed_before: float) -> None:
        """Gives back to the system the pages that have been free since that time."""
        if self.resident == self.used:
            return
        idle = np.frombuffer(self._is_resident, bool) & (np.frombuffer(self._users, np.uint8) == 0)
        idle &= np.frombuffer(self._freed_at, np.uint32) <= freed_before
        # The edges alternate between the start of a run of idle pages and its end.
        edges = np.flatnonzero(np.diff(idle, prepend=False, append=False)).tolist()
        for first, end in zip(edges[::2], edges[1::2]):
            if not _punch_hole(self.descriptor, slice(first, end)):
                return  # the pages stay with this file, and are simply used again
            self._is_resident[first:end] = bytes(end - first)
            self.resident -= (end - first) * PAGE

    def _track_more_pages(self, count: int) -> None:
        self._users += bytes(count)
        self._is_resident += bytes(count)
        self._freed_at += array("I", [0]) * count

    def _make_resident(self, pages: slice, cold_bytes: int) -> bool:
        """Has the kernel supply the pages now. A client that touched a page it can't supply would die of SIGBUS."""
        if self.resident + cold_bytes > self.capacity:
            self.trim(freed_before=math.inf)
        try:
            _reserve(self.descriptor, pages)
        except OSError:
            return False
        self._is_resident[pages] = b"\1" * (pages.stop - pages.start)
        self.resident += cold_bytes
        return True


def _aligned(size: int) -> int:
    """Rounds the size up to a multiple of the alignment."""
    return size + -size % _ALIGNMENT


def _pages_of(start: int, size: int) -> slice:
    last_byte = start + size - 1
    return slice(start // PAGE, last_byte // PAGE + 1)


def _reserve(descriptor: int, pages: slice) -> None:
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)


def _punch_hole(descriptor: int, pages: slice) -> bool:
    if sys.platform != "linux":
        return False
    return libc.punch_hole(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)


def nameless_file(folder: str | None) -> int:
    """Returns the descriptor of a new file, which the kernel removes when the unit ends, however that happens."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
