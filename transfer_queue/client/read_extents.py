"""Reads bytes out of extents, each from the best unit that has a copy. Gets and saves all read this way."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from transfer_queue.client import mapped_reads
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.local_arena import LocalArena
from transfer_queue.client.mapped_reads import SMALLEST_MAPPED_FIELD, MappedField
from transfer_queue.client.ranges import BUFFER_BITS, Ranges, plan_ranges, split_into_requests
from transfer_queue.client.session import Session
from transfer_queue.client.spares import bring_near
from transfer_queue.client.unit_client import UnitClient
from transfer_queue.net.pools import Disconnected
from transfer_queue.net.stream import Check
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, FRAME_BYTES, INLINE_BYTES, MAX_FIELDS
from transfer_queue.runtime.buffers import LARGE, Buffer
from transfer_queue.runtime.workers import CORES, run_each

_COPY_THREADS = min(CORES, 12)
# These mostly wait, each with one extent in flight. So even a host with few cores has several.
_NETWORK_THREADS = max(4, _COPY_THREADS)


class ExtentMissing(Exception):
    """An extent was not where it had been located. If that is because a unit did not answer, this names the unit."""

    def __init__(self, silent_unit: Endpoint | None = None) -> None:
        self.silent_unit = silent_unit


def thread_count(session: Session, units: Sequence[m.UnitEntry]) -> int:
    """How many threads should copy extents to or from these units."""
    if _uses_shared_memory(session, units):
        return _COPY_THREADS
    return _NETWORK_THREADS


def read_ranges(
    session: Session,
    buffers: list[Buffer],
    addresses: Ints,
    sizes: Ints,
    places: Ints,
    extents: dict[int, m.StoredExtent],
    deadline: Deadline,
    may_map: bool = False,
    may_use_spares: bool = False,
) -> None:
    """Copies each range of the store to its place in the buffers. Raises ExtentMissing if it must be located again.

    A place is `index << BUFFER_BITS | offset`, where the index is that of a buffer. `extents` are by their ids.
    With `may_map`, a buffer in the list may be replaced by a mapping that has its bytes already.
    With `may_use_spares`, extents from other hosts may come through a unit of this one (`spares.py`).
    """
    if not sizes.any():
        return
    extent_ids, ranges = plan_ranges(addresses, sizes, places)
    stored = [extents[extent_id] for extent_id in extent_ids]
    sources = _choose_sources(session, stored)
    if may_use_spares and not _are_near(session, sources):
        wanted_bytes = np.bincount(ranges.extent, ranges.size).astype(np.int64).tolist()
        sources = bring_near(session, stored, wanted_bytes, sources, deadline)
    if may_map and max(map(len, buffers)) >= SMALLEST_MAPPED_FIELD:
        ranges = _map_fields(session, buffers, ranges, stored, sources, deadline)
    if len(ranges.size):
        _copy_ranges(session, buffers, ranges, stored, sources, deadline)


def _map_fields(
    session: Session,
    buffers: list[Buffer],
    ranges: Ranges,
    stored: list[m.StoredExtent],
    sources: list[m.UnitEntry],
    deadline: Deadline,
) -> Ranges:
    """Replaces each buffer that can be mapped, and returns the ranges that must still be copied."""
    if session.settings.transport != "auto":
        return ranges
    layouts = mapped_reads.plan_layouts(ranges, buffers, is_near=lambda extent: session.is_near(sources[extent]))
    if not layouts:
        return ranges
    fields = mapped_reads.reserve(layouts)
    extents_by_unit: defaultdict[int, set[int]] = defaultdict(set)
    for field in fields:
        for piece in field.layout.pieces:
            extents_by_unit[sources[piece.extent].unit_id].add(piece.extent)
    for its_extents in extents_by_unit.values():
        extent_keys = {index: stored[index].extent_key for index in its_extents}
        fields = _map_from_unit(session, sources[min(its_extents)], extent_keys, fields, deadline)
    for field in fields:
        buffers[field.layout.buffer] = field.contents()
    return mapped_reads.left_to_copy(ranges, [field.layout for field in fields])


def _map_from_unit(
    session: Session, unit: m.UnitEntry, extent_keys: dict[int, int], fields: list[MappedField], deadline: Deadline
) -> list[MappedField]:
    """Maps the fields' pieces of these extents, which are by their indexes. Returns the fields that miss none."""
    failed: set[MappedField] = set()

    def map_pieces(arena: LocalArena, arena_offsets: list[int]) -> None:
        starts = dict(zip(extent_keys, arena_offsets))
        for field in fields:
            try:
                if not field.map_from(arena, starts):
                    failed.add(field)
            except OSError:  # The process is short of descriptors, mappings or locks.
                failed.add(field)

    try:
        was_lent = session.unit_client(unit).lend(
            [*extent_keys.values()], map_pieces, session.unit_check(unit, deadline)
        )
    except Disconnected:
        raise ExtentMissing(unit.endpoint) from None
    if not was_lent:
        failed.update(field for field in fields if any(piece.extent in extent_keys for piece in field.layout.pieces))
    return [field for field in fields if field not in failed]


