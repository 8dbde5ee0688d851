"""Deciding which Ray nodes hold units, and which units must go. It is all arithmetic: nothing here asks Ray or waits.

`decide` chooses the units that the deployment should have, in this order, and takes existing ones where it can:

1. One on each host, up to the number wanted. With auto, that is the number that the deployment starts with.
2. More on the same hosts, if there are too few hosts.
3. With auto, one on each other host that has a client, or had one lately.

A unit that was not chosen is drained, once the chosen ones serve.
"""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from transfer_queue.config.settings import StorageGroup
from transfer_queue.config.sizes import MIB, parse_bytes
from transfer_queue.errors import ConfigError
from transfer_queue.protocol.limits import EXTENT_BYTES


@dataclass
class Node:
    """A living Ray node. Nodes that share an address are on one host, and share its clients."""

    id: str
    host: str
    is_open: bool = True  # It is false if the settings or an operator rule the node out, or Ray is draining it.
    is_last_resort: bool = False  # a head with no CPUs
    is_here: bool = False  # the controller's
    can_start: bool = True  # It is false for a while after a unit has failed to start there.
    has_client: bool = False
    is_idle: bool = True  # It has had no client for `unit_idle_after`.
    is_settled: bool = False  # It is not idle, and its clients have been there for at least that long.


class Phase(enum.Enum):
    STARTING = enum.auto()
    SERVING = enum.auto()
    SILENT = enum.auto()  # It is restarting, stopped or cut off, or it is slow to start.


@dataclass
class Unit:
    name: str
    node: Node
    phase: Phase = Phase.SERVING
    is_dismissed: bool = False

    @property
    def must_go(self) -> bool:
        return self.is_dismissed or not self.node.is_open


@dataclass
class Decision:
    keep: list[Unit] = field(default_factory=list)
    start: list[Node] = field(default_factory=list)  # a node for each new unit
    drain: list[Unit] = field(default_factory=list)  # now
    leave: list[Unit] = field(default_factory=list)  # now or later
    shortfall: int = 0  # how many units there is no node for

    def chosen_nodes(self) -> list[Node]:
        return [unit.node for unit in self.keep] + self.start


def decide(nodes: Sequence[Node], units: Sequence[Unit], count: int, follows_clients: bool) -> Decision:
    """`units` come oldest first. `count` is the number of units or, if they follow the clients, the least number."""
    nodes = _suitable(nodes, units)
    candidates = _units_that_may_stay(units, nodes)
    places = _best_place_by_host(nodes, candidates, follows_clients)

    decision = Decision()
    for place in places[:count]:
        place.add_to(decision)
    _fill(decision, nodes, candidates, count)
    if follows_clients:
        for place in places[count:]:
            if place.is_wanted_by_clients:
                place.add_to(decision)

    kept = {unit.name for unit in decision.keep}
    decision.leave = [unit for unit in reversed(units) if unit.name not in kept]
    decision.drain = _ready_to_drain(decision)
    return decision


def _suitable(nodes: Sequence[Node], units: Sequence[Unit]) -> list[Node]:
    """Returns the nodes that have a unit that may stay, or could get one."""
    occupied = {unit.node.id for unit in units if not unit.must_go}
    usable = [node for node in nodes if node.is_open and (node.can_start or node.id in occupied)]
    preferred = [node for node in usable if not node.is_last_resort]
    return preferred or usable


def _units_that_may_stay(units: Sequence[Unit], suitable: Sequence[Node]) -> list[Unit]:
    suitable_ids = {node.id for node in suitable}
    return [unit for unit in units if unit.node.id in suitable_ids and not unit.must_go]


@dataclass
class _Place:
    """A unit that exists, or a node on which to start one."""

    node: Node
    unit: Unit | None = None

    @property
    def is_wanted_by_clients(self) -> bool:
        if self.unit is None:
            return self.node.has_client
        return not self.node.is_idle

    def add_to(self, decision: Decision) -> None:
        if self.unit is None:
            decision.start.append(self.node)
        else:
            decision.keep.append(self.unit)


