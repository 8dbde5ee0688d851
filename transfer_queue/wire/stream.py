"""Length-prefixed messages on a plain socket, and the greeting that opens one."""

import hmac
import socket
import struct

import msgspec

from transfer_queue.errors import Refused
from transfer_queue.wire.limits import PROTOCOL_VERSION
from transfer_queue.wire.messages import Answer

HEADER = struct.Struct("<I")
PROTOCOL = f"tq/{PROTOCOL_VERSION}".encode()
MAX_GREETING = 256

decode_answer = msgspec.msgpack.Decoder(Answer).decode


def objection(protocol: bytes, token: bytes, expected: str) -> str | None:
    """Why a peer is not let in."""
    if not hmac.compare_digest(token, expected.encode()):
        return "the token is wrong"
    if protocol != PROTOCOL:
        return f"it speaks {PROTOCOL.decode()}, not {protocol[:16].decode(errors='replace')}: install one version"
    return None


def framed(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload


def tune_tcp(connection: socket.socket) -> None:
    """The kernel notices a vanished host in about 30 s, even while Python is stopped or busy."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 4), ("TCP_KEEPCNT", 5), ("TCP_USER_TIMEOUT", 30_000)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class Stream:
    """The calling end. A receive that times out can be tried again."""

    def __init__(self, address: tuple[str, int] | str, timeout: float) -> None:
        self._buffer = bytearray()
        if isinstance(address, str):
            self.socket = socket.socket(socket.AF_UNIX)
            try:
                self.socket.settimeout(timeout)
                self.socket.connect("\0" + address)
            except OSError:
                self.socket.close()
                raise
        else:
            self.socket = socket.create_connection(address, timeout)
            tune_tcp(self.socket)

    def greet(self, token: str) -> None:
        self.send(PROTOCOL + b" " + token.encode())

    def expect_admission(self, reply: bytes, server: object) -> None:
        if reply:
            raise Refused(f"{server} refused the connection: {reply.decode(errors='replace')}")

    def send(self, payload: bytes) -> None:
        self.socket.sendall(framed(payload))

    def receive(self) -> bytes:
        buffer = self._buffer
        if not buffer:
            data = self.socket.recv(1 << 16)
            if len(data) >= HEADER.size and len(data) == HEADER.size + HEADER.unpack_from(data)[0]:
                return data[HEADER.size :]
            buffer += data
        while len(buffer) < HEADER.size or len(buffer) < (end := HEADER.size + HEADER.unpack_from(buffer)[0]):
            data = self.socket.recv(1 << 18)
            if not data:
                raise ConnectionResetError("the server closed the connection")
            buffer += data
        payload = bytes(buffer[HEADER.size : end])
        del buffer[:end]
        return payload

    def close(self) -> None:
        self.socket.close()
