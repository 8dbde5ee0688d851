"""The units' memory: how full each may be, tickets for the puts that were turned away, and room for moves.

A `reserve` is the share of the memory above the high-water mark that a write may use: 0 for new rows, and up to 1.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from transfer_queue.controller.handlers.capacity.lines import Lines, WaitingLine
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.extents import Unit
from transfer_queue.controller.state.state import State
from transfer_queue.errors import CapacityError, InvalidRequest, UnitUnavailable
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_BYTES

ByUnit = dict[int, int]  # bytes, by unit id

# A row's second field may use 80% of the reserve, its third 90%, its fourth 93%, and so on. So a stage that runs ahead
# can't fill the room that the next stage needs to finish some rows.
_KEPT_FROM_SECOND_FIELD = 0.2
# A ticket is given back as soon as its bytes are written. This is for a writer that stops before that.
_TICKET_SECONDS = 10.0


class Ticket(NamedTuple):
    size: int
    expires: float


class UnitMemory:
    def __init__(self, state: State, replicas: int, units: Membership, lines: Lines) -> None:
        self._state = state
        self._catalog = state.catalog
        self._replicas = replicas
        self._units = units
        self._lines = lines
        self._tickets: dict[tuple[int, int], Ticket] = {}  # by client, and the number that it chose

    # What each unit is told

    def unit_limits(self) -> dict[int, m.UnitLimits]:
        held = self._held()
        capacities = self._limits(1.0, held)
        open_limits = self._limits(0.0, held)
        if self._room_is_spoken_for():  # every put must then ask, so that none slips past
            open_limits = dict.fromkeys(open_limits, 0)
        return {unit_id: m.UnitLimits(capacities[unit_id], open_limits[unit_id]) for unit_id in capacities}

    def _room_is_spoken_for(self) -> bool:
        if self._tickets or self._lines.anybody_waits(self._lines.for_memory()):
            return True
        owed = self._owed()
        return owed > 0 and 2 * owed > sum(self._rooms(0.0).values())

    # Tickets

    def await_space(self, request: m.AwaitSpace, caller: Caller) -> ByUnit | Wait:
        """Gives the limits that the put may write up to, once it is its turn and there is room."""
        if not request.rows:
            raise InvalidRequest("a put needs at least one row")
        name = request.rows[0].partition
        if not self._units.usable():
            sentence = f"a put into {name!r} waits: no storage unit is serving"
            return Wait([topics.UNITS], sentence, UnitUnavailable, role="writer", partitions=[name])
        stage = min(map(self._fields_held, request.rows))
        reserve = _reserve_for(stage)
        self._check_can_ever_fit(request.size + request.already_written, name, reserve)
        self._units.reply_soon()  # the open limits must close

        # A put that holds memory already, or has had its turn and been turned away after all, keeps its place.
        keeps_place = request.again or request.already_written > 0
        # Any other gives way to puts of its own stage, and to those that are nearer to finishing their rows.
        lines_ahead = self._lines.for_memory(from_stage=stage)
        is_its_turn = keeps_place or not self._lines.must_give_way(lines_ahead, caller, request.size)
        limits = self._limits(reserve, self._held())
        if is_its_turn and self._fits(request.size + self._promised(stage), self._rooms(reserve)):
            self._tickets[caller.client, request.ticket] = Ticket(request.size, self._state.now + _TICKET_SECONDS)
            return limits

        sentence = f"a put of {request.size:,} bytes into {name!r} waits: {self._fullness(limits)}"
        wait = self._lines.wait_in(WaitingLine("memory", stage=stage), name, request.size, sentence)
        wait.goes_first = keeps_place
        return wait

    def return_ticket(self, client: int, number: int) -> None:
        if (client, number) in self._tickets:
            self._drop_tickets([(client, number)])

    def forget_client(self, client: int) -> None:
        self._drop_tickets([(holder, number) for holder, number in self._tickets if holder == client])

    def expire_tickets(self) -> None:
        self._drop_tickets([name for name, ticket in self._tickets.items() if ticket.expires < self._state.now])

    def _drop_tickets(self, names: list[tuple[int, int]]) -> None:
        for name in names:
            del self._tickets[name]
            self._state.announced.add(topics.ROOM)

    def _promised(self, stage: int) -> int:
        """Room that others are about to fill. Repairs and drains come before new rows, but not before later stages."""
        promised = sum(ticket.size for ticket in self._tickets.values())
        if stage == 0:
            promised += self._owed() // self.copies
        return promised

    def _fields_held(self, rows: m.Selection) -> int:
        """The put's stage: how many fields its rows have already, by the row that has the fewest."""
        partition = self._state.partition_or_empty(rows.partition)
        if not partition.columns or (rows.keys is None and rows.ids is None):
            return 0
        slots, exists = partition.select(rows)
        if not len(slots) or not exists.all():
            return 0
        fields_of_row = np.sum([column.present(slots) for column in partition.columns.values()], axis=0)
        return int(fields_of_row.min())

    def _check_can_ever_fit(self, size: int, partition: str, reserve: float) -> None:
        usable = self._units.usable()
        more_may_come = len(usable) < len(self._catalog.units) + len(self._catalog.missing)
        if more_may_come or any(unit.info.spills for unit in usable):
            return
        when_empty = self._limits(reserve, held=Counter())
        if not self._fits(size, when_empty):
            raise CapacityError(
                f"a put of {size:,} bytes into {partition!r} can never fit: the store has room for "
                f"{sum(when_empty.values()) // self.copies:,}; see memory_per_host and ssd_offload"
            )

    def _fullness(self, limits: ByUnit) -> str:
        usable = self._units.usable()
        used = sum(map(self._used, usable))
        allowed = sum(limits[unit.unit_id] for unit in usable)
        return f"the store is full, with {used:,} of {allowed:,} bytes in use"

    # Moves. They end below the high-water mark, and use the reserve only for the moment that a copy takes.

    def check_drain(self, unit: Unit) -> None:
        others = [other for other in self._units.usable() if other is not unit]
        if len(others) < self._replicas:
            raise InvalidRequest(f"without {unit.name}, too few units would be left for {self._replicas} copies")
        if any(other.host == unit.host for other in others):
            return  # they inherit its share of the host's memory
        rooms = self._rooms(0.0)
        room = sum(rooms[other.unit_id] for other in others)
        if unit.nbytes > room:
            raise CapacityError(f"{unit.name} holds {unit.nbytes:,} bytes, but the others have room for {room:,}")

    def scratch_for_a_move(self) -> int:
        """How many bytes one move may copy. The old and the new copies exist together until it ends."""
        return sum(self._rooms(1.0).values()) // (2 * self._replicas)

    def movable(self, extent_ids: Iterable[int]) -> Iterator[int]:
        """The first of these extents, as many as would leave every host below its high-water mark once moved."""
        rooms = self._rooms(0.0)
        heir_on_host = {self._catalog.units[unit_id].host: unit_id for unit_id in rooms}
        size = 0
        for extent_id in extent_ids:
            extent = self._catalog.extents[extent_id]
            size += min(extent.live, extent.stored.size)
            for unit_id in extent.stored.units:  # the old copies will be freed
                heir = heir_on_host.get(self._catalog.units[unit_id].host)
                if unit_id in rooms:
                    rooms[unit_id] += extent.stored.size
                elif heir is not None:
                    rooms[heir] += extent.stored.size
            if not self._fits_in_sum(size, self._places(rooms)):
                return
            yield extent_id

    def _owed(self) -> int:
        """The bytes that repairs and drains have yet to add to the hosts that stay."""
        if not self._catalog.misplaced:
            return 0
        units = self._catalog.units.values()
        staying_hosts = {unit.host for unit in units if not unit.draining}
        there_already = sum(unit.nbytes for unit in units if unit.host in staying_hosts)
        return max(0, self._catalog.nbytes * self.copies - there_already)

    # The arithmetic

    @property
    def copies(self) -> int:
        """How many copies a put can make now."""
        return min(self._replicas, len(self._units.usable()))

    def total(self, with_reserve: bool) -> int:
        """What all the units could hold if they were empty."""
        return sum(self._limits(float(with_reserve), held=Counter()).values())

    def _used(self, unit: Unit) -> int:
        """A unit's last heartbeat may be older than its last commit."""
        heartbeat = self._units.last_heartbeat(unit)
        return max(heartbeat.used, unit.nbytes - heartbeat.spilled)

    def _held(self) -> ByUnit:
        """The memory that each unit can't give up. What it can still spill is taken off, so this may be negative."""
        units = self._catalog.units.values()
        return {unit.unit_id: self._used(unit) - self._units.last_heartbeat(unit).spill_room for unit in units}

    def _limits(self, reserve: float, held: Mapping[int, int]) -> ByUnit:
        """How full each unit may be after a write."""
        by_host: defaultdict[str, list[Unit]] = defaultdict(list)
        for unit in self._catalog.units.values():
            by_host[unit.host].append(unit)
        limits: ByUnit = {}
        for units in by_host.values():
            limits.update(_share_host(units, reserve, {unit.unit_id: max(0, held[unit.unit_id]) for unit in units}))
        return limits

    def _rooms(self, reserve: float) -> ByUnit:
        """How many more bytes each usable unit would take."""
        held = self._held()
        limits = self._limits(reserve, held)
        return {unit.unit_id: max(0, limits[unit.unit_id] - held[unit.unit_id]) for unit in self._units.usable()}

    def _places(self, rooms: ByUnit) -> list[list[int]]:
        """The rooms, grouped so that each group takes one copy at most: by host if there are enough, else by unit."""
        by_host: defaultdict[Hashable, list[int]] = defaultdict(list)
        for unit_id, room in rooms.items():
            by_host[self._catalog.units[unit_id].host].append(room)
        if len(by_host) >= min(self._replicas, len(rooms)):
            return list(by_host.values())
        return [[room] for room in rooms.values()]

    def _fits_in_sum(self, size: int, places: list[list[int]]) -> bool:
        copies = min(self._replicas, len(places))
        return copies > 0 and sum(min(size, sum(place)) for place in places) >= size * copies

    def _fits(self, size: int, rooms: ByUnit) -> bool:
        """Whether there is room for every copy, given that an extent is never split between units."""
        places = self._places(rooms)
        if not self._fits_in_sum(size, places):
            return False
        extent_size = max(1, min(size, EXTENT_BYTES))
        extents = size // extent_size
        fitting = 0
        for place in places:
            fitting += min(extents, sum(room // extent_size for room in place))
        return fitting >= extents * min(self._replicas, len(places))


def _reserve_for(stage: int) -> float:
    if stage == 0:
        return 0.0
    return 1 - _KEPT_FROM_SECOND_FIELD / stage


def _share_host(units: list[Unit], reserve: float, held: ByUnit) -> ByUnit:
    """Divides a host's budget among its units.

    Up to the high-water mark they share it evenly, but a unit that holds more than that keeps it, and one that drains
    gets only what it holds. Every unit that stays then gets an equal part of the reserve.
    """
    budget = min(unit.info.budget for unit in units)
    mark = int(budget * min(unit.info.high_water for unit in units))
    limits = {unit.unit_id: held[unit.unit_id] for unit in units if unit.draining}
    staying = [unit.unit_id for unit in units if not unit.draining]
    staying.sort(key=held.__getitem__, reverse=True)  # so that the others share what the fullest leave

    left = mark - sum(limits.values())
    for position, unit_id in enumerate(staying):
        even_share = left // (len(staying) - position)
        limits[unit_id] = max(held[unit_id], even_share)
        left -= limits[unit_id]

    host_limit = mark + int((budget - mark) * reserve)
    unshared = max(0, host_limit - sum(limits.values()))
    for unit_id in staying:
        limits[unit_id] += unshared // len(staying)
    return limits
