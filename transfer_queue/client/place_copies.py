"""Gives a run of extents all their copies. The writer writes the first, and large ones then go from unit to unit."""

import time
from collections.abc import Callable, Mapping, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.local_arena import NewExtent
from transfer_queue.client.session import Session
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import INLINE_BYTES


class NoRoom(Exception):
    """The units did not take all the copies of an extent. If none was full, this names one that did not answer."""

    def __init__(self, silent_unit: Endpoint | None = None) -> None:
        self.silent_unit = silent_unit


class CopyPlacer:
    """Places the copies of extents that are on the same units so far, and keeps their `units` up to date.

    They go together, which saves requests. If a unit fills up part-way, the rest become a run of their own.

    `contents` has the bytes of each extent by its key, unless it has a copy already and the writer no longer has them.
    `limits` says how full each unit may become, by the put's ticket. It is empty for a put that has no ticket.
    """

    def __init__(
        self,
        session: Session,
        extents: list[m.StoredExtent],
        contents: Mapping[int, NewExtent],
        limits: Mapping[int, int],
        deadline: Deadline,
    ) -> None:
        self._session = session
        self._extents = extents
        self._contents = contents
        self._limits = limits
        self._deadline = deadline
        self._holders = [session.roster[unit_id] for unit_id in extents[0].units if unit_id in session.roster]
        self._left_behind: list[list[m.StoredExtent]] = []
        self._found_one_full = False
        self._silent_unit: Endpoint | None = None

    def place(self, candidates: list[m.UnitEntry], partitions: Sequence[str]) -> None:
        """Tries the candidates in order, until the extents have the copies that a put into these partitions needs."""
        self._place_together(list(candidates), partitions)
        for run in self._left_behind:
            CopyPlacer(self._session, run, self._contents, self._limits, self._deadline).place(candidates, partitions)

    def _place_together(self, candidates: list[m.UnitEntry], partitions: Sequence[str]) -> None:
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
            if wanted.copies > len(self._holders) + 1 and self._is_small:
                other = self._pop_candidate(candidates, [*self._holders, unit], wanted)
            if other is None:
                self._try(unit)
            else:
                self._try_both(unit, other)

    @property
    def _is_small(self) -> bool:
        """Whether the run is one small extent. Only a put's last extent can be small, so the first settles it."""
        return self._extents[0].size <= INLINE_BYTES

    def _pop_candidate(
        self, candidates: list[m.UnitEntry], holders: list[m.UnitEntry], wanted: m.Wanted
    ) -> m.UnitEntry | None:
        hosts = {unit.endpoint.host for unit in holders}
        needs_new_host = len(hosts) < wanted.hosts
        for position, unit in enumerate(candidates):
            if needs_new_host and unit.endpoint.host in hosts:
                continue
            latest = self._session.roster.get(unit.unit_id)
            if latest is not None and latest.alive and unit.unit_id not in self._extents[0].units:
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
        for extent in self._extents:
            extent.units = (*extent.units, unit.unit_id)  # This comes first, so that an interrupted write is abandoned.
        written = 0
        try:
            while written < len(self._extents):
                started = time.monotonic()
                count = self._write(unit, self._extents[written:], meanwhile)
                if not count:
                    self._found_one_full = True
                    break
                written += count
                self._deadline.excuse(started)
        except Disconnected:  # Another unit may do.
            self._silent_unit = unit.endpoint
        self._note_written(unit, written)

    def _note_written(self, unit: m.UnitEntry, written: int) -> None:
        unwritten = self._extents[written:]
        for extent in unwritten:
            extent.units = tuple(unit_id for unit_id in extent.units if unit_id != unit.unit_id)
        if written:
            self._holders.append(unit)
        if written and unwritten:
            self._extents = self._extents[:written]
            self._left_behind.append(unwritten)

    def _write(self, unit: m.UnitEntry, extents: list[m.StoredExtent], meanwhile: Callable[[], None] | None) -> int:
        """Gives the unit the first few of these extents, and returns how many. That is 0 if the unit is full."""
        session = self._session
        limit = self._limits.get(unit.unit_id, 0)
        if self._holders and (not self._contents or self._is_for_units_to_copy(unit)):
            copied = self._copy_from(self._holders[0], unit, extents, limit)
            count = _leading(extents, set(copied.extent_keys))
            if count or copied.is_full:
                return count
            # The unit can't reach the first copy, but this process may reach the unit.
        if not self._contents:
            raise Disconnected("no copy of the extent can be read")
        contents = [self._contents[extent.extent_key] for extent in extents]
        return session.unit_client(unit).write(contents, limit, session.unit_check(unit, self._deadline), meanwhile)

    def _is_for_units_to_copy(self, unit: m.UnitEntry) -> bool:
        return not self._is_small and self._session.settings.transport == "auto" and not self._session.is_near(unit)

    def _copy_from(self, source: m.UnitEntry, unit: m.UnitEntry, extents: list[m.StoredExtent], limit: int) -> m.Copied:
        request = m.CopyExtents(source.endpoint, {extent.extent_key: extent.size for extent in extents}, limit)
        try:
            return self._session.unit_client(unit).copy(request, self._session.copy_check(unit, source, self._deadline))
        except Disconnected:
            latest = self._session.roster.get(source.unit_id)
            if latest is not None and latest.alive:
                raise
            return m.Copied([])


def _satisfies(holders: list[m.UnitEntry], wanted: m.Wanted) -> bool:
    return len(holders) >= wanted.copies and len({unit.endpoint.host for unit in holders}) >= wanted.hosts


def _leading(extents: list[m.StoredExtent], extent_keys: set[int]) -> int:
    """How many of the extents come before the first that is not among these keys."""
    for position, extent in enumerate(extents):
        if extent.extent_key not in extent_keys:
            return position
    return len(extents)
