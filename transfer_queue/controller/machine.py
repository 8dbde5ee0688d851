"""The controller as a state machine: messages and the time go in; answers and journal entries come out.

Each `on_…` method is one turn. It ends by trying the parked calls that its changes may have unblocked.

A call takes effect once, however often it is sent. If it changes anything, its answer is kept as an outcome, in the
same journal entry as its changes. A repeat of the call gets that outcome, until the client says that it has it.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import GeneratorType

from msgspec import Raw

from transfer_queue.controller.handlers.grants import Granted
from transfer_queue.controller.handlers.tidying import is_untidy, tidy
from transfer_queue.controller.jobs import Jobs
from transfer_queue.controller.parked import Caller, Job, Parked, Wait, WaitingRoom
from transfer_queue.controller.routes import Routes
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.slices import Encoded, NotYet, TooLong
from transfer_queue.controller.state.state import State
from transfer_queue.errors import Aborted, CapacityError, ExtentsDropped, TransferQueueError, Unreachable
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.framing import LARGEST_PAYLOAD, Payload
from transfer_queue.protocol.tags import wrap
from transfer_queue.protocol.values import encode

_HOUSEKEEPING_SECONDS = 0.1
# A longer gap between two housekeepings means that the controller itself was stopped or busy.
_LONGEST_ORDINARY_GAP = 1.0
_MOST_BYTES_JOINED = 1 << 20


@dataclass
class Outputs:
    """The entries must be in the journal before anything else here, or the direct answer, is sent."""

    entries: list[ch.Entry] = field(default_factory=list)
    pushes: list[tuple[int | None, Payload]] = field(default_factory=list)  # to one client's lifeline, or to all
    heartbeat_replies: list[tuple[str, m.HeartbeatReply]] = field(default_factory=list)  # by the unit's token


class ControllerMachine:
    def __init__(self, state: State, settings: ControllerSettings, log: logging.Logger, now: float) -> None:
        self.state = state
        self.outputs = Outputs()
        self._log = log
        self._config = wrap(settings.config)
        self._last_housekeeping = now
        # By client, the outcomes that have been dropped since its last entry in the journal.
        self._dropped_outcomes: defaultdict[int, list[int]] = defaultdict(list)
        self._waiting = WaitingRoom()
        state.now = now
        state.watched_keys = self._waiting.watched_keys
        self._routes = Routes(state, settings, self._waiting, log, self._say_goodbye)
        self._sessions = self._routes.sessions
        self._units = self._routes.units
        self.reporter = self._routes.reporter
        self._jobs = Jobs(state, self._waiting, self._routes.counters, log)
        self._tidying: Job | None = None
        self._is_tidyings_turn = False

    # Clients

    def on_hello(self, hello: m.Hello, now: float) -> m.Welcome:
        self.state.now = now
        client, remembered = self._sessions.open(hello)
        self._waiting.remove_client(client)  # it will ask again, by its new link
        self._finish_turn()
        link = self.state.deployment.sessions[client].link
        return m.Welcome(client, link, remembered, self._config, self._units.roster())

    def on_client_gone(self, client: int, said_goodbye: bool, now: float) -> None:
        """Its lifeline has ended."""
        self.state.now = now
        self._end_session(client, said_goodbye)
        self._finish_turn()

    def on_call(self, call: m.Call, now: float) -> Payload:
        """Returns the answer. For a call that is parked, the real answer is pushed later."""
        self.state.now = now
        self._routes.counters["requests"] += 1
        if not self._sessions.is_current(call.client, call.link):
            return _error_answer(call.seq, Unreachable("the call came by a connection that has ended"))
        self._read_envelope(call)
        caller = Caller(call.client, call.seq)
        answer = self._earlier_answer(caller) or self._attempt(caller, call.request)
        if isinstance(answer, (Wait, Job)):
            self._waiting.remove(caller)  # if this is a repeat
            wait = Wait([], "the controller is working on it")
            if isinstance(answer, Wait):
                wait = answer
            parked = Parked(caller, call.request, now, now + max(0, call.timeout), wait)
            self._waiting.add(parked)
            if answer is not wait:
                self._conclude(parked, answer)
            answer = encode(m.Answer(call.seq, parked=True))
        self._finish_turn()
        return answer

    # Units

    def on_heartbeat(self, heartbeat: m.Heartbeat, now: float) -> m.HeartbeatReply | None:
        """Returns a reply only for a unit that is not let in. The others get theirs through `outputs`."""
        self.state.now = now
        if self._units.must_start_over(heartbeat):
            return m.HeartbeatReply(start_over=True)
        uncommitted = self._units.on_heartbeat(heartbeat)
        for writer, copies in self._sessions.review_uncommitted(uncommitted).items():
            self.outputs.pushes.append((writer, encode(m.StillWriting(copies))))
        self._finish_turn()
        return None

    def on_unit_gone(self, token: str, now: float) -> None:
        self.state.now = now
        self._units.on_disconnect(token)
        self._finish_turn()

    def on_move(self, last_host: str, now: float) -> None:
        """This controller has taken over from one on another host, which has probably died."""
        self.state.now = now
        self._units.presume_silent(last_host)
        self._finish_turn()

    # Time

    @property
    def wake_at(self) -> float:
        """When `on_time` is next needed."""
        if self._is_tidying:
            return self.state.now
        next_housekeeping = self._last_housekeeping + _HOUSEKEEPING_SECONDS
        return min(next_housekeeping, self._waiting.next_deadline, self._units.replies_due, self._jobs.next_due)

    @property
    def is_busy(self) -> bool:
        """Whether any long work is unfinished."""
        return self._is_tidying or self._jobs.next_due < math.inf

    @property
    def _is_tidying(self) -> bool:
        return self._tidying is not None or is_untidy(self.state)

    def on_time(self, now: float) -> None:
        self.state.now = now
        keeps_house = now >= self._last_housekeeping + _HOUSEKEEPING_SECONDS
        if keeps_house:
            self._keep_house(now)
        for call in self._waiting.expired(now):
            self._time_out(call)
        self._do_a_slice()
        self._finish_turn()
        if keeps_house or now >= self._units.replies_due:
            limits = self._routes.capacity.memory.unit_limits()
            self.outputs.heartbeat_replies += self._units.due_replies(limits)

    def _keep_house(self, now: float) -> None:
        deaf_for = now - self._last_housekeeping
        if deaf_for <= _LONGEST_ORDINARY_GAP:
            deaf_for = 0.0
        self._last_housekeeping = now
        for client in self._sessions.overdue(deaf_for):
            self._end_session(client, said_goodbye=False)
        self._routes.keep_house(deaf_for)
        self._jobs.keep_house()
        for call in self._routes.capacity.lines.commits_to_drop():
            self._fail(call, ExtentsDropped("it waited for room, and its memory was needed"))

    def _time_out(self, call: Parked) -> None:
        if call.wait.answer is not None:
            self._conclude(call, call.wait.answer)
            return
        waited = self.state.now - call.since
        try:
            self._fail(call, call.wait.failure(waited))
        except NotYet:
            self._jobs.add(call, self._jobs.start(self._jobs.timing_out(call.wait, waited)))

    def _do_a_slice(self) -> None:
        """The calls that have jobs share every other slice, and tidying has the rest."""
        if self._tidying is None and is_untidy(self.state):
            self._tidying = self._jobs.start(tidy(self.state))
        self._is_tidyings_turn = not self._is_tidyings_turn
        due = None
        if not (self._tidying and self._is_tidyings_turn):
            due = self._jobs.pop_next()
        if due:
            call, job = due
            self._conclude(call, self._answer(call.caller, self._jobs.advance, job))
        elif self._tidying and self._jobs.advance(self._tidying) is None:
            self._tidying = None

    # Serving a call

    def _read_envelope(self, call: m.Call) -> None:
        """Notices come first: an `Abort` needs the outcome that `received` would drop."""
        for notice in call.notices:
            if type(notice) is m.Abort:
                self._abort(Caller(call.client, notice.seq))
            else:
                self._routes.heed(notice, call.client)
        for seq in call.received:
            self._drop_outcome(call.client, seq)
        for operation, seconds in call.timings:
            self.reporter.observe(operation, seconds)

    def _earlier_answer(self, caller: Caller) -> bytes | None:
        """For a call that must not run, because it has run already or has been given up."""
        outcome = self.state.deployment.sessions[caller.client].outcomes.get(caller.seq)
        if outcome:
            return outcome.answer
        if caller.seq in self._sessions.attached[caller.client].aborted:
            return _error_answer(caller.seq, Aborted("the call was aborted"))
        return None

    def _attempt(self, caller: Caller, request: m.Request, order: float = math.inf) -> Payload | Wait | Job:
        """`order` is its place among the parked calls, if it is one of them."""
        return self._answer(caller, self._handle, request, caller, order)

    def _handle(self, request: m.Request, caller: Caller, order: float) -> object:
        if self._jobs.is_behind_another(request, order):
            return self._handle_later(request, caller, order)
        try:
            reply = self._routes.handle(request, caller)
        except (NotYet, TooLong):
            return self._handle_later(request, caller, order)
        if isinstance(reply, GeneratorType):  # short work ends in its first slice
            return self._jobs.advance(self._jobs.start(reply))
        return reply

    def _handle_later(self, request: m.Request, caller: Caller, order: float) -> Job:
        handle = functools.partial(self._routes.handle, request, caller)
        return self._jobs.start(self._jobs.serving_in_order(handle, request, order))

    def _answer(self, caller: Caller, serve: Callable[..., object], *arguments: object) -> Payload | Wait | Job:
        """Runs a call's handler, or a slice of its job."""
        self._journal_changes()  # so that those of this call are in an entry of their own
        unswept_before = self.state.unswept
        undo = None
        try:
            reply = serve(*arguments)
            if isinstance(reply, (Wait, Job)):
                return reply
            if isinstance(reply, Encoded):
                return _answer_in_pieces(caller.seq, reply)
            if isinstance(reply, Granted):
                undo = reply.undo
                reply = reply.rows
            answer = encode(m.Answer(caller.seq, Raw(encode(reply))))
        except TransferQueueError as error:
            answer = _error_answer(caller.seq, error)
        except Exception as error:  # noqa: BLE001 - one bad request must not end everyone's store
            self._log.exception("a call failed")
            answer = _error_answer(caller.seq, TransferQueueError(f"the controller failed on this request: {error!r}"))
        if self.state.changes:
            self._journal_call(caller, ch.Outcome(answer, undo))
        if self.state.unswept > unswept_before:  # so that when a clear returns, no count still has its bytes
            return Wait([topics.SWEPT], "its rows are being swept", answer=answer)
        return answer

    def _abort(self, caller: Caller) -> None:
        """A change that has been made stays, with its outcome. A take that has been served is undone."""
        self._sessions.attached[caller.client].aborted.add(caller.seq)
        self._waiting.remove(caller)
        outcome = self.state.deployment.sessions[caller.client].outcomes.get(caller.seq)
        if outcome and outcome.undo:
            self._drop_outcome(caller.client, caller.seq)
            self._routes.grants.undo(outcome.undo)
            self._journal_call(caller, outcome=None)

    def _end_session(self, client: int, said_goodbye: bool) -> None:
        self._waiting.remove_client(client)
        self._dropped_outcomes.pop(client, None)
        self._routes.end_session(client, said_goodbye)

    def _say_goodbye(self) -> None:
        self.outputs.pushes.append((None, encode(m.Goodbye())))

    # Parked calls

    def _finish_turn(self) -> None:
        """Tries each parked call that may have been unblocked, oldest first. Serving one may unblock others."""
        while True:
            self._wake_announced()
            call = self._waiting.pop_woken()
            if call is None:
                break
            self._try_again(call)
        self._journal_changes()
        if self._units.roster_changed:
            self._units.roster_changed = False
            self.outputs.pushes.append((None, encode(self._units.roster())))

    def _wake_announced(self) -> None:
        announced = self.state.announced
        if announced:
            if topics.UNITS in announced:
                self._units.reply_soon()
            self._waiting.wake(announced)
            announced.clear()

    def _try_again(self, call: Parked) -> None:
        if call.job is not None:
            return
        answer: Payload | Wait | Job | None = call.wait.answer
        if call.wait.ends_when_woken:
            answer = encode(m.Answer(call.caller.seq))
        elif call.wait.recheck:
            answer = call.wait.recheck()
        if answer is None:
            answer = self._attempt(call.caller, call.request, call.order)
        self._conclude(call, answer)

    def _conclude(self, call: Parked, answer: Payload | Wait | Job) -> None:
        """A parked call has been tried, or has had a slice."""
        if isinstance(answer, Job):  # it keeps its place in any queue
            self._jobs.add(call, answer)
        elif isinstance(answer, Wait):
            self._waiting.refile(call, answer)
            if call.deadline <= self.state.now:  # it may have passed while the call had a job
                self._waiting.watch_deadline(call)
        else:
            self._waiting.remove(call.caller)
            self.outputs.pushes.append((call.caller.client, answer))

    def _fail(self, call: Parked, error: TransferQueueError) -> None:
        self._conclude(call, _error_answer(call.caller.seq, error))

    # The journal

    def _journal_changes(self) -> None:
        """For changes that belong to no call's outcome."""
        state = self.state
        if state.changes:
            self.outputs.entries.append(ch.Entry(state.now, state.changes))
            state.changes = []

    def _journal_call(self, caller: Caller, outcome: ch.Outcome | None) -> None:
        state = self.state
        dropped = self._dropped_outcomes.pop(caller.client, [])
        self.outputs.entries.append(ch.Entry(state.now, state.changes, caller.client, caller.seq, outcome, dropped))
        state.changes = []
        if outcome:
            state.deployment.sessions[caller.client].outcomes[caller.seq] = outcome

    def _drop_outcome(self, client: int, seq: int) -> None:
        if self.state.deployment.sessions[client].outcomes.pop(seq, None):
            self._dropped_outcomes[client].append(seq)

    def check_invariants(self) -> None:
        """For tests."""
        self.state.check_invariants()
        assert not self.state.changes
        assert not self.state.announced
        assert all(call.caller.client in self._sessions.attached for call in self._waiting)
        assert self._units.health.keys() == self.state.catalog.units.keys()


def _error_answer(seq: int, error: TransferQueueError) -> bytes:
    return encode(m.Answer(seq, failure=m.Error.of(error)))


def _answer_in_pieces(seq: int, reply: Encoded) -> Payload:
    size = sum(map(len, reply.pieces))
    if size <= _MOST_BYTES_JOINED:
        return encode(m.Answer(seq, Raw(b"".join(reply.pieces))))
    never_in_msgpack = b"\xc1"
    before, _, after = encode(m.Answer(seq, Raw(never_in_msgpack))).rpartition(never_in_msgpack)
    if len(before) + size + len(after) > LARGEST_PAYLOAD:
        raise CapacityError(f"the reply would have {size:,} bytes, more than a message can; ask for fewer rows")
    return [before, *reply.pieces, after]
