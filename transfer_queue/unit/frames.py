"""Extents that travel as ZMQ frames, for clients that don't copy in and out of the arena themselves.

A write is received straight into its allocation, and a read of one range is sent straight from it. The allocation is
pinned meanwhile, so the copy runs without the lock. All of this runs on the server's thread.
"""

import threading

import msgspec
import numpy as np
import zmq

from transfer_queue.net.router import SNDMORE, Router
from transfer_queue.net.server import Malformed
from transfer_queue.protocol import cells
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.limits import EXTENT_BYTES, FRAME_BYTES
from transfer_queue.protocol.values import encode
from transfer_queue.runtime import buffers
from transfer_queue.unit.arena import Allocation
from transfer_queue.unit.extents import ExtentStore

_LARGEST_READ = 2 * EXTENT_BYTES
_INT64_BYTES = 8


def answer(body: object) -> bytes:
    """Encodes a unit's reply to a request that succeeded."""
    return encode(m.Answer(body=msgspec.Raw(encode(body))))


class FrameTransfers:
    """Serves `WriteFrames` and `ReadFrames`. `lock` guards `extents`, and callers must not have taken it."""

    def __init__(self, router: Router, extents: ExtentStore, lock: threading.Lock) -> None:
        self._router = router
        self._extents = extents
        self._lock = lock
        # For each reply that ZMQ may still be reading from the arena: its tracker, and the pins that it keeps.
        self._unsent: list[tuple[zmq.MessageTracker, list[Allocation]]] = []

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def unpin_sent(self) -> None:
        """Ends the pins of the replies that ZMQ has finished with."""
        if not self._unsent:
            return
        still_unsent = []
        with self._lock:
            for tracker, allocations in self._unsent:
                if tracker.done:
                    self._extents.unpin(allocations)
                else:
                    still_unsent.append((tracker, allocations))
        self._unsent = still_unsent

    def write(self, request: m.WriteFrames) -> bool:
        """Stores the frames that follow the request. Returns False if the unit is full."""
        self.unpin_sent()  # which may make room
        with self._lock:
            if request.extent_key in self._extents:  # its writer got no answer, and has sent it again
                return True
            allocation = self._extents.allocate(request.extent_key, request.size, request.limit)
        if allocation is None:
            return False
        is_whole = self._receive_into(allocation)
        with self._lock:
            if is_whole:
                self._extents.finish(allocation)
            self._extents.unpin([allocation])
        if not is_whole:
            raise Malformed("an extent's frames don't add up to its size")
        return True

    def _receive_into(self, allocation: Allocation) -> bool:
        """Returns whether the request's frames filled the allocation exactly."""
        position = allocation.start
        end = allocation.start + allocation.size
        while position < end and self._router.has_more():
            # `recv_into` returns the frame's whole size, even if only part of it fitted.
            position += self._router.socket.recv_into(self._extents.memory[position:end])
        return position == end and not self._router.has_more()

    def read(self, route: bytes, request: m.ReadFrames) -> None:
        """Replies with True and then the ranges end to end, or with False if an extent is gone."""
        with self._lock:
            allocations = self._extents.pin(request.extent_keys)
        if allocations is None:
            self._router.reply(route, answer(False))
            return
        tracker = None
        try:
            data, is_in_arena = self._gather(allocations, request)
            self._router.reply(route, answer(True), more=True)
            tracker = self._send(data, is_in_arena)
        finally:
            if tracker is None:
                with self._lock:
                    self._extents.unpin(allocations)
            else:
                self._unsent.append((tracker, allocations))

    def _send(self, data: memoryview, is_in_arena: bool) -> zmq.MessageTracker | None:
        """Returns a tracker if ZMQ goes on reading the arena after this returns."""
        socket = self._router.socket
        if len(data) < buffers.LARGE:
            socket.send(data)  # ZMQ copies it
            return None
        starts = range(0, len(data), FRAME_BYTES)
        frames = [zmq.Frame(data[start : start + FRAME_BYTES], track=is_in_arena) for start in starts]
        tracker = None
        if is_in_arena:
            tracker = zmq.MessageTracker(*frames)
        for frame in frames[:-1]:
            socket.send(frame, SNDMORE, copy=False)
        socket.send(frames[-1], copy=False)
        return tracker

    def _gather(self, allocations: list[Allocation], request: m.ReadFrames) -> tuple[memoryview, bool]:
        """Returns the ranges end to end, and whether that is a view of the arena rather than a copy."""
        owners, offsets, sizes = _checked_ranges(allocations, request)
        if len(sizes) == 1:
            allocation = allocations[owners[0]]
            data = self._extents.read(allocation, int(offsets[0]), int(sizes[0]))
            return data, not allocation.spilled

        data = buffers.allocate(int(sizes.sum()))
        places = cells.starts(sizes)
        in_memory = np.ones(len(sizes), bool)
        for index, allocation in enumerate(allocations):
            if allocation.spilled:
                owned = owners == index
                self._copy_spilled(data, places[owned], allocation, offsets[owned], sizes[owned])
                in_memory &= ~owned
        addresses = np.array([allocation.start for allocation in allocations])[owners] + offsets
        buffers.copy_ranges(data, places[in_memory], self._extents.memory, addresses[in_memory], sizes[in_memory])
        return data, False

    def _copy_spilled(self, data: memoryview, places: Ints, allocation: Allocation, offsets: Ints, sizes: Ints) -> None:
        """Copies ranges of a spilled extent to their places in `data`, with one read of the disk that spans them."""
        if not len(sizes):
            return
        first = int(offsets.min())
        end = int((offsets + sizes).max())
        span = self._extents.read(allocation, first, end - first)
        buffers.copy_ranges(data, places, span, offsets - first, sizes)


def _checked_ranges(allocations: list[Allocation], request: m.ReadFrames) -> tuple[Ints, Ints, Ints]:
    """Returns three arrays with an entry for each range: its index into `allocations`, its offset and its size."""
    length = len(request.sizes)
    same_lengths = len(request.extents) == len(request.offsets) == length
    if not same_lengths or length == 0 or length % _INT64_BYTES:
        raise Malformed("a read's lists don't match")
    owners = cells.ints(request.extents)
    offsets = cells.ints(request.offsets)
    sizes = cells.ints(request.sizes)
    if owners.min() < 0 or owners.max() >= len(allocations):
        raise Malformed("a read names no extent")
    extent_sizes = np.array([allocation.size for allocation in allocations], np.int64)[owners]
    out_of_bounds = (offsets < 0) | (sizes <= 0) | (sizes > extent_sizes - offsets)
    if out_of_bounds.any() or sizes.sum() > _LARGEST_READ:
        raise Malformed("a read's ranges are out of bounds")
    return owners, offsets, sizes
