"""The controller as a state machine: messages and the time go in; answers, journal entries and orders come out."""

import contextlib
import logging
import secrets
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from transfer_queue.controller import changes as ch
from transfer_queue.controller.reports import Reporter
from transfer_queue.controller.rows import RowRequests, write_topics
from transfer_queue.controller.samplers import Samplers
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.shards import Shards
from transfer_queue.controller.stalls import Stalls
from transfer_queue.controller.store import UNITS, Store, read_image
from transfer_queue.controller.takes import Granted, Takes
from transfer_queue.controller.upkeep import Upkeep
from transfer_queue.controller.waiting import Parked, Wait, WaitingRoom
from transfer_queue.errors import ExtentsDropped, RowsLost, TransferQueueError, Unreachable, some
from transfer_queue.wire import messages as m
from transfer_queue.wire.limits import SERIAL_BITS
from transfer_queue.wire.reports import ClientStatus
from transfer_queue.wire.values import encode, wrap

HOUSEKEEPING_SECONDS = 0.1
RECONNECT_SECONDS = 20.0  # after a restart, how long a client has to come back before it counts as dead
_ENDED_SESSIONS_KEPT = 4096
_REMEMBERED = 4096
_SERIAL_MASK = (1 << SERIAL_BITS) - 1


@dataclass
class Output:
    """The entries must be in the journal before anything else here, or the direct answer, is sent."""

    entries: list[ch.Entry] = field(default_factory=list)
    pushes: list[tuple[int | None, bytes]] = field(default_factory=list)  # to one client's lifeline, or to all
    orders: list[tuple[str, m.Orders]] = field(default_factory=list)  # by the unit's token


@dataclass
class Connection:
    hello: m.Hello
    tasks: OrderedDict[tuple[str, str], None] = field(default_factory=OrderedDict)  # lately asked for
    aborted: OrderedDict[int, None] = field(default_factory=OrderedDict)  # calls that may still be on their way
    abandoned: OrderedDict[int, None] = field(default_factory=OrderedDict)  # likewise, extents


