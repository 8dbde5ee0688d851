"""The units' memory: how full each may be, and tickets for the puts that were turned away.

A `reserve` is the share of the memory above the high-water mark that a write may use: 0 for new rows, and up to 1.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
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
# A store that turns a put away with less than this share of its memory in use has to say why.
_LOPSIDED_SHARE = 0.8


class Ticket(NamedTuple):
    size: int
    expires: float


class UnitMemory:
    def __init__(self, state: State, units: Membership, lines: Lines) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        self._lines = lines
        self._tickets: dict[tuple[int, int], Ticket] = {}  # by client, and the number that it chose
        self.owed = 0  # bytes that repairs and drains have yet to add to the hosts that stay; `Repairs` sets this

    # What each unit is told

    def unit_limits(self) -> dict[int, m.UnitLimits]:
        held = self._held()
        capacities = self._limits(1.0, held)
        open_limits = self._limits(0.0, held)
        if self._room_is_spoken_for():  # every put must then ask, so that none slips past
            open_limits = dict.fromkeys(open_limits, 0)
        return {unit_id: m.UnitLimits(capacities[unit_id], open_limits[unit_id]) for unit_id in capacities}

    def _room_is_spoken_for(self) -> bool:
        if self._tickets or self.is_awaited:
            return True
        return self.owed > 0 and 2 * self.owed > sum(self.rooms(0.0).values())

    @property
    def is_awaited(self) -> bool:
        """Whether some put waits for memory."""
        return self._lines.anybody_waits(self._lines.for_memory())

    # Tickets

    def await_space(self, request: m.AwaitSpace, caller: Caller) -> ByUnit | Wait:
        """Gives the limits that the put may write up to, once it is its turn and there is room. Roomiest first."""
        if not request.rows:
            raise InvalidRequest("a put needs at least one row")
        name = request.rows[0].partition
        if not self._units.usable():
            sentence = f"a put into {name!r} waits: no storage unit is serving"
            return Wait([topics.UNITS], sentence, UnitUnavailable, role="writer", partitions=[name])
        stage = min(map(self._fields_held, request.rows))
        reserve = _reserve_for(stage)
        wanted = self._units.wanted_for(rows.partition for rows in request.rows)
        self._check_can_ever_fit(request.size + request.already_written, name, reserve, wanted)
        self._units.reply_soon()  # the open limits must close

        # A put that holds memory already, or has had its turn and been turned away after all, keeps its place.
        keeps_place = request.again or request.already_written > 0
        # Any other gives way to puts of its own stage, and to those that are nearer to finishing their rows.
        lines_ahead = self._lines.for_memory(from_stage=stage)
        is_its_turn = keeps_place or not self._lines.must_give_way(lines_ahead, caller, request.size)
        limits = self.limits(reserve)
        rooms = self.rooms(reserve)
        if is_its_turn and self._fits(request.size + self._promised(stage), rooms, wanted):
            self._tickets[caller.client, request.ticket] = Ticket(request.size, self._state.now + _TICKET_SECONDS)
            return {unit_id: limits[unit_id] for unit_id in sorted(rooms, key=rooms.__getitem__, reverse=True)}

        sentence = f"a put of {request.size:,} bytes into {name!r} waits: {self._fullness(limits, wanted)}"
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
            promised += self.owed // self._units.wanted.copies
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

    def _check_can_ever_fit(self, size: int, partition: str, reserve: float, wanted: m.Wanted) -> None:
        usable = self._units.usable()
        more_may_come = len(usable) < len(self._catalog.units) + len(self._catalog.missing)
        if more_may_come or any(unit.info.spills for unit in usable):
            return
        when_empty = self._limits(reserve, held=Counter())
        if not self._fits(size, when_empty, wanted):
            raise CapacityError(
                f"a put of {size:,} bytes into {partition!r} can never fit: the store has room for "
                f"{self._most_that_fits(when_empty, wanted):,}; see memory_per_host, ssd_offload and replicas"
            )

    def _fullness(self, limits: ByUnit, wanted: m.Wanted) -> str:
        usable = self._units.usable()
        used = sum(map(self._used, usable))
        allowed = sum(limits[unit.unit_id] for unit in usable)
        sentence = f"the store is full, with {used:,} of {allowed:,} bytes in use"
        if wanted.hosts > 1 and used < allowed * _LOPSIDED_SHARE:
            sentence += f", because too few hosts have room for the {wanted.copies} copies that replicas asks for"
        return sentence

    # The arithmetic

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

    def limits(self, reserve: float) -> ByUnit:
        return self._limits(reserve, self._held())

    def _limits(self, reserve: float, held: Mapping[int, int]) -> ByUnit:
        """How full each unit may be after a write."""
        by_host: defaultdict[str, list[Unit]] = defaultdict(list)
        for unit in self._catalog.units.values():
            by_host[unit.host].append(unit)
        limits: ByUnit = {}
        for units in by_host.values():
            limits.update(_share_host(units, reserve, {unit.unit_id: max(0, held[unit.unit_id]) for unit in units}))
        return limits

    def rooms(self, reserve: float) -> ByUnit:
        """How many more bytes each usable unit would take."""
        held = self._held()
        limits = self._limits(reserve, held)
        return {unit.unit_id: max(0, limits[unit.unit_id] - held[unit.unit_id]) for unit in self._units.usable()}

    def _places(self, rooms: ByUnit, wanted: m.Wanted) -> list[list[int]]:
        """The rooms, grouped so that each group takes one copy at most: by host if there are enough, else by unit."""
        if wanted.hosts < wanted.copies:
            return [[room] for room in rooms.values()]
        by_host: defaultdict[str, list[int]] = defaultdict(list)
        for unit_id, room in rooms.items():
            by_host[self._catalog.units[unit_id].host].append(room)
        return list(by_host.values())

    def _fits(self, size: int, rooms: ByUnit, wanted: m.Wanted) -> bool:
        """Whether there is room for every copy, given that an extent is never split between units."""
        places = self._places(rooms, wanted)
        if sum(min(size, sum(place)) for place in places) < size * wanted.copies:
            return False
        extent_size = max(1, min(size, EXTENT_BYTES))
        extents = size // extent_size
        fitting = 0
        for place in places:
            fitting += min(extents, sum(room // extent_size for room in place))
        return fitting >= extents * wanted.copies

    def _most_that_fits(self, rooms: ByUnit, wanted: m.Wanted) -> int:
        """A place that is larger than the others still takes only one copy, so the others must take the rest."""
        places = sorted(map(sum, self._places(rooms, wanted)), reverse=True)
        return min(sum(places[larger:]) // (wanted.copies - larger) for larger in range(wanted.copies))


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
