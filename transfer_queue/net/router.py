"""A unit's ZMQ socket, and its defence against peers that have no token."""

import contextlib
import socket
import struct
import sys
import time
from collections.abc import Callable

import zmq

from transfer_queue.net.server import BACKLOG, GREETING_SECONDS, Malformed, Server
from transfer_queue.net.stream import objection
from transfer_queue.protocol.endpoint import join_address
from transfer_queue.protocol.limits import MAX_UNIT_MESSAGE

# Plain ints: combining pyzmq's enums costs more than a small send.
SNDMORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

_REQUESTS_IN_A_TURN = 64
_HANDSHAKE_POLL_SECONDS = 0.01
# Until it accepts a token, a server sends only ZMQ's greeting, and a client of ours sends much less than 1 KiB.
_ZMQ_GREETING_BYTES = 64
_HANDSHAKE_BYTES = 1024
# In Linux's struct tcp_info: tcpi_bytes_acked, tcpi_bytes_received.
_TCP_BYTE_COUNTS = struct.Struct("=120xQQ")


class Router:
    """Runs on a server's thread. `on_request` gets a request's route and header; its other frames wait in `socket`."""

    def __init__(self, host: str, server: Server, on_request: Callable[[bytes, bytes], None]) -> None:
        self._server = server
        self._on_request = on_request
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.linger = 0
        # The handler must exist first: without one, ZMQ admits everyone.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.plain_server = True
        self.socket.zap_domain = b"transfer_queue"
        self.socket.maxmsgsize = MAX_UNIT_MESSAGE
        self.socket.handshake_ivl = int(GREETING_SECONDS * 1000)
        self.socket.backlog = BACKLOG
        self.socket.tcp_keepalive = 1
        self.socket.ipv6 = ":" in host
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self.socket.get_monitor_socket(events)
        self.socket.bind(f"tcp://{join_address(host, 0)}")
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

        self._handshakes = 0  # under way
        self._newcomers: set[int] = set()  # descriptors accepted since no handshake was under way
        self._next_poll = 0.0
        self._has_requests = True
        # ZMQ's descriptors signal edges, so each socket is emptied before it is waited for.
        for source, action in (
            (self.socket, self._serve_requests),
            (self._zap, self._check_tokens),
            (self._monitor, self._follow_handshakes),
        ):
            server.watch(source.fileno(), action)
        self._check_tokens()
        self._follow_handshakes()

    def close(self) -> None:
        self._context.destroy()

    def on_tick(self) -> float:
        """Runs before each of the server's waits, and says how long that may be."""
        if self._has_requests:
            self._serve_requests()
        if self._has_requests:
            return 0.0
        if self._handshakes:
            self._end_long_handshakes()
            return _HANDSHAKE_POLL_SECONDS
        return float("inf")

    def has_more(self) -> bool:
        return bool(self.socket.get(_RCVMORE))

    def reply(self, route: bytes, payload: bytes, more: bool = False) -> None:
        self.socket.send(route, SNDMORE)
        self.socket.send(payload, SNDMORE if more else 0)

    def _serve_requests(self) -> None:
        for _ in range(_REQUESTS_IN_A_TURN):  # then the streams get a turn
            self._has_requests = _readable(self.socket)
            if not self._has_requests:
                return
            route = self.socket.recv()
            header = self.socket.recv()
            try:
                self._on_request(route, header)
            except Malformed as error:
                self._server.count_refusal(error)
            while self.has_more():
                self.socket.recv(copy=False)

    def _check_tokens(self) -> None:
        while _readable(self._zap):
            version, request, _, _, _, mechanism, *credentials = self._zap.recv_multipart()
            admitted = mechanism == b"PLAIN" and objection(credentials[0], credentials[1], self._server.token) is None
            self._zap.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

    def _follow_handshakes(self) -> None:
        """ZMQ has no event for junk, and its event for success names no connection. So a refusal is a new
        connection that ends while a handshake is outstanding."""
        while _readable(self._monitor):
            event, descriptor = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_ACCEPTED:
                self._newcomers.add(descriptor)
                self._handshakes += 1
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._handshakes = max(0, self._handshakes - 1)
            elif descriptor in self._newcomers:
                self._newcomers.remove(descriptor)
                self._handshakes = max(0, self._handshakes - 1)
                self._server.count_refusal("a ZMQ handshake failed")
            if not self._handshakes:
                self._newcomers.clear()

    def _end_long_handshakes(self) -> None:
        """ZMQ would buffer a whole frame for a stranger, and keep it until the handshake times out."""
        if sys.platform != "linux" or not self._poll_is_due():
            return
        for descriptor in self._newcomers:
            # The descriptor is ZMQ's, and may have been closed or used again since. So look through a copy.
            with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTS.size)
                sent, received = _TCP_BYTE_COUNTS.unpack(info.ljust(_TCP_BYTE_COUNTS.size, b"\0"))
                is_stranger = sent <= _ZMQ_GREETING_BYTES and received > _HANDSHAKE_BYTES
                if is_stranger and copy.getsockname()[1] == self.port:
                    copy.shutdown(socket.SHUT_RDWR)

    def _poll_is_due(self) -> bool:
        """Many idle strangers must not keep the server's thread busy."""
        now = time.monotonic()
        if now < self._next_poll:
            return False
        self._next_poll = now + _HANDSHAKE_POLL_SECONDS * (1 + len(self._newcomers) // 100)
        return True


def _readable(source: "zmq.Socket[bytes]") -> bool:
    return bool(source.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
