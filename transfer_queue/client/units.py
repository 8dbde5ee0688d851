"""Moving bytes to and from one unit: through its arena where this process can map it, else over ZMQ."""

import contextlib
import errno
import itertools
import mmap
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from transfer_queue.client.session import decoder
from transfer_queue.net.dealers import Dealer, open_dealer, receive_frame
from transfer_queue.net.pools import Disconnected, NotListening, Pool
from transfer_queue.net.router import SNDMORE
from transfer_queue.net.stream import Check, Stream, dial
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.limits import FRAME_BITS, FRAME_BYTES, INLINE_BYTES
from transfer_queue.protocol.messages import decode_answer
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import LARGE, Buffer, allocate, copy, copy_ranges, join_into
from transfer_queue.runtime.fork import close_after_fork
from transfer_queue.runtime.recycling import keep_heap_warm

T = TypeVar("T")
C = TypeVar("C", Stream, Dealer)

_POOL_SIZE = 8
_FAULT_AROUND = 64 << 10
# A request that has had no reply for this long is sent again on a new connection, and then given twice as long.
_LEAST_PATIENCE = 3.0
_FETCHED = list[bytes] | None
_RELEASE = encode(m.Unpin())
_decode_places = msgspec.msgpack.Decoder(list[int] | None).decode


class _Silent(Exception):
    """A connection has brought no reply for too long."""


class Ranges(NamedTuple):
    """Byte ranges of extents, in address order, and where each goes."""

    extent: Ints  # an index into the keys that go with these
    offset: Ints
    size: Ints
    target: Ints  # an index into the target buffers
    to: Ints


def _scatter(targets: list[Buffer], target: Ints, to: Ints, source: memoryview, start: Ints, size: Ints) -> None:
    if len(targets) == 1 or c.uniform(target):
        return copy_ranges(targets[target[0]], to, source, start, size)
    order = target.argsort(kind="stable")
    target, to, start, size = target[order], to[order], start[order], size[order]
    edges = c.runs(target).tolist()
    for first, end in itertools.pairwise(edges):
        copy_ranges(targets[target[first]], to[first:end], source, start[first:end], size[first:end])


class UnitClient:
    """Raises Disconnected if the unit has gone."""

    def __init__(self, endpoint: Endpoint, zmq_only: bool) -> None:
        self.endpoint = endpoint
        self._zmq_only = zmq_only
        self._may_map = not zmq_only and sys.platform == "linux"  # until it turns out to be elsewhere
        self._arena: memoryview | None = None
        self._patience = _LEAST_PATIENCE
        self._local_streams = Pool(_POOL_SIZE, endpoint, lambda check: dial(endpoint, check, on_this_host=True))
        self._tcp_streams = Pool(_POOL_SIZE, endpoint, lambda check: dial(endpoint, check))
        self._dealers = Pool(_POOL_SIZE, endpoint, lambda _: open_dealer(endpoint))
        close_after_fork.add(self)

    def close(self) -> None:
        self._may_map = False
        self._arena = None  # a dead unit's pages live as long as any mapping does
        self._local_streams.close()
        self._tcp_streams.close()
        self._dealers.close()

    def arena(self, check: Check) -> memoryview | None:
        if self._arena is None and self._may_map:
            try:
                self._arena = self._local_streams.use(lambda stream: _map_arena(stream, check), check)
            except NotListening:  # the unit is on another host, or in another container
                self._may_map = False
        return self._arena

    def write(self, key: int, parts: list[Buffer], size: int, limit: int, check: Check) -> bool:
        """False if the unit is full."""
        if size <= INLINE_BYTES:
            data = bytearray(size)
            join_into(memoryview(data), parts)
            return self.ask(m.WriteInline(key, data, limit), bool, check)  # type: ignore[arg-type, no-any-return]
        if (arena := self.arena(check)) is None:
            return self._send(m.WriteFrames(key, size, limit), parts, check)

        def fill(places: list[int]) -> None:
            target = arena[places[0] : places[0] + size]
            if size >= LARGE:  # a read maps 16 pages at a fault, a write only one
                np.frombuffer(target, np.uint8)[::_FAULT_AROUND].max()
            join_into(target, parts)

        return self._while_pinned(m.Allocate(key, size, limit), fill, check)

    def read(self, keys: list[int], ranges: Ranges, targets: list[Buffer], check: Check) -> bool:
        """False if an extent has gone."""
        if (arena := self.arena(check)) is not None:

            def copy_out(places: list[int]) -> None:
                start = ranges.offset + (places[0] if len(places) == 1 else np.array(places)[ranges.extent])
                _scatter(targets, ranges.target, ranges.to, arena, start, ranges.size)

            if self._while_pinned(m.Pin(keys), copy_out, check):
                return True
        return self._over_tcp(self._dealers, lambda dealer, check: _fetch(dealer, keys, ranges, targets, check), check)

    def fetch(self, ranges: list[tuple[int, int, int]], targets: list[Buffer], check: Check) -> bool:
        """As `read`, for a few small ranges that each fill a target."""
        found = self.ask(m.ReadInline(ranges), _FETCHED, check)
        for target, data in zip(targets, found or ()):
            copy(target, memoryview(data))
        return found is not None

    def ask(self, request: m.WriteInline | m.ReadInline | m.Join | m.ReadLog | m.Ping, reply: Any, check: Check) -> Any:
        if self._zmq_only or not isinstance(request, (m.WriteInline, m.ReadInline)):
            return self._over_tcp(
                self._dealers, lambda dealer, check: _exchange(dealer, request, [], reply, check), check
            )
        payload = encode(request)
        if self._may_map:
            try:
                return _opened(self._local_streams.use(lambda stream: stream.ask(payload, check), check), reply)
            except NotListening:
                self._may_map = False
        answer = self._over_tcp(self._tcp_streams, lambda stream, check: stream.ask(payload, check), check)
        return _opened(answer, reply)

    def _over_tcp(self, pool: Pool[C], action: Callable[[C, Check], T], check: Check) -> T:
        """A connection can fail while its unit lives, as when a firewall forgets it. Every request can be repeated."""
        patience = self._patience
        started = time.monotonic()
        has_failed = False

        def check_patience() -> None:
            check()
            if time.monotonic() > started + patience:
                raise _Silent

        while True:
            try:
                result = pool.use(lambda connection: action(connection, check_patience), check_patience)
            except _Silent:
                patience *= 2
            except Disconnected:
                check()
                if has_failed:
                    raise
                has_failed = True
            else:
                self._patience = max(_LEAST_PATIENCE, 3 * (time.monotonic() - started))  # the link may just be slow
                return result
            self._tcp_streams.close_idle()
            self._dealers.close_idle()
            started = time.monotonic()

    def _while_pinned(self, request: m.Allocate | m.Pin, use: Callable[[list[int]], None], check: Check) -> bool:
        def action(stream: Stream) -> bool:
            places = _decode_places(stream.ask(encode(request), check))
            if places is not None:
                use(places)
            stream.send(_RELEASE, check)
            return places is not None

        return self._local_streams.use(action, check)

    def _send(self, request: m.WriteFrames, parts: list[Buffer], check: Check) -> bool:
        frames: list[memoryview] = []
        small: list[Buffer] = []
        for part in [*parts, None]:
            direct = isinstance(part, memoryview) and len(part) >= LARGE
            if small and (direct or part is None):
                frames.append(allocate(sum(map(len, small))))
                join_into(frames[-1], small)
                small = []
            if isinstance(part, memoryview) and direct:
                frames.append(part)
            elif part is not None:
                small.append(part)
        frames = [frame[at : at + FRAME_BYTES] for frame in frames for at in range(0, len(frame), FRAME_BYTES)]
        return bool(
            self._over_tcp(self._dealers, lambda dealer, check: _exchange(dealer, request, frames, bool, check), check)
        )


