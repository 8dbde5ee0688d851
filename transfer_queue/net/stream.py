"""A stream is a TCP or unix connection that carries messages, each with its length in front.

The caller's first message is a greeting: the protocol's version and the server's token. The server answers with an
empty message if it lets the caller in, and otherwise with the reason why not.
"""

import hmac
import socket
import time
from collections.abc import Callable

from transfer_queue.errors import Refused
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import HEADER, framed
from transfer_queue.protocol.limits import PROTOCOL_VERSION
from transfer_queue.runtime.fork import close_after_fork

PROTOCOL = f"tq/{PROTOCOL_VERSION}".encode()
MAX_GREETING = 256

# A check is a function that raises when it is time to stop waiting. Every wait on a socket is cut into slices of this
# many seconds, and calls its check after each.
Check = Callable[[], None]
SLICE = 0.1
_CONNECT_SLICE = 0.5

_FIRST_READ_BYTES = 1 << 16
_LATER_READ_BYTES = 1 << 18
_SHOWN_PROTOCOL_BYTES = 16

# With these, the kernel notices a vanished host in about 30 s, even while Python is stopped or busy.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 4, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 30_000}


def within(seconds: float) -> Check:
    """A check that raises TimeoutError once this long has passed."""
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer came within {seconds:.3g} s")

    return check


def objection(protocol: bytes, token: bytes, expected: str) -> str | None:
    """Returns why a caller with this greeting is not let in, or None if it is."""
    if not hmac.compare_digest(token, expected.encode()):
        return "the token is wrong"
    if protocol != PROTOCOL:
        theirs = protocol[:_SHOWN_PROTOCOL_BYTES].decode(errors="replace")
        return f"it speaks {PROTOCOL.decode()}, not {theirs}: install one version"
    return None


def tune_tcp(connection: socket.socket) -> None:
    """Makes small messages leave at once, and makes the kernel probe a silent peer."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class Stream:
    """The calling end. Its methods raise OSError when the connection fails, and whatever `check` raises."""

    def __init__(self, address: tuple[str, int] | str, check: Check) -> None:
        """The address is a host and a port, or the name of an abstract unix socket."""
        self.socket = _connect(address, check)
        self.socket.settimeout(SLICE)
        self._buffer = bytearray()
        close_after_fork.add(self)

    def greet(self, server: Endpoint, check: Check) -> None:
        objected = self.ask(PROTOCOL + b" " + server.token.encode(), check)
        if objected:
            raise Refused(f"{server} refused the connection: {objected.decode(errors='replace')}")

    def ask(self, payload: bytes, check: Check) -> bytes:
        self.send(payload, check)
        return self.receive(check)

    def send(self, payload: bytes, check: Check) -> None:
        unsent = memoryview(framed(payload))
        while unsent:
            try:
                sent = self.socket.send(unsent)
                unsent = unsent[sent:]
            except TimeoutError as error:
                _end_slice(error, check)

    def receive(self, check: Check) -> bytes:
        buffer = self._buffer
        if not buffer:
            data = self._read(_FIRST_READ_BYTES, check)
            if _end_of_message(data) == len(data):  # Usually one read brings exactly one message.
                return data[HEADER.size :]
            buffer += data
        while len(buffer) < _end_of_message(buffer):
            buffer += self._read(_LATER_READ_BYTES, check)
        end = _end_of_message(buffer)
        with memoryview(buffer) as view:
            payload = bytes(view[HEADER.size : end])
        del buffer[:end]
        return payload

    def close(self) -> None:
        self.socket.close()

    def _read(self, most: int, check: Check) -> bytes:
        while True:
            try:
                data = self.socket.recv(most)
            except TimeoutError as error:
                _end_slice(error, check)
                continue
            if not data:
                raise ConnectionResetError("the server closed the connection")
            return data


def dial(server: Endpoint, check: Check, on_this_host: bool = False) -> Stream:
    """Connects and shows the token. Raises Refused if the server objects, and OSError if it can't be reached."""
    address: tuple[str, int] | str = server.stream_address
    if on_this_host:
        address = server.local
    stream = Stream(address, check)
    try:
        stream.greet(server, check)
    except BaseException:
        stream.close()
        raise
    return stream


def _connect(address: tuple[str, int] | str, check: Check) -> socket.socket:
    while True:
        try:
            if isinstance(address, str):
                return _connect_unix(address)
            connection = socket.create_connection(address, _CONNECT_SLICE)
            tune_tcp(connection)
            return connection
        except TimeoutError:
            pass
        except BlockingIOError:  # A unix socket's server is stopped, and its backlog is full.
            time.sleep(SLICE)
        check()


def _connect_unix(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(_CONNECT_SLICE)
        connection.connect("\0" + name)
    except OSError:
        connection.close()
        raise
    return connection


def _end_of_message(data: bytes | bytearray) -> int:
    """How many bytes the first message takes, as far as can be told yet."""
    if len(data) < HEADER.size:
        return HEADER.size
    size: int = HEADER.unpack_from(data)[0]
    return HEADER.size + size


def _end_slice(error: TimeoutError, check: Check) -> None:
    if error.errno is not None:  # The connection itself has timed out, and not just this slice.
        raise error
    check()
