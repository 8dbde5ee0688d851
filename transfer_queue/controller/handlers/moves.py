"""Choosing cells to copy into new extents: to drain a unit, to restore a copy, or to compact.

The mover, a client beside the controller, asks for the `NextMove`, copies its cells, and reports it `Moved`. The old
extents are then freed like any others that no cell refers to.
"""

import itertools
from collections.abc import Iterator

from transfer_queue.controller.handlers.capacity.unit_memory import UnitMemory
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.extents import Unit
from transfer_queue.controller.state.state import State
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints

# Rows are often cleared in order, and then the rest of an extent soon dies by itself.
_COMPACT_AFTER = 2.0
_MOVE_BYTES = 32 << 20
_MOVE_EXTENTS = 1024


class Moves:
    def __init__(self, state: State, units: Membership, memory: UnitMemory) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        self._memory = memory

    def keep_house(self) -> None:
        """Time alone can make a move worthwhile or possible, so the mover's call is tried again."""
        if self._catalog.half_dead or self._catalog.misplaced:
            self._state.announced.add(topics.MOVES)

    # Draining

    def drain(self, request: m.Drain) -> Wait | None:
        unit = self._catalog.unit_named(request.unit)
        if unit is None:
            if request.start and request.unit in self._catalog.missing:
                record(self._state, request)
            return None
        if unit.draining != request.start:
            if request.start:
                self._memory.check_drain(unit)
            record(self._state, request)
            self._units.roster_changed = True
        if request.start:
            return self._remove_once_empty(unit)
        return None

    def _remove_once_empty(self, unit: Unit) -> Wait | None:
        if unit.extents or self._units.keeps_held_extents(unit):
            return Wait([topics.UNITS], f"{unit.name} still holds {unit.nbytes:,} bytes")
        self._units.remove(unit, "has been drained", for_good=True)
        return None

    # The mover's calls

    def next_move(self, request: m.NextMove) -> m.Move | Wait:
        nothing = Wait([topics.MOVES], "there is nothing to move")
        chosen = self._choose(self._draining()) or self._choose(self._repairable()) or self._choose(self._half_dead())
        if not chosen:
            return nothing
        span = self._state.span_of(chosen)
        columns = [cells[c.touching(cells, chosen)] for *_, cells in self._state.cells_within(span)]
        if self._give_up_on_ends_of_large_cells(chosen, columns):
            return nothing
        addresses, sizes = c.distinct_ranges(columns)
        return m.Move(addresses.tobytes(), sizes.tobytes(), span, self._catalog.locations(c.bytes_by_extent(columns)))

    def moved(self, request: m.Moved) -> None:
        addresses = c.ints(request.move.addresses)
        sizes = c.ints(request.move.sizes)
        has_cells = len(addresses) == len(sizes) > 0 and (sizes > 0).all()
        if not has_cells or sum(sizes.tolist()) != sum(stored.size for stored in request.extents):
            raise InvalidRequest("a move's extents don't match its cells")
        self._catalog.check_storable(request.extents)
        record(self._state, request)

    def _give_up_on_ends_of_large_cells(self, chosen: list[int], columns: list[Ints]) -> bool:
        """A cell moves whole, so the extent at the end of a large one is not worth compacting."""
        large_cells = [cells[cells[:, c.SIZE] > _MOVE_BYTES] for cells in columns]
        futile = set(chosen).intersection(c.bytes_by_extent(large_cells)) - self._catalog.misplaced
        for extent_id in futile:
            del self._catalog.half_dead[extent_id]  # only a hint, so it needs no entry in the journal
        return bool(futile)

    # Candidates

    def _choose(self, candidates: Iterator[int]) -> list[int]:
        chosen: list[int] = []
        budget = min(_MOVE_BYTES, self._memory.scratch_for_a_move())
        for extent_id in self._memory.movable(filter(self._is_readable, candidates)):
            chosen.append(extent_id)
            budget -= self._catalog.extents[extent_id].live
            if budget <= 0 or len(chosen) == _MOVE_EXTENTS:
                break
        return chosen

    def _is_readable(self, extent_id: int) -> bool:
        return any(self._units.health[unit_id].alive for unit_id in self._catalog.extents[extent_id].stored.units)

    def _draining(self) -> Iterator[int]:
        draining = {unit.unit_id for unit in self._catalog.units.values() if unit.draining}
        if not draining:
            return
        for extent_id in self._catalog.misplaced:
            if not draining.isdisjoint(self._catalog.extents[extent_id].stored.units):
                yield extent_id

    def _repairable(self) -> Iterator[int]:
        """Extents that could now have more copies, or their copies on more hosts."""
        copies = self._memory.copies
        if copies < 2:
            return
        hosts = min(copies, len({unit.host for unit in self._units.usable()}))
        for extent_id in self._catalog.misplaced:
            stored = self._catalog.extents[extent_id].stored
            if len(stored.units) < copies or len(self._catalog.hosts_of(stored)) < hosts:
                yield extent_id

    def _half_dead(self) -> Iterator[int]:
        since = self._catalog.half_dead  # oldest first
        return itertools.takewhile(lambda extent_id: since[extent_id] < self._state.now - _COMPACT_AFTER, since)
