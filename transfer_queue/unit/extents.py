"""The extents of one unit: where each lies, and when its memory may be reused.

An extent is an immutable run of bytes that a put wrote, named by the `extent_key` that its writer chose. It lies in an
allocation, in the arena in memory or spilled to disk.

When may an extent's memory be reused?
--------------------------------------
When both of these are true, in either order. No timer ever frees an extent or ends a pin.

1. The controller has told the unit to free it, in the reply to a heartbeat (`heartbeat.py`). It decides so when no
   cell refers to the extent any more, because its rows were cleared, overwritten or moved. It also decides so when
   the extent will never be committed, because its writer has gone or has given it up. But it keeps the reply from
   naming an extent while any client has a *hold* on it (`controller/handlers/membership.py`). A checkpoint holds
   every extent, and a get holds its extents when it tries again. A hold ends when its client releases it or is gone,
   and when the controller restarts.

2. No *pin* remains on its allocation. The unit counts a pin for each copy in progress:
   - A client on this host copies into the arena or out of it by itself. Its pin lasts from its `Allocate` or `Pin`
     until its `Unpin`, or until its stream closes (`server.py`).
   - The unit receives or sends the extent as ZMQ frames. ZMQ sends straight from the arena after `send` has returned,
     so that pin lasts until ZMQ has let go of the last frame (`frames.py`).

So a hold, in the controller, keeps an extent readable. A pin, in the unit, only keeps the bytes under a copy that has
begun. A new read of a freed extent is told at once that it is gone, even while pins remain, and the client then asks
the controller where its rows are now. `ExtentStore._reclaim` is where the two conditions meet.

The unit frees an extent without being given its extent key in three cases, and pins still apply in each. The
controller may tell it to start over, after giving it up for lost; then it frees them all. A write's frames may not add
up to its size. And a writer may `Allocate` the same extent key again, which replaces its first attempt.

Memory is also reused when a live extent leaves it: spilling (`spill.py`) copies the extent to disk, and repacking
(`repack.py`) copies it to a lower address. Both move only an allocation that has no pin. Neither waits for the
controller or for holds, because the extent stays readable under its extent key.
"""

import mmap
import os
import sys
import time
from collections.abc import Iterable

from msgspec import Struct

from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.messages import UnitLimits
from transfer_queue.runtime import libc
from transfer_queue.unit.arena import Allocation, Arena, nameless_file
from transfer_queue.unit.repack import Repacker
from transfer_queue.unit.spill import Spiller


class UnitSettings(Struct):
    """What a unit is started with. `cluster.services.unit_settings` works these out from the config."""

    name: str
    budget: int  # bytes for all the units of the host; the controller says what share is this one's
    high_water: float  # the unit only passes this and `row_limit` on to the controller
    keep_warm: float  # seconds for which freed pages are kept for the next write
    row_limit: int | None
    spill_path: str | None
    spill_threshold: int  # extents of at least this many bytes are spilled before the others


class ExtentStore:
    """All the extents of a unit. It is not thread-safe: the server's thread and the heartbeat's share one lock."""

    def __init__(self, settings: UnitSettings) -> None:
        self.arena = _open_arena_in_memory(settings.budget)
        self.memory = memoryview(mmap.mmap(self.arena.descriptor, self.arena.size))
        self.repacker = Repacker(self.arena, self.memory)
        self.spiller: Spiller | None = None
        if settings.spill_path:
            self.spiller = Spiller(self.arena, self.memory, settings.spill_path, settings.spill_threshold)

        self.unconfirmed: set[int] = set()  # extent keys that the controller has not yet said were committed
        self._allocations: dict[int, Allocation] = {}  # by extent key
        self._keep_warm = settings.keep_warm
        self._open_limit = 0  # so the unit takes no write without a ticket until the controller has set its limits

    def __contains__(self, extent_key: int) -> bool:
        return extent_key in self._allocations

    def set_limits(self, limits: UnitLimits) -> None:
        self.arena.capacity = limits.capacity
        self._open_limit = limits.open_limit

    # Writing and reading

    def allocate(self, extent_key: int, size: int, limit: int) -> Allocation | None:
        """Returns an allocation that is pinned for its writer, or None if the unit is full.

        `limit` is how full the writer's ticket lets the arena become, or 0 if the writer has no ticket.
        """
        if extent_key in self._allocations:
            self.free([extent_key])
        limit = min(limit or self._open_limit, self.arena.capacity)
        if size > limit:  # spilling would not help
            return None

        start = self.arena.allocate(size, limit)
        while start is None:
            if self.spiller is None or not self.spiller.spill_one():
                return None
            start = self.arena.allocate(size, limit)

        allocation = Allocation(start, size, pins=1)
        self._allocations[extent_key] = allocation
        self.unconfirmed.add(extent_key)
        if self.spiller:
            self.spiller.add_candidate(extent_key, allocation)
        return allocation

    def write_inline(self, extent_key: int, data: bytes, limit: int) -> bool:
        """Stores a small extent that came inside its request. Returns False if the unit is full."""
        if extent_key in self._allocations:  # its writer got no answer, and has sent it again
            return True
        allocation = self.allocate(extent_key, len(data), limit)
        if allocation is None:
            return False
        self.memory[allocation.start : allocation.start + allocation.size] = data
        self.unpin([allocation])
        return True

    def read_inline(self, ranges: Iterable[tuple[int, int, int]]) -> list[memoryview] | None:
        """Returns the bytes of each range, or None if an extent is gone.

        Nothing is pinned, so the caller must copy the views before it gives up the lock.
        """
        views = []
        for extent_key, offset, size in ranges:
            allocation = self._allocations.get(extent_key)
            if allocation is None:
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
        for allocation in allocations:
            allocation.pins += 1
        return allocations

    def unpin(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.pins -= 1
            self._reclaim(allocation)

    def free(self, extent_keys: Iterable[int]) -> None:
        """Forgets these extents at once. The memory of each is reused once it has no pin."""
        for extent_key in extent_keys:
            allocation = self._allocations.pop(extent_key, None)
            if allocation is None:
                continue
            self.unconfirmed.discard(extent_key)
            if self.spiller:
                self.spiller.remove_candidate(extent_key, allocation)
            allocation.freed = True
            self._reclaim(allocation)

    def free_all(self) -> None:
        self.free(list(self._allocations))

    def _reclaim(self, allocation: Allocation) -> None:
        """Gives the allocation back to its arena, if its extent is freed and its last pin has gone."""
        if not allocation.freed or allocation.pins:
            return
        arena = self.arena
        if allocation.spilled:
            assert self.spiller
            arena = self.spiller.disk
        arena.free(allocation.start, allocation.size, time.monotonic())

    # Upkeep

    def tidy(self) -> None:
        """Gives idle pages back to the system, and starts repacking if that is due."""
        now = time.monotonic()
        if self.arena.resident > self.arena.capacity:  # the unit's share has shrunk, so it keeps nothing warm
            self.arena.trim(freed_before=now)
        else:
            self.arena.trim(freed_before=now - self._keep_warm)
        if self.spiller:
            self.spiller.disk.trim(freed_before=now)
        self.repacker.start_if_due(self._allocations.values())

    def close(self) -> None:
        os.close(self.arena.descriptor)
        if self.spiller:
            os.close(self.spiller.disk.descriptor)


def _open_arena_in_memory(capacity: int) -> Arena:
    if sys.platform != "linux":
        return Arena(nameless_file(None), capacity)
    arena = Arena(libc.memfd_create("transfer-queue-arena"), capacity)
    libc.seal_size(arena.descriptor)
    return arena
