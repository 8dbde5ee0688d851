"""Reads that copy nothing: a large field whose bytes lie together in arenas on this host is mapped instead.

The mapping is private. Writing to it copies the page first, so it is the caller's own memory, as a copy would be. But
a page that has not been written to still shows the arena, so its range is locked (`runtime/range_locks.py`) for exactly
as long as the mapping lasts, and the unit leaves locked pages alone (`unit/locked_pages.py`).

A field may span many extents and several units. It gets one range of addresses, and each of its *pieces* is mapped
into that. Pages are mapped whole, so a piece must lie at the same place within a page in its extent as in the field.
The few bytes that don't are copied. Wherever anything can't be done, the whole field is copied.
"""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transfer_queue.client.local_arena import LocalArena
from transfer_queue.client.ranges import Ranges
from transfer_queue.runtime import range_locks
from transfer_queue.runtime.buffers import Buffer
from transfer_queue.runtime.fork import close_after_fork
from transfer_queue.runtime.mappings import HUGE_PAGE, AddressRange

PAGE = mmap.PAGESIZE

# Below these sizes, the calls to the kernel cost more than the copy that they save.
SMALLEST_MAPPED_FIELD = 1 << 20
_SMALLEST_PIECE = 64 << 10  # It is above `INLINE_BYTES`, so the piece's extent has its pages to itself.
# The rest is copied into fresh pages, which is slower than copying into a buffer that is used again.
_LEAST_MAPPED_SHARE = 7 / 8
_ALIGNMENT = 16  # of a field's first byte, as `malloc` would give

# The kernel limits how many mappings a process has, and a process that reaches the limit can't even allocate memory.
_SHARE_OF_MAPPINGS = 1 / 2
_USUAL_MOST_MAPPINGS = 65530
_mappings_of_field: dict[int, int] = {}  # by the `id` of each live `MappedField`


class Piece(NamedTuple):
    """Whole pages of one extent, and where they go in the field's range of addresses."""

    extent: int  # An index into the read's list of extents.
    offset: int
    size: int
    position: int


class _Range(NamedTuple):
    """One line of `Ranges`."""

    extent: int
    offset: int
    size: int
    buffer: int
    buffer_offset: int

    def part(self, skipped: int, size: int) -> "_Range":
        return _Range(self.extent, self.offset + skipped, size, self.buffer, self.buffer_offset + skipped)


@dataclass
class Layout:
    """How one field would be mapped."""

    buffer: int  # An index into the read's list of buffers.
    size: int
    start: int  # The position of the field's first byte in its range of addresses.
    pieces: list[Piece] = field(default_factory=list)
    ranges: list[int] = field(default_factory=list)  # The indexes of the read's ranges that the pieces come from.
    edges: list[_Range] = field(default_factory=list)  # What the pieces leave out of those ranges.

    def add(self, index: int, whole: _Range) -> None:
        """A page that two ranges share is copied. The field's first and last pages show nothing else, so are mapped."""
        first = self.start + whole.buffer_offset
        end = first + whole.size
        first_page = first + -first % PAGE
        if first == self.start:
            first_page = first - first % PAGE
        end_of_pages = end - end % PAGE
        if end == self.start + self.size:
            end_of_pages = end + -end % PAGE
        self.ranges.append(index)
        self.pieces.append(
            Piece(whole.extent, whole.offset + first_page - first, end_of_pages - first_page, first_page)
        )
        if first < first_page:
            self.edges.append(whole.part(0, first_page - first))
        if end_of_pages < end:
            self.edges.append(whole.part(end_of_pages - first, end - end_of_pages))


def plan_layouts(ranges: Ranges, buffers: list[Buffer], is_near: Callable[[int], bool]) -> list[Layout]:
    """Returns a layout for each field that is worth mapping. `is_near` is asked about the index of an extent."""
    large = np.flatnonzero(ranges.size >= _SMALLEST_PIECE)
    layouts = []
    for number, buffer in enumerate(buffers):
        if not isinstance(buffer, memoryview) or len(buffer) < SMALLEST_MAPPED_FIELD:
            continue
        indexes = large[ranges.buffer[large] == number]
        places = ranges.buffer_offset[indexes]
        steps_back = np.count_nonzero(places[1:] < places[:-1])  # The ranges are in the order of their addresses.
        if steps_back >= _most_spans(len(buffer)):
            continue
        lines = map(_Range, *(array[indexes].tolist() for array in ranges))
        candidates = {index: line for index, line in zip(indexes.tolist(), lines) if is_near(line.extent)}
        layouts.append(_plan_layout(buffer, candidates))
    return [layout for layout in layouts if layout is not None]


