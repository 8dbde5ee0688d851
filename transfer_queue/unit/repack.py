"""Repacking: a unit slides its small extents down into the lowest holes of its arena, so that whole pages come free.

Small extents share pages, so a few survivors can keep many pages in use. Neither the controller nor a client can tell
that an extent has been repacked: they name it by its extent key, and use its address only while they have it pinned.
"""

import time
from collections.abc import Iterable

from transfer_queue.unit.arena import LARGEST_SMALL, PAGE, Allocation, Arena
from transfer_queue.unit.table import ExtentTable

_EXTENTS_AT_ONCE = 200  # a few milliseconds' work

# Waste is the bytes of used pages that belong to no allocation. A pass starts only when it is over both of these.
_LEAST_WASTE = 64 * PAGE
_LEAST_WASTE_SHARE = 1 / 8  # of the allocated bytes


class Repacker:
    """Makes passes over the small extents of `arena`, which `memory` maps, a few extents at a time."""

    def __init__(self, arena: Arena, memory: memoryview, table: ExtentTable) -> None:
        self._arena = arena
        self._memory = memory
        self._table = table
        self._waiting: list[Allocation] = []  # the rest of this pass, with the lowest address last
        self._lowest_waste = 0  # since the last pass began

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def start_if_due(self, allocations: Iterable[Allocation]) -> None:
        waste = self._arena.used - self._arena.allocated
        self._lowest_waste = min(self._lowest_waste, waste)
        is_large = waste > max(_LEAST_WASTE, self._arena.allocated * _LEAST_WASTE_SHARE)
        # No pass can mend some waste, such as that beside pinned extents. That alone must not start pass after pass.
        has_doubled = waste > 2 * self._lowest_waste
        if is_large and has_doubled and not self.is_busy:
            self._waiting = [each for each in allocations if each.size <= LARGEST_SMALL and not each.spilled]
            self._waiting.sort(key=lambda allocation: allocation.start, reverse=True)
            self._lowest_waste = waste

    def repack_some(self) -> None:
        """Does the next part of the pass, and then lets the unit serve its clients again."""
        now = time.monotonic()
        for _ in range(min(_EXTENTS_AT_ONCE, len(self._waiting))):
            allocation = self._waiting.pop()
            if allocation.freed or allocation.spilled:
                continue
            if allocation.pins:
                self._lowest_waste = 0  # so that another pass comes back for it
            else:
                self._slide_down(allocation, now)

    def _slide_down(self, allocation: Allocation, now: float) -> None:
        size = allocation.size
        old_start = allocation.start
        new_start = self._arena.allocate(size, limit=self._arena.size)
        if new_start is None:
            return
        if new_start < old_start:
            self._memory[new_start : new_start + size] = self._memory[old_start : old_start + size]
            allocation.start = new_start
            self._table.update(allocation)
            self._arena.free(old_start, size, now)
        else:
            self._arena.free(new_start, size, now)
