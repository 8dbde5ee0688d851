"""The controller's dealings with units: who is alive, what to free, what to move, and whether there is room."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from transfer_queue.controller import changes as ch
from transfer_queue.controller.catalog import Unit
from transfer_queue.controller.rows import blocked_writer
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.store import MOVES, SPACE, UNITS, Store
from transfer_queue.controller.waiting import Wait
from transfer_queue.errors import CapacityError, InvalidRequest, UnitUnavailable, some
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.limits import EXTENT_BYTES, usable_bytes

HEARTBEAT = 0.5
SILENT_AFTER = 3.0
# A unit whose stream ends while it is in good health has died; any other may only be cut off.
DEAD_AFTER = 3.0
_FREE_DELAY = 0.002
_COMPACT_AFTER = 2.0
_MOVE_BYTES = 32 << 20
_MOVE_EXTENTS = 1024
# Of the reserve, divided by the fields that a row has: no stage can fill what the next needs to finish some rows.
_KEPT_FOR_LATER_STAGES = 0.2


@dataclass
class Link:
    """What is known of a unit since this controller started."""

    heard: float
    report: m.Report | None = None
    capacity: int = 0
    told: float = math.inf  # the capacity that the unit last heard of
    alive: bool = True
    died: float = math.inf
    orders: m.Orders | None = None  # being gathered, while the unit waits for them
    freeing: list[int] = field(default_factory=list)


class Upkeep:
    def __init__(self, store: Store, settings: ControllerSettings, log: Callable[[str], None]) -> None:
        self._store, self._settings, self._log = store, settings, log
        self._catalog = store.catalog
        self.links: dict[int, Link] = {serial: Link(store.now) for serial in self._catalog.units}
        self.holds: dict[tuple[int, int], set[int]] = {}  # by client and number: extent keys kept from being freed
        self.roster_changed = False
        self.orders_due = math.inf
        self._serial_of = {unit.info.endpoint.token: serial for serial, unit in self._catalog.units.items()}
        self._share_budgets()

    def roster(self) -> m.Roster:
        units = self._catalog.units.items()
        return m.Roster([m.Member(n, unit.info.endpoint, self.links[n].alive, unit.draining) for n, unit in units])

    def _usable(self) -> list[Unit]:
        return [unit for serial, unit in self._catalog.units.items() if self.links[serial].alive and not unit.draining]

    def _share_budgets(self) -> None:
        """A host's units share its budget evenly, but for those that already hold more than that."""
        by_host: defaultdict[str, list[tuple[int, Unit]]] = defaultdict(list)
        for serial, unit in self._catalog.units.items():
            report = self.links[serial].report
            by_host[unit.info.endpoint.host].append((report.used if report and not unit.info.spills else 0, unit))
        for units in by_host.values():
            left = min(unit.info.budget for _, unit in units)
            for position, (used, unit) in enumerate(sorted(units, key=lambda pair: -pair[0])):
                self.links[unit.serial].capacity = share = min(left, max(used, left // (len(units) - position)))
                left -= share

    def _limit(self, unit: Unit, reserve: float) -> int:
        return usable_bytes(self.links[unit.serial].capacity, unit.info.high_water, reserve)

    # Lifelines

    def on_report(self, report: m.Report, is_orphan: Callable[[int], bool]) -> m.Orders | None:
        """Orders for a unit that is not let in. The others get theirs from `due_orders`."""
        store, endpoint = self._store, report.info.endpoint
        if endpoint.token not in self._serial_of:
            if report.unconfirmed or report.used or report.spilled:
                return m.Orders(start_over=True)
            self._admit(report.info)
        serial = self._serial_of[endpoint.token]
        unit, link = self._catalog.units[serial], self.links[serial]
        unit.doomed.difference_update(link.freeing)
        link.heard, link.report, link.died, link.freeing, link.orders = store.now, report, math.inf, [], m.Orders()
        self._set_alive(serial, True, "answers again")
        for key in report.unconfirmed:
            if (extent_id := self._catalog.id_of_key.get(key)) is not None:
                if serial in self._catalog.extents[extent_id].stored.units:
                    link.orders.confirmed.append(key)
                else:
                    unit.doomed.add(key)
            elif is_orphan(key):
                unit.doomed.add(key)
        store.events.update((SPACE, UNITS))
        self.orders_due = min(self.orders_due, store.now + HEARTBEAT)
        return None

    def _admit(self, info: m.UnitInfo) -> None:
        if info.endpoint.token in self._catalog.retired:
            raise InvalidRequest(f"{info.endpoint!r} has been drained or replaced")
        if old := self._catalog.unit_named(info.endpoint.name):
            if self.links[old.serial].alive and self.links[old.serial].report:
                raise InvalidRequest(f"there is a unit named {old.name!r} already")
            self._remove(old, "has been replaced", for_good=True)
        serial = self._serial_of[info.endpoint.token] = self._catalog.next_unit
        self._store.record(ch.AddUnit(info))
        self.links[serial] = Link(self._store.now)
        self._share_budgets()
        self.roster_changed = True
        self._log(f"{info.endpoint!r} joined")

    def _remove(self, unit: Unit, reason: str, for_good: bool) -> None:
        lost = -sum(partition.lost_rows for partition in self._store.partitions.values())
        self._store.record(ch.RemoveUnit(unit.serial, for_good))
        lost += sum(partition.lost_rows for partition in self._store.partitions.values())
        del self.links[unit.serial], self._serial_of[unit.info.endpoint.token]
        self.roster_changed = True
        self._log(f"{unit.info.endpoint!r} {reason}; {lost:,} rows were lost")

    def on_disconnect(self, token: str) -> None:
        if (serial := self._serial_of.get(token)) is not None:
            link = self.links[serial]
            link.orders, link.freeing = None, []
            if link.alive:
                link.died = self._store.now
            self._set_alive(serial, False, "has closed its connection")

    def _set_alive(self, serial: int, alive: bool, reason: str) -> None:
        if self.links[serial].alive != alive:
            self.links[serial].alive, self.roster_changed = alive, True
            self._log(f"{self._catalog.units[serial].info.endpoint!r} {reason}")

    def check_health(self, stalled: float) -> None:
        """`stalled` is how long the controller itself was not listening."""
        now = self._store.now
        for serial, link in list(self.links.items()):
            link.heard, link.died = min(now, link.heard + stalled), link.died + stalled
            if now - link.died > DEAD_AFTER or now - link.heard > self._settings.unit_lost_after:
                self._remove(self._catalog.units[serial], "has been given up", for_good=False)
            elif now - link.heard > SILENT_AFTER:
                self._set_alive(serial, False, "is silent")
        self._share_budgets()
        if self._catalog.sparse or self._catalog.misplaced:
            self._store.events.add(MOVES)

    def due_orders(self) -> Iterator[tuple[str, m.Orders]]:
        """Orders go out when there is something to free, and otherwise once a heartbeat."""
        now, self.orders_due = self._store.now, math.inf
        for serial, link in self.links.items():
            if link.orders is not None:
                unit = self._catalog.units[serial]
                free = list(unit.doomed.difference(*self.holds.values())) if unit.doomed else []
                if free or link.capacity < link.told or now >= link.heard + HEARTBEAT:
                    link.orders.capacity = link.told = link.capacity
                    link.orders.free = link.freeing = free
                    orders, link.orders = link.orders, None
                    yield unit.info.endpoint.token, orders
                else:
                    self.orders_due = min(self.orders_due, link.heard + HEARTBEAT)

    def note_frees(self) -> None:
        # A moment later, so that on a busy host the caller's reply doesn't queue behind the units' work.
        self.orders_due = min(self.orders_due, self._store.now + _FREE_DELAY)

    # Requests

    def await_units(self, request: m.AwaitUnits) -> Wait | None:
        serving = {unit.name for unit in self._usable()}
        if missing := [name for name in request.names if name not in serving]:
            return Wait([UNITS], f"{some(missing)} did not start", UnitUnavailable)
        return None if serving else Wait([UNITS], "no storage unit is serving", UnitUnavailable)

    def _used(self, unit: Unit) -> int:
        report = self.links[unit.serial].report
        return max(report.used if report else 0, unit.nbytes)

    def _fits(self, size: int, room: list[int]) -> bool:
        copies = max(1, min(self._settings.replicas, len(room)))
        extents, largest = size // EXTENT_BYTES, sorted(room)[-copies:]
        return (
            sum(min(extents, space // EXTENT_BYTES) for space in room) >= extents * copies
            and sum(min(size, space) for space in room) >= size * copies
            and min(largest, default=0) >= min(size, EXTENT_BYTES)
        )

    def await_space(self, request: m.AwaitSpace) -> float | Wait:
        if not request.rows:
            raise InvalidRequest("a put needs at least one row")
        if not request.reserve and (fields := min(map(self._fields_held, request.rows))):
            return 1 - _KEPT_FOR_LATER_STAGES / fields
        name, units = request.rows[0].partition, self._usable()
        if not units:
            return Wait([UNITS], f"a put into {name!r} waits: no storage unit is serving", UnitUnavailable, "writer")
        limits = [self._limit(unit, request.reserve) for unit in units]
        if any(unit.info.spills for unit in units):
            return request.reserve  # a disk is full, or everything is being copied: only trying again can tell
        whole = len(units) == len(self._catalog.units) + len(self._catalog.missing)
        if whole and not self._fits(request.size + request.held, limits):
            raise CapacityError(
                f"a put of {request.size + request.held:,} bytes into {name!r} can never fit: the store has room for "
                f"{sum(limits) // min(self._settings.replicas, len(units)):,}; see memory_per_host and ssd_offload"
            )
        if self._fits(request.size, [max(0, limit - self._used(unit)) for limit, unit in zip(limits, units)]):
            return request.reserve
        state = f"the store is full, with {sum(map(self._used, units)):,} of {sum(limits):,} bytes in use"
        return blocked_writer(name, f"a put of {request.size:,} bytes into {name!r} waits: {state}")

    def _fields_held(self, rows: m.Selection) -> int:
        """By the row that has the fewest."""
        partition = self._store.partitions.get(rows.partition)
        if partition is None or (rows.keys is None and rows.ids is None):
            return 0
        slots, found = partition.select(rows)
        if not (len(slots) and found.all() and partition.columns):
            return 0
        return int(np.sum([column.present(slots) for column in partition.columns.values()], axis=0).min())

    def drain(self, request: m.Drain) -> Wait | None:
        unit = self._catalog.unit_named(request.unit)
        if unit is None:
            if request.start and request.unit in self._catalog.missing:
                self._store.record(request)
            return None
        if request.start and not unit.draining:
            others = [other for other in self._usable() if other is not unit]
            if len(others) < self._settings.replicas:
                raise InvalidRequest(
                    f"without {unit.name}, too few units would be left for {self._settings.replicas} copies"
                )
            room = sum(self._limit(other, 0) - self._used(other) for other in others)
            if unit.nbytes > max(0, room) and not any(other.info.spills for other in others):
                raise CapacityError(f"{unit.name} holds {unit.nbytes:,} bytes, but the others have room for {room:,}")
        if unit.draining != request.start:
            self._store.record(request)
            self.roster_changed = True
        if request.start and (unit.extents or not all(map(unit.doomed.isdisjoint, self.holds.values()))):
            return Wait([UNITS], f"{unit.name} still holds {unit.nbytes:,} bytes")
        if request.start:
            self._remove(unit, "has been drained", for_good=True)
        return None

    def next_move(self, request: m.NextMove) -> m.Move | Wait:
        room = sum(self._limit(unit, 1) - (0 if unit.info.spills else self._used(unit)) for unit in self._usable())
        budget, chosen = min(_MOVE_BYTES, room // (2 * self._settings.replicas)), []
        for extent_id in itertools.islice(self._worth_moving(), _MOVE_EXTENTS):
            chosen.append(extent_id)
            budget -= self._catalog.extents[extent_id].live
            if budget <= 0:
                break
        if not chosen:
            return Wait([MOVES], "there is nothing to move")
        span = self._store.span_of(chosen)
        cells = [cells[c.touching(cells, chosen)] for *_, cells in self._store.cells_within(span)]
        # A cell moves whole, so the end of a large one is not worth compacting, and may never find room.
        large = c.bytes_by_extent([some_cells[some_cells[:, c.SIZE] > _MOVE_BYTES] for some_cells in cells])
        if futile := set(chosen).intersection(large) - self._catalog.misplaced:
            for extent_id in futile:
                del self._catalog.sparse[extent_id]
            return Wait([MOVES], "there is nothing to move")
        addresses, sizes = c.distinct_ranges(cells)
        return m.Move(addresses.tobytes(), sizes.tobytes(), span, self._catalog.locations(c.bytes_by_extent(cells)))

    def _worth_moving(self) -> Iterator[int]:
        catalog, copies = self._catalog, min(self._settings.replicas, len(self._usable()))
        draining = {serial for serial, unit in catalog.units.items() if unit.draining}
        misplaced = (
            extent_id
            for extent_id in (catalog.misplaced if draining or copies > 1 else ())
            if len(units := catalog.extents[extent_id].stored.units) < copies or not draining.isdisjoint(units)
        )
        # Rows are often cleared in order, and then the rest of an extent soon dies by itself.
        settled = itertools.takewhile(
            lambda key: catalog.sparse[key] < self._store.now - _COMPACT_AFTER, catalog.sparse
        )
        for extent_id in itertools.chain(misplaced, settled) if copies else ():
            if any(self.links[serial].alive for serial in catalog.extents[extent_id].stored.units):
                yield extent_id

    def moved(self, request: m.Moved) -> None:
        addresses, sizes = c.ints(request.move.addresses), c.ints(request.move.sizes)
        total = sum(stored.size for stored in request.extents)
        if not len(addresses) == len(sizes) > 0 or (sizes <= 0).any() or sum(sizes.tolist()) != total:
            raise InvalidRequest("a move's extents don't match its cells")
        self._catalog.check_storable(request.extents)
        self._store.record(request)
