"""Where an extent's copies belong: whether a put has made enough, and which groups have too few or too many.

A put must make the copies that the units that answer now can hold. Stored extents are judged more patiently, by the
units that *stay*: those that are not draining, and have been heard from lately. So a restart sets off no repair.
"""

import enum
from collections import Counter
from collections.abc import Iterable

from transfer_queue.config.settings import AUTO
from transfer_queue.controller.handlers.membership import Membership, wanted_among
from transfer_queue.controller.state.extents import GroupKey, Unit
from transfer_queue.controller.state.state import State
from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol import messages as m

# The copies on a unit that has not been heard from for this long are made again elsewhere. It keeps them meanwhile.
_ABSENT_AFTER = 10.0
_READERS_KEPT = 1024  # partitions


class Verdict(enum.Enum):
    FINE = enum.auto()
    SHORT = enum.auto()
    SURPLUS = enum.auto()


def satisfies(units: list[Unit], wanted: m.Wanted) -> bool:
    return len(units) >= wanted.copies and len({unit.host for unit in units}) >= wanted.hosts


def barred_hosts(holders: list[Unit], wanted: m.Wanted) -> frozenset[str]:
    """The hosts on which one more copy would be of no use."""
    hosts = frozenset(unit.host for unit in holders)
    if len(hosts) < wanted.hosts:
        return hosts
    return frozenset()


def pick(candidates: Iterable[Unit], wanted: m.Wanted) -> list[Unit]:
    """The first of the candidates that together satisfy `wanted`, or that come nearest to it."""
    first_on_host: dict[str, Unit] = {}
    others = []
    for unit in candidates:
        if unit.host in first_on_host:
            others.append(unit)
        else:
            first_on_host[unit.host] = unit
    picked = list(first_on_host.values())[: wanted.copies]
    return picked + others[: wanted.copies - wanted.hosts][: wanted.copies - len(picked)]


