"""Choosing cells to copy into new extents: to compact, to drain a unit, or to restore a copy."""

import itertools
from collections.abc import Iterator

from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state.state import MOVES, UNITS, State
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m

# Rows are often cleared in order, and then the rest of an extent soon dies by itself.
_COMPACT_AFTER = 2.0
_MOVE_BYTES = 32 << 20
_MOVE_EXTENTS = 1024


class Moves:
    def __init__(self, store: State, units: Membership, capacity: Capacity) -> None:
        self._store = store
        self._catalog = store.catalog
        self._units = units
        self._capacity = capacity

    def drain(self, request: m.Drain) -> Wait | None:
        unit = self._catalog.unit_named(request.unit)
        if unit is None:
            if request.start and request.unit in self._catalog.missing:
                self._store.record(request)
            return None
        if unit.draining != request.start:
            if request.start:
                self._capacity.check_drain(unit)
            self._store.record(request)
            self._units.roster_changed = True
        if not request.start:
            return None
        is_being_read = not all(map(unit.doomed.isdisjoint, self._units.holds.values()))
        if unit.extents or is_being_read:
            return Wait([UNITS], f"{unit.name} still holds {unit.nbytes:,} bytes")
        self._units.remove(unit, "has been drained", for_good=True)
        return None

    def next_move(self, request: m.NextMove) -> m.Move | Wait:
        nothing = Wait([MOVES], "there is nothing to move")
        chosen = self._choose(self._draining()) or self._choose(self._repairable()) or self._choose(self._half_dead())
        if not chosen:
            return nothing
        span = self._store.span_of(chosen)
        columns = [cells[c.touching(cells, chosen)] for *_, cells in self._store.cells_within(span)]
        # A cell moves whole, so the end of a large one is not worth compacting, and may never find room.
        large = c.bytes_by_extent([cells[cells[:, c.SIZE] > _MOVE_BYTES] for cells in columns])
        if futile := set(chosen).intersection(large) - self._catalog.misplaced:
            for extent_id in futile:
                del self._catalog.sparse[extent_id]
            return nothing
        addresses, sizes = c.distinct_ranges(columns)
        return m.Move(addresses.tobytes(), sizes.tobytes(), span, self._catalog.locations(c.bytes_by_extent(columns)))

    def moved(self, request: m.Moved) -> None:
        addresses = c.ints(request.move.addresses)
        sizes = c.ints(request.move.sizes)
        total = sum(stored.size for stored in request.extents)
        if not len(addresses) == len(sizes) > 0 or (sizes <= 0).any() or sum(sizes.tolist()) != total:
            raise InvalidRequest("a move's extents don't match its cells")
        self._catalog.check_storable(request.extents)
        self._store.record(request)

    def _choose(self, candidates: Iterator[int]) -> list[int]:
        chosen: list[int] = []
        budget = min(_MOVE_BYTES, self._capacity.scratch_for_a_move())
        for extent_id in self._capacity.movable(filter(self._is_readable, candidates)):
            chosen.append(extent_id)
            budget -= self._catalog.extents[extent_id].live
            if budget <= 0 or len(chosen) == _MOVE_EXTENTS:
                break
        return chosen

    def _is_readable(self, extent_id: int) -> bool:
        return any(self._units.links[unit_id].alive for unit_id in self._catalog.extents[extent_id].stored.units)

    def _draining(self) -> Iterator[int]:
        draining = {unit_id for unit_id, unit in self._catalog.units.items() if unit.draining}
        if not draining:
            return
        for extent_id in self._catalog.misplaced:
            if not draining.isdisjoint(self._catalog.extents[extent_id].stored.units):
                yield extent_id

    def _repairable(self) -> Iterator[int]:
        """Extents that could now have more copies, or their copies on more hosts."""
        copies = self._capacity.copies
        if copies < 2:
            return
        hosts = min(copies, len({unit.host for unit in self._units.usable()}))
        for extent_id in self._catalog.misplaced:
            stored = self._catalog.extents[extent_id].stored
            if len(stored.units) < copies or len(self._catalog.hosts_of(stored)) < hosts:
                yield extent_id

    def _half_dead(self) -> Iterator[int]:
        sparse = self._catalog.sparse
        return itertools.takewhile(lambda extent_id: sparse[extent_id] < self._store.now - _COMPACT_AFTER, sparse)
