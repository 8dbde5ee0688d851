"""A process's standing with the controller: its calls, the clean-up that rides on them, and the units that it knows.

Each call has a number, its `seq`. When the link breaks, the lifeline makes another, and the calls in flight are sent
again under the same `seq`, so that each takes effect once. A call that is given up leaves an `Abort` notice, which the
controller reads before any later call. So a call that was given up lands before the later calls, or never.
"""

import contextlib
import functools
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

from transfer_queue.client.answers import body_decoder
from transfer_queue.client.deadline import GRACE, Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Backoff, Bell, Marker, Op, Sending, Sleep
from transfer_queue.client.lifeline import Lifeline, Link, Push
from transfer_queue.client.notices import Outbox, drain
from transfer_queue.config.settings import ClientSettings
from transfer_queue.errors import (
    InvalidRequest,
    NotInitialized,
    OutcomeUnknown,
    OutOfResources,
    Paused,
    TransferQueueError,
    Unreachable,
)
from transfer_queue.net.listening import own_addresses
from transfer_queue.net.pools import Disconnected
from transfer_queue.net.stream import Check, Stream
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_NUMBER_BITS, MAX_CONTROLLER_MESSAGE
from transfer_queue.protocol.messages import decode_answer
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.workers import notifiers

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from transfer_queue.client.unit_client import UnitClient

T = TypeVar("T")

CLOSED_MESSAGE = "the client is closed; call tq.init() again"

# An `Abort` undoes these requests even after they have been served.
_UNDOABLE = (m.Take, m.TakeStep)
# These change the store for good. If one has been sent and no answer comes, the caller gets OutcomeUnknown.
_CHANGES = (m.Commit, m.Settle, m.Clear, m.ClearPartition, m.Reset, m.Seal, m.Configure, m.LoadSnapshot)

_MOST_TIMINGS = 256
_MOST_PARTITIONS_REMEMBERED = 1024
_ONE_COPY = m.Wanted()
_JUST_AFTER = 0.001  # Seconds.
# A unit that the controller no longer hears from still gets this long to answer a request.
_SILENT_UNIT_SECONDS = 0.5


class _LinkBroken(Exception):
    """The link that a call went by has ended."""


class _Mailbox(Bell):
    """Receives the answer to a parked call. If it rings with no answer, the lifeline has broken."""

    answer: m.Answer | None = None


class _CallInFlight:
    def __init__(self, session: "Session", seq: int, request: m.Request) -> None:
        self._session = session
        self.seq = seq
        self.request = request
        self.sent_by: Link | None = None
        self.is_aborted = False
        self.is_over = False

    @property
    def may_have_changed_the_store(self) -> bool:
        return self.sent_by is not None and isinstance(self.request, _CHANGES)

    def was_forgotten_by(self, link: Link) -> bool:
        """Whether sending the call again on this link could change the store a second time."""
        if self.sent_by is None or self.sent_by.fresh_starts == link.fresh_starts:
            return False
        return self.may_have_changed_the_store

    def abort(self) -> None:
        """Any thread may call this."""
        if not self.is_aborted and not self.is_over:
            self._session.notify(m.Abort(self.seq))
            self.is_aborted = True


class HasExtents(Protocol):
    extents: list[m.StoredExtent]


