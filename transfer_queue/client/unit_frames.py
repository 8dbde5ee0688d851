"""Requests to a unit over ZMQ, which is how bulk goes to and from another host. The bytes travel as frames."""

from typing import Any

import numpy as np

from transfer_queue.client.answers import read_unit_answer
from transfer_queue.client.ranges import Ranges, scatter
from transfer_queue.net.dealers import Dealer, receive_frame
from transfer_queue.net.router import SNDMORE
from transfer_queue.net.stream import Check
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import FRAME_BITS, FRAME_BYTES
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import LARGE, Buffer, allocate, join_into
from transfer_queue.runtime.recycling import keep_heap_warm


def as_frames(parts: list[Buffer]) -> list[memoryview]:
    """Makes frames of an extent's parts. Large parts in host memory are sent as they are, and the others are joined."""
    blocks: list[memoryview] = []
    to_join: list[Buffer] = []
    for part in parts:
        if isinstance(part, memoryview) and len(part) >= LARGE:
            if to_join:
                blocks.append(_joined(to_join))
                to_join = []
            blocks.append(part)
        else:
            to_join.append(part)
    if to_join:
        blocks.append(_joined(to_join))

    frames = []
    for block in blocks:
        for start in range(0, len(block), FRAME_BYTES):
            frames.append(block[start : start + FRAME_BYTES])
    return frames


def _joined(parts: list[Buffer]) -> memoryview:
    block = allocate(sum(map(len, parts)))
    join_into(block, parts)
    return block


def exchange(request: m.Message, frames: list[memoryview], reply_type: Any, dealer: Dealer, check: Check) -> Any:
    """Sends a request with these frames after it, and returns the unit's reply."""
    if frames:
        dealer.send(encode(request), SNDMORE)
        for frame in frames[:-1]:
            dealer.send(frame, SNDMORE, copy=len(frame) < LARGE)
        dealer.send(frames[-1], 0, copy=len(frames[-1]) < LARGE)
    else:
        dealer.send(encode(request))
    return read_unit_answer(receive_frame(dealer, check), reply_type)


def read_frames(extent_keys: list[int], ranges: Ranges, buffers: list[Buffer], dealer: Dealer, check: Check) -> bool:
    """Asks for the ranges, and copies them into the buffers. Returns False if an extent has gone."""
    keep_heap_warm()
    if not exchange(_request_for(extent_keys, ranges), [], bool, dealer, check):
        return False
    _receive_ranges(dealer, ranges, buffers)
    return True


def _request_for(extent_keys: list[int], ranges: Ranges) -> m.ReadFrames:
    """Ranges that follow each other in an extent are asked for as one, even if they go to different places here."""
    extents = ranges.extent
    offsets = ranges.offset
    sizes = ranges.size
    if len(sizes) > 1:
        starts_extent = extents[1:] != extents[:-1]
        follows_gap = offsets[1:] != (offsets + sizes)[:-1]
        firsts = c.edges(starts_extent | follows_gap)[:-1]
        extents = extents[firsts]
        offsets = offsets[firsts]
        sizes = np.add.reduceat(sizes, firsts)
    return m.ReadFrames(extent_keys, extents.tobytes(), offsets.tobytes(), sizes.tobytes())


def _receive_ranges(dealer: Dealer, ranges: Ranges, buffers: list[Buffer]) -> None:
    """The unit sends the ranges end to end, cut into frames of `FRAME_BYTES`."""
    sizes = ranges.size
    indexes = ranges.buffer
    offsets = ranges.buffer_offset
    starts = c.starts(sizes)
    total = int(starts[-1] + sizes[-1])
    edges = [0, len(sizes)]  # The position of each frame's first range, followed by the number of ranges.

    if total > FRAME_BYTES:
        # The ranges are cut where the frames end, and each then starts at an offset in its own frame.
        origins, cut_starts, sizes = c.cut(starts, sizes, FRAME_BITS)
        if origins is not None:
            indexes = indexes[origins]
            offsets = offsets[origins] + cut_starts - starts[origins]
        edges = c.runs(cut_starts >> FRAME_BITS).tolist()
        starts = cut_starts % FRAME_BYTES

    for number, received in enumerate(range(0, total, FRAME_BYTES)):
        frame = dealer.recv(copy=False).buffer
        if len(frame) != min(FRAME_BYTES, total - received):
            raise ConnectionResetError("the unit sent a frame of the wrong size")
        its = slice(edges[number], edges[number + 1])
        scatter(frame, starts[its], sizes[its], buffers, indexes[its], offsets[its])
