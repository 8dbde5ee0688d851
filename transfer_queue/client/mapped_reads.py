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
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transfer_queue.client.local_arena import LocalArena
from transfer_queue.client.ranges import Ranges
from transfer_queue.protocol.cells import Bools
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
_SHARE_OF_MAPPINGS = 1 / 4
_USUAL_MOST_MAPPINGS = 65530
_mappings_of_field: dict[int, int] = {}  # by the `id` of each live `MappedField`


class Piece(NamedTuple):
    """Whole pages of one extent, and where they go in the field's range of addresses."""

    extent: int  # An index into the read's list of extents.
    offset: int
    size: int
    position: int


class Layout(NamedTuple):
    """How one field would be mapped."""

    buffer: int  # An index into the read's list of buffers.
    size: int
    start: int  # The position of the field's first byte in its range of addresses.
    pieces: list[Piece]
    rest: Ranges  # What is left to copy.


def plan_layouts(ranges: Ranges, buffers: list[Buffer], is_near: Bools) -> list[Layout]:
    """Returns a layout for each field that is worth mapping. `is_near` has an entry for each extent."""
    is_candidate = (ranges.size >= _SMALLEST_PIECE) & is_near[ranges.extent]
    candidate_bytes = np.bincount(ranges.buffer, ranges.size * is_candidate)
    layouts = []
    for index in np.flatnonzero(candidate_bytes >= SMALLEST_MAPPED_FIELD * _LEAST_MAPPED_SHARE).tolist():
        buffer = buffers[index]
        if isinstance(buffer, memoryview) and len(buffer) >= SMALLEST_MAPPED_FIELD:
            its = np.flatnonzero(ranges.buffer == index)
            layout = _plan_layout(ranges.select(its), is_candidate[its], len(buffer))
            if layout is not None:
                layouts.append(layout)
    return layouts


def _plan_layout(ranges: Ranges, is_candidate: Bools, size: int) -> Layout | None:
    # The field is placed so that its largest range lies at the same place in a huge page as it does in its extent.
    shifts = ranges.offset - ranges.buffer_offset
    start = int(shifts[(ranges.size * is_candidate).argmax()]) % HUGE_PAGE
    is_mapped = is_candidate & ((shifts - start) % PAGE == 0)
    if start % _ALIGNMENT or ranges.size[is_mapped].sum() < size * _LEAST_MAPPED_SHARE:
        return None

    # A page that two ranges share is copied. The field's first and last pages are shared with nothing that it shows.
    mapped = ranges.select(np.flatnonzero(is_mapped))
    firsts = start + mapped.buffer_offset
    ends = firsts + mapped.size
    page_firsts = np.where(firsts == start, firsts - firsts % PAGE, firsts + -firsts % PAGE)
    page_ends = np.where(ends == start + size, ends + -ends % PAGE, ends - ends % PAGE)
    columns = [mapped.extent, mapped.offset + page_firsts - firsts, page_ends - page_firsts, page_firsts]
    pieces = [Piece(*values) for values in np.stack(columns, axis=1).tolist()]

    heads = mapped._replace(size=page_firsts - firsts)
    before_tail = page_ends - firsts
    tails = mapped._replace(
        offset=mapped.offset + before_tail, size=ends - page_ends, buffer_offset=mapped.buffer_offset + before_tail
    )
    rest = Ranges.concat([ranges.select(np.flatnonzero(~is_mapped)), heads, tails])
    return Layout(int(ranges.buffer[0]), size, start, pieces, rest.select(np.flatnonzero(rest.size > 0)))


class MappedField(AddressRange):
    """The addresses of one field. They are blank, until `map_from` puts the pieces in."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.start + layout.size + PAGE)
        self.layout = layout
        self._arenas: set[LocalArena] = set()  # Keeping them lets this process empty them if their deployment ends.
        _mappings_of_field[id(self)] = _mappings_for(layout)
        weakref.finalize(self, _mappings_of_field.pop, id(self)).atexit = False
        self.map_blank(layout.start + layout.size)

    def map_from(self, arena: LocalArena, starts: dict[int, int]) -> None:
        """Maps the pieces of these extents, which the caller has pinned. `starts` says where each is in the arena."""
        pieces = [piece for piece in self.layout.pieces if piece.extent in starts]
        if not pieces:
            return
        # Each field opens the arena for itself, so that its locks end with its own mappings.
        with range_locks.reopen(arena.descriptor) as file:
            close_after_fork.add(file)
            for piece in pieces:
                start = starts[piece.extent] + piece.offset
                range_locks.lock(file, start, piece.size)
                self.map_private(piece.position, piece.size, file.fileno(), start)
        self._arenas.add(arena)

    def contents(self) -> memoryview:
        return self.view(self.layout.start, self.layout.size)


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
    return len(layout.pieces) + min(len(layout.rest.size), len(layout.pieces)) + 4


@functools.cache
def _most_mappings() -> int:
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        limit = _USUAL_MOST_MAPPINGS
    return int(limit * _SHARE_OF_MAPPINGS)
