"""The loop that the controller and the units run: one thread, which serves plain streams."""

import contextlib
import errno
import functools
import logging
import resource
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import msgspec

from transfer_queue.net.stream import MAX_GREETING, objection, tune_tcp
from transfer_queue.protocol.framing import HEADER, framed
from transfer_queue.runtime.threads import supervised

T = TypeVar("T")

GREETING_SECONDS = 10.0
BACKLOG = 4096


class Malformed(Exception):
    """A message that no client of ours would send."""


def decode(decoder: "msgspec.msgpack.Decoder[T]", payload: bytes) -> T:
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError, OverflowError) as error:
        raise Malformed(str(error)) from error


class Peer:
    """The serving end of a stream."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.incoming = bytearray()
        self.outgoing = bytearray()
        self.admitted = False
        self.closed = False


def listen_tcp(host: str, port: int = 0) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
    )


def _allow_many_descriptors() -> None:
    """The usual soft limit of 1,024 would do for only about a hundred clients."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses an unlimited one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Server(ABC):
    def __init__(self, token: str, listeners: list[socket.socket], max_message: int, log: logging.Logger) -> None:
        _allow_many_descriptors()
        self.token = token
        self.log = log
        self.refused = 0
        self._max_message = max_message
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[Peer, float] = {}
        self._stopping = False
        self._bell, self._ringer = socket.socketpair()
        self.watch(self._bell, lambda: None)
        for listener in listeners:
            listener.setblocking(False)
            self.watch(listener, functools.partial(self._accept, listener))
        self._thread: threading.Thread | None = None

    @abstractmethod
    def on_message(self, peer: Peer, payload: bytes) -> None: ...

    @abstractmethod
    def on_close(self, peer: Peer) -> None: ...

    @abstractmethod
    def on_tick(self) -> float:
        """Runs before each wait, and says how long that may be."""

    def start(self, on_crash: Callable[[BaseException], None]) -> None:
        def log_crash(error: BaseException) -> None:
            self.log.error("the server failed", exc_info=error)
            on_crash(error)

        self._thread = supervised("tq-server", self._serve, log_crash)

    def stop(self) -> None:
        self._stopping = True
        self._ringer.send(b"!")
        if self._thread:
            self._thread.join()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._ringer.close()
        self._selector.close()

    def send(self, peer: Peer, payload: bytes) -> None:
        if not peer.closed:
            waiting = bool(peer.outgoing)
            peer.outgoing += framed(payload)
            if not waiting:
                self._flush(peer)
                if peer.outgoing:
                    self._selector.modify(peer.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, peer)

    def drop(self, peer: Peer) -> None:
        if not peer.closed:
            peer.closed = True
            self._strangers.pop(peer, None)
            self._selector.unregister(peer.socket)
            peer.socket.close()
            if peer.admitted:
                self.on_close(peer)

    def count_refusal(self, reason: object) -> None:
        self.refused += 1
        if self.refused & (self.refused - 1) == 0:  # a flood must not fill the log
            self.log.warning("refused %d so far; the last: %.200r", self.refused, str(reason))

    def watch(self, source: socket.socket | int, action: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _serve(self) -> None:
        while not self._stopping:
            patience = self.on_tick()
            if self._strangers:
                self._expire_strangers()
            for key, events in self._selector.select(min(patience, 1.0)):
                if not isinstance(key.data, Peer):
                    key.data()
                elif not key.data.closed:
                    self._serve_peer(key.data, events)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError as error:  # the caller has gone, or descriptors have run out
            self.count_refusal(error)
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room()
            return
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # a reset shows at the first read
                tune_tcp(connection)
        peer = Peer(connection)
        self._selector.register(connection, selectors.EVENT_READ, peer)
        self._strangers[peer] = time.monotonic() + GREETING_SECONDS

    def _make_room(self) -> None:
        """The caller stays in the backlog until a descriptor is free, so the listener is always readable."""
        if self._strangers:
            self._dismiss(next(iter(self._strangers)))
        else:
            time.sleep(0.001)

    def _dismiss(self, stranger: Peer) -> None:
        self._serve_peer(stranger, selectors.EVENT_READ)  # it may be we who were slow
        if stranger in self._strangers:
            self.count_refusal("no greeting came")
            self.drop(stranger)

    def _expire_strangers(self) -> None:
        while self._strangers:
            peer, deadline = next(iter(self._strangers.items()))
            if deadline > time.monotonic() and len(self._strangers) <= BACKLOG:
                return
            self._dismiss(peer)

    def _serve_peer(self, peer: Peer, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._flush(peer)
            if not peer.outgoing:
                self._selector.modify(peer.socket, selectors.EVENT_READ, peer)
        if not events & selectors.EVENT_READ:
            return
        try:
            data = peer.socket.recv(_read_size(peer))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            if data:
                peer.incoming += data
                self._deliver(peer)
                return
            if peer.incoming or not peer.admitted:
                raise Malformed("a stream ended part-way")
        except Malformed as error:
            self.count_refusal(error)
        self.drop(peer)

    def _deliver(self, peer: Peer) -> None:
        buffer = peer.incoming
        while len(buffer) >= HEADER.size and not peer.closed:
            (size,) = HEADER.unpack_from(buffer)
            if size > (self._max_message if peer.admitted else MAX_GREETING):
                raise Malformed(f"a message of {size:,} bytes is too large")
            if len(buffer) < HEADER.size + size:
                return
            payload = bytes(buffer[HEADER.size : HEADER.size + size])
            del buffer[: HEADER.size + size]
            if peer.admitted:
                self.on_message(peer, payload)
            else:
                self._admit(peer, payload)

    def _admit(self, peer: Peer, greeting: bytes) -> None:
        protocol, _, token = greeting.partition(b" ")
        reason = objection(protocol, token, self.token)
        self.send(peer, (reason or "").encode())
        if reason:
            raise Malformed(reason)
        peer.admitted = True
        del self._strangers[peer]

    def _flush(self, peer: Peer) -> None:
        try:
            del peer.outgoing[: peer.socket.send(peer.outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # the next read sees the end
            peer.outgoing.clear()


def _read_size(peer: Peer) -> int:
    if not peer.admitted:
        return HEADER.size + MAX_GREETING
    if peer.incoming:  # part of a large message
        return 1 << 20
    return 1 << 16
