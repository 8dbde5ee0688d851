"""Once per host: a reader that wants most of an extent from another host gets it through a unit on its own.

That unit keeps a spare copy, so the bytes cross the network once, however many readers its host has.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Session
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.runtime.workers import run_each

# For less than these, the extra step costs more than it could save.
_SMALLEST_SPARE = 4 << 10
_SMALLEST_FETCH = 128 << 10

_STREAMS = 4
_REQUEST_BYTES = 2 * EXTENT_BYTES
_EXTENTS_IN_A_ROW = 2  # that go to the same unit, where a host has several


def bring_near(
    session: Session,
    stored: Sequence[m.StoredExtent],
    wanted_bytes: Sequence[int],
    sources: list[m.UnitEntry],
    deadline: Deadline,
) -> list[m.UnitEntry]:
    """Returns `sources`, with a unit of this host for each extent of which that now has a spare copy.

    The unit may drop a spare at any time. A reader that finds one gone should not come this way again.
    """
    near, _ = session.writable_units
    if not near or session.settings.transport != "auto":
        return sources
    positions = [
        position
        for position, extent in enumerate(stored)
        if not session.is_near(sources[position]) and _is_worth_a_spare(extent, wanted_bytes[position])
    ]
    if sum(stored[position].size for position in positions) < _SMALLEST_FETCH:
        return sources

    requests = _plan_requests(positions, stored, sources, len(near))
    nearer = list(sources)
    failed_turns: set[int] = set()

    def fetch(request: tuple[list[int], int]) -> None:
        part, turn = request
        if turn in failed_turns:
            return
        sizes = {stored[position].extent_key: stored[position].size for position in part}
        fetched = _fetch(session, near[turn], sources[part[0]], sizes, deadline)
        if not fetched:  # The unit is full or in trouble, so the rest is read from where it is.
            failed_turns.add(turn)
        for position in part:
            if stored[position].extent_key in fetched:
                nearer[position] = near[turn]

    run_each(fetch, requests, _STREAMS)
    return nearer


def _is_worth_a_spare(extent: m.StoredExtent, wanted_bytes: int) -> bool:
    return extent.size >= _SMALLEST_SPARE and 2 * wanted_bytes > extent.size


def _plan_requests(
    positions: list[int], stored: Sequence[m.StoredExtent], sources: list[m.UnitEntry], near_units: int
) -> list[tuple[list[int], int]]:
    """Each request has the positions of extents with one source, and which of this host's units is to fetch them."""
    by_route: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for position in positions:
        # Every reader on the host must choose the same unit for an extent, or each would fetch a copy.
        turn = stored[position].extent_key // _EXTENTS_IN_A_ROW % near_units
        by_route[sources[position].unit_id, turn].append(position)
    return sorted((part, turn) for (_, turn), route in by_route.items() for part in _split(route, stored))


def _split(positions: list[int], stored: Sequence[m.StoredExtent]) -> Iterator[list[int]]:
    """Cuts the list into requests of a bounded size."""
    part: list[int] = []
    room = _REQUEST_BYTES
    for position in positions:
        if stored[position].size > room:
            yield part
            part = []
            room = _REQUEST_BYTES
        part.append(position)
        room -= stored[position].size
    yield part


def _fetch(
    session: Session, unit: m.UnitEntry, source: m.UnitEntry, sizes: dict[int, int], deadline: Deadline
) -> set[int]:
    """Returns the keys of the extents that the unit now has."""
    started = time.monotonic()
    request = m.CopyExtents(source.endpoint, sizes, spare=True)
    try:
        copied = session.unit_client(unit).copy(request, session.copy_check(unit, source, deadline))
    except Disconnected:
        return set()
    if copied.extent_keys:
        deadline.excuse(started)
    return set(copied.extent_keys)
