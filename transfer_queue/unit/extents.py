"""The extents of one unit: where each lies, and when its memory may be reused.

An extent is an immutable run of bytes that a put wrote, named by the `extent_key` that its writer chose. It lies in an
allocation, in the arena in memory or spilled to disk.

When may an extent's memory be reused?
--------------------------------------
When all of these are true, in any order. No timer ever frees an extent or ends a pin.

1. The controller has told the unit to free it, in the reply to a heartbeat (`heartbeat.py`). It decides so when no
   cell refers to the extent any more, because its rows were cleared, overwritten or moved. It also decides so when
   the extent will never be committed, because its writer has gone or has given it up. But it keeps the reply from
   naming an extent while any client has a *hold* on it (`controller/handlers/membership.py`). A checkpoint holds
   every extent, and a get holds its extents when it tries again. A hold ends when its client releases it or is gone,
   and when the controller restarts.

2. No *pin* remains on its allocation. The unit counts a pin for each copy in progress:
   - A client on this host copies into the arena or out of it by itself. Its pin lasts from its `Allocate` or `Pin`
     until its `Unpin`, or until its stream closes (`server.py`).
   - Another unit is copying it, or this one is copying it in (`copier.py`).
   - The unit receives or sends the extent as ZMQ frames. ZMQ sends straight from the arena after `send` has returned,
     so that pin lasts until ZMQ has let go of the last frame (`frames.py`).

3. No process has its pages *locked* (`locked_pages.py`). The kernel keeps these locks, so they outlast the unit's
   process. A client on this host locks the pages that it is writing, and those that a result of its own maps.

So a hold, in the controller, keeps an extent readable. A pin, in the unit, only keeps the bytes under a copy that has
begun. A new read of a freed extent is told at once that it is gone, even while pins remain, and the client then asks
the controller where its rows are now. `ExtentStore._reclaim` is where the conditions meet.

The unit frees an extent without being given its extent key in three cases, and pins still apply in each. The
controller may tell it to start over, after giving it up for lost; then it frees them all. A write's frames may not add
up to its size. And a writer may `Allocate` the same extent key again, which replaces its first attempt.

Memory is also reused when a live extent leaves it: spilling (`spill.py`) copies the extent to disk, and repacking
(`repack.py`) copies it to a lower address. Both move only an allocation that has no pin. Neither waits for the
controller or for holds, because the extent stays readable under its extent key.

A *spare* is a copy that the controller does not know of, kept only for the readers on this host. The unit drops spares
by itself, before it spills anything or turns a write away.

What survives the unit's process?
---------------------------------
The arenas, and the table of where each extent lies (`table.py`). The next process finds every extent that could have
been committed. It lists them all as unconfirmed, so the controller tells it again which to free. Pins and spares are
lost, and a client whose copy was in progress learns that from `runtime/arena_header.py`, and starts it again.
"""

import math
import sys
import time
from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct

from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.messages import UnitLimits
from transfer_queue.runtime import libc, range_locks
from transfer_queue.runtime.arena_header import ArenaHeader
from transfer_queue.runtime.host_memory import host_memory
from transfer_queue.runtime.mappings import AddressRange
from transfer_queue.unit.arena import Allocation, Arena
from transfer_queue.unit.huge_pages import HugePages
from transfer_queue.unit.keeper import Keeper
from transfer_queue.unit.locked_pages import LockedPages
from transfer_queue.unit.repack import Repacker
from transfer_queue.unit.spill import Spiller, open_arena_on_disk
from transfer_queue.unit.table import ExtentTable

_SECONDS_THAT_A_SPARE_IS_NEW = 2.0


class UnitSettings(Struct):
    """What a unit is started with. `cluster.services.unit_settings` works these out from the config."""

    name: str
    budget: int  # bytes for all the units of the host; the controller says what share is this one's
    high_water: float  # the unit only passes this and `row_limit` on to the controller
    keep_warm: float  # seconds for which freed pages are kept for the next write
    row_limit: int | None
    spill_path: str | None
    spill_threshold: int  # extents of at least this many bytes are spilled before the others
    transport: str = "tcp"  # between units


