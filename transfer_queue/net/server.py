"""The loop that the controller and each unit run. One thread serves all their streams, and never blocks on one.

A new peer is a *stranger* until its greeting has shown the token. A stranger may send only a few bytes, and is dropped
if it takes too long. After that, each whole message from the peer goes to `on_message`.
"""

import contextlib
import errno
import functools
import logging
import mmap
import resource
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec

from transfer_queue.net.listening import BACKLOG
from transfer_queue.net.stream import MAX_GREETING, objection, tune_tcp
from transfer_queue.protocol.framing import HEADER, Payload, framed
from transfer_queue.runtime.threads import supervised

T = TypeVar("T")

GREETING_SECONDS = 10.0

_LONGEST_WAIT_SECONDS = 1.0
_NO_DESCRIPTOR_PAUSE_SECONDS = 0.001
_FIRST_READ_BYTES = 1 << 16
_LATER_READ_BYTES = 1 << 20
# A longer message is never copied whole, and a turn of the loop sends no more of it than this. Either would be a pause.
_LARGE_BYTES = 1 << 20


class Malformed(Exception):
    """A message that no client of ours would send."""


def decode(decoder: "msgspec.msgpack.Decoder[T]", payload: bytes) -> T:
    """Decodes a peer's message, or raises Malformed."""
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError, OverflowError) as error:
        raise Malformed(str(error)) from error