def _map_arena(stream: Stream, check: Check) -> memoryview:
    stream.send(encode(m.MapArena()), check)
    while True:
        with contextlib.suppress(TimeoutError):
            _, descriptors, flags, _ = socket.recv_fds(stream.socket, HEADER.size, 1)
            break
        check()
    if not descriptors and flags & socket.MSG_CTRUNC:  # the kernel had nowhere to put it
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not descriptors:
        raise ConnectionResetError("the unit did not hand over its arena")
    try:
        return memoryview(mmap.mmap(descriptors[0], 0))  # its own copy of the descriptor is close-on-exec
    finally:
        os.close(descriptors[0])


def _exchange(dealer: Dealer, request: m.Message, frames: list[memoryview], reply: Any, check: Check) -> Any:
    dealer.send(encode(request), SNDMORE if frames else 0)
    for frame in frames:
        dealer.send(frame, 0 if frame is frames[-1] else SNDMORE, copy=len(frame) < LARGE)
    return _opened(receive_frame(dealer, check), reply)


def _opened(payload: bytes, reply: Any) -> Any:
    answer = decode_answer(payload)
    if answer.failure:
        raise answer.failure.error()
    return decoder(reply, False)(answer.body)


def _fetch(dealer: Dealer, keys: list[int], ranges: Ranges, targets: list[Buffer], check: Check) -> bool:
    keep_heap_warm()
    extent, offset, size, target, to = ranges
    asked = extent, offset, size
    if len(size) > 1:
        firsts = c.edges((extent[1:] != extent[:-1]) | (offset[1:] != (offset + size)[:-1]))[:-1]
        asked = extent[firsts], offset[firsts], np.add.reduceat(size, firsts)
    if not _exchange(dealer, m.ReadFrames(keys, *(array.tobytes() for array in asked)), [], bool, check):
        return False
    starts = c.starts(size)
    total = int(starts[-1] + size[-1])
    edges, start = [0, len(size)], starts
    if total > FRAME_BYTES:
        owner, start, size = c.cut(starts, size, FRAME_BITS)
        if owner is not None:
            target, to = target[owner], to[owner] + start - starts[owner]
        edges, start = c.runs(start >> FRAME_BITS).tolist(), start % FRAME_BYTES
    for at, first, end in zip(range(0, total, FRAME_BYTES), edges, edges[1:]):
        frame = dealer.recv(copy=False).buffer
        if len(frame) != min(FRAME_BYTES, total - at):
            raise ConnectionResetError("the unit sent a frame of the wrong size")
        _scatter(targets, target[first:end], to[first:end], frame, start[first:end], size[first:end])
    return True
