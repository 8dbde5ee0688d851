"""Bringing each extent's copies to where they belong, after a unit has come, gone, fallen silent or begun to drain.

There are only two steps. A unit is ordered to copy some extents whole from another, and surplus copies are dropped.
A drain is the first step and then the second. No cell changes, so readers and writers don't notice.
"""

import functools
import itertools
from collections import Counter
from typing import NamedTuple

from transfer_queue.controller.handlers.capacity.unit_memory import ByUnit, UnitMemory
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.placement import Placement, Verdict, barred_hosts, pick, satisfies
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.extents import GroupKey, Unit
from transfer_queue.controller.state.state import State
from transfer_queue.errors import CapacityError, InvalidRequest
from transfer_queue.protocol import messages as m

_ORDER_BYTES = 16 << 20
_ORDER_EXTENTS = 512
_ORDERS_PER_UNIT = 4
# These keep each turn to a few milliseconds, however many extents there are.
_EXTENTS_PER_TURN = 2048
_GROUPS_PER_TURN = 64
_MOST_PASSED_OVER = 4096

_PAUSE_AFTER_FAILURE = 1.0  # before the same source and target are tried again; other pairs are tried meanwhile
# A copy is dropped only if those that remain were heard from this lately. A unit counts as alive for longer.
_FRESH_SECONDS = 1.5


class _Route(NamedTuple):
    source: Unit
    target: Unit
    room: int
    limit: int