def _best_place_by_host(nodes: Sequence[Node], candidates: Sequence[Unit], follows_clients: bool) -> list[_Place]:
    """Returns one place on each host, the best first."""

    def merit(place: _Place) -> tuple[bool, ...]:
        # A passing client must not displace an older unit, or its own node would then be needed for good.
        is_settled = follows_clients and place.node.is_settled
        exists = place.unit is not None
        is_new_beside_client = not exists and place.node.has_client
        return is_settled, exists, is_new_beside_client, place.node.is_here

    places = [_Place(unit.node, unit) for unit in candidates]
    places += [_Place(node) for node in nodes if node.can_start]
    best: dict[str, _Place] = {}
    for place in sorted(places, key=merit, reverse=True):  # Of two equal units, the older stays in front.
        best.setdefault(place.node.host, place)
    return list(best.values())


def _fill(decision: Decision, nodes: Sequence[Node], candidates: Sequence[Unit], count: int) -> None:
    """Chooses further units, on hosts that have one already, until there are `count`."""
    kept = {unit.name for unit in decision.keep}
    others = [unit for unit in candidates if unit.name not in kept]
    decision.keep += others[: count - len(decision.chosen_nodes())]

    units_by_host = Counter(node.host for node in decision.chosen_nodes())
    units_by_node = Counter(node.id for node in decision.chosen_nodes())

    def crowding(node: Node) -> tuple[int, int, bool]:
        return units_by_host[node.host], units_by_node[node.id], not node.is_here

    lacking = count - len(decision.chosen_nodes())
    startable = [node for node in nodes if node.can_start]
    if not startable:
        decision.shortfall = lacking
        return
    for _ in range(lacking):
        node = min(startable, key=crowding)
        units_by_host[node.host] += 1
        units_by_node[node.id] += 1
        decision.start.append(node)


def _ready_to_drain(decision: Decision) -> list[Unit]:
    """A unit's replacement serves first, so that its rows move once and never lie on fewer hosts."""
    phases = {unit.phase for unit in decision.keep}
    if decision.start or Phase.STARTING in phases or Phase.SERVING not in phases:
        return []
    urgent = [unit for unit in decision.leave if unit.must_go]
    if urgent:
        return urgent
    if decision.shortfall or Phase.SILENT in phases:
        return []
    # These go one at a time, since the controller checks for each alone that its rows fit on the others.
    return _first_serving(decision.leave)


def _first_serving(units: Sequence[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.phase is Phase.SERVING][:1]


def check_memory(storage: StorageGroup, decision: Decision, host: str) -> None:
    """Raises unless each of the host's units would have room for an extent of the largest size."""
    if storage.memory_per_host is None:
        return
    units = sum(node.host == host for node in decision.chosen_nodes())
    least = int(units * EXTENT_BYTES / storage.high_water) + 1
    if parse_bytes(storage.memory_per_host, "memory_per_host") < least:
        raise ConfigError(f"memory_per_host must be at least {least // MIB + 1}MiB for {units} units on a host")


class ClientHistory:
    """Remembers since when, and until when, each host has had clients."""

    def __init__(self, idle_after: float, now: float) -> None:
        self._idle_after = idle_after
        self._began = now
        self._now = now
        self._first_seen: dict[str, float] = {}
        self._last_seen: dict[str, float] = {}

    def note(self, addresses: Sequence[str], now: float) -> None:
        """`addresses` are those of the hosts that have a client at this moment."""
        self._now = now
        for address in addresses:
            self._first_seen.setdefault(address, now)
            self._last_seen[address] = now
        for address, last_seen in list(self._last_seen.items()):
            if now - last_seen > self._idle_after:
                del self._first_seen[address]
                del self._last_seen[address]

    def describe(self, node: Node) -> None:
        """Fills in what is known of the node's clients."""
        last_seen = self._last_seen.get(node.host)
        if last_seen is None:
            # After a restart of the controller, any host may have had a client a moment ago.
            node.is_idle = self._now - self._began > self._idle_after
            return
        node.is_idle = False
        node.has_client = last_seen == self._now
        node.is_settled = last_seen - self._first_seen[node.host] >= self._idle_after
