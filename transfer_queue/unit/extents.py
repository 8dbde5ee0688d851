"""The extents of one unit, in its arena or spilled to disk."""

import mmap
import os
import shutil
import sys
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from transfer_queue.errors import ConfigError, InvalidRequest
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.protocol.messages import UnitLimits
from transfer_queue.runtime import libc
from transfer_queue.runtime.buffers import allocate
from transfer_queue.unit.arena import PAGE, Arena

_MAX_SPILL = 1 << 42
# Spilling leaves a tenth of the disk free, within these bounds: the controller's journal may be on it too.
_LEAST_DISK_LEFT = 8 << 20
_MOST_DISK_LEFT = 4 << 30

# Small extents share pages, so a few survivors can keep many in use. Those up to this size are packed together again.
_REPACKED_BYTES = 16 * PAGE
_WASTE_WORTH_REPACKING = 64 * PAGE
_REPACKED_AT_ONCE = 200  # a few milliseconds' work


class UnitSettings(Struct):
    name: str
    budget: int  # for all the units of the host; the controller says what share is this one's
    high_water: float = 0.75
    keep_warm: float = 600.0
    row_limit: int | None = None
    spill_path: str | None = None
    spill_threshold: int = 0


class Allocation(Struct, gc=False):
    start: int
    size: int
    spilled: bool = False
    pins: int = 0
    freed: bool = False