class Repairs:
    def __init__(self, state: State, units: Membership, placement: Placement, memory: UnitMemory) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        self._orders = units.orders
        self._placement = placement
        self._memory = memory
        self._being_copied: set[int] = set()  # extent ids
        self._arriving: Counter[int] = Counter()  # bytes that have been ordered, by the target's id
        self._paused_until: dict[tuple[int, int], float] = {}  # by the source's id and the target's
        self._turns = itertools.count()

        # These are worked out anew in each turn that has something to do.
        self._extents_left = 0
        self._rooms: dict[float, ByUnit] = {}  # without the reserve, and with it
        self._limits: dict[float, ByUnit] = {}

    # Draining

    def drain(self, request: m.Drain) -> Wait | None:
        unit = self._catalog.unit_named(request.unit)
        if unit is None:
            if request.start and request.unit in self._catalog.missing:
                record(self._state, request)
            return None
        if unit.draining != request.start:
            if request.start:
                self._check_drain(unit)
            record(self._state, request)
            self._units.note_roster_change()
        if request.start:
            return self._remove_once_empty(unit)
        return None

    def _check_drain(self, unit: Unit) -> None:
        others = [other for other in self._units.usable() if other is not unit]
        least = max(1, self._catalog.replicas)
        if len(others) < least:
            raise InvalidRequest(f"without {unit.name}, too few units would be left for {least} copies")
        if any(other.host == unit.host for other in others):
            return  # they inherit its share of the host's memory
        rooms = self._memory.rooms(0.0)
        short = self._placement.short_without(unit)
        short[frozenset()] = short.total()  # Each part must fit where it may go, and the whole must fit too.
        for barred, needed in short.items():
            room = sum(rooms[other.unit_id] for other in others if other.host not in barred)
            if needed > room:
                raise CapacityError(f"{needed:,} bytes of {unit.name} must move, but the others have room for {room:,}")

    def _remove_once_empty(self, unit: Unit) -> Wait | None:
        if unit.extents or self._units.keeps_held_extents(unit):
            return Wait([topics.UNITS], f"{unit.name} still holds {unit.nbytes:,} bytes")
        self._units.remove(unit, "has been drained", for_good=True)
        return None

    # One turn

    def keep_house(self) -> None:
        groups = self._placement.groups_by_verdict()
        short = [key for key in groups[Verdict.SHORT] if self._placement.answering_holders(key)]
        surplus = groups[Verdict.SURPLUS]
        self._note_owed(short)
        if not (short or surplus or self._memory.is_awaited):
            return

        self._take_stock()
        turn = next(self._turns)

        self._extents_left = _EXTENTS_PER_TURN
        for key in _this_turns(surplus, turn):
            self._drop_surplus(key)
        self._extents_left = _EXTENTS_PER_TURN
        for key in _this_turns(short, turn):
            self._restore(key)
        if self._memory.is_awaited and not surplus and not self._being_copied:
            self._even_out(groups[Verdict.FINE])

    def _take_stock(self) -> None:
        now = self._state.now
        self._paused_until = {pair: until for pair, until in self._paused_until.items() if until > now}
        for reserve in (0.0, 1.0):
            self._rooms[reserve] = self._memory.rooms(reserve)
            self._limits[reserve] = self._memory.limits(reserve)

    def _note_owed(self, short: list[GroupKey]) -> None:
        """New rows must leave this much room. A unit that drains into its own host brings its room with it."""
        serving_hosts = {unit.host for unit in self._units.usable()}
        owed = 0
        for key in short:
            if serving_hosts.isdisjoint(self._leaving_hosts(key)):
                owed += self._catalog.groups[key].nbytes
        if owed < self._memory.owed:
            self._state.announced.add(topics.ROOM)
        self._memory.owed = owed

    def _leaving_hosts(self, key: GroupKey) -> set[str]:
        return {unit.host for unit in self._placement.holders(key) if unit.draining}

    def _room_by_host(self) -> Counter[str]:
        room_by_host: Counter[str] = Counter()
        for unit_id, room in self._rooms[0.0].items():
            room_by_host[self._catalog.units[unit_id].host] += room
        return room_by_host

    # Too many copies

    def _drop_surplus(self, key: GroupKey) -> None:
        """Keeps the copies on the hosts that have the most room. A unit that is absent keeps its own for now."""
        if not self._extents_left:
            return
        wanted = self._placement.wanted_of(key)
        staying = self._placement.staying_holders(key)
        room_by_host = self._room_by_host()
        fresh = sorted(filter(self._is_fresh, staying), key=lambda unit: room_by_host[unit.host], reverse=True)
        kept = pick(fresh, wanted)
        if not satisfies(kept, wanted):
            return
        draining = [unit for unit in self._placement.holders(key) if unit.draining]
        dropped = {unit.unit_id for unit in staying + draining} - {unit.unit_id for unit in kept}
        extent_ids = list(itertools.islice(self._catalog.groups[key].extent_ids, self._extents_left))
        self._extents_left -= len(extent_ids)
        record(self._state, ch.DropCopies(sorted(dropped), extent_ids))

    def _is_fresh(self, unit: Unit) -> bool:
        health = self._units.health[unit.unit_id]
        return health.alive and health.heartbeat is not None and health.heard_at > self._state.now - _FRESH_SECONDS

    # Too few

    def _restore(self, key: GroupKey) -> None:
        barred = barred_hosts(self._placement.staying_holders(key), self._placement.wanted_of(key))
        targets = [unit for unit in self._units.usable() if unit.host not in barred]
        while self._extents_left:
            if not any(self._order(key, route) for route in self._routes(key, targets)):
                return

    def _even_out(self, fine: list[GroupKey]) -> None:
        """Puts wait although one host has room, since their other copies fit nowhere. So copies move to that host.

        This only orders the new copies. Those on the fullest hosts are then dropped as surplus.
        """
        room_by_host = self._room_by_host()
        if not 1 < self._units.wanted.hosts < len(room_by_host):
            return
        ((roomiest, room),) = room_by_host.most_common(1)
        worth_moving = (room - (room_by_host.total() - room)) // 2
        targets = [unit for unit in self._units.usable() if unit.host == roomiest]
        for key in fine:
            if worth_moving <= 0:
                return
            if any(unit.host == roomiest for unit in self._placement.holders(key)):
                continue
            for route in self._routes(key, targets):
                worth_moving -= self._order(key, route._replace(room=min(route.room, worth_moving)))

    def _routes(self, key: GroupKey, targets: list[Unit]) -> list[_Route]:
        """The ways to make one more copy of the group's extents, best first."""
        unit_ids, _ = key
        leaving_hosts = self._leaving_hosts(key)
        holders = self._placement.answering_holders(key)
        routes = []
        for target in targets:
            sources = [unit for unit in holders if (unit.unit_id, target.unit_id) not in self._paused_until]
            is_busy = self._orders.count(target.unit_id) >= _ORDERS_PER_UNIT
            if target.unit_id in unit_ids or is_busy or not sources:
                continue
            # A copy within a host may use the reserve, because the copy that it replaces is freed a moment later.
            reserve = float(target.host in leaving_hosts)
            room = self._rooms[reserve][target.unit_id] - self._arriving[target.unit_id]
            routes.append(_Route(nearest(sources, target), target, room, self._limits[reserve][target.unit_id]))
        return sorted(routes, key=lambda route: (route.target.host in leaving_hosts, route.room), reverse=True)

    def _order(self, key: GroupKey, route: _Route) -> int:
        """Orders some of the group's extents to be copied by this route. Returns their bytes."""
        sizes = self._choose(key, route.target, min(route.room, _ORDER_BYTES))
        if not sizes:
            return 0
        target_id = route.target.unit_id
        extent_ids = [self._catalog.id_of_extent_key[extent_key] for extent_key in sizes]
        self._extents_left -= len(sizes)
        self._being_copied.update(extent_ids)
        self._arriving[target_id] += sum(sizes.values())
        self._orders.expected.update((extent_key, target_id) for extent_key in sizes)
        order = m.CopyExtents(route.source.info.endpoint, sizes, route.limit)
        self._orders.give(target_id, order, functools.partial(self._on_end, route, sizes, extent_ids))
        self._units.reply_soon()
        return sum(sizes.values())

    def _choose(self, key: GroupKey, target: Unit, room: int) -> dict[int, int]:
        """The sizes, by extent key, of as many of the group's extents as one order should have."""
        sizes: dict[int, int] = {}
        most = min(_ORDER_EXTENTS, self._extents_left)
        waiting = itertools.filterfalse(self._being_copied.__contains__, self._catalog.groups[key].extent_ids)
        for extent_id in itertools.islice(waiting, _MOST_PASSED_OVER):
            stored = self._catalog.extents[extent_id].stored
            if len(sizes) == most or stored.size > room:
                break
            if stored.extent_key not in target.to_free:  # or the order to free an older copy would hit the new one
                sizes[stored.extent_key] = stored.size
                room -= stored.size
        return sizes

    def _on_end(self, route: _Route, sizes: dict[int, int], extent_ids: list[int], copied: list[int]) -> None:
        """A copy that is not recorded here is still unconfirmed at its unit, and so gets freed."""
        target = route.target
        self._being_copied.difference_update(extent_ids)
        self._arriving[target.unit_id] -= sum(sizes.values())
        self._orders.expected.difference_update((extent_key, target.unit_id) for extent_key in sizes)
        id_of_key = self._catalog.id_of_extent_key
        living = {extent_key for extent_key in sizes if extent_key in id_of_key}
        made = living.intersection(copied)
        if made:
            record(self._state, ch.AddCopies(target.unit_id, sorted(id_of_key[extent_key] for extent_key in made)))
        elif living:
            self._paused_until[route.source.unit_id, target.unit_id] = self._state.now + _PAUSE_AFTER_FAILURE


def nearest(sources: list[Unit], target: Unit) -> Unit:
    """The target itself, or else a unit on its host, or else the first."""
    return max(sources, key=lambda unit: (unit is target, unit.host == target.host))


def _this_turns(keys: list[GroupKey], turn: int) -> list[GroupKey]:
    """The groups take turns, so that those that nothing can be done for don't hold the others up."""
    if not keys:
        return keys
    first = turn * _GROUPS_PER_TURN % len(keys)
    return (keys[first:] + keys[:first])[:_GROUPS_PER_TURN]
