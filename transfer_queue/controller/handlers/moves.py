"""Compaction: the live cells of extents that are mostly dead move into new extents.

The units gather the new extents themselves, usually out of their own copies. When all have reported, each cell that
has not changed meanwhile gets its new address. The old extents are then freed like any others that no cell refers to.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from transfer_queue.controller.handlers.capacity.unit_memory import UnitMemory
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.placement import Placement, pick, satisfies
from transfer_queue.controller.handlers.repairs import nearest
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.extents import GroupKey, Unit, group_key
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES

# Rows are often cleared in order, and then the rest of an extent soon dies by itself.
_COMPACT_AFTER = 2.0
_MOVE_BYTES = 32 << 20
_MOVE_EXTENTS = 1024
_MOVE_ROWS = 100_000  # The cells of all the rows between a move's first and its last are searched.
_PAUSE_AFTER_FAILURE = 0.5


@dataclass
class _Move:
    change: ch.Moved
    orders_left: int
    has_failed: bool = False

    @property
    def copies(self) -> list[m.ExtentCopy]:
        return [(stored.extent_key, unit_id) for stored in self.change.extents for unit_id in stored.units]


class Moves:
    """One move runs at a time."""

    def __init__(self, state: State, units: Membership, placement: Placement, memory: UnitMemory) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        self._placement = placement
        self._memory = memory
        self._is_moving = False
        self._paused_until = 0.0

    def keep_house(self) -> None:
        if self._is_moving or self._state.now < self._paused_until:
            return
        due = list(itertools.islice(self._due(), _MOVE_EXTENTS))
        if not due:
            return
        key = self._key_of(due[0])
        alike = [extent_id for extent_id in due if self._key_of(extent_id) == key]
        if not self._begin(key, alike):
            for extent_id in alike:  # They go to the back, since other groups may fare better.
                del self._catalog.half_dead[extent_id]
                self._catalog.half_dead[extent_id] = self._state.now

    def _due(self) -> Iterator[int]:
        since = self._catalog.half_dead  # oldest first; it is only a hint, so its changes need no entry in the journal
        return itertools.takewhile(lambda extent_id: since[extent_id] < self._state.now - _COMPACT_AFTER, since)

    def _key_of(self, extent_id: int) -> GroupKey:
        return group_key(self._catalog.extents[extent_id].stored)

    # Planning a move

    def _begin(self, key: GroupKey, candidates: list[int]) -> bool:
        """Returns False if nothing can be done for these extents now."""
        rooms = self._rooms_for(key)
        by_preference = sorted(rooms, key=lambda unit_id: (unit_id in key[0], rooms[unit_id]), reverse=True)
        wanted = self._placement.wanted_of(key)
        targets = pick((self._catalog.units[unit_id] for unit_id in by_preference if rooms[unit_id]), wanted)
        if not satisfies(targets, wanted):
            return False
        room = min(rooms[unit.unit_id] for unit in targets)

        chosen = self._choose(candidates, min(_MOVE_BYTES, room // 2))
        span = self._state.span_of(chosen)
        columns = [cells[c.touching(cells, chosen)] for *_, cells in self._state.cells_within(span)]
        if self._give_up_on_ends_of_large_cells(chosen, columns):
            return True
        addresses, sizes = c.distinct_ranges(columns)
        sources = {self._key_of(extent_id) for extent_id in c.bytes_by_extent(columns)}
        if sizes.sum() > room or not all(map(self._placement.answering_holders, sources)):
            return False
        extents = self._new_extents(int(sizes.sum()), targets, key)
        self._give_orders(ch.Moved(addresses.tobytes(), sizes.tobytes(), span, extents), targets)
        return True

    def _rooms_for(self, key: GroupKey) -> dict[int, int]:
        """A holder may use the reserve, because it frees more than that a moment later."""
        rooms = self._memory.rooms(0.0)
        with_reserve = self._memory.rooms(1.0)
        for unit in self._placement.holders(key):
            if unit.unit_id in rooms:
                rooms[unit.unit_id] = with_reserve[unit.unit_id]
        return rooms

    def _choose(self, candidates: list[int], budget: int) -> list[int]:
        """The first of the candidates, and those that fit into one move with it."""
        first, *others = candidates
        chosen = [first]
        budget -= self._catalog.extents[first].live
        lowest, highest = self._catalog.extents[first].span
        most_rows = max(_MOVE_ROWS, highest - lowest)
        for extent_id in others:
            extent = self._catalog.extents[extent_id]
            its_lowest, its_highest = extent.span
            if extent.live <= budget and max(highest, its_highest) - min(lowest, its_lowest) <= most_rows:
                chosen.append(extent_id)
                budget -= extent.live
                lowest = min(lowest, its_lowest)
                highest = max(highest, its_highest)
        return chosen

    def _give_up_on_ends_of_large_cells(self, chosen: list[int], columns: list[Ints]) -> bool:
        """A cell moves whole, so the extent at the end of a large one is not worth compacting."""
        large_cells = [cells[cells[:, c.SIZE] > _MOVE_BYTES] for cells in columns]
        futile = set(chosen).intersection(c.bytes_by_extent(large_cells))
        for extent_id in futile:
            del self._catalog.half_dead[extent_id]
        return bool(futile)

    def _new_extents(self, total: int, targets: list[Unit], key: GroupKey) -> list[m.StoredExtent]:
        _, single_for = key
        unit_ids = tuple(unit.unit_id for unit in targets)
        extents = []
        for extent_key, start in enumerate(range(0, total, EXTENT_BYTES), self._catalog.next_own_key):
            extents.append(m.StoredExtent(extent_key, min(EXTENT_BYTES, total - start), unit_ids, single_for))
        record(self._state, ch.NameExtents(len(extents)))
        return extents

    # Carrying it out

    def _give_orders(self, change: ch.Moved, targets: list[Unit]) -> None:
        move = _Move(change, orders_left=len(change.extents) * len(targets))
        self._is_moving = True
        self._units.orders.expected.update(move.copies)
        limits = self._memory.limits(1.0)
        for stored, (addresses, sizes) in zip(change.extents, _ranges_by_new_extent(change), strict=True):
            for target in targets:
                pieces = self._pieces(addresses, sizes, target)
                order = m.GatherExtent(stored.extent_key, stored.size, pieces, limits[target.unit_id])
                self._units.orders.give(target.unit_id, order, functools.partial(self._on_end, move))
        self._units.reply_soon()

    def _pieces(self, addresses: Ints, sizes: Ints, target: Unit) -> list[m.Piece]:
        _, addresses, sizes = c.cut(addresses, sizes)
        extent_ids = addresses >> EXTENT_BITS
        offsets = addresses % EXTENT_BYTES
        pieces = []
        for first, end in itertools.pairwise(c.runs(extent_ids).tolist()):
            stored = self._catalog.extents[int(extent_ids[first])].stored
            source = nearest(self._placement.answering_holders(group_key(stored)), target).info.endpoint
            its_offsets = offsets[first:end].tobytes()
            pieces.append(m.Piece(source, stored.extent_key, stored.size, its_offsets, sizes[first:end].tobytes()))
        return pieces

    def _on_end(self, move: _Move, made: list[int]) -> None:
        """What a failed move has made is still unconfirmed at its units, and so gets freed."""
        move.orders_left -= 1
        move.has_failed |= not made
        if move.orders_left:
            return
        self._is_moving = False
        self._units.orders.expected.difference_update(move.copies)
        if move.has_failed or any(unit_id not in self._catalog.units for _, unit_id in move.copies):
            self._paused_until = self._state.now + _PAUSE_AFTER_FAILURE
        else:
            record(self._state, move.change)


def _ranges_by_new_extent(change: ch.Moved) -> Iterator[tuple[Ints, Ints]]:
    """For each new extent, the addresses and sizes of the ranges that it is made of."""
    addresses = c.ints(change.addresses)
    sizes = c.ints(change.sizes)
    places = c.starts(sizes)
    origins, cut_places, sizes = c.cut(places, sizes)
    if origins is not None:
        addresses = addresses[origins] + cut_places - places[origins]
    for first, end in itertools.pairwise(c.runs(cut_places >> EXTENT_BITS).tolist()):
        yield addresses[first:end], sizes[first:end]
