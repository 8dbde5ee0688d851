"""Gives one extent all its copies. The writer writes the first, and a large extent's others go from unit to unit."""

import time
from collections.abc import Callable, Mapping, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Session
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import INLINE_BYTES
from transfer_queue.runtime.buffers import Buffer


class NoRoom(Exception):
    """The units did not take all the copies of an extent. If none was full, this names one that did not answer."""

    def __init__(self, silent_unit: Endpoint | None = None) -> None:
        self.silent_unit = silent_unit


class CopyPlacer:
    """Places the copies of one extent, and keeps `extent.units` up to date.

    `parts` are the extent's bytes, or None if it has a copy already and the writer no longer has them. `limits` says
    how full each unit may become, by the put's ticket. It is empty for a put that has no ticket.
    """

    def __init__(
        self,
        session: Session,
        extent: m.StoredExtent,
        parts: list[Buffer] | None,
        limits: Mapping[int, int],
        deadline: Deadline,
    ) -> None:
        self._session = session
        self._extent = extent
        self._parts = parts
        self._limits = limits
        self._deadline = deadline
        self._holders = [session.roster[unit_id] for unit_id in extent.units if unit_id in session.roster]
        self._found_one_full = False
        self._silent_unit: Endpoint | None = None

    def place(self, candidates: list[m.UnitEntry], partitions: Sequence[str]) -> None:
        """Tries the candidates in order, until the extent has the copies that a put into these partitions needs."""
        while True:
            wanted = self._session.wanted_for(partitions)  # This falls if a host goes silent meanwhile.
            if _satisfies(self._holders, wanted):
                return
            unit = self._pop_candidate(candidates, self._holders, wanted)
            if unit is None and self._found_one_full:
                raise NoRoom
            if unit is None:
                raise NoRoom(self._silent_unit)
            other = None
            if wanted.copies > len(self._holders) + 1 and self._extent.size <= INLINE_BYTES:
                other = self._pop_candidate(candidates, [*self._holders, unit], wanted)
            if other is None:
                self._try(unit)
            else:
                self._try_both(unit, other)

    def _pop_candidate(
        self, candidates: list[m.UnitEntry], holders: list[m.UnitEntry], wanted: m.Wanted
    ) -> m.UnitEntry | None:
        hosts = {unit.endpoint.host for unit in holders}
        needs_new_host = len(hosts) < wanted.hosts
        for position, unit in enumerate(candidates):
            if needs_new_host and unit.endpoint.host in hosts:
                continue
            latest = self._session.roster.get(unit.unit_id)
            if latest is not None and latest.alive and unit.unit_id not in self._extent.units:
                return candidates.pop(position)
        return None

    def _try_both(self, one: m.UnitEntry, other: m.UnitEntry) -> None:
        """Writes a small extent to one unit while the request to the other is on its way."""
        # A stream to each is in use at once. Threads that took the two in opposite orders could wait for each other.
        outer, inner = sorted((one, other), key=lambda unit: unit.unit_id, reverse=True)
        untried = [inner]

        def try_inner() -> None:
            while untried:
                self._try(untried.pop())

        self._try(outer, meanwhile=try_inner)
        try_inner()

    def _try(self, unit: m.UnitEntry, meanwhile: Callable[[], None] | None = None) -> None:
        extent = self._extent
        extent.units = (*extent.units, unit.unit_id)  # This comes first, so that an interrupted write is abandoned too.
        started = time.monotonic()
        try:
            if self._write(unit, meanwhile):
                self._holders.append(unit)
                self._deadline.excuse(started)
                return
            self._found_one_full = True
        except Disconnected:  # Another unit may do.
            self._silent_unit = unit.endpoint
        extent.units = tuple(unit_id for unit_id in extent.units if unit_id != unit.unit_id)

    def _write(self, unit: m.UnitEntry, meanwhile: Callable[[], None] | None) -> bool:
        """Returns False if the unit is full."""
        session = self._session
        extent = self._extent
        limit = self._limits.get(unit.unit_id, 0)
        if self._holders and (self._parts is None or self._is_for_units_to_copy(unit)):
            copied = self._copy_from(self._holders[0], unit, limit)
            if copied.extent_keys or copied.is_full:
                return bool(copied.extent_keys)
            # The unit can't reach the first copy, but this process may reach the unit.
        if self._parts is None:
            raise Disconnected("no copy of the extent can be read")
        check = session.unit_check(unit, self._deadline)
        return session.unit_client(unit).write(extent.extent_key, self._parts, extent.size, limit, check, meanwhile)

    def _is_for_units_to_copy(self, unit: m.UnitEntry) -> bool:
        is_large = self._extent.size > INLINE_BYTES
        return is_large and self._session.settings.transport == "auto" and not self._session.is_near(unit)

    def _copy_from(self, source: m.UnitEntry, unit: m.UnitEntry, limit: int) -> m.Copied:
        request = m.CopyExtents(source.endpoint, {self._extent.extent_key: self._extent.size}, limit)
        try:
            return self._session.unit_client(unit).copy(request, self._session.copy_check(unit, source, self._deadline))
        except Disconnected:
            latest = self._session.roster.get(source.unit_id)
            if latest is not None and latest.alive:
                raise
            return m.Copied([])


def _satisfies(holders: list[m.UnitEntry], wanted: m.Wanted) -> bool:
    return len(holders) >= wanted.copies and len({unit.endpoint.host for unit in holders}) >= wanted.hosts
