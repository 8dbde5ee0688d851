"""Cuts bytes into extents, and chooses the units for each extent's copies. Puts and loads both write this way."""

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.local_arena import NewExtent
from transfer_queue.client.place_copies import CopyPlacer
from transfer_queue.client.place_copies import NoRoom as NoRoom
from transfer_queue.client.read_extents import thread_count
from transfer_queue.client.session import Session
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_BYTES, MAX_COUNT
from transfer_queue.runtime.buffers import Buffer
from transfer_queue.runtime.workers import run_each

# A run is some consecutive extents, which go to the same units in one request.
_LONGEST_RUN = 8
_LONGEST_RUN_BETWEEN_HOSTS = 4  # The network is idle until the first has been written.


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
    session: Session,
    staging: Staging,
    parts: Sequence[Buffer],
    partitions: Sequence[str],
    limits: Mapping[int, int],
    deadline: Deadline,
) -> None:
    """Stores the parts, end to end, as further extents of the staging. If it raises NoRoom, it has added none.

    `limits` says how full each unit may become, by the put's ticket. It is empty for a put that has no ticket.
    """
    first = len(staging.extents)
    contents = {}
    for its_parts, size in _split_into_extents(parts):
        extent_key = session.new_extent_key()
        contents[extent_key] = NewExtent(extent_key, size, its_parts)
    if not contents:
        return
    extents = [m.StoredExtent(extent.extent_key, extent.size, units=()) for extent in contents.values()]
    staging.extents = staging.extents + extents  # This is a new list, since the lifeline's thread may be reading it.

    if session.settings.placement == "spread":
        start = session.client + next(session.write_numbers)
    else:
        # A process that always starts at the same unit keeps to pages that it has mapped already.
        start = session.client + first

    threads = 1
    runs = [extents]
    if len(extents) > 1:
        threads = _thread_count(session, partitions)
        runs = _split_into_runs(extents, threads, _longest_run(session, partitions))

    def place(number: int) -> None:
        candidates = _candidates(session, partitions, limits, start + number)
        CopyPlacer(session, runs[number], contents, limits, deadline).place(candidates, partitions)

    try:
        run_each(place, range(len(runs)), threads)
    except NoRoom:
        staging.abandon(first)
        raise


def write_above_high_water(session: Session, staging: Staging, parts: Sequence[Buffer], deadline: Deadline) -> None:
    """As `write_extents`, but it may fill the units completely. A load may use the room that puts leave."""
    write_extents(session, staging, parts, (), dict.fromkeys(session.roster, MAX_COUNT), deadline)


def add_missing_copies(session: Session, staging: Staging, partitions: Sequence[str], deadline: Deadline) -> None:
    """For a put that can't be written again, after units have come or gone. The units copy what is missing."""
    limits = dict.fromkeys(session.roster, MAX_COUNT)
    for index, extent in enumerate(staging.extents):
        extent.units = tuple(unit_id for unit_id in extent.units if unit_id in session.roster)
        candidates = _candidates(session, partitions, {}, index)
        CopyPlacer(session, [extent], {}, limits, deadline).place(candidates, partitions)


def _candidates(session: Session, partitions: Sequence[str], limits: Mapping[int, int], turn: int) -> list[m.UnitEntry]:
    """The units to try for one run: this host's, then those of a host that will read it, and then the others."""
    near, far = session.writable_units
    if session.settings.placement == "spread":
        return _rotated(near + far, turn)
    if not far:
        return _rotated(near, turn)
    if limits and session.wanted_for(partitions).copies > 1:
        # Room is short, and a ticket lists the roomiest units first. Filling the others could leave one host alone.
        by_id = {unit.unit_id: unit for unit in far}
        return _rotated(near, turn) + [by_id[unit_id] for unit_id in limits if unit_id in by_id]
    return _rotated(near, turn) + _host_first(far, session.reading_host(partitions), turn)


def _host_first(units: list[m.UnitEntry], host: str | None, turn: int) -> list[m.UnitEntry]:
    on_host = [unit for unit in units if unit.endpoint.host == host]
    others = [unit for unit in units if unit.endpoint.host != host]
    return _rotated(on_host, turn) + _rotated(others, turn)


def _thread_count(session: Session, partitions: Sequence[str]) -> int:
    """Each thread takes one run through all its copies, so the network is busy while the next ones are written."""
    near, far = session.writable_units
    stays_on_host = session.settings.placement != "spread" and session.wanted_for(partitions).hosts == 1
    if near and stays_on_host:
        return thread_count(session, near)
    return thread_count(session, near + far)


def _longest_run(session: Session, partitions: Sequence[str]) -> int:
    near, _ = session.writable_units
    if not near or session.settings.placement == "spread" or session.settings.transport != "auto":
        return 1
    if session.wanted_for(partitions).hosts > 1:
        return _LONGEST_RUN_BETWEEN_HOSTS
    return _LONGEST_RUN


def _split_into_runs(extents: list[m.StoredExtent], threads: int, longest: int) -> list[list[m.StoredExtent]]:
    """Each thread gets the same number of runs, of nearly the same length."""
    count = min(len(extents), threads * math.ceil(len(extents) / (threads * longest)))
    edges = [len(extents) * number // count for number in range(count + 1)]
    return [extents[first:end] for first, end in itertools.pairwise(edges)]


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