class Controller:
    def __init__(self, store: Store, settings: ControllerSettings, log: logging.Logger, now: float) -> None:
        store.now, store.changes, store.events = now, [], set()
        self.store, self.settings, self.output, self._log = store, settings, Output(), log
        self.connections: dict[int, Connection] = {}
        self._config = wrap(settings.config)
        self._expected = {client for client, session in store.books.sessions.items() if session.ended is None}
        self._started = self._last_housekeeping = now
        self._waiting = WaitingRoom()
        self._counters: Counter[str] = Counter()
        self._samplers = Samplers(store, settings)
        self._samplers.adopt(store.sampler_states)
        stalls = Stalls(store, self._describe_client)
        self._rows = rows = RowRequests(store, settings, self._counters)
        self._takes = takes = Takes(store, settings, self._samplers, stalls, self._counters)
        self._upkeep = upkeep = Upkeep(store, settings, log.info)
        self.reporter = Reporter(
            store, settings, rows, upkeep, stalls, self._waiting, self._counters, self._describe_client
        )
        shards = Shards(store, takes)
        self._handlers: dict[type, Callable[[Any], object]] = {
            m.Commit: rows.commit, m.ListKeys: rows.list_keys, m.KeysOf: rows.keys_of,
            m.ListPartitions: rows.list_partitions, m.Progress: rows.progress, m.Clear: rows.clear,
            m.AwaitRows: rows.await_rows, m.ClearPartition: self._clear_partition, m.Seal: store.record,
            m.Configure: store.record, m.Settle: takes.settle, m.Reset: takes.reset, m.OpenShards: shards.open,
            m.AwaitSpace: upkeep.await_space, m.AwaitUnits: upkeep.await_units, m.Drain: upkeep.drain,
            m.NextMove: upkeep.next_move, m.Moved: upkeep.moved, m.Restore: self._restore,
            m.Inspect: self.reporter.inspect, m.Shutdown: self._shut_down, m.Ping: lambda _: None,
            m.AwaitAdmission: rows.await_admission,
        }  # fmt: skip
        self._personal_handlers: dict[type, Callable[[Any, int], object]] = {
            m.Take: takes.take,
            m.TakeShard: shards.take,
            m.Freeze: self._freeze,
            m.Locate: self._locate,
            m.ListClients: self._list_clients,
        }

    # Input

    def on_hello(self, hello: m.Hello, now: float) -> m.Welcome:
        store, books = self.store, self.store.books
        store.now = now
        known = hello.client is not None and 0 < hello.client < books.next_client
        client = hello.client if known and hello.client else books.next_client
        session = books.sessions.get(client)
        self._forget_connection(client)
        # Once a session has ended, its uncommitted extents may have been collected.
        store.record(ch.OpenSession(client, session.floor if session and session.ended is None else hello.next_serial))
        self.connections[client] = Connection(hello)
        self._expected.discard(client)
        self._finish_step()
        return m.Welcome(client, books.sessions[client].link, session is not None, self._config, self._upkeep.roster())

    def on_client_gone(self, client: int, said_goodbye: bool, now: float) -> None:
        self.store.now = now
        self._end_session(client, said_goodbye)
        self._finish_step()

    def on_call(self, call: m.Call, now: float) -> bytes:
        self.store.now = now
        self._counters["requests"] += 1
        session, connection = self.store.books.sessions.get(call.client), self.connections.get(call.client)
        if session is None or connection is None or call.link != session.link:
            return _failure(call.seq, Unreachable("the call came by a connection that has ended"))
        for seq in call.received:
            session.outcomes.pop(seq, None)
        for notice in call.notices:
            self._heed(notice, call.client, connection)
        for operation, seconds in call.timings:
            self.reporter.observe(operation, seconds)

        if outcome := session.outcomes.get(call.seq):
            answer: bytes | Wait = outcome.answer
        elif call.seq in connection.aborted:
            answer = _failure(call.seq, TransferQueueError("the call was aborted"))
        else:
            answer = self._attempt(call.client, call.seq, call.request)
        if isinstance(answer, Wait):
            self._waiting.remove(call.client, call.seq)
            deadline = now + call.timeout if call.timeout > 0 else now
            self._waiting.add(Parked(call.client, call.seq, call.request, now, deadline, answer))
            answer = encode(m.Answer(call.seq, parked=True))
        self._finish_step()
        return answer

    def on_report(self, report: m.Report, now: float) -> m.Orders | None:
        self.store.now = now
        orders = self._upkeep.on_report(report, self._is_orphan)
        self._finish_step()
        return orders

    def on_unit_gone(self, token: str, now: float) -> None:
        self.store.now = now
        self._upkeep.on_disconnect(token)
        self._finish_step()

    @property
    def wake_at(self) -> float:
        """When `on_time` is next needed."""
        return min(self._last_housekeeping + HOUSEKEEPING_SECONDS, self._waiting.next_deadline, self._upkeep.orders_due)

    def on_time(self, now: float) -> None:
        self.store.now = now
        if now >= self._last_housekeeping + HOUSEKEEPING_SECONDS:
            self._keep_house(now)
        for call in self._waiting.pop_expired(now):
            self.output.pushes.append((call.client, _failure(call.seq, call.wait.failure(now - call.since))))
        if now >= self._upkeep.orders_due:
            self.output.orders += self._upkeep.due_orders()

    def check_invariants(self) -> None:
        self.store.check_invariants()
        assert not self.store.changes and not self.store.events
        assert all(call.client in self.connections for call in self._waiting)
        assert self._upkeep.links.keys() == self.store.catalog.units.keys()

    # Serving calls

    def _attempt(self, client: int, seq: int, request: m.Request, woken: bool = False) -> bytes | Wait:
        self._journal()
        undo = None
        try:
            result = self._handle(client, request, woken)
            if isinstance(result, Wait):
                return result
            if isinstance(result, Granted):
                result, undo = result
            answer = encode(m.Answer(seq, Raw(encode(result))))
        except TransferQueueError as error:
            answer = _failure(seq, error)
        except Exception as error:  # noqa: BLE001 - one bad request must not end everyone's store
            self._log.exception("%s failed", type(request).__name__)
            answer = _failure(seq, TransferQueueError(f"the controller failed on this request: {error!r}"))
        if self.store.changes:
            self._journal(client, seq, ch.Outcome(answer, undo))
        return answer

    def _handle(self, client: int, request: m.Request, woken: bool) -> object:
        kind = type(request)
        if isinstance(request, (m.Commit, m.Moved, m.Restore)):
            self._check_writer(client, request.extents)
        elif isinstance(request, m.AwaitChange):
            topics = write_topics(request.partition, request.fields)
            return None if woken else Wait(topics, f"nothing was put into {request.partition!r}")
        elif isinstance(request, m.Take):
            _remember(self.connections[client].tasks, [(request.partition, request.task)])
        elif isinstance(request, m.OpenShards):
            sharding = request.sharding
            _remember(self.connections[client].tasks, [(source, sharding.task) for source in sharding.sources])
        if kind in self._handlers:
            return self._handlers[kind](request)
        return self._personal_handlers[kind](request, client)

    def _check_writer(self, client: int, extents: Sequence[m.Stored]) -> None:
        for stored in extents:
            if stored.key >> SERIAL_BITS != client or self._is_orphan(stored.key):
                raise ExtentsDropped("the writer's connection was lost between the write and the commit")

    def _is_orphan(self, key: int) -> bool:
        """For an extent that is not committed: whether it never can be."""
        client = key >> SERIAL_BITS
        session, connection = self.store.books.sessions.get(client), self.connections.get(client)
        if session is None or session.ended is not None or key & _SERIAL_MASK < session.floor:
            return True
        return connection is not None and key in connection.abandoned

    def _heed(self, notice: m.Notice, client: int, connection: Connection) -> None:
        match notice:
            case m.Abort(seq):
                _remember(connection.aborted, [seq])
                self._waiting.remove(client, seq)
                if (outcome := self.store.books.sessions[client].outcomes.pop(seq, None)) and outcome.undo:
                    self._takes.undo(outcome.undo)
                    self._journal(client)
            case m.Abandon(extents):
                unused = [
                    s for s in extents if s.key >> SERIAL_BITS == client and s.key not in self.store.catalog.id_of_key
                ]
                _remember(connection.abandoned, (stored.key for stored in unused))
                for stored in unused:
                    self.store.catalog.doom(stored)
                self.store.events.add(UNITS)
            case m.Settle():
                self._takes.release(notice)
            case m.Finish():
                self._takes.finish(notice)
            case m.Thaw(hold):
                self._upkeep.holds.pop((client, hold), None)
                self.store.events.add(UNITS)

    def _finish_step(self) -> None:
        store = self.store
        while store.events:
            events, store.events = store.events, set()
            if UNITS in events:
                self._upkeep.note_frees()
            if calls := self._waiting.concerned(events):
                self._wake(calls)
        self._journal()
        if self._upkeep.roster_changed:
            self._upkeep.roster_changed = False
            self.output.pushes.append((None, encode(self._upkeep.roster())))

    def _wake(self, calls: list[Parked]) -> None:
        failed: dict[Hashable, Wait] = {}
        for call in calls:
            wait = call.wait
            if wait.still_blocked and wait.still_blocked():
                continue
            answer = failed.get(wait.twin) or self._attempt(call.client, call.seq, call.request, woken=True)
            if isinstance(answer, Wait):
                self._waiting.refile(call, answer)
                if answer.twin is not None:
                    failed[answer.twin] = answer
            else:
                self._waiting.remove(call.client, call.seq)
                self.output.pushes.append((call.client, answer))

    def _journal(self, client: int | None = None, seq: int = 0, outcome: ch.Outcome | None = None) -> None:
        store = self.store
        if store.changes or client is not None:
            outcomes = store.books.sessions[client].outcomes if client is not None else {}
            self.output.entries.append(ch.Entry(store.now, store.changes, client, seq, outcome, list(outcomes)))
            store.changes = []
            if outcome:
                outcomes[seq] = outcome

    # Sessions

    def _describe_client(self, client: int) -> str:
        if connection := self.connections.get(client):
            return f"{connection.hello.name} (pid {connection.hello.pid} on {connection.hello.host})"
        return "a client that is reconnecting"

    def _list_clients(self, request: m.ListClients, client: int) -> list[ClientStatus]:
        caller = self.connections[client].hello
        controller = self.reporter.describe_process()
        excluded = {(caller.host, caller.pid), (controller.host, controller.pid)}
        leased: defaultdict[int, set[tuple[str, str]]] = defaultdict(set)
        for lease in self.store.books.leases.values():
            leased[lease.client].add((lease.partition, lease.task))
        others = []
        for number, connection in self.connections.items():
            hello = connection.hello
            if (hello.host, hello.pid) not in excluded:
                tasks = sorted(leased[number].union(connection.tasks))
                others.append(ClientStatus(hello.name, hello.host, hello.pid, tasks))
        return others

    def _forget_connection(self, client: int) -> None:
        if self.connections.pop(client, None):
            for call in [call for call in self._waiting if call.client == client]:
                self._waiting.remove(client, call.seq)

    def _end_session(self, client: int, said_goodbye: bool) -> None:
        self._forget_connection(client)
        self._upkeep.holds = {hold: keys for hold, keys in self._upkeep.holds.items() if hold[0] != client}
        outcomes = self.store.books.sessions[client].outcomes
        self.store.record(ch.EndSession(client, forget=said_goodbye))
        self.store.events.add(UNITS)
        if outcomes or len(self.store.books.sessions) > _ENDED_SESSIONS_KEPT:
            self._forget_old_sessions()

    def _forget_old_sessions(self) -> None:
        """An ended session is kept for a while, so that a client that was only cut off learns what it did."""
        ended = sorted((s.ended, client) for client, s in self.store.books.sessions.items() if s.ended is not None)
        for position, (time, client) in enumerate(ended):
            if time < self.store.now - 900 or len(ended) - position > _ENDED_SESSIONS_KEPT // 2:
                self.store.record(ch.EndSession(client, forget=True))

    def _keep_house(self, now: float) -> None:
        stalled, self._last_housekeeping = now - self._last_housekeeping, now
        stalled = stalled if stalled > 1.0 else 0.0
        self._started += stalled
        self._upkeep.check_health(stalled)
        self._rows.expire()
        self._evict_waiting_commits()
        if self._expected and now > self._started + RECONNECT_SECONDS:
            while self._expected:
                self._end_session(self._expected.pop(), said_goodbye=False)
        self._finish_step()

    def _evict_waiting_commits(self) -> None:
        """Puts held back by one partition's limit must not keep the memory that others need to make progress."""
        short = [call.request for call in self._waiting if type(call.request) is m.AwaitSpace]
        needy = {None if request.reserve else request.rows[0].partition for request in short}
        for call in list(self._waiting) if needy else ():
            commit = call.request
            if type(commit) is m.Commit and commit.can_write_again and needy != {commit.puts[0].rows.partition}:
                self._waiting.remove(call.client, call.seq)
                error = ExtentsDropped("it waited for room, and its memory was needed")
                self.output.pushes.append((call.client, _failure(call.seq, error)))

    # Requests that span the parts

    def _clear_partition(self, request: m.ClearPartition) -> m.Amount:
        cleared = self._rows.clear_partition(request)
        self._samplers.forget(request.partition)
        return cleared

    def _locate(self, request: m.Locate, client: int) -> m.Located:
        located = self._rows.locate(request)
        if request.hold is not None:
            self._upkeep.holds[client, request.hold] = {stored.key for stored in located.extents.values()}
        return located

    def _freeze(self, request: m.Freeze, client: int) -> m.Frozen:
        lost = {name: partition.lost_rows for name, partition in self.store.partitions.items() if partition.lost_rows}
        if lost and not request.skip_lost:
            raise RowsLost(
                f"the checkpoint was not saved: {sum(lost.values()):,} rows of {some(list(lost))} were lost with a"
                " unit. Load the last checkpoint, write or clear those rows, or pass skip_lost to save the rest"
            )
        catalog = self.store.catalog
        self._upkeep.holds[client, request.hold] = set(catalog.id_of_key)
        return m.Frozen(encode(self.store.image()), catalog.locations(catalog.extents))

    def _restore(self, request: m.Restore) -> None:
        loaded = read_image(request)
        self.store.catalog.check_storable(request.extents)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._samplers.adopt, self.store.sampler_states)
            self._samplers.adopt(dict(loaded.image.sampler_states))
            on_failure.pop_all()
        self.store.record(ch.Load(request, secrets.randbits(62)), loaded)
        self._log.info("loaded a checkpoint of %d rows", sum(p.rows for p in self.store.partitions.values()))

    def _shut_down(self, request: m.Shutdown) -> None:
        self.output.pushes.append((None, encode(m.Goodbye())))


def replay(store: Store, entry: ch.Entry) -> None:
    store.now = entry.time
    for change in entry.changes:
        store.record(change)
    store.changes.clear()
    store.events.clear()
    if entry.client is not None:
        session = store.books.sessions[entry.client]
        session.outcomes = {seq: session.outcomes[seq] for seq in entry.kept if seq in session.outcomes}
        if entry.outcome:
            session.outcomes[entry.seq] = entry.outcome


def _failure(seq: int, error: TransferQueueError) -> bytes:
    return encode(m.Answer(seq, failure=m.Failure.of(error)))


def _remember(recent: OrderedDict[Any, None], items: Iterable[Hashable]) -> None:
    recent.update(dict.fromkeys(items))
    while len(recent) > _REMEMBERED:
        recent.popitem(last=False)
