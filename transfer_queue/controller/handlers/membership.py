"""The controller's dealings with units: which are alive, and what each is told to free.

A unit sends a heartbeat, and waits for the reply before it sends the next. The controller holds that reply back for up
to half a second, and sends it at once if there is something to free. So the next heartbeat confirms the last reply.

Only the controller decides that a committed extent is dead: when no cell refers to it, and no client has a hold on it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from transfer_queue.config.settings import AUTO
from transfer_queue.controller.handlers.orders import Orders
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.extents import Unit
from transfer_queue.controller.state.state import State
from transfer_queue.errors import InvalidRequest, UnitUnavailable, some
from transfer_queue.protocol import messages as m

_HEARTBEAT_SECONDS = 0.5
_HEARTBEAT_SECONDS_WHILE_COPYING = 0.05  # Only a heartbeat can say that an order has ended.
# A silent unit is passed over, but keeps its rows until `unit_lost_after`: it may only be stopped or cut off.
_SILENT_AFTER = 3.0
# A unit whose stream ends while it is in good health has died. It gets this long to restart, unless rows need it.
_DEAD_AFTER = 60.0
# Replies wait this long, so that on a busy host the caller's answer doesn't queue behind the units' work.
_REPLY_DELAY = 0.002
# These keep each turn to a few milliseconds, however many extents there are.
_MOST_FREED_AT_ONCE = 10_000
_MOST_LOST_AT_ONCE = 2048


@dataclass
class UnitHealth:
    """What is known of a unit since this controller started."""

    heard_at: float
    alive: bool = True
    disconnected_at: float = math.inf
    heartbeat: m.Heartbeat | None = None  # its last
    reply: m.HeartbeatReply | None = None  # being gathered, while the unit waits for it
    told_limits: m.UnitLimits | None = None
    told_to_free: list[int] = field(default_factory=list)  # in the last reply
    next_to_free: list[int] = field(default_factory=list)  # the rest of one pass over its `to_free`


def wanted_among(units: list[Unit], replicas: int) -> m.Wanted:
    """The copies that an extent should have, as far as these units can hold them."""
    hosts = len({unit.host for unit in units})
    if replicas == AUTO:
        copies = min(2, hosts)
    else:
        copies = min(replicas, len(units))
    return m.Wanted(copies=max(1, copies), hosts=max(1, min(copies, hosts)))


class Membership:
    def __init__(self, state: State, settings: ControllerSettings, log: Callable[[str], None]) -> None:
        self._state = state
        self._catalog = state.catalog
        self._unit_lost_after = settings.unit_lost_after
        self._starting_units = settings.starting_units
        self._log = log
        self._id_of_token = {unit.info.endpoint.token: unit.unit_id for unit in self._catalog.units.values()}
        self._holds: dict[tuple[int, int], set[int]] = {}  # extent keys, by client and the number that it chose
        self.health = {unit_id: UnitHealth(state.now) for unit_id in self._catalog.units}
        self.roster_changed = False
        self.replies_due = math.inf
        self.orders = Orders()
        self.single_copy: frozenset[str] = frozenset()  # the partitions that have opted out of a second copy
        self.wanted = wanted_among(self.usable(), self._catalog.replicas)  # of a put
        self.review_policies()

    def roster(self) -> m.Roster:
        """What every client is told of the units."""
        entries = []
        for unit_id, unit in self._catalog.units.items():
            entries.append(m.UnitEntry(unit_id, unit.info.endpoint, self.health[unit_id].alive, unit.draining))
        return m.Roster(entries, self.wanted, self.single_copy)

    def note_roster_change(self) -> None:
        self.roster_changed = True
        self.wanted = wanted_among(self.usable(), self._catalog.replicas)

    def review_policies(self) -> None:
        single_copy = frozenset(name for name, policy in self._state.policies.items() if policy.replicas == 1)
        if single_copy != self.single_copy:
            self.single_copy = single_copy
            self.note_roster_change()

    def wanted_for(self, partitions: Iterable[str]) -> m.Wanted:
        """The copies that a put into these partitions must make."""
        if self.single_copy and self.single_copy.issuperset(partitions):
            return m.Wanted()
        return self.wanted

    def usable(self) -> list[Unit]:
        """The units that take new extents."""
        return [unit for unit in self._catalog.units.values() if self.health[unit.unit_id].alive and not unit.draining]

    def last_heartbeat(self, unit: Unit) -> m.Heartbeat:
        return self.health[unit.unit_id].heartbeat or m.Heartbeat(unit.info)

    def await_units(self, request: m.AwaitUnits) -> Wait | None:
        serving = {unit.name for unit in self.usable()}
        missing = [name for name in request.names if name not in serving]
        if missing:
            return Wait([topics.UNITS], f"{some(missing)} did not start", UnitUnavailable)
        if request.until_started and self._catalog.next_unit < self._starting_units:
            return Wait([topics.UNITS], "the deployment's units have not all started", UnitUnavailable)
        if not serving:
            return Wait([topics.UNITS], "no storage unit is serving", UnitUnavailable)
        return None

    # Heartbeats

    def must_start_over(self, heartbeat: m.Heartbeat) -> bool:
        """Whether the unit has been given up for lost, and still holds extents from before that."""
        is_known = heartbeat.info.endpoint.token in self._id_of_token
        return not is_known and bool(heartbeat.unconfirmed or heartbeat.used or heartbeat.spilled)

    def on_heartbeat(self, heartbeat: m.Heartbeat) -> list[m.ExtentCopy]:
        """Returns the extents that the unit holds and that no commit has named."""
        token = heartbeat.info.endpoint.token
        if token not in self._id_of_token:
            self._admit(heartbeat.info)
        unit = self._catalog.units[self._id_of_token[token]]
        health = self.health[unit.unit_id]
        if heartbeat.info != unit.info:
            self._note_restart(unit, heartbeat.info)
        if heartbeat.has_obeyed:
            unit.to_free.difference_update(health.told_to_free)
        else:
            health.told_limits = None
            self.orders.cancel_all_of(unit.unit_id)
        health.told_to_free = []
        health.heard_at = self._state.now
        health.disconnected_at = math.inf
        health.heartbeat = heartbeat
        health.reply = m.HeartbeatReply()
        self._set_alive(unit.unit_id, True, "answers again")
        self._state.announced.update((topics.ROOM, topics.UNITS))
        self.orders.note_results(unit.unit_id, heartbeat.copied)
        for extent_key in heartbeat.new_spares:
            self._catalog.note_spare(extent_key, unit)
        return self._sort_unconfirmed(unit, heartbeat.unconfirmed, health.reply)

    def _sort_unconfirmed(self, unit: Unit, extent_keys: list[int], reply: m.HeartbeatReply) -> list[m.ExtentCopy]:
        """The unit can't know which of its new extents were committed, so it lists them until it is told."""
        uncommitted = []
        for extent_key in extent_keys:
            if (extent_key, unit.unit_id) in self.orders.expected:
                continue
            extent_id = self._catalog.id_of_extent_key.get(extent_key)
            if extent_id is None:
                if extent_key not in unit.to_free:
                    uncommitted.append((extent_key, unit.unit_id))
            elif unit.unit_id in self._catalog.extents[extent_id].stored.units:
                reply.confirmed.append(extent_key)
            else:
                unit.to_free.add(extent_key)  # its writer gave up on this unit, and committed another's copy
        return uncommitted

    def reply_soon(self) -> None:
        self.replies_due = min(self.replies_due, self._state.now + _REPLY_DELAY)

    def due_replies(self, limits: Mapping[int, m.UnitLimits]) -> Iterator[tuple[str, m.HeartbeatReply]]:
        """Each with its unit's token."""
        self.replies_due = math.inf
        for unit_id, health in self.health.items():
            reply = health.reply
            if reply is None:
                continue
            unit = self._catalog.units[unit_id]
            if unit.to_free:
                reply.free = self._some_to_free(unit)
            reply.orders = self.orders.take_unsent(unit_id)
            has_news = bool(reply.free or reply.orders) or limits[unit_id] != health.told_limits
            due_at = health.heard_at + _HEARTBEAT_SECONDS
            if self.orders.count(unit_id):
                due_at = health.heard_at + _HEARTBEAT_SECONDS_WHILE_COPYING
            if not has_news and self._state.now < due_at:
                self.replies_due = min(self.replies_due, due_at)
                continue
            reply.limits = limits[unit_id]
            health.told_limits = reply.limits
            health.told_to_free = reply.free
            health.reply = None
            yield unit.info.endpoint.token, reply

    def _some_to_free(self, unit: Unit) -> list[int]:
        """The next of the unit's dead extents, without those that are held."""
        health = self.health[unit.unit_id]
        if not health.next_to_free:
            health.next_to_free = list(unit.to_free)
        extent_keys = unit.to_free.intersection(health.next_to_free[-_MOST_FREED_AT_ONCE:])
        del health.next_to_free[-_MOST_FREED_AT_ONCE:]
        for held in self._holds.values():
            extent_keys = extent_keys - held
        return list(extent_keys)

    # Coming and going

    def on_disconnect(self, token: str) -> None:
        unit_id = self._id_of_token.get(token)
        if unit_id is None:
            return
        health = self.health[unit_id]
        health.reply = None
        health.told_to_free = []  # it may not have heard
        if health.alive:
            health.disconnected_at = self._state.now
        self._set_alive(unit_id, False, "has closed its connection")

    def presume_silent(self, host: str) -> None:
        """Puts pass this host's units over at once, and until they send a heartbeat."""
        for unit_id, unit in self._catalog.units.items():
            if unit.host == host:
                self._set_alive(unit_id, False, "is on the host that the controller has left")

    def check_health(self, deaf_for: float) -> None:
        """`deaf_for` is how long the controller itself was not listening, which no unit is blamed for."""
        now = self._state.now
        for unit_id, health in list(self.health.items()):
            health.heard_at = min(now, health.heard_at + deaf_for)
            health.disconnected_at += deaf_for
            silence = now - health.heard_at
            is_dead = now - health.disconnected_at > _DEAD_AFTER
            if (is_dead and not self._has_last_copies(unit_id)) or silence > self._unit_lost_after:
                self.remove(self._catalog.units[unit_id], "has been given up", for_good=False)
            elif silence > _SILENT_AFTER:
                self._set_alive(unit_id, False, "is silent")
        self._lose_some()

    def _has_last_copies(self, unit_id: int) -> bool:
        """Whether some extent of this unit's has no holder that answers."""
        for unit_ids, _ in self._catalog.groups:
            holders = self._catalog.holders(unit_ids)
            if unit_id in unit_ids and not any(self.health[unit.unit_id].alive for unit in holders):
                return True
        return False

    def remove(self, unit: Unit, reason: str, for_good: bool) -> None:
        record(self._state, ch.RemoveUnit(unit.unit_id, for_good))
        del self.health[unit.unit_id]
        del self._id_of_token[unit.info.endpoint.token]
        self.note_roster_change()
        self.orders.cancel_all_of(unit.unit_id)
        self._log(f"{unit.info.endpoint!r} {reason}")
        self._lose_some()

    def _lose_some(self) -> None:
        """Marks the cells of some extents that have no copy left as lost. Housekeeping goes on with the others."""
        catalog = self._catalog
        budget = _MOST_LOST_AT_ONCE
        while catalog.lost_groups and budget:
            key, name = next(iter(catalog.lost_groups.items()))
            extent_ids = list(itertools.islice(catalog.groups[key].extent_ids, budget))
            budget -= len(extent_ids)
            record(self._state, ch.LoseExtents(name, extent_ids))
            if not catalog.lost_groups:
                self._log(f"{self._state.lost_rows:,} rows have been lost, the last of them with {name}")

    def _admit(self, info: m.UnitInfo) -> None:
        if info.endpoint.token in self._catalog.retired:
            raise InvalidRequest(f"{info.endpoint!r} has been drained or replaced")
        namesake = self._catalog.unit_named(info.endpoint.name)
        if namesake is not None:
            health = self.health[namesake.unit_id]
            if health.alive and health.heartbeat:
                raise InvalidRequest(f"there is a unit named {namesake.name!r} already")
            self.remove(namesake, "has been replaced", for_good=True)
        unit_id = self._catalog.next_unit
        record(self._state, ch.AddUnit(info))
        self._id_of_token[info.endpoint.token] = unit_id
        self.health[unit_id] = UnitHealth(self._state.now)
        self.note_roster_change()
        self._log(f"{info.endpoint!r} joined")

    def _note_restart(self, unit: Unit, info: m.UnitInfo) -> None:
        """The unit has a new process, which has taken up the last one's token and extents."""
        record(self._state, ch.UpdateUnit(unit.unit_id, info))
        self.note_roster_change()
        self._log(f"{info.endpoint!r} restarted with its extents, pid {info.endpoint.pid}")

    def _set_alive(self, unit_id: int, alive: bool, reason: str) -> None:
        health = self.health[unit_id]
        if health.alive != alive:
            health.alive = alive
            self.orders.cancel_all_of(unit_id)
            self.note_roster_change()
            self._log(f"{self._catalog.units[unit_id].info.endpoint!r} {reason}")

    # Holds. A checkpoint's save, or a get that keeps being outrun, holds extents so that they are not freed.

    def hold(self, client: int, number: int, extent_keys: Iterable[int]) -> None:
        self._holds[client, number] = set(extent_keys)

    def release_hold(self, client: int, number: int, extent_keys: list[int] | None) -> None:
        """Releases these extents of the hold, or all of them."""
        if (client, number) not in self._holds:
            return
        if extent_keys is None:
            del self._holds[client, number]
        else:
            self._holds[client, number].difference_update(extent_keys)
        self._state.announced.add(topics.UNITS)

    def forget_client(self, client: int) -> None:
        for holder, number in list(self._holds):
            if holder == client:
                self.release_hold(client, number, None)

    def keeps_held_extents(self, unit: Unit) -> bool:
        """Whether the unit has dead extents that somebody is still reading."""
        return not all(map(unit.to_free.isdisjoint, self._holds.values()))
