"""A process's standing with the controller: its calls, and the clean-up that rides on them.

When the lifeline breaks, it is made again and the calls in flight are repeated; each takes effect once. A call that is
given up leaves an `Abort`, which the controller reads before any later call. So it lands before those, or never.
"""

import contextlib
import functools
import itertools
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import msgspec

from transfer_queue.client.deadline import GRACE, Deadline
from transfer_queue.client.lifeline import Lifeline, Link, Push
from transfer_queue.client.steps import Backoff, Bell, Op, Point, Sending, Wait, run
from transfer_queue.errors import (
    InvalidRequest,
    NotInitialized,
    OutcomeUnknown,
    OutOfResources,
    Paused,
    TransferQueueError,
    Unreachable,
)
from transfer_queue.net.pools import Disconnected
from transfer_queue.net.stream import Stream
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_NUMBER_BITS, MAX_CONTROLLER_MESSAGE
from transfer_queue.protocol.messages import decode_answer
from transfer_queue.protocol.values import encode, leave_pickled, load_pickled
from transfer_queue.runtime.workers import notifiers

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

_UNDOABLE = (m.Take, m.TakeStep)
_CHANGES = (m.Commit, m.Settle, m.Clear, m.ClearPartition, m.Reset, m.Seal, m.Configure, m.LoadSnapshot, m.Moved)


@functools.cache
def decoder(kind: Any, allow_pickle: bool) -> Callable[[Any], Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=load_pickled if allow_pickle else leave_pickled).decode


class _Broken(Exception):
    """The link that a call went by has ended."""


class _Mailbox(Bell):
    """For the answer to a call that may be parked. If it rings with no answer, the lifeline has broken."""

    answer: m.Answer | None = None


class _Call:
    def __init__(self, session: "Session", seq: int, request: m.Request) -> None:
        self._session = session
        self.seq = seq
        self.request = request
        self.sent_by: Link | None = None
        self.is_aborted = False
        self.is_over = False

    def abort(self) -> None:
        """From any thread."""
        if not self.is_aborted and not self.is_over:
            self._session.notify(m.Abort(self.seq))
            self.is_aborted = True


