"""Copy streams: the TCP connections on which a unit is asked to send whole extents, or to copy them from another.

A copy stream begins like any stream to a unit's port, with the token. After `OpenCopyStream` it leaves the server's
loop for a thread of its own. Its socket then blocks, so that an extent takes one system call, made without the GIL.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from transfer_queue.net.pools import Disconnected, Pool
from transfer_queue.net.server import Malformed
from transfer_queue.net.stream import Check, Stream, dial, within
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.limits import MAX_UNIT_MESSAGE
from transfer_queue.protocol.values import encode

T = TypeVar("T")

STALL_SECONDS = 5  # A copy that makes no progress for this long has failed.
IDLE_SECONDS = 30  # A stream that is not used for this long is closed, which ends its thread.
_STREAMS_PER_UNIT = 16
_RECEIPT = b"!"
_TIMEVAL = struct.Struct("ll")


class Outgoing(NamedTuple):
    """An extent to send, which is pinned. If it is in the arena, `start` says where in the file it begins."""

    view: memoryview
    descriptor: int
    start: int | None


class Transport(Protocol):
    """How the bytes of extents travel, once two units have agreed on which. A failure raises OSError.

    The two lists have the same sizes. When `receive` ends, however it does, nothing touches its views any more. If it
    returns, all the bytes were read from the sender's extents before `send` ended.
    """

    def send(self, connection: socket.socket, extents: list[Outgoing]) -> None: ...
    def receive(self, connection: socket.socket, views: list[memoryview]) -> None: ...


class TcpTransport:
    """The bytes follow on the copy stream itself, straight from one arena into the other.

    `sendfile` halves the processor's work. But the kernel then reads the arena's pages late, perhaps after the sender
    has given up and reused them. So the receiver trusts the bytes only once the sender has answered their receipt.
    """

    def send(self, connection: socket.socket, extents: list[Outgoing]) -> None:
        for view, descriptor, start in extents:
            if start is None:
                connection.sendall(view)
            else:
                _send_from_file(connection, descriptor, start, start + len(view))
        connection.sendall(read_exactly(connection, len(_RECEIPT)))

    def receive(self, connection: socket.socket, views: list[memoryview]) -> None:
        for view in views:
            fill(connection, view)
        connection.sendall(_RECEIPT)
        read_exactly(connection, len(_RECEIPT))


def _send_from_file(connection: socket.socket, descriptor: int, start: int, end: int) -> None:
    while start < end:
        start += os.sendfile(connection.fileno(), descriptor, start, end - start)


def make_blocking(connection: socket.socket, patience_to_read: int) -> None:
    """Python's own timeouts would wake the thread for every few packets, so the kernel's are used."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL.pack(patience_to_read, 0))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL.pack(STALL_SECONDS, 0))


def fill(connection: socket.socket, view: memoryview) -> None:
    while view:
        size = connection.recv_into(view, len(view), socket.MSG_WAITALL)
        if not size:
            raise ConnectionResetError("the other end closed the stream")
        view = view[size:]


def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    fill(connection, memoryview(data))
    return bytes(data)


def read_message(connection: socket.socket) -> bytes:
    (size,) = HEADER.unpack(read_exactly(connection, HEADER.size))
    if size > MAX_UNIT_MESSAGE:
        raise Malformed(f"a message of {size:,} bytes is too large")
    return read_exactly(connection, size)


class CopyStreams:
    """One unit's streams to the others. Any thread may use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[str, Pool[Stream]] = {}  # by the other unit's token
        self._used_at: dict[str, float] = {}

    def use(self, unit: Endpoint, action: Callable[[socket.socket], T]) -> T:
        """Runs the action on a stream to the unit. Raises Disconnected or OSError if that fails."""
        with self._lock:
            if unit.token not in self._pools:
                self._pools[unit.token] = Pool(_STREAMS_PER_UNIT, unit, lambda _: _open(unit))
            pool = self._pools[unit.token]
            self._used_at[unit.token] = time.monotonic()
        try:
            return pool.use(lambda stream: action(stream.socket), within(IDLE_SECONDS))
        except Disconnected:  # The other unit closes the streams that are idle, and all of them if it restarts.
            pool.close_idle()
            return pool.use(lambda stream: action(stream.socket), within(IDLE_SECONDS))

    def close_unused(self) -> None:
        with self._lock:
            for token, used_at in list(self._used_at.items()):
                if time.monotonic() > used_at + IDLE_SECONDS:
                    del self._used_at[token]
                    self._pools.pop(token).close()


def dial_for_copies(unit: Endpoint, check: Check) -> Stream:
    stream = dial(unit, check)
    try:
        stream.ask(encode(m.OpenCopyStream()), check)
    except BaseException:
        stream.close()
        raise
    return stream


def _open(unit: Endpoint) -> Stream:
    stream = dial_for_copies(unit, within(STALL_SECONDS))
    make_blocking(stream.socket, STALL_SECONDS)
    return stream
