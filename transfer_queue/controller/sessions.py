"""Which clients are attached, and when one counts as dead.

A client is alive for as long as its lifeline is open, however slow it is. The lifeline ends when the process does, or
when the kernel has heard nothing from its host for about 30 s. The session then ends: `state/apply/grants.py` settles
its grants, and what it wrote without committing is freed.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.state import State
from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import EXTENT_NUMBER_BITS
from transfer_queue.protocol.reports import ClientStatus

T = TypeVar("T", bound=Hashable)

_RECONNECT_SECONDS = 20.0  # after a restart, how long a client has to come back before it counts as dead
# An ended session is kept for a while, so that a client that was only cut off learns what its calls did.
_ENDED_SESSION_SECONDS = 900.0
_ENDED_SESSIONS_KEPT = 2048
_GIVEN_UP_KEPT = 1 << 16
_TASKS_KEPT = 256


class Recent(Generic[T]):
    """The last few things added."""

    def __init__(self, most: int) -> None:
        self._items: OrderedDict[T, None] = OrderedDict()
        self._most = most

    def __contains__(self, item: T) -> bool:
        return item in self._items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def add(self, item: T) -> None:
        self._items[item] = None
        if len(self._items) > self._most:
            self._items.popitem(last=False)


@dataclass
class AttachedClient:
    """What lasts only as long as one lifeline."""

    hello: m.Hello
    # It has given up these calls and these extents, but the call or the commit may still be on its way.
    aborted: Recent[int] = field(default_factory=lambda: Recent(_GIVEN_UP_KEPT))
    abandoned: Recent[int] = field(default_factory=lambda: Recent(_GIVEN_UP_KEPT))
    # Each partition and task that it has asked for rows of.
    tasks: Recent[tuple[str, str]] = field(default_factory=lambda: Recent(_TASKS_KEPT))


def _writer_of(extent_key: int) -> int:
    return extent_key >> EXTENT_NUMBER_BITS


def _number_of(extent_key: int) -> int:
    return extent_key % (1 << EXTENT_NUMBER_BITS)


class Sessions:
    def __init__(self, state: State) -> None:
        self._state = state
        self._sessions = state.deployment.sessions
        self.attached: dict[int, AttachedClient] = {}
        # Clients that were attached when the last controller ended.
        self._expected = {client for client, session in self._sessions.items() if session.ended is None}
        self._expected_until = state.now + _RECONNECT_SECONDS

    # Coming and going

    def open(self, hello: m.Hello) -> tuple[int, bool]:
        """Returns the client's id, and whether the controller remembers its earlier calls."""
        client = self._state.deployment.next_client
        if hello.client is not None and 0 < hello.client < client:  # it has been here before
            client = hello.client
        session = self._sessions.get(client)
        # Once a session has ended, its uncommitted extents may have been freed, so only later ones may be committed.
        first_extent_number = hello.next_extent_number
        if session and session.ended is None:
            first_extent_number = session.first_extent_number
        record(self._state, ch.OpenSession(client, first_extent_number))
        self.attached[client] = AttachedClient(hello)
        self._expected.discard(client)
        return client, session is not None

    def is_current(self, client: int, link: int) -> bool:
        return client in self.attached and self._sessions[client].link == link

    def end(self, client: int, said_goodbye: bool) -> None:
        self.attached.pop(client, None)
        had_outcomes = bool(self._sessions[client].outcomes)
        record(self._state, ch.EndSession(client, forget=said_goodbye))
        if had_outcomes or len(self._sessions) > 2 * _ENDED_SESSIONS_KEPT:
            self._forget_old_sessions()

    def overdue(self, deaf_for: float) -> list[int]:
        """Clients that have not come back since a restart. `deaf_for` is how long the controller was not listening."""
        self._expected_until += deaf_for
        if self._state.now <= self._expected_until:
            return []
        overdue = sorted(self._expected)
        self._expected.clear()
        return overdue

    def _forget_old_sessions(self) -> None:
        ended = [(session.ended, client) for client, session in self._sessions.items() if session.ended is not None]
        ended.sort(reverse=True)
        for newer_ones, (ended_at, client) in enumerate(ended):
            if ended_at < self._state.now - _ENDED_SESSION_SECONDS or newer_ones >= _ENDED_SESSIONS_KEPT:
                record(self._state, ch.EndSession(client, forget=True))

    # Requests

    def review(self, request: m.Request, client: int) -> None:
        """Refuses extents that are not the client's to commit, and notes the tasks that it uses."""
        if isinstance(request, (m.Commit, m.LoadSnapshot)):
            for stored in request.extents:
                if _writer_of(stored.extent_key) != client or self._is_orphan(stored.extent_key):
                    raise ExtentsDropped("the writer's connection was lost between the write and the commit")
        elif isinstance(request, m.Take):
            self.attached[client].tasks.add((request.partition, request.task))
        elif isinstance(request, m.OpenPlan):
            for source in request.spec.sources:
                self.attached[client].tasks.add((source, request.spec.task))

    # Extents that have been written, and not committed

    def abandon(self, client: int, copies: Iterable[m.ExtentCopy]) -> None:
        """A client that doesn't know whether its commit landed abandons its extents anyway, so committed ones stay."""
        catalog = self._state.catalog
        for extent_key, unit_id in copies:
            if _writer_of(extent_key) == client and extent_key not in catalog.id_of_extent_key:
                self.attached[client].abandoned.add(extent_key)
                catalog.order_freed(extent_key, [unit_id])
        self._state.announced.add(topics.UNITS)

    def review_uncommitted(self, copies: Iterable[m.ExtentCopy]) -> dict[int, list[m.ExtentCopy]]:
        """Frees those that can never be committed. Returns the others by writer, since only it knows."""
        by_writer: defaultdict[int, list[m.ExtentCopy]] = defaultdict(list)
        for extent_key, unit_id in copies:
            if self._is_orphan(extent_key):
                self._state.catalog.order_freed(extent_key, [unit_id])
            else:
                by_writer[_writer_of(extent_key)].append((extent_key, unit_id))
        return by_writer

    def _is_orphan(self, extent_key: int) -> bool:
        """For an extent that is not committed: whether it never can be."""
        client = _writer_of(extent_key)
        session = self._sessions.get(client)
        if session is None or session.ended is not None or _number_of(extent_key) < session.first_extent_number:
            return True
        return client in self.attached and extent_key in self.attached[client].abandoned

    # For operators

    def describe(self, client: int) -> str:
        if client in self.attached:
            hello = self.attached[client].hello
            return f"{hello.name} (pid {hello.pid} on {hello.host})"
        if client in self._expected:
            return "a client that is reconnecting"
        return "a client that has gone"

    def client_addresses(self) -> list[str]:
        """Every address of every host that has a client, other than an operator's."""
        addresses: set[str] = set()
        for attached in self.attached.values():
            addresses.update(attached.hello.addresses)
        return sorted(addresses)

    def statuses(self) -> list[ClientStatus]:
        tasks = {client: set(attached.tasks) for client, attached in self.attached.items()}
        for grant in self._state.deployment.grants.values():  # these outlive a restart of the controller
            if grant.client in tasks:
                tasks[grant.client].add((grant.partition, grant.task))
        statuses = []
        for client, attached in self.attached.items():
            hello = attached.hello
            statuses.append(ClientStatus(hello.name, hello.host, hello.pid, sorted(tasks[client]), hello.addresses))
        return statuses
