"""Whole writes and reads: which units, in what pieces, on how many threads."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from transfer_queue.client.channels import until
from transfer_queue.client.session import GRACE, Session
from transfer_queue.client.settings import ClientSettings
from transfer_queue.client.units import Check, Ranges, UnitLink
from transfer_queue.client.workers import CORES, run_each
from transfer_queue.errors import TimedOut
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.buffers import Buffer
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.limits import EXTENT_BITS, EXTENT_BYTES, FRAME_BYTES, INLINE_BYTES, MAX_FIELDS

TARGET_BITS = 44  # a place in a read's results is a buffer's index, then an offset of this many bits
_COPY_THREADS = min(CORES, 12)
_NETWORK_THREADS = max(4, _COPY_THREADS)  # each has one extent in flight
_RANGE_COST = 32  # bytes, so that a read of many tiny ranges is still a small request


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
        self._links: dict[int, UnitLink] = {}
        self._lock = threading.Lock()
        self._turns = itertools.count()
        session.on_roster = self._review_roster
        self._review_roster()

    def link(self, member: m.Member) -> UnitLink:
        if (link := self._links.get(member.serial)) is None:
            with self._lock:
                link = self._links.setdefault(
                    member.serial, UnitLink(member.endpoint, self.settings.transport == "zmq")
                )
            self._review_roster()
        return link

    def _review_roster(self) -> None:
        with self._lock:
            roster = self._session.roster
            usable = [member for member in roster.values() if member.alive and not member.draining]
            self._tiers = list(filter(self._is_near, usable)), list(itertools.filterfalse(self._is_near, usable))
            for serial in self._links.keys() - roster.keys():
                self._links.pop(serial).close()

    def _check(self, member: m.Member, timeout: float) -> Check:
        """Gives up early on a unit that the controller no longer hears from."""
        in_time, started = until(max(timeout, GRACE), member.endpoint), time.monotonic()

        def check() -> None:
            now = self._session.roster.get(member.serial)
            if now is None or (not now.alive and time.monotonic() > started + 0.5):
                raise ConnectionAbortedError
            in_time()

        return check

    def _is_near(self, member: m.Member) -> bool:
        return member.endpoint.host == self._session.host

    def _width(self, members: Sequence[m.Member]) -> int:
        local = self.settings.transport == "auto" and all(map(self._is_near, members))
        return _COPY_THREADS if local else _NETWORK_THREADS

    # Writing

    def write(self, parts: Sequence[Buffer], reserve: float, timeout: float, first: int = 0) -> list[m.Stored]:
        """Stores the parts, end to end, or raises having abandoned what it wrote. `first` continues a stripe."""
        client = self._session.connect(max(timeout, GRACE))
        near, far = self._tiers
        # Always starting at the same unit keeps to pages that this process has mapped.
        tiers, start = [near, far], client + first
        if self.settings.placement == "spread":
            tiers, start = [near + far], client + next(self._turns)
        pieces = list(split_into_extents(parts))
        extents = [m.Stored(self._session.new_key(client), size, ()) for _, size in pieces]

        def place(index: int) -> None:
            order: list[m.Member] = []
            for tier in filter(None, tiers):
                turn = (start + index) % len(tier)
                order += tier[turn:] + tier[:turn]
            self._place(extents[index], pieces[index][0], order, reserve, timeout)

        try:
            run_each(place, range(len(pieces)), self._width(tiers[0] or far) if len(pieces) > 1 else 1)
        except BaseException:
            self.abandon(extents)
            raise
        return extents

    def _place(
        self, extent: m.Stored, parts: list[Buffer], order: list[m.Member], reserve: float, timeout: float
    ) -> None:
        full, hosts = False, set[str]()
        while order and len(extent.units) < self.settings.replicas:
            elsewhere = (at for at, other in enumerate(order) if other.endpoint.host not in hosts)
            member = order.pop(next(elsewhere, 0) if hosts else 0)
            held, extent.units = extent.units, (*extent.units, member.serial)
            try:
                if self.link(member).write(extent.key, parts, extent.size, reserve, self._check(member, timeout)):
                    hosts.add(member.endpoint.host)
                    continue
                full = True
            except TimedOut:
                raise
            except OSError:
                pass  # it has died; another unit will do
            extent.units = held
        # With too few units alive, one copy has to do until the controller can restore the others.
        if not extent.units or (full and len(extent.units) < self.settings.replicas):
            raise NoRoom

    def abandon(self, extents: list[m.Stored]) -> None:
        if written := [extent for extent in extents if extent.units]:
            self._session.notify(m.Abandon(written))

    # Reading

    def read(
        self,
        targets: list[Buffer],
        addresses: Ints,
        sizes: Ints,
        places: Ints,
        extents: dict[int, m.Stored],
        timeout: float,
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
            member, keys = sources[job.extent[0]], [stored[job.extent[0]].key]
            if len(stored) > 1:
                bounds = c.runs(job.extent)
                keys = [stored[index].key for index in job.extent[bounds[:-1]].tolist()]
                job = job._replace(extent=np.arange(len(keys)).repeat(bounds[1:] - bounds[:-1]))
            self._read_from(member, lambda link, check: link.read(keys, job, targets, check), timeout)

        if len(sizes) == 1:
            return fetch(ranges)
        jobs, width = _jobs(ranges, np.array([member.serial for member in sources])), self._width(sources)
        run_each(fetch, jobs, 1 if width == _COPY_THREADS < _NETWORK_THREADS and sizes.sum() < FRAME_BYTES else width)

    def fill(self, wanted: list[tuple[Buffer, int]], extents: dict[int, m.Stored], timeout: float) -> None:
        """As `read`, for buffers that each take the bytes at one address."""
        members = [self._source(extent) for extent in extents.values()]
        small = sum(len(buffer) for buffer, _ in wanted) <= INLINE_BYTES and len(wanted) <= MAX_FIELDS
        if small and members and members.count(members[0]) == len(members):
            ranges = [(extents[at >> EXTENT_BITS].key, at % EXTENT_BYTES, len(buffer)) for buffer, at in wanted]
            if all(offset + size <= EXTENT_BYTES for _, offset, size in ranges):
                targets = [buffer for buffer, _ in wanted]
                return self._read_from(members[0], lambda link, check: link.fetch(ranges, targets, check), timeout)
        addresses, sizes = np.array([(at, len(buffer)) for buffer, at in wanted], np.int64).reshape(-1, 2).T
        self.read(
            [buffer for buffer, _ in wanted], addresses, sizes, np.arange(len(wanted)) << TARGET_BITS, extents, timeout
        )

    def _read_from(self, member: m.Member, read: Callable[[UnitLink, Check], bool], timeout: float) -> None:
        try:
            found = read(self.link(member), self._check(member, timeout))
        except TimedOut:
            raise
        except OSError:
            raise Missed(member.endpoint) from None
        if not found:
            raise Missed

    def _source(self, extent: m.Stored) -> m.Member:
        roster = self._session.roster
        members = [roster[serial] for serial in extent.units if serial in roster]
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
