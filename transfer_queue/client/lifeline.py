"""The lifeline is a stream that a session keeps open to the controller.

Its end tells each side that the other has gone; the controller then takes back the session's leases. It also brings
what the controller pushes: the answers to parked calls, and each new roster of units.

A controller may move to another host. So while it is silent, the lifeline asks the units where it is (`guides.py`).
"""

import contextlib
import ipaddress
import logging
import socket
import threading
import time
from typing import Protocol

import msgspec

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Bell, Op, Sleep
from transfer_queue.client.guides import ask_guide, ask_guides, with_guides
from transfer_queue.errors import OutOfResources, Refused, TransferQueueError, Unreachable
from transfer_queue.net.pools import Pool, diagnosed
from transfer_queue.net.stream import Check, Stream, dial
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.tags import leave_pickled
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.threads import supervised

Push = m.Answer | m.Roster | m.StillWriting | m.Goodbye

_POOL_SIZE = 8
_WELCOME_SECONDS = 30.0
_SEND_SECONDS = 5.0
_IDLE_SECONDS = 1.0
_SILENT_AFTER = 1.5  # An idle lifeline carries a ping each second, if the controller has anywhere to move to.
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25

_decode_push = msgspec.msgpack.Decoder(Push | m.Ping).decode
_decode_welcome = msgspec.msgpack.Decoder(m.Welcome | m.Answer, ext_hook=leave_pickled).decode


class _Moved(Exception):
    """The controller is at a new address."""


class Link:
    """One lifeline, and the pool of streams that carry calls for as long as it lasts."""

    def __init__(self, controller: Endpoint, stream: Stream, welcome: m.Welcome, fresh_starts: int) -> None:
        self.stream = stream
        self.client = welcome.client
        self.number = welcome.link
        # How often the controller has met this session as a stranger. If two links differ in this, the controller has
        # forgotten the calls that went by the older one.
        self.fresh_starts = fresh_starts
        self.streams = Pool(_POOL_SIZE, controller, lambda check: dial(controller, check))
        self.broken = False
        self.awaits_ping = False
        self._sending = threading.Lock()

    def send(self, message: m.Message) -> None:
        """Sends a message on the lifeline itself. If that fails, the link is replaced."""
        deadline = Deadline(_SEND_SECONDS)
        try:
            with self._sending:
                self.stream.send(encode(message), lambda: deadline.check("the controller"))
        except OSError:
            self.replace()

    def replace(self) -> None:
        """Makes the lifeline's thread open another link. The controller sees no end of this one, so leases are kept."""
        self.broken = True
        with contextlib.suppress(OSError):
            self.stream.socket.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        """Lets the controller see the lifeline end."""
        with contextlib.suppress(OSError):
            self.stream.socket.shutdown(socket.SHUT_WR)
        self.streams.close()


class LifelineListener(Protocol):
    """What the lifeline needs of its session. These are all called on the lifeline's thread."""

    def hello(self, host: str, client: int | None) -> m.Hello:
        """Returns the first message of a new link. `client` is the id to resume, if there was a link before."""

    def on_welcome(self, welcome: m.Welcome) -> None:
        """The controller has accepted a new link, which no call has used yet."""

    def on_push(self, push: Push) -> None:
        """The controller has sent something."""

    def on_idle(self) -> None:
        """A link has just opened, or has brought nothing for a while."""

    def on_break(self) -> None:
        """The link has ended."""