def _most_spans(size: int) -> int:
    """How many separate spans of an arena this many bytes may be mapped from.

    Each span is a lock, and every use of a lock costs the kernel a pass over all the others. Small scattered spans
    would also leave the arena no gap that is large enough for an extent.
    """
    return 1 + size // HUGE_PAGE


def _plan_layout(buffer: memoryview, candidates: dict[int, _Range]) -> Layout | None:
    if not candidates:
        return None
    # The field is placed so that its largest range lies at the same place in a huge page as it does in its extent.
    largest = max(candidates.values(), key=lambda candidate: candidate.size)
    start = (largest.offset - largest.buffer_offset) % HUGE_PAGE
    if start % _ALIGNMENT:
        return None
    layout = Layout(largest.buffer, len(buffer), start)
    for index, candidate in candidates.items():
        if (start + candidate.buffer_offset - candidate.offset) % PAGE == 0:
            layout.add(index, candidate)
    if sum(piece.size for piece in layout.pieces) < layout.size * _LEAST_MAPPED_SHARE:
        return None
    return layout


def left_to_copy(ranges: Ranges, layouts: list[Layout]) -> Ranges:
    """Returns what these layouts' pieces don't cover, in address order."""
    is_left = np.ones(len(ranges.size), bool)
    edges: list[_Range] = []
    for layout in layouts:
        is_left[layout.ranges] = False
        edges += layout.edges
    left = ranges.select(np.flatnonzero(is_left))
    if not edges:
        return left
    left = Ranges(*map(np.concatenate, zip(left, np.array(edges, np.int64).T)))
    return left.select(np.lexsort((left.offset, left.extent)))


class MappedField(AddressRange):
    """The addresses of one field. They are blank, until `map_from` puts the pieces in."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.start + layout.size + PAGE)
        self.layout = layout
        self._arenas: set[LocalArena] = set()  # Keeping them lets this process empty them if their deployment ends.
        _mappings_of_field[id(self)] = _mappings_for(layout)
        weakref.finalize(self, _mappings_of_field.pop, id(self)).atexit = False
        self.map_blank(layout.start + layout.size)

    def map_from(self, arena: LocalArena, starts: dict[int, int]) -> bool:
        """Maps the pieces of these extents, which the caller has pinned. `starts` says where each is in the arena.

        Returns False if they are too scattered.
        """
        spans = _spans_in_arena(self.layout.pieces, starts)
        if not spans:
            return True
        if len(spans) > _most_spans(sum(size for _, _, size in spans)):
            return False
        # Each field opens the arena for itself, so that its locks end with its own mappings.
        with range_locks.reopen(arena.descriptor) as file:
            close_after_fork.add(file)
            for position, start, size in spans:
                range_locks.lock(file, start, size)
                self.map_private(position, size, file.fileno(), start)
        self._arenas.add(arena)
        return True

    def contents(self) -> memoryview:
        return self.view(self.layout.start, self.layout.size)


def _spans_in_arena(pieces: list[Piece], starts: dict[int, int]) -> list[tuple[int, int, int]]:
    """The position, start in the arena and size of those pieces that are there. Neighbours are joined into one."""
    spans: list[tuple[int, int, int]] = []
    for piece in pieces:
        if piece.extent not in starts:
            continue
        start = starts[piece.extent] + piece.offset
        if spans:
            last_position, last_start, last_size = spans[-1]
            if piece.position == last_position + last_size and start == last_start + last_size:
                spans[-1] = (last_position, last_start, last_size + piece.size)
                continue
        spans.append((piece.position, start, piece.size))
    return spans


def reserve(layouts: list[Layout]) -> list[MappedField]:
    """Reserves addresses for as many of the fields as this process can afford."""
    room = _most_mappings() - sum(_mappings_of_field.copy().values())
    fields = []
    for layout in layouts:
        if _mappings_for(layout) <= room:
            room -= _mappings_for(layout)
            with contextlib.suppress(OSError):
                fields.append(MappedField(layout))
    return fields


def _mappings_for(layout: Layout) -> int:
    """At most: each piece, blank pages around each, and the unused addresses at both ends."""
    return 2 * len(layout.pieces) + 3


@functools.cache
def _most_mappings() -> int:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        limit = _USUAL_MOST_MAPPINGS
    return int(limit * _SHARE_OF_MAPPINGS)
