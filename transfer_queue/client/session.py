"""A process's standing with the controller.

Calls go over ZMQ, or on the controller's host over plain streams. The lifeline, another stream, tells each side
that the other has gone, and brings the answers to parked calls. When it breaks, it is made again and the calls in
flight are repeated; each takes effect once.
"""

import contextlib
import functools
import ipaddress
import itertools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import msgspec

from transfer_queue.client.channels import Pool, Socket, ask, open_dealer, open_stream, receive, until
from transfer_queue.client.steps import Op, Point, Wait
from transfer_queue.client.workers import steppers
from transfer_queue.errors import (
    InvalidRequest,
    NotInitialized,
    OutcomeUnknown,
    Refused,
    TransferQueueError,
    Unreachable,
)
from transfer_queue.wire import messages as m
from transfer_queue.wire.info import Endpoint
from transfer_queue.wire.limits import INLINE_BYTES, MAX_CONTROLLER_MESSAGE, SERIAL_BITS
from transfer_queue.wire.stream import Stream, decode_answer
from transfer_queue.wire.values import encode, leave_pickled, load_pickled

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

# The controller reports a timeout itself, with the reason; this is how much longer we give it.
GRACE = 1.0
_POOL_SIZE = 8
_UNDOABLE = (m.Take, m.TakeShard)
_CHANGES = (m.Commit, m.Settle, m.Clear, m.ClearPartition, m.Reset, m.Seal, m.Configure, m.Restore, m.Moved)

_decode_push = msgspec.msgpack.Decoder(m.Answer | m.Roster | m.Goodbye).decode
_decode_welcome = msgspec.msgpack.Decoder(m.Welcome, ext_hook=leave_pickled).decode


@functools.cache
def decoder(kind: Any, allow_pickle: bool) -> Callable[[Any], Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=load_pickled if allow_pickle else leave_pickled).decode


class _Broken(Exception):
    """The lifeline that a call went by has ended."""


class _Link:
    def __init__(self, stream: Stream, welcome: m.Welcome, memory: int) -> None:
        self.stream, self.client, self.number = stream, welcome.client, welcome.link
        self.memory = memory  # changes when the controller no longer remembers this client's calls
        self.dealers: Pool[Socket] = Pool(_POOL_SIZE)
        self.streams: Pool[Stream] = Pool(_POOL_SIZE)
        self.sending = threading.Lock()
        self.broken = False

    def close_pools(self) -> None:
        self.dealers.close()
        self.streams.close()


class _Mailbox:
    """For the answer to a call that may be parked. None means that the lifeline broke."""

    filled = False
    answer: m.Answer | None = None
    bell: "Future[None] | None" = None  # made only if the call is parked

    def fill(self, answer: m.Answer | None) -> None:
        if not self.filled:
            self.answer, self.filled = answer, True
            if self.bell:
                self.bell.set_result(None)