def _copy_ranges(
    session: Session,
    buffers: list[Buffer],
    ranges: Ranges,
    stored: list[m.StoredExtent],
    sources: list[m.UnitEntry],
    deadline: Deadline,
) -> None:
    def read_request(request: Ranges) -> None:
        unit = sources[request.extent[0]]
        used = [0]
        if len(stored) > 1:
            used, request = request.renumbered()
        extent_keys = [stored[index].extent_key for index in used]
        _read_from(session, unit, lambda client, check: client.read(extent_keys, request, buffers, check), deadline)

    if len(ranges.size) == 1:
        read_request(ranges)
        return
    unit_ids = np.array([unit.unit_id for unit in sources])
    if _uses_shared_memory(session, sources) and not _is_worth_threads(ranges.size):
        run_each(read_request, split_into_requests(ranges, unit_ids, for_one_thread=True), 1)
    else:
        run_each(read_request, split_into_requests(ranges, unit_ids), thread_count(session, sources))


def _is_worth_threads(sizes: Ints) -> bool:
    """Only the copy of a large range lets go of the GIL. Threads that copied small ones would just slow each other."""
    in_large_ranges = int(sizes[sizes >= LARGE].sum())
    return in_large_ranges >= FRAME_BYTES and 2 * in_large_ranges > int(sizes.sum())


def read_cells(
    session: Session, wanted: list[tuple[Buffer, int]], extents: dict[int, m.StoredExtent], deadline: Deadline
) -> None:
    """As `read_ranges`, for the cells of one row. Each of `wanted` is a buffer, and the address to fill it from.

    A small row on one unit comes back inside the unit's reply, with no planning and no pin.
    """
    buffers = [buffer for buffer, _ in wanted]
    sources = [_choose_source(session, extent.units) for extent in extents.values()]
    is_on_one_unit = bool(sources) and sources.count(sources[0]) == len(sources)
    if is_on_one_unit:
        inline = _inline_ranges(wanted, extents)
        if inline is not None:
            _read_from(session, sources[0], lambda client, check: client.read_inline(inline, buffers, check), deadline)
            return
    addresses = np.array([address for _, address in wanted], np.int64)
    sizes = np.array([len(buffer) for buffer in buffers], np.int64)
    places = np.arange(len(wanted)) << BUFFER_BITS
    read_ranges(session, buffers, addresses, sizes, places, extents, deadline)


def _inline_ranges(
    wanted: list[tuple[Buffer, int]], extents: dict[int, m.StoredExtent]
) -> list[tuple[int, int, int]] | None:
    """The ranges of a `ReadInline`. Returns None if the cells are too large or too many, or one spans two extents."""
    ranges = []
    total = 0
    for buffer, address in wanted:
        offset = address % EXTENT_BYTES
        size = len(buffer)
        if offset + size > EXTENT_BYTES:
            return None
        ranges.append((extents[address >> EXTENT_BITS].extent_key, offset, size))
        total += size
    if total > INLINE_BYTES or len(ranges) > MAX_FIELDS:
        return None
    return ranges


def _uses_shared_memory(session: Session, units: Sequence[m.UnitEntry]) -> bool:
    return session.settings.transport == "auto" and _are_near(session, units)


def _are_near(session: Session, units: Sequence[m.UnitEntry]) -> bool:
    distinct = {unit.unit_id: unit for unit in units}
    return all(map(session.is_near, distinct.values()))


def _choose_sources(session: Session, extents: Sequence[m.StoredExtent]) -> list[m.UnitEntry]:
    """A get may have thousands of extents, but they have only a few sets of holders."""
    by_holders = {holders: _choose_source(session, holders) for holders in {extent.units for extent in extents}}
    return [by_holders[extent.units] for extent in extents]


def _choose_source(session: Session, unit_ids: tuple[int, ...]) -> m.UnitEntry:
    """Of the units that have a copy, this prefers one that is alive, and then one on this host."""
    roster = session.roster
    holders = [roster[unit_id] for unit_id in unit_ids if unit_id in roster]
    if not holders:
        raise ExtentMissing
    if len(holders) == 1:
        return holders[0]
    return max(holders, key=lambda unit: (unit.alive, session.is_near(unit)))


def _read_from(
    session: Session, unit: m.UnitEntry, read: Callable[[UnitClient, Check], bool], deadline: Deadline
) -> None:
    """Makes one request of a unit. If it succeeds, its time does not count against the deadline."""
    started = time.monotonic()
    try:
        was_found = read(session.unit_client(unit), session.unit_check(unit, deadline))
    except Disconnected:
        raise ExtentMissing(unit.endpoint) from None
    if not was_found:
        raise ExtentMissing
    deadline.excuse(started)
