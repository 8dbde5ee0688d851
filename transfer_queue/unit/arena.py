"""An arena is a sparse file that is divided into allocations, with an exact account of the pages that they use.

A unit has one arena in memory, which the clients on its host map. If it spills, it has a second one on disk.
An arena knows nothing of extents: `extents.py` decides when to allocate and when to free.
"""

import bisect
import math
import mmap
import os
import sys
import tempfile
from array import array
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from transfer_queue.protocol.limits import INLINE_BYTES
from transfer_queue.runtime import libc
from transfer_queue.runtime.mappings import HUGE_PAGE
from transfer_queue.unit.huge_pages import HugePages

PAGE = mmap.PAGESIZE
# Small allocations share pages, and one byte counts those of each page. With the usual pages, this is 64 bytes.
_ALIGNMENT = PAGE // 64
# A larger allocation has its pages to itself, so that a client can lock them and map them.
LARGEST_SMALL = INLINE_BYTES
# A result may keep as little as 1 MiB, with a gap beside it that is just too small for an extent.
_ADDRESSES_PER_BYTE_SET_ASIDE = 8

# With these tables, `bytearray.translate` changes the counts of a whole run of pages in one call.
_ADD_ONE = bytes((count + 1) % 256 for count in range(256))
_SUBTRACT_ONE = bytes((count - 1) % 256 for count in range(256))


class Allocation(Struct, gc=False):
    """Where the bytes of one extent lie. Spilling and repacking change `start`, but only while there is no pin."""

    extent_key: int
    start: int
    size: int
    spilled: bool = False  # whether `start` is in the arena on disk
    pins: int = 0  # how many copies into it or out of it are in progress
    freed: bool = False  # whether its extent is gone, so that only its pins keep it
    is_readable: bool = False
    is_whole: bool = False  # whether the unit knows that all its bytes have been written
    record: int | None = None  # its place in the `ExtentTable`


