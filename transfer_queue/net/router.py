"""A unit's ZMQ socket, and its defence against peers that have no token.

A client shows the token as its password in ZMQ's handshake. ZMQ asks this module whether to admit it, over the socket
that its authentication protocol (ZAP) prescribes.
"""

import contextlib
import math
import socket
import struct
import sys
import time
from collections.abc import Callable

import zmq

from transfer_queue.net.server import GREETING_SECONDS, Malformed, Server
from transfer_queue.net.stream import objection
from transfer_queue.protocol.endpoint import join_address
from transfer_queue.protocol.limits import MAX_UNIT_MESSAGE

# These are plain ints, because combining pyzmq's enums costs more than a small send.
SNDMORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_RCVMORE = int(zmq.RCVMORE)

_REQUESTS_IN_A_TURN = 64
_HANDSHAKE_POLL_SECONDS = 0.01
_NEWCOMERS_FOR_EACH_POLL_INTERVAL = 100
# Until it accepts a token, a server sends only ZMQ's greeting, and a client of ours sends much less than 1 KiB.
_ZMQ_GREETING_BYTES = 64
_HANDSHAKE_BYTES = 1024
# In Linux's struct tcp_info: tcpi_bytes_acked, tcpi_bytes_received.
_TCP_BYTE_COUNTS = struct.Struct("=120xQQ")
# The first frame of a monitor's message has the event and the connection's descriptor.
_MONITOR_EVENT = struct.Struct("=HI")


class Router:
    """Serves ZMQ requests on a server's thread.

    `on_request` is given the route to reply by, and the request's first frame. It may read the others from `socket`.
    """

    def __init__(self, listener: socket.socket, server: Server, on_request: Callable[[bytes, bytes], None]) -> None:
        """ZMQ takes the listener over, and closes it in the end."""
        host, self.port, *_ = listener.getsockname()
        self._server = server
        self._on_request = on_request
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.linger = 0
        # The socket that checks tokens must exist first. Without one, ZMQ admits everyone.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.plain_server = True
        self.socket.zap_domain = b"transfer_queue"
        self.socket.maxmsgsize = MAX_UNIT_MESSAGE
        self.socket.handshake_ivl = int(GREETING_SECONDS * 1000)
        self.socket.tcp_keepalive = 1
        self.socket.ipv6 = ":" in host
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self.socket.get_monitor_socket(events)
        listener.setblocking(False)
        self.socket.set(zmq.USE_FD, listener.detach())
        self.socket.bind(f"tcp://{join_address(host, self.port)}")

        self._handshakes = 0  # How many are under way.
        self._newcomers: set[int] = set()  # The descriptors accepted since the last time that none was under way.
        self._next_poll = 0.0
        self._has_requests = True
        # ZMQ's descriptors signal only that something has changed, so each socket is emptied before the loop waits.
        server.watch(self.socket.fileno(), self._serve_requests)
        server.watch(self._zap.fileno(), self._check_tokens)
        server.watch(self._monitor.fileno(), self._follow_handshakes)
        self._check_tokens()
        self._follow_handshakes()

    def close(self) -> None:
        self._context.destroy()

    def on_tick(self) -> float:
        """Runs before each of the server's waits, and returns how many seconds that wait may last."""
        if self._has_requests:
            self._serve_requests()
        if self._has_requests:
            return 0.0
        if self._handshakes:
            self._end_long_handshakes()
            return _HANDSHAKE_POLL_SECONDS
        return math.inf

    def has_more(self) -> bool:
        """Whether the current request has another frame."""
        return bool(self.socket.get(_RCVMORE))

    def reply(self, route: bytes, payload: bytes, more: bool = False) -> None:
        """With `more`, the caller goes on to send further frames on `socket`."""
        self.socket.send(route, SNDMORE)
        if more:
            self.socket.send(payload, SNDMORE)
        else:
            self.socket.send(payload)

    def _serve_requests(self) -> None:
        for _ in range(_REQUESTS_IN_A_TURN):  # After that, the server's streams get a turn.
            self._has_requests = _readable(self.socket)
            if not self._has_requests:
                return
            route = self.socket.recv()
            header = self.socket.recv()
            try:
                self._on_request(route, header)
            except Malformed as error:
                self._server.count_refusal(error)
            while self.has_more():  # Frames that were left unread must not pass for the next request.
                self.socket.recv(copy=False)

    def _check_tokens(self) -> None:
        while _readable(self._zap):
            version, request_id, _, _, _, mechanism, *credentials = self._zap.recv_multipart()
            status = b"400"
            if mechanism == b"PLAIN":
                protocol, token = credentials
                if objection(protocol, token, self._server.token) is None:
                    status = b"200"
            self._zap.send_multipart([version, request_id, status, b"", b"", b""])

    def _follow_handshakes(self) -> None:
        """Counts the handshakes that are under way, and those that fail.

        ZMQ has no event for a peer that sends junk, and its event for success doesn't say which connection it means.
        So a failure is taken to be a new connection that ends while some handshake is under way.
        """
        while _readable(self._monitor):
            event, descriptor = _MONITOR_EVENT.unpack(self._monitor.recv_multipart()[0])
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
        """Cuts off a peer that sends much before it is admitted. ZMQ would keep it until the handshake times out."""
        if sys.platform != "linux" or not self._poll_is_due():
            return
        for descriptor in self._newcomers:
            # The descriptor is ZMQ's, and may have been closed or used again since. So this works on a copy of it,
            # and checks the port.
            with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTE_COUNTS.size)
                sent, received = _TCP_BYTE_COUNTS.unpack(info.ljust(_TCP_BYTE_COUNTS.size, b"\0"))
                is_stranger = sent <= _ZMQ_GREETING_BYTES and received > _HANDSHAKE_BYTES
                if is_stranger and copy.getsockname()[1] == self.port:
                    copy.shutdown(socket.SHUT_RDWR)

    def _poll_is_due(self) -> bool:
        """The more newcomers there are, the rarer the polls, so that they can't keep the server's thread busy."""
        now = time.monotonic()
        if now < self._next_poll:
            return False
        self._next_poll = now + _HANDSHAKE_POLL_SECONDS * (
            1 + len(self._newcomers) // _NEWCOMERS_FOR_EACH_POLL_INTERVAL
        )
        return True


def _readable(source: "zmq.Socket[bytes]") -> bool:
    return bool(source.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
