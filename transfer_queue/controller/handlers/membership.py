"""The controller's dealings with units: which are alive, and what each is told to free."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from transfer_queue.controller.parked import Wait
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.extents import Unit
from transfer_queue.controller.state.state import SPACE, UNITS, State
from transfer_queue.errors import InvalidRequest, UnitUnavailable, some
from transfer_queue.protocol import messages as m

HEARTBEAT = 0.5
SILENT_AFTER = 3.0
# A unit whose stream ends while it is in good health has died; any other may only be cut off.
DEAD_AFTER = 3.0
# Orders wait this long, so that on a busy host the caller's reply doesn't queue behind the units' work.
_ORDERS_DELAY = 0.002


@dataclass
class Link:
    """What is known of a unit since this controller started."""

    heard: float
    report: m.Heartbeat | None = None
    told: m.UnitLimits | None = None  # the limits that the unit last heard of
    alive: bool = True
    died: float = math.inf
    orders: m.HeartbeatReply | None = None  # being gathered, while the unit waits for them
    freeing: list[int] = field(default_factory=list)


class Membership:
    def __init__(self, store: State, settings: ControllerSettings, log: Callable[[str], None]) -> None:
        self._store = store
        self._catalog = store.catalog
        self._settings = settings
        self._log = log
        self._unit_id_of = {unit.info.endpoint.token: unit_id for unit_id, unit in self._catalog.units.items()}
        self.links = {unit_id: Link(store.now) for unit_id in self._catalog.units}
        self.holds: dict[tuple[int, int], set[int]] = {}  # by client and number: extent keys kept from being freed
        self.roster_changed = False
        self.orders_due = math.inf

    def roster(self) -> m.Roster:
        units = self._catalog.units.items()
        return m.Roster([m.UnitEntry(n, unit.info.endpoint, self.links[n].alive, unit.draining) for n, unit in units])

    def usable(self) -> list[Unit]:
        return [
            unit for unit_id, unit in self._catalog.units.items() if self.links[unit_id].alive and not unit.draining
        ]

    def last_report(self, unit: Unit) -> m.Heartbeat:
        return self.links[unit.unit_id].report or m.Heartbeat(unit.info)

    def await_units(self, request: m.AwaitUnits) -> Wait | None:
        serving = {unit.name for unit in self.usable()}
        if missing := [name for name in request.names if name not in serving]:
            return Wait([UNITS], f"{some(missing)} did not start", UnitUnavailable)
        return None if serving else Wait([UNITS], "no storage unit is serving", UnitUnavailable)

    # Heartbeats

    def is_stale(self, report: m.Heartbeat) -> bool:
        """Whether the unit has been given up for lost, and still holds extents from before that."""
        known = report.info.endpoint.token in self._unit_id_of
        return not known and bool(report.unconfirmed or report.used or report.spilled)

    def on_report(self, report: m.Heartbeat) -> list[m.ExtentCopy]:
        """Returns the extents that the unit holds and that no commit has named. It gets its orders by `due_orders`."""
        now = self._store.now
        token = report.info.endpoint.token
        if token not in self._unit_id_of:
            self._admit(report.info)
        unit_id = self._unit_id_of[token]
        unit = self._catalog.units[unit_id]
        link = self.links[unit_id]
        unit.doomed.difference_update(link.freeing)  # a report confirms the last orders
        link.freeing = []
        link.heard = now
        link.died = math.inf
        link.report = report
        link.orders = m.HeartbeatReply()
        self._set_alive(unit_id, True, "answers again")
        self._store.events.update((SPACE, UNITS))

        uncommitted = []
        for key in report.unconfirmed:
            extent_id = self._catalog.id_of_key.get(key)
            if extent_id is None:
                if key not in unit.doomed:
                    uncommitted.append((key, unit_id))
            elif unit_id in self._catalog.extents[extent_id].stored.units:
                link.orders.confirmed.append(key)
            else:
                unit.doomed.add(key)  # its writer gave up on this unit, and committed another's copy
        return uncommitted

    def on_disconnect(self, token: str) -> None:
        if (unit_id := self._unit_id_of.get(token)) is None:
            return
        link = self.links[unit_id]
        link.orders = None
        link.freeing = []
        if link.alive:
            link.died = self._store.now
        self._set_alive(unit_id, False, "has closed its connection")

    def check_health(self, stalled: float) -> None:
        """`stalled` is how long the controller itself was not listening."""
        now = self._store.now
        for unit_id, link in list(self.links.items()):
            link.heard = min(now, link.heard + stalled)
            link.died += stalled
            if now - link.died > DEAD_AFTER or now - link.heard > self._settings.unit_lost_after:
                self.remove(self._catalog.units[unit_id], "has been given up", for_good=False)
            elif now - link.heard > SILENT_AFTER:
                self._set_alive(unit_id, False, "is silent")

    def _admit(self, info: m.UnitInfo) -> None:
        if info.endpoint.token in self._catalog.retired:
            raise InvalidRequest(f"{info.endpoint!r} has been drained or replaced")
        if old := self._catalog.unit_named(info.endpoint.name):
            if self.links[old.unit_id].alive and self.links[old.unit_id].report:
                raise InvalidRequest(f"there is a unit named {old.name!r} already")
            self.remove(old, "has been replaced", for_good=True)
        unit_id = self._unit_id_of[info.endpoint.token] = self._catalog.next_unit
        self._store.record(ch.AddUnit(info))
        self.links[unit_id] = Link(self._store.now)
        self.roster_changed = True
        self._log(f"{info.endpoint!r} joined")

    def remove(self, unit: Unit, reason: str, for_good: bool) -> None:
        lost_before = self._store.lost_rows
        self._store.record(ch.RemoveUnit(unit.unit_id, for_good))
        del self.links[unit.unit_id]
        del self._unit_id_of[unit.info.endpoint.token]
        self.roster_changed = True
        self._log(f"{unit.info.endpoint!r} {reason}; {self._store.lost_rows - lost_before:,} rows were lost")

    def _set_alive(self, unit_id: int, alive: bool, reason: str) -> None:
        link = self.links[unit_id]
        if link.alive != alive:
            link.alive = alive
            self.roster_changed = True
            self._log(f"{self._catalog.units[unit_id].info.endpoint!r} {reason}")

    # Holds

    def release_hold(self, client: int, number: int, keys: list[int] | None) -> None:
        """Releases these extents of the hold, or all of them."""
        if (client, number) not in self.holds:
            return
        if keys is None:
            del self.holds[client, number]
        else:
            self.holds[client, number].difference_update(keys)
        self._store.events.add(UNITS)

    def forget_client(self, client: int) -> None:
        for holder, number in list(self.holds):
            if holder == client:
                self.release_hold(client, number, None)

    # Orders

    def send_orders_soon(self) -> None:
        self.orders_due = min(self.orders_due, self._store.now + _ORDERS_DELAY)

    def due_orders(self, limits: Mapping[int, m.UnitLimits]) -> Iterator[tuple[str, m.HeartbeatReply]]:
        """Orders go out when there is something to free or a limit changes, and otherwise once a heartbeat."""
        self.orders_due = math.inf
        for unit_id, link in self.links.items():
            orders = link.orders
            if orders is None:
                continue
            unit = self._catalog.units[unit_id]
            orders.free = list(unit.doomed.difference(*self.holds.values())) if unit.doomed else []
            next_heartbeat = link.heard + HEARTBEAT
            if orders.free or limits[unit_id] != link.told or self._store.now >= next_heartbeat:
                orders.limits = link.told = limits[unit_id]
                link.freeing = orders.free
                link.orders = None
                yield unit.info.endpoint.token, orders
            else:
                self.orders_due = min(self.orders_due, next_heartbeat)
