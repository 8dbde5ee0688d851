"""Moves bytes to and from one unit, in one of three ways.

- Up to `INLINE_BYTES` travel inside the request or its reply, on a plain stream. A one-row call takes 0.25 ms that way,
  against 0.4 ms by ZMQ.
- If the unit is on this host, this process maps the unit's arena and copies the bytes itself. The unit pins the
  allocation meanwhile. If the unit restarts the pin is lost, and the copy is made again.
- Otherwise they go as ZMQ frames. With `client.transport: zmq`, everything goes by ZMQ.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from transfer_queue.client.answers import read_unit_answer
from transfer_queue.client.local_arena import LocalArena, NewExtent, arena_of
from transfer_queue.client.ranges import Ranges, scatter, split_for_frames
from transfer_queue.client.unit_frames import as_frames, exchange, read_frames
from transfer_queue.net.copy_streams import dial_for_copies
from transfer_queue.net.dealers import Dealer, open_dealer
from transfer_queue.net.pools import Disconnected, NotListening, Pool
from transfer_queue.net.stream import Check, Stream, dial
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_BYTES, INLINE_BYTES
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import Buffer, copy, join_into
from transfer_queue.runtime.fork import close_after_fork

T = TypeVar("T")
C = TypeVar("C", Stream, Dealer)
Errand = Callable[[], None]

_POOL_SIZE = 8

# A request that has had no reply for this many seconds is sent again on a new socket, and is then given twice as long.
_LEAST_PATIENCE = 3.0
# The network may just be slow, so a request is given this many times as long as the last one took.
_PATIENCE_FACTOR = 3

_INLINE_REPLY = list[bytes] | None
_UNPIN = encode(m.Unpin())
_decode_arena_offsets = msgspec.msgpack.Decoder(list[int] | None).decode


class _NoReply(Exception):
    """A socket has brought no reply for too long."""


class UnitClient:
    """Any thread may use it. Its methods raise Disconnected if the unit has gone."""

    def __init__(self, endpoint: Endpoint, zmq_only: bool) -> None:
        self.endpoint = endpoint
        self._zmq_only = zmq_only
        self._may_be_local = not zmq_only and sys.platform == "linux"  # This holds until a unix stream is refused.
        self._arena: LocalArena | None = None
        self._patience = _LEAST_PATIENCE
        self._local_streams = Pool(_POOL_SIZE, endpoint, lambda check: dial(endpoint, check, on_this_host=True))
        self._tcp_streams = Pool(_POOL_SIZE, endpoint, lambda check: dial(endpoint, check))
        self._copy_streams = Pool(_POOL_SIZE, endpoint, lambda check: dial_for_copies(endpoint, check))
        self._dealers = Pool(_POOL_SIZE, endpoint, lambda _: open_dealer(endpoint))
        close_after_fork.add(self)

    def close(self) -> None:
        self._may_be_local = False
        arena = self._arena
        self._arena = None
        if arena is not None:
            arena.unmap()
        self._local_streams.close()
        self._tcp_streams.close()
        self._copy_streams.close()
        self._dealers.close()

    def arena(self, check: Check) -> LocalArena | None:
        """The unit's shared memory, or None if this process can't map it."""
        if self._arena is None and self._may_be_local:
            try:
                self._arena = self._on_this_host(lambda stream: arena_of(self.endpoint, stream, check), check)
            except NotListening:  # The unit is on another host, or in another container.
                self._may_be_local = False
        return self._arena

    def write(self, extents: list[NewExtent], limit: int, check: Check, meanwhile: Errand | None = None) -> int:
        """Stores the first few of these extents, and returns how many. That is 0 only if the unit is full.

        It may call `meanwhile`, any number of times, while a request is on its way.
        """
        extent_key, size, parts = extents[0]
        if size <= INLINE_BYTES:
            data = bytearray(size)
            join_into(memoryview(data), parts)
            request = m.WriteInline(extent_key, data, limit)  # type: ignore[arg-type]
            return int(self._ask_inline(request, bool, check, meanwhile))

        arena = self.arena(check)
        if arena is None or not arena.can_lock:
            send = functools.partial(exchange, m.WriteFrames(extent_key, size, limit), as_frames(parts), bool)
            return int(self._over_tcp(self._dealers, send, check))

        # A small extent shares its page with others, so it can't be locked. Only a put's last extent can be small.
        sizes = {extent.extent_key: extent.size for extent in extents if extent.size > INLINE_BYTES}
        starts = self._while_pinned(arena, m.Allocate(sizes, limit), functools.partial(arena.write, extents), check)
        return len(starts)

    def read(self, extent_keys: list[int], ranges: Ranges, buffers: list[Buffer], check: Check) -> bool:
        """Copies ranges of these extents into the buffers. Returns False if an extent has gone."""
        arena = self.arena(check)
        if arena is not None:

            def copy_out(arena_offsets: list[int], _: Check) -> None:
                _copy_from_arena(arena, ranges, buffers, arena_offsets)

            if self._while_pinned(arena, m.Pin(extent_keys), copy_out, check):
                return True
            # An extent is not in memory. The unit can still send it, if it has only been spilled to disk.
        for request in split_for_frames(ranges):
            used, request = request.renumbered()
            read = functools.partial(read_frames, [extent_keys[index] for index in used], request, buffers)
            if not self._over_tcp(self._dealers, read, check):
                return False
        return True

    def lend(self, extent_keys: list[int], use: Callable[[LocalArena, list[int]], None], check: Check) -> bool:
        """Pins the extents, and calls `use` with the arena and their offsets in it, so that it can lock their pages.

        Returns False if that can't be done: an extent is not in memory, or there are no locks, or no shared memory.
        """
        arena = self.arena(check)
        if arena is None or not arena.can_lock:
            return False
        return bool(self._while_pinned(arena, m.Pin(extent_keys), lambda offsets, _: use(arena, offsets), check))

    def read_inline(self, ranges: list[tuple[int, int, int]], buffers: list[Buffer], check: Check) -> bool:
        """As `read`, for a few small ranges that each fill one buffer. A range is an extent_key, offset and size."""
        found = self._ask_inline(m.ReadInline(ranges), _INLINE_REPLY, check)
        if found is None:
            return False
        for buffer, data in zip(buffers, found):
            copy(buffer, memoryview(data))
        return True

    def copy(self, request: m.CopyExtents, check: Check) -> m.Copied:
        """Has the unit copy extents from another."""
        payload = encode(request)
        answer = self._over_tcp(self._copy_streams, lambda stream, check: stream.ask(payload, check), check)
        copied: m.Copied = read_unit_answer(answer, m.Copied)
        return copied

    def ask(self, request: m.Message, reply_type: Any, check: Check) -> Any:
        """Sends a request that has no frames over ZMQ, and returns the reply."""
        return self._over_tcp(self._dealers, functools.partial(exchange, request, [], reply_type), check)

    def _ask_inline(
        self, request: m.WriteInline | m.ReadInline, reply_type: Any, check: Check, meanwhile: Errand | None = None
    ) -> Any:
        if self._zmq_only:
            return self.ask(request, reply_type, check)
        payload = encode(request)

        def ask(stream: Stream, check: Check) -> bytes:
            stream.send(payload, check)
            if meanwhile is not None:
                meanwhile()
            return stream.receive(check)

        if self._may_be_local:
            try:
                answer = self._on_this_host(lambda stream: ask(stream, check), check)
                return read_unit_answer(answer, reply_type)
            except NotListening:
                self._may_be_local = False
        answer = self._over_tcp(self._tcp_streams, ask, check)
        return read_unit_answer(answer, reply_type)

    def _while_pinned(
        self, arena: LocalArena, request: m.Allocate | m.Pin, use: Callable[[list[int], Check], None], check: Check
    ) -> list[int]:
        """Calls `use` with the extents' offsets in the arena, unless the unit gives none. Returns those offsets.

        `use` is also given a check that raises if the pin has been lost. It need not call it, unless it would do harm
        without the pin: what it has done counts only if the pin lasted to the end.
        If `use` raises, the pool closes the stream, and that ends the pin too.
        """

        def pin_and_use(stream: Stream) -> list[int]:
            generation = arena.header.generation

            def check_pin() -> None:
                if arena.header.generation != generation:
                    raise ConnectionResetError("the unit has restarted")

            arena_offsets = _decode_arena_offsets(stream.ask(encode(request), check))
            if arena_offsets is not None:
                use(arena_offsets, check_pin)
                check_pin()
            stream.send(_UNPIN, check)
            return arena_offsets or []

        return self._on_this_host(pin_and_use, check)

    def _on_this_host(self, action: Callable[[Stream], T], check: Check) -> T:
        """Runs the action on a unix stream, and once more on a new one if that one's unit has restarted."""
        try:
            return self._local_streams.use(action, check)
        except NotListening:
            raise
        except Disconnected:
            self._local_streams.close_idle()
            check()
            return self._local_streams.use(action, check)

    def _over_tcp(self, pool: Pool[C], action: Callable[[C, Check], T], check: Check) -> T:
        """Runs the action on one of the pool's sockets, and again on a new one if that is silent or fails once.

        A socket can fail while its unit lives, as when a firewall forgets it. Every request is safe to repeat.
        """
        patience = self._patience
        started = time.monotonic()
        has_failed = False

        def check_patience() -> None:
            check()
            if time.monotonic() > started + patience:
                raise _NoReply

        while True:
            try:
                result = pool.use(lambda connection: action(connection, check_patience), check_patience)
            except _NoReply:
                patience *= 2
            except Disconnected:
                check()
                if has_failed:
                    raise
                has_failed = True
            else:
                self._patience = max(_LEAST_PATIENCE, _PATIENCE_FACTOR * (time.monotonic() - started))
                return result
            # Whatever broke this socket has probably broken the idle ones too.
            self._tcp_streams.close_idle()
            self._copy_streams.close_idle()
            self._dealers.close_idle()
            started = time.monotonic()


def _copy_from_arena(arena: LocalArena, ranges: Ranges, buffers: list[Buffer], arena_offsets: list[int]) -> None:
    if len(arena_offsets) == 1:
        starts = ranges.offset + arena_offsets[0]
    else:
        starts = ranges.offset + np.array(arena_offsets)[ranges.extent]
    memory = arena.memory(max(arena_offsets) + EXTENT_BYTES)
    scatter(memory, starts, ranges.size, buffers, ranges.buffer, ranges.buffer_offset)
