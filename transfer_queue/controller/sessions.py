"""The clients that are connected, and what the controller remembers of each."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.state import UNITS, State
from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_NUMBER_BITS
from transfer_queue.protocol.reports import ClientStatus

RECONNECT_SECONDS = 20.0  # after a restart, how long a client has to come back before it counts as dead
# An ended session is kept for a while, so that a client that was only cut off learns what its calls did.
_ENDED_SESSION_SECONDS = 900.0
_ENDED_SESSIONS_KEPT = 2048
_EXTENT_NUMBER_MASK = (1 << EXTENT_NUMBER_BITS) - 1


class Recent:
    """The last few things added."""

    def __init__(self, most: int) -> None:
        self.items: OrderedDict[Hashable, None] = OrderedDict()
        self._most = most

    def __contains__(self, item: Hashable) -> bool:
        return item in self.items

    def add(self, item: Hashable) -> None:
        self.items[item] = None
        if len(self.items) > self._most:
            self.items.popitem(last=False)


@dataclass
class Connection:
    """What lasts only as long as one lifeline."""

    hello: m.Hello
    aborted: Recent = field(default_factory=lambda: Recent(1 << 16))  # calls that may still be on their way
    abandoned: Recent = field(default_factory=lambda: Recent(1 << 16))  # extents whose commit may be on its way
    tasks: Recent = field(default_factory=lambda: Recent(256))  # each a partition and a task that it has asked for


class Sessions:
    def __init__(self, store: State) -> None:
        self._store = store
        self._books = store.books
        self.connections: dict[int, Connection] = {}
        self._expected = {client for client, session in self._books.sessions.items() if session.ended is None}
        self._expected_until = store.now + RECONNECT_SECONDS

    def open(self, hello: m.Hello) -> tuple[int, bool]:
        """Returns the client's id, and whether the controller remembers its earlier calls."""
        client = self._books.next_client
        if hello.client is not None and 0 < hello.client < client:
            client = hello.client
        session = self._books.sessions.get(client)
        # Once a session has ended, its uncommitted extents may have been collected.
        floor = hello.next_extent_number
        if session and session.ended is None:
            floor = session.floor
        self._store.record(ch.OpenSession(client, floor))
        self.connections[client] = Connection(hello)
        self._expected.discard(client)
        return client, session is not None

    def end(self, client: int, said_goodbye: bool) -> None:
        self.connections.pop(client, None)
        had_outcomes = bool(self._books.sessions[client].outcomes)
        self._store.record(ch.EndSession(client, forget=said_goodbye))
        if had_outcomes or len(self._books.sessions) > 2 * _ENDED_SESSIONS_KEPT:
            self._forget_old_sessions()

    def overdue(self, stalled: float) -> list[int]:
        """Clients that have not come back since a restart. `stalled` is how long the controller was not listening."""
        self._expected_until += stalled
        if self._store.now <= self._expected_until:
            return []
        overdue = sorted(self._expected)
        self._expected.clear()
        return overdue

    def _forget_old_sessions(self) -> None:
        sessions = self._books.sessions.items()
        ended = sorted((session.ended, client) for client, session in sessions if session.ended is not None)
        for position, (time, client) in enumerate(ended):
            if time < self._store.now - _ENDED_SESSION_SECONDS or len(ended) - position > _ENDED_SESSIONS_KEPT:
                self._store.record(ch.EndSession(client, forget=True))

    # For operators

    def describe(self, client: int) -> str:
        if connection := self.connections.get(client):
            return f"{connection.hello.name} (pid {connection.hello.pid} on {connection.hello.host})"
        if client in self._expected:
            return "a client that is reconnecting"
        return "a client that has gone"

    def statuses(self) -> list[ClientStatus]:
        granted: defaultdict[int, set[Hashable]] = defaultdict(set)
        for grant in self._books.grants.values():
            granted[grant.client].add((grant.partition, grant.task))
        statuses = []
        for client, connection in self.connections.items():
            hello = connection.hello
            tasks = sorted(granted[client].union(connection.tasks.items))  # type: ignore[type-var]
            statuses.append(ClientStatus(hello.name, hello.host, hello.pid, tasks))  # type: ignore[arg-type]
        return statuses

    # Extents that have been written, and not committed

    def check_writer(self, client: int, extents: Sequence[m.StoredExtent]) -> None:
        for stored in extents:
            if stored.extent_key >> EXTENT_NUMBER_BITS != client or self._is_orphan(stored.extent_key):
                raise ExtentsDropped("the writer's connection was lost between the write and the commit")

    def abandon(self, client: int, copies: Iterable[m.ExtentCopy]) -> None:
        catalog = self._store.catalog
        for key, unit_id in copies:
            if key >> EXTENT_NUMBER_BITS == client and key not in catalog.id_of_key:
                self.connections[client].abandoned.add(key)
                catalog.doom(key, [unit_id])
        self._store.events.add(UNITS)

    def review_uncommitted(self, copies: Iterable[m.ExtentCopy]) -> dict[int, list[m.ExtentCopy]]:
        """Frees those that can never be committed. Returns the others by writer, since only it knows."""
        by_writer: defaultdict[int, list[m.ExtentCopy]] = defaultdict(list)
        for key, unit_id in copies:
            if self._is_orphan(key):
                self._store.catalog.doom(key, [unit_id])
            else:
                by_writer[key >> EXTENT_NUMBER_BITS].append((key, unit_id))
        return by_writer

    def _is_orphan(self, key: int) -> bool:
        client = key >> EXTENT_NUMBER_BITS
        session = self._books.sessions.get(client)
        if session is None or session.ended is not None or key & _EXTENT_NUMBER_MASK < session.floor:
            return True
        connection = self.connections.get(client)
        return connection is not None and key in connection.abandoned