class Session:
    """Is shared by all the threads and event loops of one process."""

    def __init__(
        self, controller: Endpoint, name: str, overrides: Mapping[str, Any], allow_pickle: bool, is_operator: bool
    ) -> None:
        self.pid = os.getpid()
        self.config: dict[str, Any] = {}  # The deployment's, once the session has connected.
        self._name = name
        self._overrides = overrides
        self._allow_pickle = allow_pickle
        self._is_operator = is_operator
        self._settings: ClientSettings | None = None

        self.roster: dict[int, m.UnitEntry] = {}
        # The units that take new extents: those on this host, and the others. One assignment replaces both lists.
        self.writable_units: tuple[list[m.UnitEntry], list[m.UnitEntry]] = ([], [])
        self._wanted = _ONE_COPY
        self._single_copy: frozenset[str] = frozenset()
        self._reading_host: dict[str | None, str] = {}  # By partition. None has the latest, for any other partition.
        self.write_numbers = itertools.count()  # With `placement: spread`, each write starts at the next unit.
        self.stagings: dict[int, weakref.ref[HasExtents]] = {}  # The writes that are not yet committed.
        self._unit_clients: dict[int, UnitClient] = {}
        self._unit_clients_lock = threading.Lock()
        self._extent_numbers = itertools.count()

        self._numbers = itertools.count(1)
        self._outbox = Outbox(self._numbers)
        self._mailboxes: dict[int, _Mailbox] = {}
        self._finished_calls: deque[int] = deque()  # The next call tells the controller to forget their answers.
        self._timings: deque[tuple[Literal["put", "get"], float]] = deque(maxlen=_MOST_TIMINGS)
        self._lifeline = Lifeline(controller, self)
        self._lifeline.start()

    @property
    def controller(self) -> Endpoint:
        return self._lifeline.controller

    @property
    def host(self) -> str:
        return self._lifeline.host

    @property
    def ended(self) -> TransferQueueError | None:
        """Why the session is over for good, if it is."""
        return self._lifeline.ended

    @property
    def has_connected(self) -> bool:
        return self._lifeline.link is not None

    @property
    def is_up(self) -> bool:
        return self._lifeline.working_link() is not None

    @property
    def _link(self) -> Link | None:
        return self._lifeline.link

    @property
    def client(self) -> int:
        """The id that the controller gave this session."""
        assert self._link is not None
        return self._link.client

    @property
    def settings(self) -> ClientSettings:
        """The deployment's `client.*` settings, with this client's overrides. The session must have connected."""
        if self._settings is None:
            self._settings = ClientSettings.of(self.config, self._overrides)
        return self._settings

    def change_settings(self, overrides: Mapping[str, Any]) -> None:
        self._settings = ClientSettings.of(self.config, overrides)

    def connect(self, timeout: float) -> None:
        run(self._lifeline.await_link(time.monotonic() + timeout))

    def await_link(self, deadline: Deadline) -> Op[Link]:
        if deadline.seconds < GRACE:  # Even a call with `timeout=0` gets time to connect.
            return self._lifeline.await_link(deadline.last_moment)
        return self._lifeline.await_link(deadline.at)

    def new_extent_key(self) -> int:
        return self.client << EXTENT_NUMBER_BITS | next(self._extent_numbers)

    def new_number(self) -> int:
        """A number for a hold or a ticket."""
        return next(self._numbers)

    def record_time(self, operation: Literal["put", "get"], started: float) -> None:
        """Notes how long a call took. The next call carries that to the controller, for its metrics."""
        self._timings.append((operation, time.monotonic() - started))

    def close(self) -> None:
        is_inherited = self.pid != os.getpid()
        if is_inherited or isinstance(self.ended, NotInitialized):
            return
        self._flush_notices()
        link = self._link
        if link is not None:
            link.send(m.Goodbye())
        self._lifeline.end(NotInitialized(CLOSED_MESSAGE))
        if link is not None:
            link.hang_up()

    # Calls

    def call(self, request: m.Request, reply: "TypeForm[T]", deadline: Deadline) -> Op[T]:
        """Sends a request to the controller, and returns its reply as the given type, or raises its error."""
        call = _CallInFlight(self, next(self._numbers), request)
        try:
            answer = yield from self._until_answered(call, deadline)
            if answer.failure is None:
                result: T = body_decoder(cast(Any, reply), self._allow_pickle)(answer.body)
                if isinstance(request, _UNDOABLE):
                    # If the caller has given up, the driver closes this generator here, and the take is undone.
                    yield Marker.HANDOVER
        except BaseException as error:
            if call.sent_by:
                call.abort()
            if isinstance(error, Unreachable) and call.may_have_changed_the_store:
                raise OutcomeUnknown(f"the {type(request).__name__.lower()} was not confirmed: {error}") from error
            raise
        finally:
            call.is_over = True
            self._mailboxes.pop(call.seq, None)
            self._finished_calls.append(call.seq)
        if answer.failure:
            raise answer.failure.error()
        return result

    def _until_answered(self, call: _CallInFlight, deadline: Deadline) -> Op[m.Answer]:
        """Sends the call again whenever its link breaks, or the controller says that it has paused."""
        tries = None
        while True:
            link = self._lifeline.working_link()
            if link is None:
                link = yield from self._await_link_for(call, deadline)
            if call.was_forgotten_by(link):
                raise Unreachable(f"{self.controller!r} was out of reach for so long that it has forgotten the call")
            yield Sending(call.abort)
            try:
                answer = yield from self._send_and_wait(link, call, deadline)
            except _LinkBroken:
                if deadline.is_overdue:
                    raise Unreachable(f"{self.controller!r} keeps losing the connection") from None
                continue
            if answer.failure is None or answer.failure.kind != Paused.__name__:
                return answer
            tries = tries or Backoff(deadline)
            if not (yield from tries.pause()):
                raise Unreachable(f"{self.controller!r} has paused; {answer.failure.message}")

    def _await_link_for(self, call: _CallInFlight, deadline: Deadline) -> Op[Link]:
        try:
            return (yield from self.await_link(deadline))
        except OutOfResources as error:
            if call.may_have_changed_the_store:  # `call` turns this into OutcomeUnknown.
                raise Unreachable(str(error)) from error
            raise

    def _send_and_wait(self, link: Link, call: _CallInFlight, deadline: Deadline) -> Op[m.Answer]:
        """Sends the call once. If the controller parks it, the real answer comes later, on the lifeline."""

        def check() -> None:
            if link.broken or self.ended:
                raise _LinkBroken
            if deadline.is_overdue:
                raise Unreachable(f"{self.controller!r} does not answer")

        mailbox = _Mailbox()
        self._mailboxes[call.seq] = mailbox
        answer = self._exchange(link, call, deadline, check)
        if not answer.parked:
            return answer
        while not mailbox.has_rung:
            check()
            yield Sleep(deadline.last_moment + _JUST_AFTER, mailbox)
        if mailbox.answer is None:
            raise _LinkBroken
        return mailbox.answer

    def _exchange(self, link: Link, call: _CallInFlight, deadline: Deadline, check: Check) -> m.Answer:
        """Writes the call to one of the link's streams, with all that rides on it, and reads the answer."""
        # The order of these two lines matters. A call that is given up leaves its `Abort` first, and counts as finished
        # afterwards. Reading them the other way round ensures that the controller never hears "finished" first.
        finished = drain(self._finished_calls)
        pending = self._outbox.pending()
        notices = list(pending.values())
        if call.is_aborted:  # A controller that has restarted has forgotten the earlier notice.
            notices.append(m.Abort(call.seq))
        timings = drain(self._timings)
        envelope = m.Call(link.client, link.number, call.seq, call.request, deadline.left, finished, notices, timings)

        def send(stream: Stream) -> bytes:
            call.sent_by = link
            return stream.ask(payload, check)

        answer = None
        try:
            payload = _encode_call(envelope)
            answer = decode_answer(link.streams.use(send, check))
        except Disconnected:
            link.replace()
            raise _LinkBroken from None
        finally:
            # An answer with no `seq` means that the controller refused the call without reading what rode on it.
            if answer is None or not answer.seq:
                self._finished_calls.extend(finished)
        if answer.failure and answer.failure.kind == Unreachable.__name__:  # The controller has given this link up.
            link.replace()
            raise _LinkBroken
        if answer.seq:
            self._outbox.forget(pending)
        return answer

    # Notices

    def notify(self, notice: m.Notice) -> None:
        """Sends a notice without blocking. The controller reads it before it serves any later call."""
        if self.pid != os.getpid() or self.ended:
            return
        self._outbox.add(notice)
        # No thread can be started at exit, for example. The lifeline's thread or `close` then sends the notice.
        with contextlib.suppress(OutOfResources):
            notifiers.submit(self._flush_notices)

    def _flush_notices(self) -> None:
        self._outbox.flush(self._link)

    # Units

    def is_near(self, unit: m.UnitEntry) -> bool:
        """Whether the unit is on this process's host."""
        return unit.endpoint.host == self.host or unit.endpoint.host in self._own_addresses

    @functools.cached_property
    def _own_addresses(self) -> list[str]:
        return list(own_addresses())

    def wanted_for(self, partitions: Sequence[str]) -> m.Wanted:
        """The copies that a put into these partitions must make. A load names none."""
        if self._single_copy and partitions and self._single_copy.issuperset(partitions):
            return _ONE_COPY
        return self._wanted

    def reading_host(self, partitions: Sequence[str]) -> str | None:
        """Another host than this one that is likely to read a put into these partitions."""
        if not partitions:
            return None
        return self._reading_host.get(partitions[0]) or self._reading_host.get(None)

    def note_reading_hosts(self, partition: str, hosts: Sequence[str]) -> None:
        if len(self._reading_host) > _MOST_PARTITIONS_REMEMBERED:
            self._reading_host = {}
        for host in hosts:
            if host != self.host:
                self._reading_host[partition] = host
                self._reading_host[None] = host
                return

    def unit_client(self, unit: m.UnitEntry) -> "UnitClient":
        unit_client = self._unit_clients.get(unit.unit_id)
        if unit_client is None:
            # This loads numpy and ZMQ, which a process that moves no rows does without.
            from transfer_queue.client.unit_client import UnitClient

            unit_client = UnitClient(unit.endpoint, zmq_only=self.settings.transport == "zmq")
            with self._unit_clients_lock:
                unit_client = self._unit_clients.setdefault(unit.unit_id, unit_client)
            self._close_departed_units()  # This very unit may have left the roster meanwhile.
        return unit_client

    def unit_check(self, unit: m.UnitEntry, deadline: Deadline) -> Check:
        """The check for one request to a unit. It gives up early if the controller no longer hears from the unit."""
        started = time.monotonic()

        def check() -> None:
            latest = self.roster.get(unit.unit_id)
            has_had_its_chance = time.monotonic() > started + _SILENT_UNIT_SECONDS
            if latest is None or (not latest.alive and has_had_its_chance):
                raise Disconnected("the controller does not hear from it either")
            deadline.check(unit.endpoint)

        return check

    def copy_check(self, unit: m.UnitEntry, source: m.UnitEntry, deadline: Deadline) -> Check:
        """As `unit_check`, for a request that one unit copy from another."""
        check_unit = self.unit_check(unit, deadline)
        check_source = self.unit_check(source, deadline)

        def check() -> None:
            check_unit()
            check_source()

        return check

    def _adopt_roster(self, roster: m.Roster) -> None:
        self.roster = {unit.unit_id: unit for unit in roster.units}
        writable = [unit for unit in roster.units if unit.alive and not unit.draining]
        near = [unit for unit in writable if self.is_near(unit)]
        far = [unit for unit in writable if not self.is_near(unit)]
        self.writable_units = (near, far)
        self._wanted = roster.wanted
        self._single_copy = roster.single_copy
        self._close_departed_units()

    def _close_departed_units(self) -> None:
        with self._unit_clients_lock:
            for unit_id in self._unit_clients.keys() - self.roster.keys():
                self._unit_clients.pop(unit_id).close()

    # The lifeline's thread calls the methods below. `lifeline.LifelineListener` says when.

    def hello(self, host: str, client: int | None) -> m.Hello:
        hello = m.Hello(self._name, host, self.pid, client, next(self._extent_numbers))
        if not self._is_operator:
            hello.addresses = self._own_addresses
        return hello

    def on_welcome(self, welcome: m.Welcome) -> None:
        self.config = welcome.config
        self._adopt_roster(welcome.roster)

    def on_push(self, push: Push) -> None:
        match push:
            case m.Answer(seq=0):  # The controller has paused, and has refused a flush.
                self._outbox.give_up_flushes()
            case m.Answer():
                self._outbox.on_answer(push.seq)
                mailbox = self._mailboxes.get(push.seq)
                if mailbox is not None:
                    mailbox.answer = push
                    mailbox.ring()
            case m.Roster():
                self._adopt_roster(push)
            case m.StillWriting():
                self._abandon_unless_staged(push.copies)
            case m.Goodbye():
                self._lifeline.end(Unreachable(f"the deployment of {self.controller!r} has been shut down"))

    def on_idle(self) -> None:
        self._outbox.flush_again(self._link)

    def on_break(self) -> None:
        self._outbox.give_up_flushes()
        for mailbox in self._mailboxes.copy().values():
            mailbox.ring()

    def _abandon_unless_staged(self, copies: list[m.ExtentCopy]) -> None:
        """The controller asks about these uncommitted copies. It may free those that no put is still going to use."""
        staged: set[int] = set()
        for reference in self.stagings.copy().values():
            staging = reference()
            if staging is not None:
                staged.update(extent.extent_key for extent in staging.extents)
        unwanted = [(extent_key, unit_id) for extent_key, unit_id in copies if extent_key not in staged]
        if unwanted:
            self.notify(m.Abandon(unwanted))


def _encode_call(call: m.Call) -> bytes:
    try:
        payload = encode(call)
    except (TypeError, OverflowError, UnicodeEncodeError) as error:
        raise InvalidRequest(f"an argument can't be sent: {error}") from error
    if len(payload) > MAX_CONTROLLER_MESSAGE:
        raise InvalidRequest(f"the call's keys, tags and shapes pass {MAX_CONTROLLER_MESSAGE:,} bytes; split it")
    return payload
