"""The controller as a state machine: messages and the time go in; answers, journal entries and orders come out."""

import contextlib
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from transfer_queue.controller.explain.status import Reporter
from transfer_queue.controller.explain.why import Stalls
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.grants import Grants
from transfer_queue.controller.handlers.loader_plan import Shards
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.moves import Moves
from transfer_queue.controller.handlers.rows import RowRequests, write_topics
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.handlers.take import Granted, Takes
from transfer_queue.controller.parked import Caller, Parked, Wait, WaitingRoom
from transfer_queue.controller.sessions import Sessions
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.state import MOVES, UNITS, State, read_snapshot
from transfer_queue.errors import Aborted, ExtentsDropped, RowsLost, TransferQueueError, Unreachable, some
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import ClientStatus
from transfer_queue.protocol.values import encode, wrap

HOUSEKEEPING_SECONDS = 0.1


@dataclass
class Output:
    """The entries must be in the journal before anything else here, or the direct answer, is sent."""

    entries: list[ch.Entry] = field(default_factory=list)
    pushes: list[tuple[int | None, bytes]] = field(default_factory=list)  # to one client's lifeline, or to all
    orders: list[tuple[str, m.HeartbeatReply]] = field(default_factory=list)  # by the unit's token


class Controller:
    def __init__(self, store: State, settings: ControllerSettings, log: logging.Logger, now: float) -> None:
        store.now = now
        self.store = store
        self.settings = settings
        self.output = Output()
        self._log = log
        self._config = wrap(settings.config)
        self._last_housekeeping = now
        self._counters: Counter[str] = Counter()
        # By client, the outcomes that have been dropped since its last entry in the journal.
        self._dropped_outcomes: defaultdict[int, list[int]] = defaultdict(list)

        self._waiting = WaitingRoom()
        store.watched_keys = self._waiting.watched_keys
        self._sessions = Sessions(store)
        self._units = Membership(store, settings, log.info)
        self._samplers = Samplers(store, settings)
        self._grants = Grants(store)
        stalls = Stalls(store, self._sessions.describe)
        self._capacity = capacity = Capacity(store, settings, self._units, self._waiting, stalls)
        self._rows = rows = RowRequests(store, settings, capacity, self._grants, self._samplers, self._counters)
        takes = Takes(store, settings, self._samplers, capacity, stalls, self._counters)
        shards = Shards(store, takes)
        moves = Moves(store, self._units, capacity)
        self.reporter = Reporter(
            store, settings, capacity, self._units, stalls, self._waiting, self._counters, self._sessions.describe
        )

        self._handlers: dict[type, Callable[[Any], object]] = {
            m.AwaitRows: rows.await_rows,
            m.AwaitUnits: self._units.await_units,
            m.Clear: rows.clear,
            m.ClearPartition: self._clear_partition,
            m.Configure: store.record,
            m.Drain: moves.drain,
            m.Inspect: self.reporter.inspect,
            m.KeysOf: rows.keys_of,
            m.ListKeys: rows.list_keys,
            m.ListPartitions: rows.list_partitions,
            m.Moved: moves.moved,
            m.NextMove: moves.next_move,
            m.OpenPlan: shards.open,
            m.Ping: lambda _: None,
            m.Progress: rows.progress,
            m.Reset: takes.reset,
            m.LoadSnapshot: self._restore,
            m.Seal: store.record,
            m.Settle: self._grants.settle,
            m.Shutdown: self._shut_down,
        }
        # These must know who asks.
        self._personal_handlers: dict[type, Callable[[Any, Caller], object]] = {
            m.AwaitAdmission: rows.await_admission,
            m.AwaitSpace: capacity.await_space,
            m.Commit: rows.commit,
            m.HoldSnapshot: self._freeze,
            m.ListClients: self._list_clients,
            m.Locate: self._locate,
            m.Take: takes.take,
            m.TakeStep: shards.take,
        }

    # Input

    def on_hello(self, hello: m.Hello, now: float) -> m.Welcome:
        self.store.now = now
        client, remembered = self._sessions.open(hello)
        self._waiting.remove_client(client)  # it will ask again
        self._finish_step()
        return m.Welcome(client, self.store.books.sessions[client].link, remembered, self._config, self._units.roster())

    def on_client_gone(self, client: int, said_goodbye: bool, now: float) -> None:
        self.store.now = now
        self._end_session(client, said_goodbye)
        self._finish_step()

    def on_call(self, call: m.Call, now: float) -> bytes:
        self.store.now = now
        self._counters["requests"] += 1
        session = self.store.books.sessions.get(call.client)
        connection = self._sessions.connections.get(call.client)
        if session is None or connection is None or call.link != session.link:
            return _failure(call.seq, Unreachable("the call came by a connection that has ended"))
        for notice in call.notices:
            self._heed(notice, call.client)
        for seq in call.received:
            self._drop_outcome(call.client, seq)
        for operation, seconds in call.timings:
            self.reporter.observe(operation, seconds)

        caller = Caller(call.client, call.seq)
        answer: bytes | Wait
        if outcome := session.outcomes.get(call.seq):
            answer = outcome.answer
        elif call.seq in connection.aborted:
            answer = _failure(call.seq, Aborted("the call was aborted"))
        else:
            answer = self._attempt(caller, call.request)
        if isinstance(answer, Wait):
            self._waiting.remove(caller)
            deadline = now + call.timeout if call.timeout > 0 else now
            self._waiting.add(Parked(caller, call.request, now, deadline, answer))
            answer = encode(m.Answer(call.seq, parked=True))
        self._finish_step()
        return answer

    def on_report(self, report: m.Heartbeat, now: float) -> m.HeartbeatReply | None:
        """Returns orders only for a unit that is not let in. The others get theirs through `output`."""
        self.store.now = now
        if self._units.is_stale(report):
            return m.HeartbeatReply(start_over=True)
        uncommitted = self._units.on_report(report)
        for writer, copies in self._sessions.review_uncommitted(uncommitted).items():
            self.output.pushes.append((writer, encode(m.StillWriting(copies))))
        self._finish_step()
        return None

    def on_unit_gone(self, token: str, now: float) -> None:
        self.store.now = now
        self._units.on_disconnect(token)
        self._finish_step()

    @property
    def wake_at(self) -> float:
        """When `on_time` is next needed."""
        return min(self._last_housekeeping + HOUSEKEEPING_SECONDS, self._waiting.next_deadline, self._units.orders_due)

    def on_time(self, now: float) -> None:
        self.store.now = now
        keeps_house = now >= self._last_housekeeping + HOUSEKEEPING_SECONDS
        if keeps_house:
            self._keep_house(now)
        for call in self._waiting.pop_expired(now):
            self._fail(call, call.wait.failure(now - call.since))
        self._finish_step()
        if keeps_house or now >= self._units.orders_due:
            self.output.orders += self._units.due_orders(self._capacity.unit_limits())

    def check_invariants(self) -> None:
        self.store.check_invariants()
        assert not self.store.changes and not self.store.events
        assert all(call.caller.client in self._sessions.connections for call in self._waiting)
        assert self._units.links.keys() == self.store.catalog.units.keys()

    # Serving calls

    def _attempt(self, caller: Caller, request: m.Request, woken: bool = False) -> bytes | Wait:
        self._journal()
        undo = None
        try:
            result = self._handle(caller, request, woken)
            if isinstance(result, Wait):
                return result
            if isinstance(result, Granted):
                result, undo = result
            answer = encode(m.Answer(caller.seq, Raw(encode(result))))
        except TransferQueueError as error:
            answer = _failure(caller.seq, error)
        except Exception as error:  # noqa: BLE001 - one bad request must not end everyone's store
            self._log.exception("%s failed", type(request).__name__)
            answer = _failure(caller.seq, TransferQueueError(f"the controller failed on this request: {error!r}"))
        if self.store.changes:
            self._journal(caller, ch.Outcome(answer, undo))
        return answer

    def _handle(self, caller: Caller, request: m.Request, woken: bool) -> object:
        if isinstance(request, (m.Commit, m.Moved, m.LoadSnapshot)):
            self._sessions.check_writer(caller.client, request.extents)
        elif isinstance(request, m.Take):
            self._sessions.connections[caller.client].tasks.add((request.partition, request.task))
        elif isinstance(request, m.OpenPlan):
            for source in request.sharding.sources:
                self._sessions.connections[caller.client].tasks.add((source, request.sharding.task))
        elif isinstance(request, m.AwaitChange):
            topics = write_topics(request.partition, request.fields)
            return None if woken else Wait(topics, f"nothing was put into {request.partition!r}")
        kind = type(request)
        if kind in self._handlers:
            return self._handlers[kind](request)
        return self._personal_handlers[kind](request, caller)

    def _heed(self, notice: m.Notice, client: int) -> None:
        match notice:
            case m.Abort(seq):
                self._abort(Caller(client, seq))
            case m.Abandon(copies):
                self._sessions.abandon(client, copies)
            case m.Settle():
                self._grants.release(notice)
            case m.HasRead():
                self._grants.note_read(notice)
            case m.ReleaseHold(hold, keys):
                self._units.release_hold(client, hold, keys)
            case m.ReturnTicket(ticket):
                self._capacity.return_ticket(client, ticket)

    def _abort(self, caller: Caller) -> None:
        """A change that has been made stays, with its outcome. A take that has been served is undone."""
        self._sessions.connections[caller.client].aborted.add(caller.seq)
        self._waiting.remove(caller)
        outcome = self.store.books.sessions[caller.client].outcomes.get(caller.seq)
        if outcome and outcome.undo:
            self._drop_outcome(caller.client, caller.seq)
            self._grants.undo(outcome.undo)
            self._journal(caller)

    def _fail(self, call: Parked, error: TransferQueueError) -> None:
        self.output.pushes.append((call.caller.client, _failure(call.caller.seq, error)))

    def _finish_step(self) -> None:
        """Tries each parked call that the step's changes may have unblocked, oldest first."""
        store = self.store
        while True:
            if store.events:
                if UNITS in store.events:
                    self._units.send_orders_soon()
                self._waiting.wake(store.events)
                store.events = set()
            call = self._waiting.pop_woken()
            if call is None:
                break
            self._try_again(call)
        self._journal()
        if self._units.roster_changed:
            self._units.roster_changed = False
            self.output.pushes.append((None, encode(self._units.roster())))

    def _try_again(self, call: Parked) -> None:
        answer: bytes | Wait | None = None
        if call.wait.recheck:
            answer = call.wait.recheck()
        if answer is None:
            answer = self._attempt(call.caller, call.request, woken=True)
        if isinstance(answer, Wait):
            self._waiting.refile(call, answer)
        else:
            self._waiting.remove(call.caller)
            self.output.pushes.append((call.caller.client, answer))

    def _journal(self, caller: Caller | None = None, outcome: ch.Outcome | None = None) -> None:
        store = self.store
        if caller is None:
            if not store.changes:
                return
            entry = ch.Entry(store.now, store.changes)
        else:
            dropped = self._dropped_outcomes.pop(caller.client, [])
            entry = ch.Entry(store.now, store.changes, caller.client, caller.seq, outcome, dropped)
            if outcome:
                store.books.sessions[caller.client].outcomes[caller.seq] = outcome
        self.output.entries.append(entry)
        store.changes = []

    def _drop_outcome(self, client: int, seq: int) -> None:
        if self.store.books.sessions[client].outcomes.pop(seq, None):
            self._dropped_outcomes[client].append(seq)

    # Housekeeping

    def _end_session(self, client: int, said_goodbye: bool) -> None:
        self._waiting.remove_client(client)
        self._units.forget_client(client)
        self._capacity.forget_client(client)
        self._dropped_outcomes.pop(client, None)
        self._sessions.end(client, said_goodbye)

    def _keep_house(self, now: float) -> None:
        # Nobody is blamed for a silence during which the controller itself was not listening.
        gap = now - self._last_housekeeping
        stalled = gap if gap > 1.0 else 0.0
        self._last_housekeeping = now
        self._units.check_health(stalled)
        for client in self._sessions.overdue(stalled):
            self._end_session(client, said_goodbye=False)
        self._rows.expire()
        self._grants.keep_house(self._capacity.is_short_of)
        self._samplers.announce_tags()
        self._capacity.keep_house()
        for call in self._capacity.commits_to_drop():
            self._waiting.remove(call.caller)
            self._fail(call, ExtentsDropped("it waited for room, and its memory was needed"))
        if self.store.catalog.sparse or self.store.catalog.misplaced:
            self.store.events.add(MOVES)

    # Requests that span the parts

    def _clear_partition(self, request: m.ClearPartition) -> m.Amount:
        cleared = self._rows.clear_partition(request)
        self._samplers.forget(request.partition)
        return cleared

    def _locate(self, request: m.Locate, caller: Caller) -> m.Located:
        located = self._rows.locate(request)
        if request.hold is not None:
            self._units.holds[caller.client, request.hold] = {stored.extent_key for stored in located.extents.values()}
        return located

    def _freeze(self, request: m.HoldSnapshot, caller: Caller) -> m.HeldSnapshot:
        store = self.store
        if store.lost_rows and not request.skip_lost:
            names = [name for name, partition in store.partitions.items() if partition.lost_rows]
            raise RowsLost(
                f"the checkpoint was not saved: {store.lost_rows:,} rows of {some(names)} were lost with a unit."
                " Load the last checkpoint, write or clear those rows, or pass skip_lost to save the rest"
            )
        self._units.holds[caller.client, request.hold] = set(store.catalog.id_of_key)
        return m.HeldSnapshot(encode(store.snapshot()), store.catalog.locations(store.catalog.extents))

    def _restore(self, request: m.LoadSnapshot) -> None:
        loaded = read_snapshot(request)
        self.store.catalog.check_storable(request.extents)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._samplers.adopt, self.store.samplers)
            self._samplers.adopt({saved.task: saved for saved in loaded.image.samplers})
            on_failure.pop_all()
        self.store.record(ch.Load(request, secrets.randbits(62)), loaded)
        self._log.info("loaded a checkpoint of %d rows", sum(p.rows for p in self.store.partitions.values()))

    def _list_clients(self, request: m.ListClients, caller: Caller) -> list[ClientStatus]:
        asker = self._sessions.connections[caller.client].hello
        controller = self.reporter.describe_process()
        excluded = {(asker.host, asker.pid), (controller.host, controller.pid)}
        return [status for status in self._sessions.statuses() if (status.host, status.pid) not in excluded]

    def _shut_down(self, request: m.Shutdown) -> None:
        self.output.pushes.append((None, encode(m.Goodbye())))


def replay(store: State, entry: ch.Entry) -> None:
    store.now = entry.time
    for change in entry.changes:
        store.record(change)
    store.changes.clear()
    store.events.clear()
    if entry.client is not None:
        outcomes = store.books.sessions[entry.client].outcomes
        for seq in entry.dropped:
            outcomes.pop(seq, None)
        if entry.outcome:
            outcomes[entry.seq] = entry.outcome


def _failure(seq: int, error: TransferQueueError) -> bytes:
    return encode(m.Answer(seq, failure=m.Error.of(error)))
