"""Whole writes and reads: which units, in what pieces, on how many threads."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Session, Staging
from transfer_queue.client.settings import ClientSettings
from transfer_queue.client.units import Ranges, UnitClient
from transfer_queue.net.pools import Disconnected
from transfer_queue.net.stream import Check
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, FRAME_BYTES, INLINE_BYTES, MAX_COUNT, MAX_FIELDS
from transfer_queue.runtime.buffers import Buffer
from transfer_queue.runtime.workers import CORES, run_each

TARGET_BITS = 44  # a place in a read's results is a buffer's index, then an offset of this many bits
_COPY_THREADS = min(CORES, 12)
_NETWORK_THREADS = max(4, _COPY_THREADS)  # each has one extent in flight
_RANGE_COST = 160  # bytes, so that a read of many tiny ranges is still a request that a unit accepts
_SILENT_UNIT_SECONDS = 0.5


class NoRoom(Exception):
    """No unit took the extent."""


class Missed(Exception):
    """An extent was not where it had been located."""

    def __init__(self, unit: object = None) -> None:
        self.silent_unit = unit


def split_into_extents(parts: Sequence[Buffer]) -> Iterator[tuple[list[Buffer], int]]:
    pieces: list[Buffer] = []
    room = EXTENT_BYTES
    for part in parts:
        while (size := len(part)) >= room:
            yield [*pieces, part[:room]], EXTENT_BYTES
            part, pieces, room = part[room:], [], EXTENT_BYTES
        if size:
            pieces.append(part)
            room -= size
    if pieces:
        yield pieces, EXTENT_BYTES - room


class Transfers:
    def __init__(self, session: Session, settings: ClientSettings) -> None:
        self._session, self.settings = session, settings
        self._links: dict[int, UnitClient] = {}
        self._lock = threading.Lock()
        self._turns = itertools.count()
        session.on_roster = self._review_roster
        self._review_roster()

    def link(self, member: m.UnitEntry) -> UnitClient:
        if (link := self._links.get(member.unit_id)) is None:
            with self._lock:
                link = self._links.setdefault(
                    member.unit_id, UnitClient(member.endpoint, self.settings.transport == "zmq")
                )
            self._review_roster()
        return link

    def _review_roster(self) -> None:
        with self._lock:
            roster = self._session.roster
            usable = [member for member in roster.values() if member.alive and not member.draining]
            self._tiers = list(filter(self._is_near, usable)), list(itertools.filterfalse(self._is_near, usable))
            for unit_id in self._links.keys() - roster.keys():
                self._links.pop(unit_id).close()

    def _check(self, member: m.UnitEntry, deadline: Deadline) -> Check:
        """Gives up early on a unit that the controller no longer hears from."""
        started = time.monotonic()

        def check() -> None:
            latest = self._session.roster.get(member.unit_id)
            if latest is None or (not latest.alive and time.monotonic() > started + _SILENT_UNIT_SECONDS):
                raise Disconnected("the controller does not hear from it either")
            deadline.check(member.endpoint)

        return check

    def _is_near(self, member: m.UnitEntry) -> bool:
        return member.endpoint.host == self._session.host

    def _width(self, members: Sequence[m.UnitEntry]) -> int:
        local = self.settings.transport == "auto" and all(map(self._is_near, members))
        return _COPY_THREADS if local else _NETWORK_THREADS

    # Writing

    def write(self, staging: Staging, parts: Sequence[Buffer], limits: Mapping[int, int], deadline: Deadline) -> None:
        """Stores the parts, end to end, as further extents of the staging. After NoRoom it has none of them.

        `limits` are those of the put's ticket, by unit, if it has one.
        """
        first = len(staging.extents)
        pieces = list(split_into_extents(parts))
        extents = [m.StoredExtent(self._session.new_key(), size, ()) for _, size in pieces]
        staging.extents = staging.extents + extents
        near, far = self._tiers
        tiers = [near, far]
        # Always starting at the same unit keeps to pages that this process has mapped.
        start = self._session.client + first
        if self.settings.placement == "spread":
            tiers = [near + far]
            start = self._session.client + next(self._turns)

        def place(index: int) -> None:
            order: list[m.UnitEntry] = []
            for tier in filter(None, tiers):
                turn = (start + index) % len(tier)
                order += tier[turn:] + tier[:turn]
            self._place(extents[index], pieces[index][0], order, limits, deadline)

        try:
            run_each(place, range(len(pieces)), self._width(tiers[0] or far) if len(pieces) > 1 else 1)
        except NoRoom:
            staging.abandon(first)
            raise

    def write_above_high_water(self, staging: Staging, parts: Sequence[Buffer], deadline: Deadline) -> None:
        """As `write`, for bytes that are no new rows: a move's, or a checkpoint's."""
        self.write(staging, parts, dict.fromkeys(self._session.roster, MAX_COUNT), deadline)

    def _place(
        self,
        extent: m.StoredExtent,
        parts: list[Buffer],
        order: list[m.UnitEntry],
        limits: Mapping[int, int],
        deadline: Deadline,
    ) -> None:
        """Makes the extent's copies, on hosts that have none while there are such."""
        replicas = self.settings.replicas
        hosts: set[str] = set()
        full_hosts: set[str] = set()
        while order and len(extent.units) < replicas:
            member = next((other for other in order if other.endpoint.host not in hosts), order[0])
            order.remove(member)
            if member.endpoint.host in hosts and full_hosts - hosts:
                raise NoRoom  # a copy belongs on that other host, so the put waits for room there
            held = extent.units
            extent.units = (*held, member.unit_id)  # beforehand, so that an interrupted write is abandoned too
            started = time.monotonic()
            try:
                check = self._check(member, deadline)
                if self.link(member).write(extent.extent_key, parts, extent.size, limits.get(member.unit_id, 0), check):
                    deadline.excuse(started)
                    hosts.add(member.endpoint.host)
                    continue
                full_hosts.add(member.endpoint.host)
            except Disconnected:
                pass  # another unit will do
            extent.units = held
        # With too few units alive, one copy has to do until the controller can restore the others.
        if not extent.units or (full_hosts and len(extent.units) < replicas):
            raise NoRoom

    # Reading

    def read(
        self,
        targets: list[Buffer],
        addresses: Ints,
        sizes: Ints,
        places: Ints,
        extents: dict[int, m.StoredExtent],
        deadline: Deadline,
    ) -> None:
        """Copies each range to its place in the targets. Raises Missed if the cells must be located again."""
        addresses, sizes, places = _fewest_ranges(addresses, sizes, places)
        if not len(sizes):
            return
        ids = addresses >> EXTENT_BITS
        edges = c.runs(ids)
        stored = [extents[extent_id] for extent_id in ids[edges[:-1]].tolist()]
        sources = [self._source(extent) for extent in stored]
        which = np.arange(len(stored)).repeat(edges[1:] - edges[:-1])
        ranges = Ranges(which, addresses % EXTENT_BYTES, sizes, places >> TARGET_BITS, places % (1 << TARGET_BITS))

        def fetch(job: Ranges) -> None:
            member, keys = sources[job.extent[0]], [stored[job.extent[0]].extent_key]
            if len(stored) > 1:
                bounds = c.runs(job.extent)
                keys = [stored[index].extent_key for index in job.extent[bounds[:-1]].tolist()]
                job = job._replace(extent=np.arange(len(keys)).repeat(bounds[1:] - bounds[:-1]))
            self._read_from(member, lambda link, check: link.read(keys, job, targets, check), deadline)

        if len(sizes) == 1:
            return fetch(ranges)
        jobs, width = _jobs(ranges, np.array([member.unit_id for member in sources])), self._width(sources)
        run_each(fetch, jobs, 1 if width == _COPY_THREADS < _NETWORK_THREADS and sizes.sum() < FRAME_BYTES else width)

    def fill(self, wanted: list[tuple[Buffer, int]], extents: dict[int, m.StoredExtent], deadline: Deadline) -> None:
        """As `read`, for buffers that each take the bytes at one address."""
        members = [self._source(extent) for extent in extents.values()]
        small = sum(len(buffer) for buffer, _ in wanted) <= INLINE_BYTES and len(wanted) <= MAX_FIELDS
        if small and members and members.count(members[0]) == len(members):
            ranges = [(extents[at >> EXTENT_BITS].extent_key, at % EXTENT_BYTES, len(buffer)) for buffer, at in wanted]
            if all(offset + size <= EXTENT_BYTES for _, offset, size in ranges):
                targets = [buffer for buffer, _ in wanted]
                return self._read_from(members[0], lambda link, check: link.fetch(ranges, targets, check), deadline)
        addresses, sizes = np.array([(at, len(buffer)) for buffer, at in wanted], np.int64).reshape(-1, 2).T
        self.read(
            [buffer for buffer, _ in wanted], addresses, sizes, np.arange(len(wanted)) << TARGET_BITS, extents, deadline
        )

    def _read_from(self, member: m.UnitEntry, read: Callable[[UnitClient, Check], bool], deadline: Deadline) -> None:
        started = time.monotonic()
        try:
            found = read(self.link(member), self._check(member, deadline))
        except Disconnected:
            raise Missed(member.endpoint) from None
        if not found:
            raise Missed
        deadline.excuse(started)

    def _source(self, extent: m.StoredExtent) -> m.UnitEntry:
        roster = self._session.roster
        members = [roster[unit_id] for unit_id in extent.units if unit_id in roster]
        if not members:
            raise Missed
        return (
            members[0] if len(members) == 1 else max(members, key=lambda member: (member.alive, self._is_near(member)))
        )


