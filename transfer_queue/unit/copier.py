"""Copies extents from other units into this one, and serves the same to them. It all runs on threads of its own.

There is one operation, `_read_from`: whole extents come from another unit's arena. It serves four purposes.

    a put's second copy   The writer asks for it, once it has written the first.
    a spare copy          A reader on this host asks for it. Readers that ask together share one copy.
    a repair or a drain   The controller orders it.
    compaction            The controller orders a new extent, which is gathered from pieces of old ones.
"""

import contextlib
import functools
import socket
import threading
from collections.abc import Iterator

import msgspec

from transfer_queue.net.copy_streams import (
    IDLE_SECONDS,
    CopyStreams,
    Outgoing,
    TcpTransport,
    Transport,
    make_blocking,
    read_exactly,
    read_message,
)
from transfer_queue.net.listening import Interface
from transfer_queue.net.pools import Disconnected
from transfer_queue.net.server import Malformed, Server, decode
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import framed
from transfer_queue.protocol.values import encode
from transfer_queue.runtime import buffers
from transfer_queue.runtime.threads import supervised
from transfer_queue.runtime.workers import Workers
from transfer_queue.unit.arena import Allocation
from transfer_queue.unit.extents import ExtentStore
from transfer_queue.unit.frames import answer
from transfer_queue.unit.nixl_transport import NixlTransport

_LARGEST_COPY = 64 << 20
_MOST_SPARES_LISTED = 10_000

_requests = msgspec.msgpack.Decoder(m.CopyExtents | m.SendExtents)
_order_runners = Workers("tq-orders", 4)