class Placement:
    def __init__(self, state: State, units: Membership) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        # By partition, the last two hosts that have read it, the latest first. One of them may be the writer's own.
        self._readers: dict[str, tuple[str, ...]] = {}
        self._readers_of_any: tuple[str, ...] = ()

        # The rest is as `survey` last found it.
        self._staying: dict[int, Unit] = {}
        self._wanted = m.Wanted()
        self._circumstances: object = None  # all that the verdicts depend on
        self._verdicts: dict[GroupKey, Verdict] = {}

    # Puts

    def check_copies(self, commit: m.Commit) -> None:
        """Refuses a put whose writer did not yet know of some host. Marks the extents of a put that needs one copy."""
        single_for = None
        wanted = self._units.wanted
        if self._units.single_copy and self._units.single_copy.issuperset(put.rows.partition for put in commit.puts):
            single_for = commit.puts[0].rows.partition
            wanted = m.Wanted()
        for stored in commit.extents:
            stored.single_for = single_for
            if wanted.copies > 1 and not satisfies(self._catalog.holders(stored.units), wanted):
                raise ExtentsDropped(f"it has fewer than the {wanted.copies} copies that the units can now hold")

    def note_reader(self, partition: str, reader: m.Hello) -> None:
        is_operator = not reader.addresses
        if self._units.wanted.hosts == 1 or is_operator:
            return
        self._readers[partition] = _with_latest(self._readers.pop(partition, ()), reader.host)
        self._readers_of_any = _with_latest(self._readers_of_any, reader.host)
        if len(self._readers) > _READERS_KEPT:
            del self._readers[next(iter(self._readers))]

    def reading_hosts(self, partition: str) -> tuple[str, ...]:
        """A partition that nobody has read yet will probably be read where the others were."""
        return self._readers.get(partition, self._readers_of_any)

    # Stored extents

    def survey(self) -> None:
        """Notes which units stay. The methods below go by that."""
        health = self._units.health
        heard_since = self._state.now - _ABSENT_AFTER
        self._staying = {}
        draining = []
        for unit_id, unit in self._catalog.units.items():
            if unit.draining:
                draining.append(unit_id)
            elif health[unit_id].heard_at >= heard_since:
                self._staying[unit_id] = unit
        self._wanted = wanted_among(list(self._staying.values()), self._catalog.replicas)

        circumstances = (list(self._staying), draining, self._units.single_copy)
        is_mostly_stale = len(self._verdicts) > 2 * len(self._catalog.groups)
        if circumstances != self._circumstances or is_mostly_stale:
            self._circumstances = circumstances
            self._verdicts = {}

    def groups_by_verdict(self) -> dict[Verdict, list[GroupKey]]:
        found: dict[Verdict, list[GroupKey]] = {verdict: [] for verdict in Verdict}
        for key in self._catalog.groups:
            if key not in self._verdicts:
                self._verdicts[key] = self._judge(key)
            found[self._verdicts[key]].append(key)
        return found

    def wanted_of(self, key: GroupKey) -> m.Wanted:
        if self._is_single(key):
            return m.Wanted()
        return self._wanted

    def holders(self, key: GroupKey) -> list[Unit]:
        unit_ids, _ = key
        return self._catalog.holders(unit_ids)

    def staying_holders(self, key: GroupKey) -> list[Unit]:
        return [unit for unit in self.holders(key) if unit.unit_id in self._staying]

    def answering_holders(self, key: GroupKey) -> list[Unit]:
        return [unit for unit in self.holders(key) if self._units.health[unit.unit_id].alive]

    def _is_single(self, key: GroupKey) -> bool:
        _, single_for = key
        return single_for in self._units.single_copy

    def _judge(self, key: GroupKey) -> Verdict:
        wanted = self.wanted_of(key)
        staying = self.staying_holders(key)
        if not satisfies(staying, wanted):
            return Verdict.SHORT
        if len(staying) > wanted.copies or any(unit.draining for unit in self.holders(key)):
            return Verdict.SURPLUS
        return Verdict.FINE

    # For drains and operators

    def short_without(self, leaving: Unit) -> Counter[frozenset[str]]:
        """The bytes that would have to be copied if the unit left, by the hosts that could not take them."""
        others = [unit for unit in self._units.usable() if unit is not leaving]
        wanted_of_most = wanted_among(others, self._catalog.replicas)
        short: Counter[frozenset[str]] = Counter()
        for key, group in self._catalog.groups.items():
            unit_ids, _ = key
            wanted = wanted_of_most
            if self._is_single(key):
                wanted = m.Wanted()
            remaining = [unit for unit in self.holders(key) if unit is not leaving and not unit.draining]
            if leaving.unit_id in unit_ids and not satisfies(remaining, wanted):
                short[barred_hosts(remaining, wanted)] += group.nbytes
        return short

    def shortage(self) -> str | None:
        """A sentence on the extents that have too few copies within reach, if there are any."""
        wanted = self._wanted_in_health()
        short = []
        for key, group in self._catalog.groups.items():
            if wanted.copies > 1 and not self._is_single(key) and not satisfies(self.answering_holders(key), wanted):
                short.append(group)
        if not short:
            return None
        extents = sum(len(group.extent_ids) for group in short)
        nbytes = sum(group.nbytes for group in short)
        sentence = f"{extents:,} extents, of {nbytes:,} bytes, have fewer than {wanted.copies} copies"
        if wanted.hosts > 1:
            sentence += f" on {wanted.hosts} hosts"
        return sentence

    def _wanted_in_health(self) -> m.Wanted:
        """The copies that there would be if every unit answered."""
        replicas = self._catalog.replicas
        wanted = wanted_among([unit for unit in self._catalog.units.values() if not unit.draining], replicas)
        if replicas == AUTO:
            return wanted
        return m.Wanted(replicas, wanted.hosts)


def _with_latest(hosts: tuple[str, ...], latest: str) -> tuple[str, ...]:
    if hosts and hosts[0] == latest:
        return hosts
    return (latest, *hosts[:1])