class Peer:
    """The serving end of a stream."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.incoming = bytearray()
        self.large: memoryview | None = None  # room for a large message that is arriving
        self.large_received = 0
        self.outgoing: deque[bytes | memoryview] = deque()
        self.admitted = False
        self.closed = False


def _allow_many_descriptors() -> None:
    """The usual soft limit of 1,024 would do for only about a hundred clients."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses a soft limit that is unlimited.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Server(ABC):
    """Only `start` and `stop` may be called from another thread than the server's own."""

    def __init__(self, token: str, listeners: list[socket.socket], max_message: int, log: logging.Logger) -> None:
        _allow_many_descriptors()
        self.token = token
        self.log = log
        self.refused = 0
        self._max_message = max_message
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[Peer, float] = {}  # When each must have greeted, oldest first.
        self._stopping = False
        # `stop` writes to this pair of sockets, to wake the loop.
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self.watch(self._wake_receiver, lambda: None)
        for listener in listeners:
            listener.setblocking(False)
            self.watch(listener, functools.partial(self._accept, listener))
        self._thread: threading.Thread | None = None

    @abstractmethod
    def on_message(self, peer: Peer, payload: bytes) -> None:
        """Handles a message from an admitted peer. If this raises Malformed, the peer is dropped."""

    @abstractmethod
    def on_close(self, peer: Peer) -> None:
        """Is called once an admitted peer's stream has ended."""

    @abstractmethod
    def on_tick(self) -> float:
        """Runs before each wait, and returns how many seconds that wait may last."""

    def start(self, on_crash: Callable[[BaseException], None]) -> None:
        def log_crash(error: BaseException) -> None:
            self.log.error("the server failed", exc_info=error)
            on_crash(error)

        self._thread = supervised("tq-server", self._serve, log_crash)

    def stop(self) -> None:
        self._stopping = True
        self._wake_sender.send(b"!")
        if self._thread:
            self._thread.join()
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._wake_sender.close()
        self._selector.close()

    def send(self, peer: Peer, payload: Payload) -> None:
        """Sends as much as the socket takes now, and the rest when it has room."""
        if peer.closed:
            return
        was_backed_up = bool(peer.outgoing)
        if isinstance(payload, list):
            peer.outgoing += [HEADER.pack(sum(map(len, payload))), *payload]
        elif len(payload) > _LARGE_BYTES:
            peer.outgoing += [HEADER.pack(len(payload)), payload]
        else:
            peer.outgoing.append(framed(payload))
        if was_backed_up:
            return
        self._flush(peer)
        if peer.outgoing:
            self._selector.modify(peer.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, peer)

    def drop(self, peer: Peer) -> None:
        """Closes the peer's stream."""
        if peer.closed:
            return
        peer.closed = True
        self._strangers.pop(peer, None)
        self._selector.unregister(peer.socket)
        peer.socket.close()
        if peer.admitted:
            self.on_close(peer)

    def count_refusal(self, reason: object) -> None:
        """Counts a refused peer or message. It logs only the 1st, 2nd, 4th and so on, so a flood can't fill the log."""
        self.refused += 1
        if self.refused.bit_count() == 1:
            self.log.warning("refused %d so far; the last: %.200r", self.refused, str(reason))

    def watch(self, source: socket.socket | int, action: Callable[[], None]) -> None:
        """Has the loop call the action whenever the socket or descriptor is readable."""
        self._selector.register(source, selectors.EVENT_READ, action)

    def _serve(self) -> None:
        while not self._stopping:
            patience = self.on_tick()
            if self._strangers:
                self._expire_strangers()
            for key, events in self._selector.select(min(patience, _LONGEST_WAIT_SECONDS)):
                if not isinstance(key.data, Peer):  # It is an action that was given to `watch`.
                    key.data()
                elif not key.data.closed:
                    self._serve_peer(key.data, events)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError as error:  # The caller has gone, or descriptors have run out.
            self.count_refusal(error)
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room()
            return
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # If the peer has reset the stream, the first read will say so.
                tune_tcp(connection)
        peer = Peer(connection)
        self._selector.register(connection, selectors.EVENT_READ, peer)
        self._strangers[peer] = time.monotonic() + GREETING_SECONDS

    def _make_room(self) -> None:
        """Frees a descriptor, or else pauses. The listener stays readable until one is free, so the loop would spin."""
        if self._strangers:
            self._dismiss(next(iter(self._strangers)))
        else:
            time.sleep(_NO_DESCRIPTOR_PAUSE_SECONDS)

    def _dismiss(self, stranger: Peer) -> None:
        # Its greeting may be waiting unread, if it was this server that was slow.
        self._serve_peer(stranger, selectors.EVENT_READ)
        if stranger in self._strangers:
            self.count_refusal("no greeting came")
            self.drop(stranger)

    def _expire_strangers(self) -> None:
        while self._strangers:
            oldest, deadline = next(iter(self._strangers.items()))
            is_late = time.monotonic() >= deadline
            are_too_many = len(self._strangers) > BACKLOG
            if not is_late and not are_too_many:
                return
            self._dismiss(oldest)

    def _serve_peer(self, peer: Peer, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._flush(peer)
            if not peer.outgoing:
                self._selector.modify(peer.socket, selectors.EVENT_READ, peer)
        if events & selectors.EVENT_READ:
            self._read(peer)

    def _read(self, peer: Peer) -> None:
        try:
            received = _receive(peer)
        except BlockingIOError:
            return
        except OSError:
            received = 0
        if not received:
            if peer.incoming or peer.large is not None or not peer.admitted:
                self.count_refusal("a stream ended part-way")
            self.drop(peer)
            return
        try:
            if peer.large is None:
                self._deliver(peer)
            elif peer.large_received == len(peer.large):
                payload = cast(bytes, peer.large)  # It is only decoded.
                peer.large = None
                self.on_message(peer, payload)
        except Malformed as error:
            self.count_refusal(error)
            self.drop(peer)

    def _deliver(self, peer: Peer) -> None:
        """Handles each whole message that has arrived."""
        buffer = peer.incoming
        while len(buffer) >= HEADER.size and not peer.closed:
            (size,) = HEADER.unpack_from(buffer)
            largest = MAX_GREETING
            if peer.admitted:
                largest = self._max_message
            if size > largest:
                raise Malformed(f"a message of {size:,} bytes is too large")
            end = HEADER.size + size
            if len(buffer) < end:
                if size > _LARGE_BYTES:
                    _start_large(peer, size)
                return
            payload = bytes(buffer[HEADER.size : end])
            del buffer[:end]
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
        outgoing = peer.outgoing
        allowed = _LARGE_BYTES
        try:
            while outgoing and allowed > 0:
                piece = outgoing[0]
                if len(piece) > allowed:
                    piece = memoryview(piece)[:allowed]
                sent = peer.socket.send(piece)
                allowed -= sent
                if sent == len(outgoing[0]):
                    outgoing.popleft()
                else:
                    outgoing[0] = memoryview(outgoing[0])[sent:]
        except BlockingIOError:
            pass
        except OSError:  # The next read will find that the stream has ended.
            outgoing.clear()


def _start_large(peer: Peer, size: int) -> None:
    """The rest is read straight into its place. A page of that takes memory only once bytes have come for it."""
    peer.large = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    peer.large_received = len(peer.incoming) - HEADER.size
    peer.large[: peer.large_received] = peer.incoming[HEADER.size :]
    peer.incoming.clear()


def _receive(peer: Peer) -> int:
    """Returns how many bytes came."""
    if peer.large is None:
        data = peer.socket.recv(_read_size(peer))
        peer.incoming += data
        return len(data)
    received = peer.socket.recv_into(peer.large[peer.large_received : peer.large_received + _LATER_READ_BYTES])
    peer.large_received += received
    return received


def _read_size(peer: Peer) -> int:
    if not peer.admitted:
        return HEADER.size + MAX_GREETING
    if peer.incoming:  # Part of a large message has come.
        return _LATER_READ_BYTES
    return _FIRST_READ_BYTES
