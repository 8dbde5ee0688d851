"""The process's connections: bounded pools that no thread or loop owns, and that a forked child lets go of."""

import contextlib
import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import zmq

from transfer_queue.client.workers import CORES
from transfer_queue.errors import TimedOut
from transfer_queue.wire.info import Endpoint
from transfer_queue.wire.stream import PROTOCOL, Stream

Socket = zmq.Socket[bytes]

# A wait for a reply is cut into slices of this length, to notice that the server has been reported dead.
SLICE = 0.1


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)
R = TypeVar("R")

close_after_fork: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def _let_go_after_fork() -> None:
    """A child that kept its parent's streams would hide the parent's death, and its mappings a unit's."""
    for inherited in list(close_after_fork):
        inherited.close()


os.register_at_fork(after_in_child=_let_go_after_fork)


def open_stream(address: tuple[str, int] | str, endpoint: Endpoint, check: Callable[[], None]) -> Stream:
    stream = Stream(address, timeout=2.0)
    close_after_fork.add(stream)
    try:
        stream.greet(endpoint.token)
        stream.socket.settimeout(SLICE)
        stream.expect_admission(receive(stream, check), endpoint)
    except BaseException:
        stream.close()
        raise
    return stream


def receive(stream: Stream, check: Callable[[], None]) -> bytes:
    """`check` raises when it is time to stop waiting."""
    while True:
        try:
            return stream.receive()
        except TimeoutError as error:
            if error.errno:  # the connection's, not the slice's
                raise
        check()


class _Context(zmq.Context[Socket]):
    """Has its own `instance`, which pyzmq renews after a fork."""

    _instance = None


def open_dealer(endpoint: Endpoint) -> Socket:
    context = _Context.instance(io_threads=max(1, min(8, CORES // 2)))
    context.max_sockets = 1 << 15
    dealer = context.socket(zmq.DEALER)
    dealer.linger, dealer.rcvtimeo = 0, int(SLICE * 1000)
    dealer.plain_username, dealer.plain_password = PROTOCOL, endpoint.token.encode()
    dealer.ipv6 = ":" in endpoint.host
    dealer.connect(f"tcp://{endpoint.address}")
    return dealer


def receive_frame(dealer: Socket, check: Callable[[], None]) -> bytes:
    while True:
        try:
            return dealer.recv()
        except zmq.Again:
            check()


def ask(line: Stream | Socket, payload: bytes, check: Callable[[], None]) -> bytes:
    if isinstance(line, Stream):
        line.send(payload)
        return receive(line, check)
    line.send(payload, 0, copy=len(payload) < 1 << 20)
    return receive_frame(line, check)


class Pool(Generic[C]):
    """A connection serves one request at a time. One that fails is closed, so no reply ever arrives late."""

    def __init__(self, size: int) -> None:
        self._idle: list[C] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._closed = False
        for _ in range(size):
            self._permits.put(None)

    def use(self, connect: Callable[[], C], action: Callable[[C], R], check: Callable[[], None]) -> R:
        while True:
            try:
                self._permits.get(timeout=SLICE)
                break
            except queue.Empty:
                check()
        connection = None
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = connect()
            result = action(connection)
            self._idle.append(connection)
            connection = None
            return result
        finally:
            if connection is not None:
                connection.close()
            self._permits.put(None)
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()


def until(timeout: float, what: object) -> Callable[[], None]:
    """A check that fails after this long."""
    deadline = time.monotonic() + timeout

    def check() -> None:
        if time.monotonic() > deadline:
            raise TimedOut(f"{what} did not answer within {timeout:.3g} s")

    return check