class Session:
    def __init__(self, controller: Endpoint, name: str, allow_pickle: bool = True) -> None:
        self.controller, self.pid = controller, os.getpid()
        self.config: dict[str, Any] = {}
        self.roster: dict[int, m.Member] = {}
        self.on_roster: Callable[[], None] = lambda: None
        self.host = ""  # the address by which this process reaches the controller
        self.may_use_streams = True
        self.ended: TransferQueueError | None = None
        self._name, self._allow_pickle = name, allow_pickle
        self._link: _Link | None = None
        self._changed = threading.Condition()
        self._trouble = "no answer"
        self._seqs, self._serials = itertools.count(1), itertools.count()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._received: deque[int] = deque()
        self._timings: deque[tuple[Literal["put", "get"], float]] = deque(maxlen=256)
        self._notices: dict[int, m.Notice] = {}
        self._flushes: dict[int, list[int]] = {}
        threading.Thread(target=self._keep_lifeline, name="tq-lifeline", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._link is not None and not self._link.broken and not self.ended

    def connect(self, timeout: float) -> int:
        """Returns this client's id."""
        return self._await_link(time.monotonic() + timeout).client

    def new_key(self, client: int) -> int:
        return client << SERIAL_BITS | next(self._serials)

    def new_hold(self) -> int:
        return next(self._seqs)

    def record_time(self, operation: Literal["put", "get"], started: float) -> None:
        self._timings.append((operation, time.monotonic() - started))

    def call(self, request: m.Request, reply: "TypeForm[T]", timeout: float) -> Op[T]:
        seq, deadline = next(self._seqs), time.monotonic() + timeout
        sent_by: _Link | None = None
        try:
            while True:
                link = self._await_link(deadline if timeout >= GRACE else deadline + GRACE)
                if sent_by and sent_by.memory != link.memory and isinstance(request, _CHANGES):
                    raise Unreachable(
                        f"{self.controller!r} was out of reach for so long that it has forgotten the call"
                    )
                sent_by = link
                try:
                    answer = yield from self._attempt(link, seq, request, deadline)
                    break
                except _Broken:
                    continue
            if answer.failure is None:
                result: T = decoder(cast(Any, reply), self._allow_pickle)(answer.body)
                if isinstance(request, _UNDOABLE):
                    yield Point.HANDOVER
        except BaseException as error:
            if sent_by:
                self.notify(m.Abort(seq))
                if isinstance(error, Unreachable) and isinstance(request, _CHANGES):
                    raise OutcomeUnknown(f"the {type(request).__name__.lower()} was not confirmed: {error}") from error
            raise
        finally:
            self._mailboxes.pop(seq, None)
        self._received.append(seq)
        if answer.failure:
            raise answer.failure.error()
        return result

    def notify(self, notice: m.Notice) -> None:
        """Never blocks. The notice arrives before any later call is served."""
        if self.pid == os.getpid() and not self.ended:
            self._notices[next(self._seqs)] = notice
            with contextlib.suppress(RuntimeError):  # no new thread at exit; `close` sends it
                steppers.submit(self._flush)

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        self._flush()
        self._end(NotInitialized("the client is closed; call tq.init() again"))
        if link := self._link:
            self._send(link, m.Goodbye())
            with contextlib.suppress(OSError):
                link.stream.socket.shutdown(socket.SHUT_WR)
            link.close_pools()

    # Calls

    def _await_link(self, deadline: float) -> _Link:
        if not self.is_up:
            with self._changed:
                self._changed.wait_for(lambda: self.is_up or self.ended, min(deadline - time.monotonic(), 1e6))
        link = self._link
        if self.ended:
            raise type(self.ended)(str(self.ended))
        if link is None or (link.broken and time.monotonic() >= deadline):
            raise Unreachable(f"{self.controller!r} can't be reached: {self._trouble}")
        return link

    def _attempt(self, link: _Link, seq: int, request: m.Request, deadline: float) -> Op[m.Answer]:
        def check() -> None:
            if link.broken or self.ended:
                raise _Broken
            if time.monotonic() > deadline + GRACE:
                raise Unreachable(f"{self.controller!r} does not answer")

        mailbox = self._mailboxes[seq] = _Mailbox()
        call, notices = self._envelope(link, seq, request, deadline - time.monotonic())
        try:
            payload = encode(call)
        except (TypeError, OverflowError, UnicodeEncodeError) as error:
            raise InvalidRequest(f"an argument can't be sent: {error}") from error
        if len(payload) > MAX_CONTROLLER_MESSAGE:
            raise InvalidRequest(f"the call's keys, tags and shapes pass {MAX_CONTROLLER_MESSAGE:,} bytes; split it")
        answer = decode_answer(self._exchange(link, payload, check))
        if answer.failure and answer.failure.kind == Unreachable.__name__:
            self._break(link)
            raise _Broken
        for number in notices if answer.seq else ():
            self._notices.pop(number, None)
        if not answer.parked:
            return answer
        bell = Future[None]()
        bell.set_running_or_notify_cancel()
        mailbox.bell = bell
        while not mailbox.filled:
            check()
            yield Wait(deadline + GRACE + 0.001, bell)
        if mailbox.answer is None:
            raise _Broken
        return mailbox.answer

    def _exchange(self, link: _Link, payload: bytes, check: Callable[[], None]) -> bytes:
        """On the controller's own host a small call takes a plain stream, which wakes half as many threads."""
        at = self.controller
        if not (self.may_use_streams and self.host == at.host and len(payload) <= INLINE_BYTES):
            return link.dealers.use(lambda: open_dealer(at), lambda line: ask(line, payload, check), check)
        try:
            return link.streams.use(
                lambda: open_stream(at.stream_address, at, check), lambda line: ask(line, payload, check), check
            )
        except Unreachable:
            raise
        except OSError:
            self._break(link)
            raise _Broken from None

    def _envelope(self, link: _Link, seq: int, request: m.Request, timeout: float) -> tuple[m.Call, list[int]]:
        notices = self._notices.copy()
        received, timings = _drain(self._received), _drain(self._timings)
        call = m.Call(link.client, link.number, seq, request, timeout, received, [*notices.values()], timings)
        return call, [*notices]

    def _flush(self) -> None:
        if self._notices and (link := self._link) and not link.broken:
            seq = next(self._seqs)
            call, self._flushes[seq] = self._envelope(link, seq, m.Ping(), 0)
            self._send(link, call)

    def _send(self, link: _Link, message: m.Message) -> None:
        try:
            with link.sending:
                link.stream.send(encode(message))
        except OSError:
            self._break(link)

    # The lifeline

    def _break(self, link: _Link) -> None:
        link.broken = True
        with contextlib.suppress(OSError):
            link.stream.socket.shutdown(socket.SHUT_RDWR)

    def _end(self, reason: TransferQueueError) -> None:
        with self._changed:
            self.ended = self.ended or reason
            self._changed.notify_all()

    def _keep_lifeline(self) -> None:
        pause = 0.01
        while not self.ended:
            try:
                link = self._open_link()
            except Refused as error:
                self._end(error)
            except OSError as error:
                self._trouble = error.strerror or str(error)
                time.sleep(pause := min(2 * pause, 0.25))
            else:
                pause, self._trouble = 0.01, "the connection was lost"
                self._listen(link)
        self.roster = {}
        self.on_roster()

    def _open_link(self) -> _Link:
        check, old = until(30.0, self.controller), self._link
        stream = open_stream(self.controller.stream_address, self.controller, check)
        try:
            host = stream.socket.getsockname()[0]
            host = self.host = self.controller.host if ipaddress.ip_address(host).is_loopback else host
            stream.send(encode(m.Hello(self._name, host, self.pid, old.client if old else None, next(self._serials))))
            welcome = _decode_welcome(receive(stream, check))
            stream.socket.settimeout(5.0)
        except BaseException:
            stream.close()
            raise
        self.config = welcome.config
        self._adopt(welcome.roster)
        with self._changed:
            self._link = link = _Link(stream, welcome, (old.memory if old else 0) + (not welcome.remembered))
            self._changed.notify_all()
        return link

    def _adopt(self, roster: m.Roster) -> None:
        self.roster = {member.serial: member for member in roster.units}
        self.on_roster()

    def _listen(self, link: _Link) -> None:
        def check() -> None:
            if self.ended:
                raise ConnectionAbortedError

        self._flush()
        with contextlib.suppress(OSError):
            while not self.ended:
                self._on_push(_decode_push(receive(link.stream, check)))
        link.broken = True
        link.stream.close()
        link.close_pools()
        self._flushes.clear()
        for seq in list(self._mailboxes):
            self._deliver(seq, None)

    def _on_push(self, push: m.Answer | m.Roster | m.Goodbye) -> None:
        if isinstance(push, m.Roster):
            self._adopt(push)
        elif isinstance(push, m.Goodbye):
            self._end(Unreachable(f"the deployment of {self.controller!r} has been shut down"))
        else:
            for number in self._flushes.pop(push.seq, ()):
                self._notices.pop(number, None)
            self._deliver(push.seq, push)

    def _deliver(self, seq: int, answer: m.Answer | None) -> None:
        if mailbox := self._mailboxes.get(seq):
            mailbox.fill(answer)


def _drain(items: "deque[T]") -> list[T]:
    drained = []
    while items:
        try:
            drained.append(items.popleft())
        except IndexError:  # another thread took the last
            break
    return drained