class FreeList:
    """Hands out the lowest free address: those pages are the likeliest to be warm, in every process."""

    def __init__(self, size: int) -> None:
        # The holes, in the order of their addresses. No two of them touch.
        self._starts = array("q", [0])
        self._sizes = array("q", [size])

    def holes(self) -> Iterator[tuple[int, int]]:
        """Yields the start and the size of each."""
        return zip(self._starts[:], self._sizes[:])

    def find(self, size: int, alignment: int) -> int | None:
        """Returns the start of `size` free bytes, or None if no hole is large enough."""
        if not self._sizes:
            return None
        hole = 0
        if not self._fits(hole, size, alignment):
            padding = -np.frombuffer(self._starts, np.int64) & (alignment - 1)
            hole = int((np.frombuffer(self._sizes, np.int64) - padding >= size).argmax())
            if not self._fits(hole, size, alignment):
                return None
        return _rounded_up(self._starts[hole], alignment)

    def take(self, start: int, size: int) -> None:
        """The range must lie within one hole."""
        hole = bisect.bisect(self._starts, start) - 1
        before = start - self._starts[hole]
        after = self._sizes[hole] - before - size
        if before and after:
            self._sizes[hole] = before
            self._starts.insert(hole + 1, start + size)
            self._sizes.insert(hole + 1, after)
        elif before:
            self._sizes[hole] = before
        elif after:
            self._starts[hole] = start + size
            self._sizes[hole] = after
        else:
            del self._starts[hole]
            del self._sizes[hole]

    def _fits(self, hole: int, size: int, alignment: int) -> bool:
        return -self._starts[hole] % alignment + size <= self._sizes[hole]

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

    def __init__(self, descriptor: int, capacity: int, room_for_readers: int = 0) -> None:
        """`room_for_readers` is how many bytes may be set aside. A file that has a size already keeps it."""
        self.descriptor = descriptor
        self.capacity = capacity
        # Addresses cost nothing, so the file has twice as many as it needs. Holes then don't make it look full.
        self.usual_size = _rounded_up(2 * capacity + 1, PAGE)
        addresses_for_readers = _ADDRESSES_PER_BYTE_SET_ASIDE * room_for_readers
        self.size = os.fstat(descriptor).st_size or _rounded_up(self.usual_size + addresses_for_readers, PAGE)
        os.ftruncate(descriptor, self.size)
        self.huge_pages: HugePages | None = None

        self.allocated = 0  # the bytes of all allocations
        self.used = 0  # the bytes of the pages that allocations lie in
        self.resident = 0  # `used`, and the free pages that are kept warm
        self.mapped = 0  # the bytes that are set aside, which count in none of the above
        self._free_list = FreeList(self.size)

        # Each has one entry for a page. They are not numpy arrays, whose fixed costs would double a small write's.
        self._users = bytearray()  # how many allocations lie in the page
        self._is_resident = bytearray()
        self._freed_at = array("I")  # in whole seconds of `time.monotonic`

    def allocate(self, size: int, limit: int) -> int | None:
        """Returns the start of a new allocation, or None if `used` would pass `limit` or the machine has no room."""
        if self.used + size > limit:
            return None
        start = self._free_list.find(padded(size), _alignment_for(size))
        if start is None:
            return None
        pages = self._occupy(start, size)
        cold_bytes = self._is_resident.count(0, pages.start, pages.stop) * PAGE
        if cold_bytes and not self._make_resident(pages, cold_bytes):
            self.free(start, size, now=0)
            return None
        if self.huge_pages and size >= HUGE_PAGE:  # Its pages may have been warm, but small.
            self.huge_pages.make(start, size)
        return start

    def restore(self, start: int, size: int) -> None:
        """Allocates this very range, which is free and whose pages the file has already."""
        pages = self._occupy(start, size)
        self.resident += self._is_resident.count(0, pages.start, pages.stop) * PAGE
        self._is_resident[pages] = b"\1" * (pages.stop - pages.start)

    def set_aside(self, start: int, size: int) -> None:
        """Keeps these free, whole pages as they are, and stops counting them against the capacity."""
        self.restore(start, size)
        self._count_as_mapped(size)

    def take_back(self, start: int, size: int, now: float) -> None:
        """Frees a range that was set aside."""
        self._count_as_mapped(-size)
        self.free(start, size, now)

    def free_pages(self) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each run of whole pages that nothing lies in."""
        for hole_start, hole_size in self._free_list.holes():
            start = _rounded_up(hole_start, PAGE)
            end = (hole_start + hole_size) // PAGE * PAGE
            if start < end:
                yield start, end

    def drop_leftovers(self) -> None:
        """Gives back the pages that an earlier process left in the file, and that have not been restored."""
        for start, end in self.free_pages():
            _punch_hole(self.descriptor, _pages_of(start, end - start))

    def free(self, start: int, size: int, now: float) -> None:
        """Lets the next allocation reuse this range. `now` is the time that `trim` will go by."""
        pages = _pages_of(start, size)
        self._users[pages] = self._users[pages].translate(_SUBTRACT_ONE)
        self.used -= self._users.count(0, pages.start, pages.stop) * PAGE
        self._freed_at[pages] = array("I", [int(now)]) * (pages.stop - pages.start)
        padded_size = padded(size)
        self.allocated -= padded_size
        self._free_list.give_back(start, padded_size)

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
            if self.huge_pages:
                self.huge_pages.forget(first * PAGE, end * PAGE)

    def _occupy(self, start: int, size: int) -> slice:
        padded_size = padded(size)
        self._free_list.take(start, padded_size)
        self.allocated += padded_size
        pages = _pages_of(start, size)
        if pages.stop > len(self._users):
            self._track_more_pages(pages.stop - len(self._users))
        self.used += self._users.count(0, pages.start, pages.stop) * PAGE
        self._users[pages] = self._users[pages].translate(_ADD_ONE)
        return pages

    def _count_as_mapped(self, size: int) -> None:
        self.mapped += size
        self.allocated -= size
        self.used -= size
        self.resident -= size

    def _track_more_pages(self, count: int) -> None:
        self._users += bytes(count)
        self._is_resident += bytes(count)
        self._freed_at += array("I", [0]) * count

    def _make_resident(self, pages: slice, cold_bytes: int) -> bool:
        """Has the kernel supply the pages now. A client that touched a page it can't supply would die of SIGBUS."""
        if self.resident + cold_bytes > self.capacity:
            self.trim(freed_before=math.inf)
        if self.huge_pages:  # This comes first, or the kernel would supply small pages only to copy them.
            self.huge_pages.make(pages.start * PAGE, (pages.stop - pages.start) * PAGE)
        try:
            reserve(self.descriptor, pages)
        except OSError:
            return False
        self._is_resident[pages] = b"\1" * (pages.stop - pages.start)
        self.resident += cold_bytes
        return True


def padded(size: int) -> int:
    """How many addresses an allocation of this size takes up."""
    if size > LARGEST_SMALL:
        return size + -size % PAGE
    return size + -size % _ALIGNMENT


def _alignment_for(size: int) -> int:
    if size <= LARGEST_SMALL:
        return _ALIGNMENT
    if size < HUGE_PAGE:
        return PAGE
    return HUGE_PAGE


def _rounded_up(number: int, step: int) -> int:
    return number + -number % step


def _pages_of(start: int, size: int) -> slice:
    last_byte = start + size - 1
    return slice(start // PAGE, last_byte // PAGE + 1)


def reserve(descriptor: int, pages: slice) -> None:
    """Has the kernel supply these pages of the file now, or raises OSError."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)


def _punch_hole(descriptor: int, pages: slice) -> bool:
    if sys.platform != "linux":
        return False
    return libc.punch_hole(descriptor, pages.start * PAGE, (pages.stop - pages.start) * PAGE)


def nameless_file(folder: str | None) -> int:
    """Returns the descriptor of a new file, which the kernel removes once no process has it open."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())
