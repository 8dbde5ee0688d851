"""The stream that tells a client and the controller that the other has gone, and that brings what is pushed."""

import contextlib
import ipaddress
import logging
import socket
import threading
import time
from typing import Protocol

import msgspec

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.steps import Bell, Op, Wait
from transfer_queue.errors import OutOfResources, Refused, TransferQueueError, Unreachable
from transfer_queue.net.pools import Pool, diagnosed
from transfer_queue.net.stream import Check, Stream, dial
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.values import encode, leave_pickled
from transfer_queue.runtime.threads import supervised

Push = m.Answer | m.Roster | m.StillWriting | m.Goodbye

_POOL_SIZE = 8
_WELCOME_SECONDS = 30.0
_SEND_SECONDS = 5.0
_IDLE_SECONDS = 1.0

_decode_push = msgspec.msgpack.Decoder(Push).decode
_decode_welcome = msgspec.msgpack.Decoder(m.Welcome | m.Answer, ext_hook=leave_pickled).decode


class Link:
    """One lifeline, and the streams that carry calls for as long as it lasts."""

    def __init__(self, controller: Endpoint, stream: Stream, welcome: m.Welcome, memory: int) -> None:
        self.stream = stream
        self.client = welcome.client
        self.number = welcome.link
        self.memory = memory  # changes when the controller no longer remembers this client's calls
        self.streams = Pool(_POOL_SIZE, controller, lambda check: dial(controller, check))
        self.broken = False
        self._sending = threading.Lock()

    def send(self, message: m.Message) -> None:
        deadline = Deadline(_SEND_SECONDS)
        try:
            with self._sending:
                self.stream.send(encode(message), lambda: deadline.check("the controller"))
        except OSError:
            self.replace()

    def replace(self) -> None:
        """Makes the lifeline's thread open another. The controller sees no end of this one, so leases are kept."""
        self.broken = True
        with contextlib.suppress(OSError):
            self.stream.socket.shutdown(socket.SHUT_RD)


class Listener(Protocol):
    """Is called on the lifeline's thread."""

    def hello(self, host: str, client: int | None) -> m.Hello: ...
    def on_welcome(self, welcome: m.Welcome) -> None: ...
    def on_push(self, push: Push) -> None: ...
    def on_idle(self) -> None: ...
    def on_break(self) -> None: ...


class Lifeline:
    """Keeps a link to the controller, making it anew whenever it breaks."""

    def __init__(self, controller: Endpoint, listener: Listener) -> None:
        self._controller = controller
        self._listener = listener
        self.link: Link | None = None
        self.host = ""  # the address by which this process reaches the controller
        self.ended: TransferQueueError | None = None
        self._trouble: BaseException | str = "no answer"
        self._troubled_at = 0.0
        self._changed = Bell()

    def start(self) -> None:
        supervised("tq-lifeline", self._keep, self._on_crash)

    def end(self, reason: TransferQueueError) -> None:
        self.ended = self.ended or reason
        self._announce()

    def await_link(self, until: float) -> Op[Link]:
        tried_at = time.monotonic()
        while True:
            changed = self._changed
            link = self.link
            if self.ended:
                raise type(self.ended)(str(self.ended))
            if link is not None and not link.broken:
                return link
            if isinstance(self._trouble, OutOfResources) and self._troubled_at > tried_at:
                raise OutOfResources(str(self._trouble))
            if time.monotonic() >= until:
                raise Unreachable(f"{self._controller!r} can't be reached: {self._trouble}")
            yield Wait(until, changed)

    def _announce(self) -> None:
        rung = self._changed
        self._changed = Bell()
        rung.ring()

    def _note_trouble(self, trouble: BaseException | str) -> None:
        self._troubled_at = time.monotonic()
        self._trouble = trouble
        if isinstance(trouble, OutOfResources):
            self._announce()

    def _on_crash(self, error: BaseException) -> None:
        self.end(TransferQueueError(f"the connection to {self._controller!r} has failed for good: {error!r}"))

    def _keep(self) -> None:
        pause = 0.01
        try:
            while not self.ended:
                try:
                    link = self._open()
                    pause = 0.01
                    self._listen(link)
                    continue
                except Refused as error:
                    self.end(error)
                except TransferQueueError as error:  # it is slow, or paused
                    self._note_trouble(str(error))
                except OSError as error:
                    self._note_trouble(diagnosed(error, self._controller))
                except Exception as error:  # such as a MemoryError; the next link may fare better
                    logging.getLogger("transfer_queue").exception("the connection to %r failed", self._controller)
                    self._note_trouble(repr(error))
                pause = min(2 * pause, 0.25)
                time.sleep(pause)
        finally:
            if self.link is not None:
                self.link.stream.close()
            self._listener.on_push(m.Roster([]))  # so that the units' arenas are let go

    def _check_within(self, seconds: float) -> Check:
        deadline = Deadline(seconds)

        def check() -> None:
            if self.ended:
                raise ConnectionAbortedError
            deadline.check(self._controller)

        return check

    def _open(self) -> Link:
        old = self.link
        check = self._check_within(_WELCOME_SECONDS)
        stream = dial(self._controller, check)
        try:
            self.host = stream.socket.getsockname()[0]
            if ipaddress.ip_address(self.host).is_loopback:
                self.host = self._controller.host
            stream.send(encode(self._listener.hello(self.host, old.client if old else None)), check)
            welcome = _decode_welcome(stream.receive(check))
            if isinstance(welcome, m.Answer):
                assert welcome.failure
                raise welcome.failure.error()
            stream.socket.settimeout(_IDLE_SECONDS)  # an idle client need not wake at every slice
            self._listener.on_welcome(welcome)
        except BaseException:
            stream.close()
            raise
        memory = old.memory if old else 0
        if not welcome.remembered:
            memory += 1
        self.link = Link(self._controller, stream, welcome, memory)
        if old is not None:
            old.stream.close()
        self._trouble = "the connection was lost"
        self._announce()
        return self.link

    def _listen(self, link: Link) -> None:
        def check() -> None:
            if self.ended or link.broken:
                raise ConnectionAbortedError
            self._listener.on_idle()

        try:
            with contextlib.suppress(OSError):
                self._listener.on_idle()
                while not self.ended:
                    self._listener.on_push(_decode_push(link.stream.receive(check)))
        finally:
            link.broken = True
            link.streams.close()
            self._listener.on_break()
