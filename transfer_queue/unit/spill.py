"""Spilling: when a unit's memory is full, it moves its oldest extents to a file on disk (`ssd_offload`).

A spilled extent stays on disk until it is freed. The unit reads it from there for each client that asks.
"""

import os
from collections import OrderedDict
from pathlib import Path

from transfer_queue.errors import ConfigError
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.runtime import buffers
from transfer_queue.unit.arena import Allocation, Arena, nameless_file
from transfer_queue.unit.keeper import Keeper
from transfer_queue.unit.locked_pages import LockedPages
from transfer_queue.unit.table import ExtentTable

_LARGEST_SPILL_FILE = 4 << 40

# Spilling leaves a tenth of the disk free, within these bounds, because the controller's journal may be on it too.
_LEAST_DISK_LEFT = 8 << 20
_MOST_DISK_LEFT = 4 << 30


class Spiller:
    """Moves extents out of the arena that `memory` maps, into a second arena on disk."""

    def __init__(
        self, disk: Arena, memory: memoryview, locked_pages: LockedPages, table: ExtentTable, threshold: int
    ) -> None:
        self.disk = disk
        self._locked_pages = locked_pages
        self._table = table
        self._memory = memory
        self._threshold = threshold
        # The extents that are still in memory, by extent key and oldest first. The large ones are spilled first.
        self._large: OrderedDict[int, Allocation] = OrderedDict()
        self._small: OrderedDict[int, Allocation] = OrderedDict()

    def add_candidate(self, allocation: Allocation) -> None:
        self._queue_for(allocation)[allocation.extent_key] = allocation

    def remove_candidate(self, allocation: Allocation) -> None:
        self._queue_for(allocation).pop(allocation.extent_key, None)

    def room(self) -> int:
        """Returns how many more bytes may be spilled, or 0 if not even one full extent would fit."""
        file_system = os.fstatvfs(self.disk.descriptor)
        total = file_system.f_blocks * file_system.f_frsize
        available = file_system.f_bavail * file_system.f_frsize
        kept_free = min(max(total // 10, _LEAST_DISK_LEFT), _MOST_DISK_LEFT)
        reusable = self.disk.resident - self.disk.used
        room = min(available - kept_free + reusable, self.disk.capacity - self.disk.used)
        if room < EXTENT_BYTES:
            return 0
        return room

    def spill_one(self) -> bool:
        """Moves one extent to disk. Returns False if the disk is full, or every extent in memory is pinned."""
        if not self.room():
            return False
        allocation = self._first_unpinned()
        if allocation is None:
            return False
        start_on_disk = self._copy_to_disk(allocation)
        if start_on_disk is None:
            return False
        start_in_memory = allocation.start
        allocation.start = start_on_disk
        allocation.spilled = True
        self._table.update(allocation)
        self._locked_pages.free(start_in_memory, allocation.size)
        self.remove_candidate(allocation)
        return True

    def read(self, allocation: Allocation, offset: int, size: int) -> memoryview:
        data = buffers.allocate(size)
        if os.preadv(self.disk.descriptor, [data], allocation.start + offset) != size:
            raise OSError("the spill file was cut short")
        return data

    def _queue_for(self, allocation: Allocation) -> OrderedDict[int, Allocation]:
        if allocation.size >= self._threshold:
            return self._large
        return self._small

    def _first_unpinned(self) -> Allocation | None:
        for queue in (self._large, self._small):
            for allocation in queue.values():
                if not allocation.pins:
                    return allocation
        return None

    def _copy_to_disk(self, allocation: Allocation) -> int | None:
        """Returns where the bytes now lie in the file, or None if the disk did not take them all."""
        start = self.disk.allocate(allocation.size, self.disk.capacity)
        if start is None:
            return None
        data = self._memory[allocation.start : allocation.start + allocation.size]
        try:
            written = os.pwrite(self.disk.descriptor, data, start)
        except OSError:
            written = 0
        if written < allocation.size:
            self.disk.free(start, allocation.size, now=0)
            return None
        return start


def open_arena_on_disk(path: str, keeper: Keeper) -> Arena:
    folder = Path(path).expanduser()

    def create() -> int:
        folder.mkdir(parents=True, exist_ok=True)
        return nameless_file(str(folder))

    try:
        descriptor = keeper.file("spill", create)
        file_system = os.fstatvfs(descriptor)
        return Arena(descriptor, min(file_system.f_blocks * file_system.f_frsize, _LARGEST_SPILL_FILE))
    except OSError as error:
        raise ConfigError(f"ssd_offload.path {path!r} can't be used: {error}") from error
