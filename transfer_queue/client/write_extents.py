"""Cuts bytes into extents, and places each extent's copies on units. Puts, moves and loads all write this way."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.read_extents import thread_count
from transfer_queue.client.session import Session
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_BYTES, MAX_COUNT
from transfer_queue.runtime.buffers import Buffer
from transfer_queue.runtime.workers import run_each


class NoRoom(Exception):
    """The units did not take all the copies of an extent."""


class Staging:
    """The extents that one put has written, or is writing, and has not committed.

    If its `with` block raises, the extents are abandoned, and the controller has the units free them.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.extents: list[m.StoredExtent] = []

    def __enter__(self) -> "Staging":
        # The reference is weak in case a KeyboardInterrupt skips `__exit__`. The controller later asks about the
        # extents, and the session finds that no staging has them.
        self._session.stagings[id(self)] = weakref.ref(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.abandon()  # If the commit did happen, the controller ignores this.
        self._session.stagings.pop(id(self), None)

    def abandon(self, first: int = 0) -> None:
        """Gives up the extents from this position on."""
        copies: list[m.ExtentCopy] = []
        for extent in self.extents[first:]:
            copies += [(extent.extent_key, unit_id) for unit_id in extent.units]
        self.extents = self.extents[:first]
        if copies:
            self._session.notify(m.Abandon(copies))


def write_extents(
    session: Session, staging: Staging, parts: Sequence[Buffer], limits: Mapping[int, int], deadline: Deadline
) -> None:
    """Stores the parts, end to end, as further extents of the staging. If it raises NoRoom, it has added none.

    `limits` says how full each unit may become, by the put's ticket. It is empty for a put that has no ticket.
    """
    first = len(staging.extents)
    contents = list(_split_into_extents(parts))
    extents = [m.StoredExtent(session.new_extent_key(), size, units=()) for _, size in contents]
    staging.extents = staging.extents + extents  # This is a new list, since the lifeline's thread may be reading it.

    preferred, others = session.writable_units
    if session.settings.placement == "spread":
        preferred = preferred + others
        others = []
        start = session.client + next(session.write_numbers)
    else:
        # A process that always starts at the same unit keeps to pages that it has mapped already.
        start = session.client + first

    def place(index: int) -> None:
        candidates = _rotated(preferred, start + index) + _rotated(others, start + index)
        its_parts, _ = contents[index]
        _place_copies(session, extents[index], its_parts, candidates, limits, deadline)

    threads = 1
    if len(extents) > 1:
        threads = thread_count(session, preferred or others)
    try:
        run_each(place, range(len(extents)), threads)
    except NoRoom:
        staging.abandon(first)
        raise


def write_above_high_water(session: Session, staging: Staging, parts: Sequence[Buffer], deadline: Deadline) -> None:
    """As `write_extents`, but it may fill the units completely. A move or a load may use the room that puts leave."""
    write_extents(session, staging, parts, dict.fromkeys(session.roster, MAX_COUNT), deadline)


def _split_into_extents(parts: Sequence[Buffer]) -> Iterator[tuple[list[Buffer], int]]:
    """Yields each extent's pieces of the parts, and its size. All the extents but the last are full."""
    pieces: list[Buffer] = []
    room = EXTENT_BYTES
    for part in parts:
        size = len(part)
        while size >= room:
            pieces.append(part[:room])
            yield pieces, EXTENT_BYTES
            part = part[room:]
            size -= room
            pieces = []
            room = EXTENT_BYTES
        if size:
            pieces.append(part)
            room -= size
    if pieces:
        yield pieces, EXTENT_BYTES - room


def _rotated(units: list[m.UnitEntry], turns: int) -> list[m.UnitEntry]:
    if not units:
        return units
    first = turns % len(units)
    return units[first:] + units[:first]


def _place_copies(
    session: Session,
    extent: m.StoredExtent,
    parts: list[Buffer],
    candidates: list[m.UnitEntry],
    limits: Mapping[int, int],
    deadline: Deadline,
) -> None:
    """Tries the candidates in order until the extent has all its copies, each on another host if that can be."""
    replicas = session.settings.replicas
    hosts_with_copy: set[str] = set()
    full_hosts: set[str] = set()
    while candidates and len(extent.units) < replicas:
        unit = _pop_candidate(candidates, hosts_with_copy)
        host = unit.endpoint.host
        if host in hosts_with_copy and full_hosts - hosts_with_copy:
            raise NoRoom  # This copy belongs on a host that is full, so the put waits for room there.
        try:
            was_taken = _write_copy(session, unit, extent, parts, limits.get(unit.unit_id, 0), deadline)
        except Disconnected:
            continue  # Another unit will do.
        if was_taken:
            hosts_with_copy.add(host)
        else:
            full_hosts.add(host)

    # If copies are missing only because too few units are alive, one copy has to do. The controller restores the rest.
    lacks_copies = len(extent.units) < replicas
    if not extent.units or (lacks_copies and full_hosts):
        raise NoRoom


def _pop_candidate(candidates: list[m.UnitEntry], hosts_with_copy: set[str]) -> m.UnitEntry:
    """Removes and returns the first unit on a host that has no copy yet, or else the very first."""
    for position, unit in enumerate(candidates):
        if unit.endpoint.host not in hosts_with_copy:
            return candidates.pop(position)
    return candidates.pop(0)


def _write_copy(
    session: Session, unit: m.UnitEntry, extent: m.StoredExtent, parts: list[Buffer], limit: int, deadline: Deadline
) -> bool:
    """Writes one copy, and adds the unit to `extent.units`. Returns False if the unit is full."""
    earlier_units = extent.units
    extent.units = (*earlier_units, unit.unit_id)  # This comes first, so that an interrupted write is abandoned too.
    started = time.monotonic()
    check = session.unit_check(unit, deadline)
    try:
        was_taken = session.unit_client(unit).write(extent.extent_key, parts, extent.size, limit, check)
    except Disconnected:
        extent.units = earlier_units
        raise
    if was_taken:
        deadline.excuse(started)
    else:
        extent.units = earlier_units
    return was_taken
