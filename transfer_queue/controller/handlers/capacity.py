"""Every decision about room: which puts wait, in what order they go on, and how full each unit may be.

The rule is that the store always keeps room to finish the rows that it has. New rows stop at each limit, and at the
high-water mark of the memory. What is above that mark, the reserve, is for fields that are added to rows. Repairs and
drains stay below the mark too, and use the reserve only for the moment that a copy takes.

A put normally asks nobody: a unit takes it if it fits under the unit's open limit. A put that is turned away asks for
a ticket, and waits in line for it. While a put waits the open limits are zero, so that no later put can slip past.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from transfer_queue.controller.explain.why import Stalls
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import Caller, Parked, Wait, WaitingRoom
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.extents import Extent, Unit
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import SPACE, UNITS, State
from transfer_queue.controller.state.writes import Write
from transfer_queue.errors import CapacityError, InvalidRequest, UnitUnavailable
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_BYTES

# Of the reserve, divided by the fields that a row has: no stage can fill what the next needs to finish some rows.
_KEPT_FOR_LATER_STAGES = 0.2
# New rows stop at this share of the controller's own memory.
_CONTROLLER_HIGH_WATER = 0.75
# A ticket is given back as soon as its bytes are written. This is for a writer that stops before that.
_TICKET_SECONDS = 10.0
# If no row is cleared for this long, the first in line may be waiting for rows that only those behind it can bring.
_STALL_SECONDS = 30.0
_RECOUNT_SECONDS = 1.0

_NO_PARTITION = Partition("")


class Line(NamedTuple):
    """A queue of puts that wait for one limit."""

    limit: str  # max_bytes, rows, tags, controller or memory
    partition: str | None = None  # for max_bytes
    stage: int = 0  # how many fields the rows have already


class Ticket(NamedTuple):
    size: int
    expires: float


class Capacity:
    def __init__(
        self, store: State, settings: ControllerSettings, units: Membership, waiting: WaitingRoom, stalls: Stalls
    ) -> None:
        self._store = store
        self._catalog = store.catalog
        self._settings = settings
        self._units = units
        self._waiting = waiting
        self._stalls = stalls
        self._lines: set[Line] = set()  # those that may have a call in them
        self._tickets: dict[tuple[int, int], Ticket] = {}  # by client, and the number that it chose
        self._counted_at = 0.0
        self._controller_bytes = 0  # the last count, plus what has been let in since
        self.count_controller_memory()

    # Standing in line

    def _first_in(self, lines: Iterable[Line]) -> Iterator[Parked]:
        return filter(None, map(self._waiting.first, lines))

    def _must_give_way(self, lines: Iterable[Line], caller: Caller, size: int) -> bool:
        for first in self._first_in(lines):
            may_overtake = size < first.wait.size and self._is_stalled(first)
            if first.caller != caller and not may_overtake:
                return True
        return False

    def _is_stalled(self, first: Parked) -> bool:
        assert isinstance(first.wait.queue, Line)
        if first.wait.queue.partition is None:
            cleared_at = self._store.released_at
        else:
            cleared_at = self._partition(first.wait.queue.partition).cleared_at
        patience = min(_STALL_SECONDS, (first.deadline - first.since) / 2)
        return self._store.now - max(first.since, cleared_at) > patience

    def _wait(self, line: Line, partition: str, size: int, sentence: str) -> Wait:
        self._lines.add(line)
        topics: list[Hashable] = [(partition, "all", None), SPACE]
        return Wait(
            topics,
            lambda: self._stalls.of_put(partition, sentence, store_wide=line.partition is None),
            CapacityError,
            role="writer",
            partition=partition,
            queue=line,
            size=size,
        )

    def _partition(self, name: str) -> Partition:
        return self._store.partitions.get(name, _NO_PARTITION)

    def is_short_of(self, partition: str) -> bool:
        """Whether a put waits for room that clearing rows of this partition would make."""
        return any(self._first_in(line for line in self._lines if line.partition in (None, partition)))

    def keep_house(self) -> None:
        now = self._store.now
        self._lines &= self._waiting.queues.keys()
        if expired := [name for name, ticket in self._tickets.items() if ticket.expires < now]:
            self._drop_tickets(expired)
        if now < self._counted_at + _RECOUNT_SECONDS:
            return
        self.count_controller_memory()
        for first in self._first_in(self._lines):
            self._waiting.wake_call(first)
            if self._is_stalled(first):
                for call in self._waiting.queues[first.queue]:
                    if call.wait.size < first.wait.size:
                        self._waiting.wake_call(call)

    # Limits that are checked at the commit

    @property
    def row_limit(self) -> int | None:
        if self._settings.row_limit is not None:
            return self._settings.row_limit
        limits = [unit.info.row_limit for unit in self._catalog.units.values()]
        if not limits or None in limits:
            return None
        return sum(filter(None, limits))

    def admit(self, writes: list[Write], caller: Caller) -> Wait | None:
        """None if the writes may be applied now."""
        for write in writes:
            if wait := self._check_max_bytes(write, caller):
                return wait
        return (
            self._check_row_limit(writes, caller)
            or self._check_large_tags(writes, caller)
            or self._check_controller_memory(writes, caller)
        )

    def _starting_rows(self, write: Write) -> int:
        """How many rows get their first field."""
        if not write.columns:
            return 0
        had_field = np.zeros(len(write.slots), bool)
        had_field[~write.is_new] = self._partition(write.partition).holds_field[write.slots[~write.is_new]]
        return int(np.count_nonzero(~had_field[write.gets_field]))

    def _check_max_bytes(self, write: Write, caller: Caller) -> Wait | None:
        name = write.partition
        limit = self._store.policy(name).max_bytes
        if limit is None:
            return None
        brings_large_tags = write.new_rows and write.large_tag_bytes
        if not brings_large_tags and not self._starting_rows(write):
            return None
        size = write.large_tag_bytes + sum(c.weight(cells) for _, cells in write.columns.values())
        if size > limit:
            raise CapacityError(f"{size:,} bytes can never fit in {name!r}: its max_bytes is {limit:,}")
        held = self._partition(name).nbytes
        line = Line("max_bytes", name)
        # A row that has only a large tag counts already, and holding back its fields would leave it unfinished.
        if not write.new_rows:
            held -= self._partition(name).large_tag_bytes
            line = Line("max_bytes", name, stage=1) if self._partition(name).large_tag_bytes else line
        if held + size <= limit and not self._must_give_way([line], caller, size):
            return None
        state = f"{name!r} holds {held:,} of its max_bytes {limit:,}"
        return self._wait(line, name, size, f"a put of {size:,} bytes waits: the partition is full; {state}")

    def _check_row_limit(self, writes: list[Write], caller: Caller) -> Wait | None:
        limit = self.row_limit
        if limit is None:
            return None
        starting = sum(map(self._starting_rows, writes))
        if not starting:
            return None
        name = writes[0].partition
        if starting > limit:
            raise CapacityError(f"{starting:,} new rows can never fit in {name!r}: the store's limit is {limit:,} rows")
        held = sum(partition.rows_with_fields for partition in self._store.partitions.values())
        line = Line("rows")
        if held + starting <= limit and not self._must_give_way([line], caller, starting):
            return None
        state = f"the store is full, with {held:,} of its limit of {limit:,} rows"
        return self._wait(line, name, starting, f"a put of {starting:,} new rows into {name!r} waits: {state}")

    def _check_large_tags(self, writes: list[Write], caller: Caller) -> Wait | None:
        """Large tags are data, so the store holds no more of them than its units have memory for fields."""
        size = sum(write.large_tag_bytes for write in writes)
        if not size or not self._catalog.units:
            return None
        stage = 0 if any(write.new_rows for write in writes) else 1
        limit = sum(self._limits(reserve=stage, held=Counter()).values())
        name = writes[0].partition
        if size > limit:
            raise CapacityError(f"{size:,} bytes of tags can never fit: memory_per_host leaves them {limit:,}")
        held = sum(partition.large_tag_bytes for partition in self._store.partitions.values())
        line = Line("tags", stage=stage)
        if held + size <= limit and not self._must_give_way([line], caller, size):
            return None
        state = f"the store is full, with {held:,} of {limit:,} bytes in large tags; keep large values in fields"
        return self._wait(line, name, size, f"a put of {size:,} bytes of tags into {name!r} waits: {state}")

    # The controller's own memory

    def count_controller_memory(self) -> int:
        self._counted_at = self._store.now
        self._controller_bytes = self._store.memory()
        return self._controller_bytes

    def _check_controller_memory(self, writes: list[Write], caller: Caller) -> Wait | None:
        limit = self._settings.max_memory
        if limit is None:
            return None
        size = sum(write.memory for write in writes)
        stage = 1
        if any(write.new_rows for write in writes):
            stage = 0
            limit = int(limit * _CONTROLLER_HIGH_WATER)
        name = writes[0].partition
        if size > limit:
            raise CapacityError(
                f"a put into {name!r} can never fit: its keys, tags and shapes need about {size:,} bytes of the"
                f" controller's memory, and controller.max_memory leaves it {limit:,}"
            )
        if self._controller_bytes + size > limit:
            self.count_controller_memory()  # rows may have been cleared since the last count
        line = Line("controller", stage=stage)
        if self._controller_bytes + size <= limit and not self._must_give_way([line], caller, size):
            self._controller_bytes += size
            return None
        state = f"the controller is full, with {self._controller_bytes:,} of {limit:,} bytes of keys, tags and shapes"
        return self._wait(line, name, size, f"a put into {name!r} waits: {state}; see controller.max_memory")

    def check_new_task(self, partition: Partition, task: str) -> None:
        limit = self._settings.max_memory
        if limit is None or self._controller_bytes <= limit or task in partition.tasks:
            return
        if self.count_controller_memory() > limit:
            raise CapacityError(
                f"the controller is too full to start the task {task!r}: it holds {self._controller_bytes:,} bytes, and"
                f" controller.max_memory is {limit:,}; {partition.name!r} has {len(partition.tasks):,} tasks already"
            )

    # The units' memory

    def _used(self, unit: Unit) -> int:
        """A unit's last report may be older than its last commit."""
        report = self._units.last_report(unit)
        return max(report.used, unit.nbytes - report.spilled)

    def _held(self) -> dict[int, int]:
        """The memory that each unit can't give up. It is negative by what the unit can still spill."""
        units = self._catalog.units
        return {unit_id: self._used(unit) - self._units.last_report(unit).spill_room for unit_id, unit in units.items()}

    def _limits(self, reserve: float, held: Mapping[int, int]) -> dict[int, int]:
        """How full each unit may be after a write that may use this share of the reserve."""
        by_host: defaultdict[str, list[Unit]] = defaultdict(list)
        for unit in self._catalog.units.values():
            by_host[unit.host].append(unit)
        limits: dict[int, int] = {}
        for units in by_host.values():
            limits.update(_share_host(units, reserve, {unit.unit_id: max(0, held[unit.unit_id]) for unit in units}))
        return limits

    def _rooms(self, reserve: float) -> dict[int, int]:
        """How many more bytes each usable unit would take."""
        held = self._held()
        limits = self._limits(reserve, held)
        return {unit.unit_id: max(0, limits[unit.unit_id] - held[unit.unit_id]) for unit in self._units.usable()}

    @property
    def copies(self) -> int:
        """How many copies a put can make now."""
        return min(self._settings.replicas, len(self._units.usable()))

    def _fits(self, size: int, rooms: Mapping[int, int], whole_extents: bool = True) -> bool:
        """Whether there is room for every copy, each on a host of its own if there are enough hosts."""
        copies = min(self._settings.replicas, len(rooms))
        hosts = {unit_id: self._catalog.units[unit_id].host for unit_id in rooms}
        places: defaultdict[Hashable, list[int]] = defaultdict(list)
        by_host = len(set(hosts.values())) >= copies
        for unit_id, room in rooms.items():
            places[hosts[unit_id] if by_host else unit_id].append(room)
        if not copies or sum(min(size, sum(place)) for place in places.values()) < size * copies:
            return False
        if not whole_extents:
            return True
        # An extent is never split between units.
        extent = min(size, EXTENT_BYTES) or 1
        extents = size // extent
        fitting = sum(min(extents, sum(room // extent for room in place)) for place in places.values())
        return fitting >= extents * copies

    def _owed(self) -> int:
        """The bytes that repairs and drains have yet to add to the hosts that stay."""
        if not self._catalog.misplaced:
            return 0
        staying = {unit.host for unit in self._catalog.units.values() if not unit.draining}
        there = sum(unit.nbytes for unit in self._catalog.units.values() if unit.host in staying)
        return max(0, self._catalog.nbytes * self.copies - there)

    def _memory_lines(self, stage: int) -> list[Line]:
        """A put gives way to those of its own stage, and to those that are nearer to finishing their rows."""
        return [line for line in self._lines if line.limit == "memory" and line.stage >= stage]

    def unit_limits(self) -> dict[int, m.UnitLimits]:
        held = self._held()
        capacities = self._limits(1.0, held)
        open_limits = self._limits(0.0, held)
        room_is_spoken_for = self._tickets or any(self._first_in(self._memory_lines(0)))
        owed = self._owed()
        if room_is_spoken_for or (owed and 2 * owed > sum(self._rooms(0.0).values())):
            open_limits = dict.fromkeys(open_limits, 0)
        return {unit_id: m.UnitLimits(capacities[unit_id], open_limits[unit_id]) for unit_id in capacities}

    def await_space(self, request: m.AwaitSpace, caller: Caller) -> dict[int, int] | Wait:
        if not request.rows:
            raise InvalidRequest("a put needs at least one row")
        name = request.rows[0].partition
        if not self._units.usable():
            sentence = f"a put into {name!r} waits: no storage unit is serving"
            return Wait([UNITS], sentence, UnitUnavailable, role="writer", partition=name)
        stage = min(map(self._fields_held, request.rows))
        reserve = 1 - _KEPT_FOR_LATER_STAGES / stage if stage else 0.0
        self._check_can_ever_fit(request.size + request.held, name, reserve)
        self._units.send_orders_soon()  # the open limits must close

        needed = request.size + sum(ticket.size for ticket in self._tickets.values())
        if not stage:
            needed += self._owed() // self.copies
        # A put that holds memory already, or has had its turn and been turned away after all, keeps its place.
        keeps_place = request.again or request.held > 0
        is_its_turn = keeps_place or not self._must_give_way(self._memory_lines(stage), caller, request.size)
        limits = self._limits(reserve, self._held())
        if is_its_turn and self._fits(needed, self._rooms(reserve)):
            self._tickets[caller.client, request.ticket] = Ticket(request.size, self._store.now + _TICKET_SECONDS)
            return limits

        usable = self._units.usable()
        used = sum(map(self._used, usable))
        state = f"the store is full, with {used:,} of {sum(limits[unit.unit_id] for unit in usable):,} bytes in use"
        sentence = f"a put of {request.size:,} bytes into {name!r} waits: {state}"
        wait = self._wait(Line("memory", stage=stage), name, request.size, sentence)
        wait.goes_first = keeps_place
        return wait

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

    def _fields_held(self, rows: m.Selection) -> int:
        """By the row that has the fewest."""
        partition = self._partition(rows.partition)
        if not partition.columns or (rows.keys is None and rows.ids is None):
            return 0
        slots, found = partition.select(rows)
        if not len(slots) or not found.all():
            return 0
        return int(np.sum([column.present(slots) for column in partition.columns.values()], axis=0).min())

    def return_ticket(self, client: int, number: int) -> None:
        if (client, number) in self._tickets:
            self._drop_tickets([(client, number)])

    def forget_client(self, client: int) -> None:
        if its := [name for name in self._tickets if name[0] == client]:
            self._drop_tickets(its)

    def _drop_tickets(self, names: list[tuple[int, int]]) -> None:
        for name in names:
            del self._tickets[name]
        self._store.events.add(SPACE)

    def commits_to_drop(self) -> list[Parked]:
        """Parked commits whose bytes must make way, because another partition or a later stage needs the memory."""
        needy: list[Parked] = []
        holding: list[Parked] = []
        for line in self._lines:
            calls = self._waiting.queues.get(line, ())
            (needy if line.limit == "memory" else holding).extend(calls)
        if not needy:
            return []
        dropped = []
        short = max(call.wait.size for call in needy)
        # New rows of the commit's own partition would only come to wait behind it.
        wanted_by = {call.wait.partition if call.queue == Line("memory") else None for call in needy}
        for call in sorted(holding, key=lambda call: -call.order):
            commit = call.request
            if short > 0 and type(commit) is m.Commit and commit.can_write_again and wanted_by != {call.wait.partition}:
                dropped.append(call)
                short -= sum(stored.size for stored in commit.extents)
        return dropped

    # Moves

    def check_drain(self, unit: Unit) -> None:
        others = [other for other in self._units.usable() if other is not unit]
        replicas = self._settings.replicas
        if len(others) < replicas:
            raise InvalidRequest(f"without {unit.name}, too few units would be left for {replicas} copies")
        if any(other.host == unit.host for other in others):
            return  # they inherit its share of the host's memory
        rooms = self._rooms(0.0)
        room = sum(rooms[other.unit_id] for other in others)
        if unit.nbytes > room:
            raise CapacityError(f"{unit.name} holds {unit.nbytes:,} bytes, but the others have room for {room:,}")

    def scratch_for_a_move(self) -> int:
        """How many bytes one move may copy. The old and the new copies exist together until it ends."""
        return sum(self._rooms(1.0).values()) // (2 * self._settings.replicas)

    def movable(self, extent_ids: Iterable[int]) -> Iterator[int]:
        """The first of these extents, as many as would leave every host below its high-water mark once moved."""
        rooms = self._rooms(0.0)
        heir_on_host = {self._catalog.units[unit_id].host: unit_id for unit_id in rooms}
        size = 0
        for extent_id in extent_ids:
            extent: Extent = self._catalog.extents[extent_id]
            size += min(extent.live, extent.stored.size)
            for unit_id in extent.stored.units:  # the old copies will be freed
                heir = unit_id if unit_id in rooms else heir_on_host.get(self._catalog.units[unit_id].host)
                if heir is not None:
                    rooms[heir] += extent.stored.size
            if not self._fits(size, rooms, whole_extents=False):
                return
            yield extent_id


def _share_host(units: list[Unit], reserve: float, held: Mapping[int, int]) -> dict[int, int]:
    """Divides a host's budget among its units.

    Up to the high-water mark they share it evenly, but a unit that holds more than that keeps it, and one that drains
    gets only what it holds. Every unit that stays then gets an equal part of the reserve.
    """
    budget = min(unit.info.budget for unit in units)
    mark = int(budget * min(unit.info.high_water for unit in units))
    limits = {unit.unit_id: held[unit.unit_id] for unit in units if unit.draining}
    staying = [unit.unit_id for unit in units if not unit.draining]
    left = mark - sum(limits.values())
    for position, unit_id in enumerate(sorted(staying, key=held.__getitem__, reverse=True)):
        limits[unit_id] = max(held[unit_id], left // (len(staying) - position))
        left -= limits[unit_id]
    above_mark = max(0, mark + int((budget - mark) * reserve) - sum(limits.values()))
    for unit_id in staying:
        limits[unit_id] += above_mark // len(staying)
    return limits