class Staging:
    """The extents that one put has written, or is writing, and has not committed. An error abandons them."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.extents: list[m.StoredExtent] = []

    def __enter__(self) -> "Staging":
        # Weakly, in case a KeyboardInterrupt skips `__exit__`: the controller then asks, and hears that they are free.
        self._session.stagings[id(self)] = weakref.ref(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abandon()  # the controller ignores this if the commit did happen
        self._session.stagings.pop(id(self), None)

    def abandon(self, first: int = 0) -> None:
        """The extents from this position on."""
        copies = [(extent.extent_key, unit_id) for extent in self.extents[first:] for unit_id in extent.units]
        self.extents = self.extents[:first]
        if copies:
            self._session.notify(m.Abandon(copies))


class Session:
    def __init__(self, controller: Endpoint, name: str, allow_pickle: bool = True) -> None:
        self.controller = controller
        self.pid = os.getpid()
        self.config: dict[str, Any] = {}
        self.roster: dict[int, m.UnitEntry] = {}
        self.on_roster: Callable[[], None] = lambda: None
        self.stagings: dict[int, weakref.ref[Staging]] = {}
        self._name = name
        self._allow_pickle = allow_pickle
        self._numbers = itertools.count(1)
        self._extent_numbers = itertools.count()
        self._mailboxes: dict[int, _Mailbox] = {}
        self._received: deque[int] = deque()
        self._timings: deque[tuple[Literal["put", "get"], float]] = deque(maxlen=256)
        self._notices: dict[int, m.Notice] = {}  # until a call that carried them is answered
        self._unflushed: deque[int] = deque()  # those of them that have not been sent on the lifeline
        self._flushes: dict[int, list[int]] = {}  # by the `seq` that they went under
        self._lifeline = Lifeline(controller, self)
        self._lifeline.start()

    @property
    def host(self) -> str:
        return self._lifeline.host

    @property
    def ended(self) -> TransferQueueError | None:
        return self._lifeline.ended

    @property
    def has_connected(self) -> bool:
        return self._lifeline.link is not None

    @property
    def is_up(self) -> bool:
        link = self._lifeline.link
        return link is not None and not link.broken and not self._lifeline.ended

    @property
    def _link(self) -> Link | None:
        return self._lifeline.link

    def connect(self, timeout: float) -> None:
        run(self._lifeline.await_link(time.monotonic() + timeout))

    def await_link(self, deadline: Deadline) -> Op[Link]:
        """However short the timeout, there is time to connect."""
        return self._lifeline.await_link(deadline.at if deadline.seconds >= GRACE else deadline.last_moment)

    @property
    def client(self) -> int:
        """This client's id, once it has connected."""
        assert self._link is not None
        return self._link.client

    def new_key(self) -> int:
        return self.client << EXTENT_NUMBER_BITS | next(self._extent_numbers)

    def new_number(self) -> int:
        """For a hold or a ticket."""
        return next(self._numbers)

    def record_time(self, operation: Literal["put", "get"], started: float) -> None:
        self._timings.append((operation, time.monotonic() - started))

    def close(self) -> None:
        if self.pid != os.getpid() or isinstance(self.ended, NotInitialized):
            return
        self._flush()
        if link := self._link:
            link.send(m.Goodbye())
        self._lifeline.end(NotInitialized("the client is closed; call tq.init() again"))
        if link:
            with contextlib.suppress(OSError):
                link.stream.socket.shutdown(socket.SHUT_WR)
            link.streams.close()

    # Calls

    def call(self, request: m.Request, reply: "TypeForm[T]", deadline: Deadline) -> Op[T]:
        call = _Call(self, next(self._numbers), request)
        try:
            answer = yield from self._until_answered(call, deadline)
            if answer.failure is None:
                result: T = decoder(cast(Any, reply), self._allow_pickle)(answer.body)
                if isinstance(request, _UNDOABLE):
                    yield Point.HANDOVER
        except BaseException as error:
            if call.sent_by:
                call.abort()
                if isinstance(error, Unreachable) and isinstance(request, _CHANGES):
                    raise OutcomeUnknown(f"the {type(request).__name__.lower()} was not confirmed: {error}") from error
            raise
        finally:
            call.is_over = True
            self._mailboxes.pop(call.seq, None)
            self._received.append(call.seq)
        if answer.failure:
            raise answer.failure.error()
        return result

    def _until_answered(self, call: _Call, deadline: Deadline) -> Op[m.Answer]:
        tries = None
        while True:
            link = self._link
            if link is None or link.broken or self.ended:
                link = yield from self._await_link_for(call, deadline)
            if call.sent_by and call.sent_by.memory != link.memory and isinstance(call.request, _CHANGES):
                raise Unreachable(f"{self.controller!r} was out of reach for so long that it has forgotten the call")
            yield Sending(call.abort)
            try:
                answer = yield from self._attempt(link, call, deadline)
            except _Broken:
                if deadline.is_overdue:
                    raise Unreachable(f"{self.controller!r} keeps losing the connection") from None
                continue
            if answer.failure is None or answer.failure.kind != Paused.__name__:
                return answer
            tries = tries or Backoff(deadline)
            if not (yield from tries.pause()):
                raise Unreachable(f"{self.controller!r} has paused; {answer.failure.message}")

    def _await_link_for(self, call: _Call, deadline: Deadline) -> Op[Link]:
        try:
            return (yield from self.await_link(deadline))
        except OutOfResources as error:
            if call.sent_by and isinstance(call.request, _CHANGES):  # its outcome is unknown
                raise Unreachable(str(error)) from error
            raise

    def _attempt(self, link: Link, call: _Call, deadline: Deadline) -> Op[m.Answer]:
        def check() -> None:
            if link.broken or self.ended:
                raise _Broken
            if deadline.is_overdue:
                raise Unreachable(f"{self.controller!r} does not answer")

        mailbox = self._mailboxes[call.seq] = _Mailbox()
        answer = self._exchange(link, call, deadline, check)
        if not answer.parked:
            return answer
        while not mailbox.has_rung:
            check()
            yield Wait(deadline.last_moment + 0.001, mailbox)
        if mailbox.answer is None:
            raise _Broken
        return mailbox.answer

    def _exchange(self, link: Link, call: _Call, deadline: Deadline, check: Callable[[], None]) -> m.Answer:
        # In this order: a call's `Abort` is noted before its `seq` is, and must not arrive after it.
        received = _drain(self._received)
        notices = self._notices.copy()
        carried = list(notices.values())
        if call.is_aborted:  # a restarted controller has forgotten the notice
            carried.append(m.Abort(call.seq))
        timings = _drain(self._timings)
        envelope = m.Call(link.client, link.number, call.seq, call.request, deadline.left, received, carried, timings)

        def send(stream: Stream) -> bytes:
            call.sent_by = link
            return stream.ask(payload, check)

        answer = None
        try:
            payload = _encoded(envelope)
            answer = decode_answer(link.streams.use(send, check))
        except Disconnected:
            link.replace()
            raise _Broken from None
        finally:
            if answer is None or not answer.seq:
                self._received.extend(received)
        if answer.failure and answer.failure.kind == Unreachable.__name__:  # the controller has given this link up
            link.replace()
            raise _Broken
        if answer.seq:
            self._forget_notices(notices)
        return answer

    # Notices

    def notify(self, notice: m.Notice) -> None:
        """Never blocks. The notice arrives before any later call is served."""
        if self.pid != os.getpid() or self.ended:
            return
        number = next(self._numbers)
        self._notices[number] = notice
        self._unflushed.append(number)
        with contextlib.suppress(OutOfResources):  # as at exit; the lifeline's thread or `close` then sends it
            notifiers.submit(self._flush)

    def _forget_notices(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._notices.pop(number, None)

    def _flush(self) -> None:
        """Sends the notices that no call has happened to carry."""
        link = self._link
        if link is None or link.broken or not self._unflushed:
            return
        notices = {number: self._notices.get(number) for number in _drain(self._unflushed)}
        carried = [notice for notice in notices.values() if notice is not None]
        if carried:
            seq = next(self._numbers)
            self._flushes[seq] = list(notices)
            link.send(m.Call(link.client, link.number, seq, m.Ping(), 0, notices=carried))

    # What the lifeline's thread calls

    def hello(self, host: str, client: int | None) -> m.Hello:
        return m.Hello(self._name, host, self.pid, client, next(self._extent_numbers))

    def on_welcome(self, welcome: m.Welcome) -> None:
        self.config = welcome.config
        self.on_push(welcome.roster)

    def on_push(self, push: Push) -> None:
        match push:
            case m.Answer(seq=0):  # the controller has paused, and refused a flush
                self._flushes.clear()
            case m.Answer():
                self._forget_notices(self._flushes.pop(push.seq, ()))
                if mailbox := self._mailboxes.get(push.seq):
                    mailbox.answer = push
                    mailbox.ring()
            case m.Roster():
                self.roster = {member.unit_id: member for member in push.units}
                self.on_roster()
            case m.StillWriting():
                self._abandon_unless_staged(push.copies)
            case m.Goodbye():
                self._lifeline.end(Unreachable(f"the deployment of {self.controller!r} has been shut down"))

    def on_idle(self) -> None:
        """Sends again whatever a refusal, a broken link or an interrupt has left unsent."""
        if not self._flushes:
            self._unflushed.extend(self._notices.copy())
            self._flush()

    def on_break(self) -> None:
        self._flushes.clear()
        for mailbox in self._mailboxes.copy().values():
            mailbox.ring()

    def _abandon_unless_staged(self, copies: list[m.ExtentCopy]) -> None:
        staged: set[int] = set()
        for reference in self.stagings.copy().values():
            if staging := reference():
                staged.update(extent.extent_key for extent in staging.extents)
        if unwanted := [(key, unit_id) for key, unit_id in copies if key not in staged]:
            self.notify(m.Abandon(unwanted))


def _encoded(call: m.Call) -> bytes:
    try:
        payload = encode(call)
    except (TypeError, OverflowError, UnicodeEncodeError) as error:
        raise InvalidRequest(f"an argument can't be sent: {error}") from error
    if len(payload) > MAX_CONTROLLER_MESSAGE:
        raise InvalidRequest(f"the call's keys, tags and shapes pass {MAX_CONTROLLER_MESSAGE:,} bytes; split it")
    return payload


def _drain(items: "deque[T]") -> list[T]:
    drained = []
    while items:
        try:
            drained.append(items.popleft())
        except IndexError:  # another thread took the last
            break
    return drained