class Lifeline:
    """Keeps a link to the controller on a thread of its own, and makes a new link whenever that one breaks."""

    def __init__(self, controller: Endpoint, listener: LifelineListener) -> None:
        self.controller = controller  # Where it was last known to be.
        self._heard_at = time.monotonic()
        self._guides_asked = 0
        self._listener = listener
        self.link: Link | None = None
        self.host = ""  # This process's own address, on the network by which it reaches the controller.
        self.ended: TransferQueueError | None = None
        self._trouble: BaseException | str = "no answer"  # Why there is no link.
        self._troubled_at = 0.0
        self._changed = Bell()

    def start(self) -> None:
        supervised("tq-lifeline", self._keep_linked, self._on_crash)

    def end(self, reason: TransferQueueError) -> None:
        """Stops for good. Every call from now on raises the first reason that was given."""
        self.ended = self.ended or reason
        self._wake_waiters()

    def working_link(self) -> Link | None:
        link = self.link
        if link is None or link.broken or self.ended:
            return None
        return link

    def await_link(self, until: float) -> Op[Link]:
        started = time.monotonic()
        while True:
            changed = self._changed  # This is read first, so that no change can slip in unnoticed before the sleep.
            link = self.link
            if self.ended:
                raise type(self.ended)(str(self.ended))
            if link is not None and not link.broken:
                return link
            # A shortage in this process, such as of file descriptors, won't pass by waiting for the controller.
            if isinstance(self._trouble, OutOfResources) and self._troubled_at > started:
                raise OutOfResources(str(self._trouble))
            if time.monotonic() >= until:
                raise Unreachable(f"{self.controller!r} can't be reached: {self._trouble}")
            yield Sleep(until, changed)

    def _wake_waiters(self) -> None:
        bell = self._changed
        self._changed = Bell()
        bell.ring()

    def _note_trouble(self, trouble: BaseException | str) -> None:
        self._troubled_at = time.monotonic()
        self._trouble = trouble
        if isinstance(trouble, OutOfResources):
            self._wake_waiters()

    def _on_crash(self, error: BaseException) -> None:
        self.end(TransferQueueError(f"the connection to {self.controller!r} has failed for good: {error!r}"))

    def _keep_linked(self) -> None:
        pause = _SHORTEST_PAUSE
        try:
            while not self.ended:
                try:
                    link = self._open()
                    pause = _SHORTEST_PAUSE
                    self._listen(link)
                except Exception as error:  # noqa: BLE001 - the next link may fare better
                    self._on_failure(error)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    time.sleep(pause)
        finally:
            if self.link is not None:
                self.link.stream.close()
            self._listener.on_push(m.Roster([]))  # With no units left, the session lets go of their arenas.

    def _on_failure(self, error: Exception) -> None:
        if isinstance(error, _Moved):
            return
        if self._ask_where(of_all=isinstance(error, Refused)):
            return
        if isinstance(error, Refused):  # The token or the version is wrong, and will stay so.
            self.end(error)
        elif isinstance(error, TransferQueueError):  # The controller is slow, or has paused.
            self._note_trouble(str(error))
        elif isinstance(error, OSError):
            self._note_trouble(diagnosed(error, self.controller))
        else:  # A MemoryError, for example.
            logging.getLogger("transfer_queue").exception("the connection to %r failed", self.controller)
            self._note_trouble(repr(error))

    def _ask_where(self, of_all: bool = False) -> bool:
        """Asks the next guide, or all of them, where the controller is. Returns whether it has moved."""
        guides = self.controller.guides
        if not guides or self.ended:
            return False
        if of_all:
            found = ask_guides(self.controller)
        else:
            self._guides_asked += 1
            found = ask_guide(self.controller, guides[self._guides_asked % len(guides)])
        if found is None:
            return False
        self.controller = found
        self._heard_at = time.monotonic()
        return True

    def _leave_if_moved(self) -> None:
        """A host that has vanished ends no connection, so waiting for an error would take too long."""
        is_silent = time.monotonic() > self._heard_at + _SILENT_AFTER
        if is_silent and self._ask_where():
            raise _Moved

    def _check_within(self, seconds: float) -> Check:
        deadline = Deadline(seconds)

        def check() -> None:
            if self.ended:
                raise ConnectionAbortedError
            self._leave_if_moved()
            deadline.check(self.controller)

        return check

    def _open(self) -> Link:
        old = self.link
        check = self._check_within(_WELCOME_SECONDS)
        stream = dial(self.controller, check)
        try:
            welcome = self._introduce(stream, check)
            stream.socket.settimeout(_IDLE_SECONDS)  # An idle client need not wake as often as a waiting call does.
            self._heard_at = time.monotonic()
            self.controller = with_guides(self.controller, welcome.roster)
            self._listener.on_welcome(welcome)
        except BaseException:
            stream.close()
            raise
        fresh_starts = 0
        if old is not None:
            fresh_starts = old.fresh_starts
        if not welcome.remembered:
            fresh_starts += 1
        self.link = Link(self.controller, stream, welcome, fresh_starts)
        # The old lifeline is closed only now, or the controller would take this process for dead.
        if old is not None:
            old.stream.close()
        self._trouble = "the connection was lost"
        self._wake_waiters()
        return self.link

    def _introduce(self, stream: Stream, check: Check) -> m.Welcome:
        """Says hello on a new lifeline. Returns the controller's welcome, or raises its refusal."""
        self.host = stream.socket.getsockname()[0]
        if ipaddress.ip_address(self.host).is_loopback:
            self.host = self.controller.host
        client = None
        if self.link is not None:
            client = self.link.client
        hello = self._listener.hello(self.host, client)
        reply: m.Welcome | m.Answer = _decode_welcome(stream.ask(encode(hello), check))
        if isinstance(reply, m.Answer):
            assert reply.failure
            raise reply.failure.error()
        return reply

    def _listen(self, link: Link) -> None:
        """Passes on what the controller pushes, until the link ends."""

        def check() -> None:
            if self.ended or link.broken:
                raise ConnectionAbortedError
            self._listener.on_idle()
            self._ping(link)
            self._leave_if_moved()

        try:
            with contextlib.suppress(OSError):
                self._listener.on_idle()
                while not self.ended:
                    self._pass_on(_decode_push(link.stream.receive(check)))
        finally:
            link.broken = True
            link.streams.close()
            self._listener.on_break()

    def _ping(self, link: Link) -> None:
        if self.controller.guides and not link.awaits_ping:
            link.awaits_ping = True
            link.send(m.Ping())

    def _pass_on(self, push: Push | m.Ping) -> None:
        assert self.link is not None
        self._heard_at = time.monotonic()
        if isinstance(push, m.Ping):
            self.link.awaits_ping = False
            return
        if isinstance(push, m.Roster):
            self.controller = with_guides(self.controller, push)
        self._listener.on_push(push)