class ExtentStore:
    """Not thread-safe. A slot's memory is neither reused nor spilled while it is pinned."""

    def __init__(self, settings: UnitSettings) -> None:
        self.settings = settings
        self.arena = Arena(_memory_file(), settings.budget)
        if sys.platform == "linux":
            libc.seal_size(self.arena.descriptor)
        self.memory = memoryview(mmap.mmap(self.arena.descriptor, self.arena.size))
        self.disk = _spill_space(settings.spill_path) if settings.spill_path else None
        self.unconfirmed: set[int] = set()
        self._open_limit = 0  # until the controller says
        self._slots: dict[int, Allocation] = {}
        self._to_repack: list[Allocation] = []  # highest address first
        self._least_waste = 0  # since the last repacking began
        # What to spill, oldest first: extents at or over the threshold, then the others.
        self._in_memory: tuple[OrderedDict[int, Allocation], ...] = (OrderedDict(), OrderedDict())

    def __contains__(self, key: int) -> bool:
        return key in self._slots

    def set_limits(self, limits: UnitLimits) -> None:
        self.arena.capacity = limits.capacity
        self._open_limit = limits.open_limit

    def allocate(self, key: int, size: int, limit: int) -> Allocation | None:
        """A pinned slot, or None if the unit is full. `limit` is that of the writer's ticket, or 0."""
        if key in self._slots:
            self.free([key])
        limit = min(limit or self._open_limit, self.arena.capacity)
        if size > limit:  # spilling would not help
            return None
        while (start := self.arena.allocate(size, limit)) is None:
            if not self._spill_one():
                return None
        slot = self._slots[key] = Allocation(start, size, pins=1)
        self.unconfirmed.add(key)
        if self.disk:
            self._queue(slot)[key] = slot
        return slot

    def stash(self, key: int, data: bytes, limit: int) -> bool:
        if key in self._slots:  # its writer heard nothing, and has sent it again
            return True
        if (slot := self.allocate(key, len(data), limit)) is not None:
            self.memory[slot.start : slot.start + slot.size] = data
            self.release([slot])
        return slot is not None

    def fetch(self, ranges: Iterable[tuple[int, int, int]]) -> list[memoryview] | None:
        """Views that hold only until the shelf next changes."""
        found = []
        for key, first, size in ranges:
            if (slot := self._slots.get(key)) is None:
                return None
            if first + size > slot.size:
                raise InvalidRequest("a range is out of bounds")
            if slot.spilled:
                found.append(self.read_spilled(slot, first, first + size))
            else:
                found.append(self.memory[slot.start + first : slot.start + first + size])
        return found

    def pin(self, keys: Iterable[int]) -> list[Allocation] | None:
        try:
            slots = [self._slots[key] for key in keys]
        except KeyError:
            return None
        for slot in slots:
            slot.pins += 1
        return slots

    def release(self, slots: Iterable[Allocation]) -> None:
        for slot in slots:
            slot.pins -= 1
            self._reclaim(slot)

    def free(self, keys: Iterable[int]) -> None:
        for key in keys:
            if (slot := self._slots.pop(key, None)) is not None:
                self.unconfirmed.discard(key)
                self._queue(slot).pop(key, None)
                slot.freed = True
                self._reclaim(slot)

    def free_all(self) -> None:
        self.free(list(self._slots))

    def read_spilled(self, slot: Allocation, first: int, last: int) -> memoryview:
        assert self.disk
        data = allocate(last - first)
        if os.preadv(self.disk.descriptor, [data], slot.start + first) != len(data):
            raise OSError("the spill file was cut short")
        return data

    def trim(self) -> None:
        within_share = self.arena.resident <= self.arena.capacity
        self.arena.trim(time.monotonic() - self.settings.keep_warm * within_share)
        if self.disk:
            self.disk.trim(time.monotonic())
        self._start_repacking_if_due()

    @property
    def is_repacking(self) -> bool:
        return bool(self._to_repack)

    def _start_repacking_if_due(self) -> None:
        waste = self.arena.used - self.arena.allocated
        self._least_waste = min(self._least_waste, waste)
        # Some waste can't be mended, such as the ends of large extents. So it must also have grown since last time.
        worth_it = max(_WASTE_WORTH_REPACKING, self.arena.allocated // 8, 2 * self._least_waste)
        if waste > worth_it and not self.is_repacking:
            small = [slot for slot in self._slots.values() if slot.size <= _REPACKED_BYTES and not slot.spilled]
            self._to_repack = sorted(small, key=lambda slot: -slot.start)
            self._least_waste = waste

    def repack_some(self) -> None:
        """Slides small extents down into the lowest holes. Clients know an extent by its key, so none can tell."""
        now = time.monotonic()
        for _ in range(min(_REPACKED_AT_ONCE, len(self._to_repack))):
            slot = self._to_repack.pop()
            if slot.freed or slot.spilled:
                continue
            if slot.pins:
                self._least_waste = 0  # so that there is another pass
                continue
            start = self.arena.allocate(slot.size, limit=self.arena.size)
            if start is None:
                continue
            if start < slot.start:
                self.memory[start : start + slot.size] = self.memory[slot.start : slot.start + slot.size]
                self.arena.free(slot.start, slot.size, now)
                slot.start = start
            else:
                self.arena.free(start, slot.size, now)

    def spill_room(self) -> int:
        """How many more bytes may be spilled; 0 if not even one full extent."""
        if self.disk is None:
            return 0
        disk = os.fstatvfs(self.disk.descriptor)
        kept_free = min(max(disk.f_blocks * disk.f_frsize // 10, _LEAST_DISK_LEFT), _MOST_DISK_LEFT)
        reusable = self.disk.resident - self.disk.used
        room = min(disk.f_bavail * disk.f_frsize - kept_free + reusable, self.disk.capacity - self.disk.used)
        return room if room >= EXTENT_BYTES else 0

    def close(self) -> None:
        os.close(self.arena.descriptor)
        if self.disk:
            os.close(self.disk.descriptor)

    def _queue(self, slot: Allocation) -> "OrderedDict[int, Allocation]":
        return self._in_memory[slot.size < self.settings.spill_threshold]

    def _reclaim(self, slot: Allocation) -> None:
        if slot.freed and not slot.pins:
            space = self.disk if slot.spilled and self.disk else self.arena
            space.free(slot.start, slot.size, time.monotonic())

    def _spill_one(self) -> bool:
        victims = ((key, slot) for queue in self._in_memory for key, slot in queue.items() if not slot.pins)
        if self.disk is None or not self.spill_room() or (victim := next(victims, None)) is None:
            return False
        key, slot = victim
        if (start := self.disk.allocate(slot.size, self.disk.capacity)) is None:
            return False
        try:
            whole = (
                os.pwrite(self.disk.descriptor, self.memory[slot.start : slot.start + slot.size], start) == slot.size
            )
        except OSError:
            whole = False
        if whole:
            self.arena.free(slot.start, slot.size, time.monotonic())
            slot.start, slot.spilled = start, True
            del self._queue(slot)[key]
        else:  # the disk is full, and so the unit is
            self.disk.free(start, slot.size, 0)
        return whole


def _memory_file() -> int:
    if sys.platform == "linux":
        return libc.memfd_create("transfer-queue-arena")
    return _nameless_file(None)


def _nameless_file(folder: str | None) -> int:
    """The kernel removes it when the unit ends, however that happens."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def _spill_space(path: str) -> Arena:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return Arena(_nameless_file(str(folder)), min(shutil.disk_usage(folder).total, _MAX_SPILL))
    except OSError as error:
        raise ConfigError(f"ssd_offload.path {path!r} can't be used: {error}") from error