class ExtentStore:
    """All the extents of a unit. It is not thread-safe: the server's thread and the heartbeat's share one lock."""

    def __init__(self, settings: UnitSettings, keeper: Keeper) -> None:
        """Takes up the extents of the unit's last process, if the keeper has any."""
        self.arena = Arena(keeper.memory_file("arena"), settings.budget, host_memory())
        self.memory = _map_whole(self.arena)
        self.header_descriptor = keeper.memory_file("header")
        honours_locks = sys.platform == "linux" and range_locks.are_available(self.arena.descriptor)
        ArenaHeader(self.header_descriptor).begin_generation(self.arena.usual_size, honours_locks)
        if sys.platform == "linux":  # Clients are given these two.
            libc.seal_size(self.arena.descriptor)
            libc.seal_size(self.header_descriptor)

        self._table = ExtentTable(keeper.memory_file("table"))
        self._locked_pages = LockedPages(self.arena, honours_locks)
        self.repacker = Repacker(self.arena, self.memory, self._table)
        self.spiller: Spiller | None = None
        if settings.spill_path:
            disk = open_arena_on_disk(settings.spill_path, keeper)
            self.spiller = Spiller(disk, self.memory, self._locked_pages, self._table, settings.spill_threshold)

        self.unconfirmed: set[int] = set()  # extent keys that the controller has not yet said were committed
        self.spare_bytes = 0
        self._allocations: dict[int, Allocation] = {}  # by extent key
        self._spares: OrderedDict[int, float] = OrderedDict()  # when each was last read, by extent key, oldest first
        self._keep_warm = settings.keep_warm
        self._open_limit = 0  # so the unit takes no write without a ticket until the controller has set its limits
        self._restore()

    def __contains__(self, extent_key: int) -> bool:
        """Whether the unit is sure to have all of this extent, so that writing it again can be skipped."""
        allocation = self._allocations.get(extent_key)
        if allocation is None:
            return False
        was_committed = allocation.is_readable and extent_key not in self.unconfirmed
        return allocation.is_whole or was_committed

    def has_any_of(self, extent_key: int) -> bool:
        """Whether the unit has a copy of this extent, even one that may not be whole."""
        return extent_key in self._allocations

    def __len__(self) -> int:
        return len(self._allocations)

    def set_limits(self, limits: UnitLimits) -> None:
        self.arena.capacity = limits.capacity
        self._open_limit = limits.open_limit

    def _restore(self) -> None:
        for allocation in sorted(self._table.load(), key=lambda allocation: allocation.start):
            self._allocations[allocation.extent_key] = allocation
            self.unconfirmed.add(allocation.extent_key)
            if allocation.spilled:
                assert self.spiller
                self.spiller.disk.restore(allocation.start, allocation.size)
                continue
            self.arena.restore(allocation.start, allocation.size)
            if self.spiller:
                self.spiller.add_candidate(allocation)
        self._locked_pages.find_all()
        self.arena.drop_leftovers()
        if self.spiller:
            self.spiller.disk.drop_leftovers()

    # Writing

    def allocate(self, extent_key: int, size: int, limit: int, spare: bool = False) -> Allocation | None:
        """Returns an allocation that is pinned for its writer, or None if the unit is full.

        The writer calls `finish` once the bytes are there, and then `unpin`. Without `finish`, that drops the extent.
        `limit` is how full the writer's ticket lets the arena become, or 0 if the writer has no ticket.
        """
        if extent_key in self._allocations:
            self.free([extent_key])
        limit = min(limit or self._open_limit, self.arena.capacity)
        if size > limit or not self._table.make_room():  # spilling would not help
            return None
        if self.arena.mapped:
            self._locked_pages.look_again_briefly()  # Pages that a reader has let go of are warm.

        start = self.arena.allocate(size, limit)
        while start is None:
            if not self._make_room(spare):
                return None
            start = self.arena.allocate(size, limit)

        allocation = Allocation(extent_key, start, size, pins=1)
        self._allocations[extent_key] = allocation
        if spare:
            self._spares[extent_key] = time.monotonic()
            self.spare_bytes += size
        else:
            self._count_as_own(allocation)
        return allocation

    def lend(self, allocation: Allocation) -> None:
        """Notes that a client writes the bytes itself. It may commit them before the unit hears that it has done."""
        allocation.is_readable = True
        self._write_down(allocation)

    def finish(self, allocation: Allocation) -> None:
        """Notes that all the bytes are there. From now on they outlive this process."""
        allocation.is_readable = True
        allocation.is_whole = True
        self._write_down(allocation)

    def write_inline(self, extent_key: int, data: bytes, limit: int) -> bool:
        """Stores a small extent that came inside its request. Returns False if the unit is full."""
        if extent_key in self:  # its writer got no answer, and has sent it again
            return True
        allocation = self.allocate(extent_key, len(data), limit)
        if allocation is None:
            return False
        self.memory[allocation.start : allocation.start + allocation.size] = data
        self.finish(allocation)
        self.unpin([allocation])
        return True

    def _count_as_own(self, allocation: Allocation) -> None:
        self.unconfirmed.add(allocation.extent_key)
        if self.spiller:
            self.spiller.add_candidate(allocation)

    def _write_down(self, allocation: Allocation) -> None:
        if allocation.record is not None:
            self._table.update(allocation)
        elif not allocation.freed and allocation.extent_key not in self._spares:
            self._table.add(allocation)

    def _make_room(self, is_for_spare: bool) -> bool:
        """Drops one spare, or else spills one extent. Returns False if it may do neither."""
        idle_since = math.inf
        if is_for_spare:  # The spares of one large read must not push each other out.
            idle_since = time.monotonic() - _SECONDS_THAT_A_SPARE_IS_NEW
        for extent_key, read_at in self._spares.items():
            if read_at > idle_since:
                break
            if not self._allocations[extent_key].pins:
                self.free([extent_key])
                return True
        return not is_for_spare and self.spiller is not None and self.spiller.spill_one()

    # Spares

    def adopt_spare(self, extent_key: int) -> bool:
        """Makes a spare an extent like any other. Returns False if the unit has no whole spare of it."""
        if extent_key not in self._spares or extent_key not in self:
            return False
        allocation = self._allocations[extent_key]
        del self._spares[extent_key]
        self.spare_bytes -= allocation.size
        self._count_as_own(allocation)
        self._write_down(allocation)
        return True

    def drop_spares(self, idle_since: float) -> None:
        """Frees the spares that have not been read since this reading of `time.monotonic`."""
        self.free([extent_key for extent_key, read_at in self._spares.items() if read_at <= idle_since])

    # Reading

    def read_inline(self, ranges: Iterable[tuple[int, int, int]]) -> list[memoryview] | None:
        """Returns the bytes of each range, or None if an extent is gone.

        Nothing is pinned, so the caller must copy the views before it gives up the lock.
        """
        views = []
        for extent_key, offset, size in ranges:
            allocation = self._allocations.get(extent_key)
            if allocation is None or not allocation.is_readable:
                return None
            if offset + size > allocation.size:
                raise InvalidRequest("a range is out of bounds")
            views.append(self.read(allocation, offset, size))
        return views

    def read(self, allocation: Allocation, offset: int, size: int) -> memoryview:
        """Returns a view of the arena, or a copy if the extent is spilled."""
        if allocation.spilled:
            assert self.spiller
            return self.spiller.read(allocation, offset, size)
        start = allocation.start + offset
        return self.memory[start : start + size]

    # Pinning and freeing

    def pin(self, extent_keys: Iterable[int]) -> list[Allocation] | None:
        """Pins all of these extents. If one of them is gone, it pins none and returns None."""
        try:
            allocations = [self._allocations[extent_key] for extent_key in extent_keys]
        except KeyError:
            return None
        if not all(allocation.is_readable for allocation in allocations):
            return None
        for allocation in allocations:
            allocation.pins += 1
            if allocation.extent_key in self._spares:
                self._spares[allocation.extent_key] = time.monotonic()
                self._spares.move_to_end(allocation.extent_key)
        return allocations

    def unpin(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if not allocation.is_readable and not allocation.freed:  # Its writer has given up.
                self.free([allocation.extent_key])
            allocation.pins -= 1
            self._reclaim(allocation)

    def free(self, extent_keys: Iterable[int]) -> None:
        """Forgets these extents at once. The memory of each is reused once it has no pin and no lock."""
        for extent_key in extent_keys:
            allocation = self._allocations.pop(extent_key, None)
            if allocation is None:
                continue
            self._table.remove(allocation)
            self.unconfirmed.discard(extent_key)
            if self._spares.pop(extent_key, None) is not None:
                self.spare_bytes -= allocation.size
            if self.spiller:
                self.spiller.remove_candidate(allocation)
            allocation.freed = True
            self._reclaim(allocation)

    def free_all(self) -> None:
        self.free(list(self._allocations))

    def _reclaim(self, allocation: Allocation) -> None:
        """Gives the allocation back to its arena, if its extent is freed and its last pin has gone."""
        if not allocation.freed or allocation.pins:
            return
        if allocation.spilled:
            assert self.spiller
            self.spiller.disk.free(allocation.start, allocation.size, time.monotonic())
        else:
            self._locked_pages.free(allocation.start, allocation.size)

    # Upkeep

    def tidy(self) -> None:
        """Gives idle pages back to the system, and starts repacking if that is due."""
        self._locked_pages.look_again()
        now = time.monotonic()
        if self.arena.resident > self.arena.capacity:  # the unit's share has shrunk, so it keeps nothing warm
            self.arena.trim(freed_before=now)
        else:
            self.arena.trim(freed_before=now - self._keep_warm)
        if self.spiller:
            self.spiller.disk.trim(freed_before=now)
        self.repacker.start_if_due(self._allocations.values())


def _map_whole(arena: Arena) -> memoryview:
    addresses = AddressRange(arena.size)
    addresses.map_shared(arena.descriptor, arena.size)
    if sys.platform == "linux":
        arena.huge_pages = HugePages(arena.descriptor, addresses)
    return addresses.view(0, arena.size)