class Copier:
    """`lock` guards `extents`, and this object's own lists."""

    def __init__(self, server: Server, extents: ExtentStore, lock: threading.Lock, transport: Transport) -> None:
        self._server = server
        self._extents = extents
        self._lock = lock
        self._transport = transport
        self._streams = CopyStreams()
        self._arriving: set[int] = set()  # the keys of the extents that some thread is copying in
        self._arrived = threading.Condition(lock)
        self._ended_orders: dict[int, list[int]] = {}
        self._new_spares: list[int] = []

    # The heartbeat's thread calls these two, and has the lock.

    def begin(self, orders: dict[int, m.Order]) -> None:
        for number, order in orders.items():
            _order_runners.submit(functools.partial(self._carry_out, number, order))

    def report(self, heartbeat: m.Heartbeat) -> None:
        """Adds what has happened since the last heartbeat."""
        for number, extent_keys in self._ended_orders.items():
            heartbeat.copied[number] = [extent_key for extent_key in extent_keys if extent_key in self._extents]
        self._ended_orders.clear()
        heartbeat.new_spares = self._new_spares[:_MOST_SPARES_LISTED]
        del self._new_spares[:_MOST_SPARES_LISTED]
        self._streams.close_unused()

    def _carry_out(self, number: int, order: m.Order) -> None:
        made: list[int] = []
        try:
            if isinstance(order, m.CopyExtents):
                made = self._copy(order).extent_keys
            else:
                made = self._gather(order)
        finally:
            with self._lock:
                self._ended_orders[number] = made

    # Serving a copy stream

    def take_over(self, connection: socket.socket) -> None:
        """Serves a stream that has shown the token and sent `OpenCopyStream`, and closes it in the end."""
        try:
            supervised("tq-copy-stream", functools.partial(self._serve, connection), on_crash=self._log_failure)
        except RuntimeError as error:  # No thread can be started. Its caller finds the stream closed.
            self._log_failure(error)
            connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            make_blocking(connection, IDLE_SECONDS)
            connection.sendall(framed(b""))
            try:
                while True:
                    self._serve_one(connection, decode(_requests, read_message(connection)))
            except Malformed as error:
                self._server.count_refusal(error)

    def _serve_one(self, connection: socket.socket, request: m.CopyExtents | m.SendExtents) -> None:
        if sum(request.sizes.values()) > _LARGEST_COPY:
            raise Malformed("a copy is too large")
        if isinstance(request, m.CopyExtents):
            connection.sendall(framed(answer(self._copy(request))))
            return
        with self._pinned(request.sizes) as allocations:
            connection.sendall(bytes(extent_key in allocations for extent_key in request.sizes))
            if allocations:
                self._transport.send(connection, list(map(self._outgoing, allocations.values())))

    @contextlib.contextmanager
    def _pinned(self, sizes: dict[int, int]) -> Iterator[dict[int, Allocation]]:
        """Gives those of these extents that the unit has, by key."""
        allocations: list[Allocation] = []
        with self._lock:
            for extent_key in sizes:
                allocations += self._extents.pin([extent_key]) or ()
        try:
            yield {each.extent_key: each for each in allocations if each.size == sizes[each.extent_key]}
        finally:
            with self._lock:
                self._extents.unpin(allocations)

    def _outgoing(self, allocation: Allocation) -> Outgoing:
        start = None
        if not allocation.spilled:
            start = allocation.start
        return Outgoing(self._view(allocation), self._extents.arena.descriptor, start)

    def _view(self, allocation: Allocation) -> memoryview:
        return self._extents.read(allocation, 0, allocation.size)

    # Copying in

    def _copy(self, request: m.CopyExtents) -> m.Copied:
        """Copies those of the extents that the unit lacks, and waits for those that another thread is copying."""
        allocations, is_full = self._claim(request.sizes, request.limit, request.spare)
        filled: list[int] = []
        try:
            if allocations:
                filled = self._read_from(request.source, {each.extent_key: self._view(each) for each in allocations})
        finally:
            self._release(allocations, set(filled), request.spare)
        with self._lock:
            self._arrived.wait_for(lambda: self._arriving.isdisjoint(request.sizes))
            held = [extent_key for extent_key in request.sizes if extent_key in self._extents]
            if not request.spare:
                for extent_key in held:
                    self._extents.adopt_spare(extent_key)
        return m.Copied(held, is_full)

    def _gather(self, order: m.GatherExtent) -> list[int]:
        allocations, _ = self._claim({order.extent_key: order.size}, order.limit, spare=False)
        made = []
        try:
            if allocations and self._gather_into(self._view(allocations[0]), order.pieces):
                made = [order.extent_key]
        finally:
            self._release(allocations, set(made), spare=False)
        return made

    def _gather_into(self, target: memoryview, pieces: list[m.Piece]) -> bool:
        """Returns False if some piece could not be had."""
        for piece in pieces:
            sizes = c.ints(piece.sizes)
            with self._pinned({piece.extent_key: piece.extent_size}) as allocations:
                views = {extent_key: self._view(allocation) for extent_key, allocation in allocations.items()}
                if piece.source.token != self._server.token:
                    views = {piece.extent_key: memoryview(bytearray(piece.extent_size))}
                    if not self._read_from(piece.source, views):
                        return False
                if not views:
                    return False
                buffers.copy_ranges(target, c.starts(sizes), views[piece.extent_key], c.ints(piece.offsets), sizes)
            target = target[int(sizes.sum()) :]
        return True

    def _claim(self, sizes: dict[int, int], limit: int, spare: bool) -> tuple[list[Allocation], bool]:
        """Allocates the extents that are new to the unit. Also returns whether it ran out of room.

        It never replaces a copy, even one that may not be whole: that could be a committed one, after a restart.
        """
        allocations: list[Allocation] = []
        with self._lock:
            if spare:
                limit = self._extents.arena.capacity
            for extent_key, size in sizes.items():
                if extent_key in self._arriving or self._extents.has_any_of(extent_key):
                    continue
                allocation = self._extents.allocate(extent_key, size, limit, spare)
                if allocation is None:
                    return allocations, True
                self._arriving.add(extent_key)
                allocations.append(allocation)
        return allocations, False

    def _release(self, allocations: list[Allocation], filled: set[int], spare: bool) -> None:
        """Keeps the extents that have been filled, and drops the others."""
        with self._lock:
            for allocation in allocations:
                self._arriving.remove(allocation.extent_key)
                if allocation.extent_key in filled:
                    self._extents.finish(allocation)
            self._extents.unpin(allocations)
            if spare:
                self._new_spares += filled
            self._arrived.notify_all()

    def _read_from(self, source: Endpoint, views: dict[int, memoryview]) -> list[int]:
        """Fills each view with the extent that has its key. Returns the keys of those that it has filled."""
        request = framed(encode(m.SendExtents({extent_key: len(view) for extent_key, view in views.items()})))

        def exchange(connection: socket.socket) -> list[int]:
            connection.sendall(request)
            is_there = read_exactly(connection, len(views))
            found = [extent_key for extent_key, flag in zip(views, is_there) if flag]
            if found:
                self._transport.receive(connection, [views[extent_key] for extent_key in found])
            return found

        try:
            return self._streams.use(source, exchange)
        except (Disconnected, Malformed, OSError) as error:
            self._server.log.warning("a copy from %r failed: %s", source, error)
            return []

    def _log_failure(self, error: BaseException) -> None:
        self._server.log.error("a copy stream failed: %r", error)


def open_transport(name: str, interface: Interface) -> Transport:
    """`name` is the setting `unit_transport`."""
    if name == "nixl":
        return NixlTransport(interface.ports)
    return TcpTransport()