def _fewest_ranges(addresses: Ints, sizes: Ints, places: Ints) -> tuple[Ints, Ints, Ints]:
    """In address order: without empty ranges, with neighbours joined, and cut at extent boundaries."""
    if not sizes.all():
        addresses, sizes, places = addresses[sizes > 0], sizes[sizes > 0], places[sizes > 0]
    if len(sizes) > 1:
        apart = (addresses[1:] != (addresses + sizes)[:-1]) | (places[1:] != (places + sizes)[:-1])
        firsts = c.edges(apart)[:-1]
        addresses, sizes, places = addresses[firsts], np.add.reduceat(sizes, firsts), places[firsts]
    owner, cut_addresses, sizes = c.cut(addresses, sizes)
    if owner is not None:
        places = places[owner] + cut_addresses - addresses[owner]
    if len(sizes) < 2:
        return cut_addresses, sizes, places
    order = cut_addresses.argsort()
    return cut_addresses[order], sizes[order], places[order]


def _jobs(ranges: Ranges, unit_of_extent: Ints) -> list[Ranges]:
    """Requests of at most two extents' worth, each to one unit. A well-used extent goes alone, to be sent in place."""
    units = unit_of_extent[ranges.extent]
    if not c.uniform(unit_of_extent):
        order = units.argsort(kind="stable")
        ranges, units = Ranges(*(array[order] for array in ranges)), units[order]
    costs = ranges.size + _RANGE_COST
    if costs.sum() <= FRAME_BYTES:
        edges = c.runs(units)
    else:
        extent, alone = ranges.extent, np.bincount(ranges.extent, costs)[ranges.extent] >= FRAME_BYTES
        groups = c.edges((units[1:] != units[:-1]) | ((extent[1:] != extent[:-1]) & (alone[1:] | alone[:-1])))
        spent = c.starts(costs)
        bases = spent[groups[:-1]].repeat(np.diff(groups))
        edges = c.runs(bases + (spent - bases) // EXTENT_BYTES)
    jobs = [Ranges(*(array[first:end] for array in ranges)) for first, end in itertools.pairwise(edges.tolist())]
    # Back in address order, which takes the units in turn.
    return sorted(jobs, key=lambda job: job.extent[0])
