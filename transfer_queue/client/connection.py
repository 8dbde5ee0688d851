"""A client's way to its session. It makes one on first use, and another in each forked child."""

import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from transfer_queue.checks import as_seconds
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Begin, Op
from transfer_queue.client.session import CLOSED_MESSAGE, Session
from transfer_queue.config.settings import CONNECT_TIMEOUT
from transfer_queue.errors import NotInitialized
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class Connection:
    """Says how to reach a controller, and has one session for each process. It can be pickled.

    `overrides` are the `client.*` settings in which this client differs from its deployment. An operator's client,
    such as `tqctl`, is only passing, so its node is not given a unit.
    """

    def __init__(
        self,
        controller: Endpoint,
        name: str,
        overrides: Mapping[str, Any],
        allow_pickle: bool = True,
        is_operator: bool = False,
    ) -> None:
        self._first_known = controller
        self.name = name
        self.overrides = dict(overrides)
        self.allow_pickle = allow_pickle
        self.is_operator = is_operator
        self.closed = False
        # Both are by process id. A forked child must not use its parent's lock, which may have been held at the fork.
        self._sessions: dict[int, Session] = {}
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.controller, self.name, self.overrides, self.allow_pickle, self.is_operator)

    @property
    def controller(self) -> Endpoint:
        """Where the controller was last known to be, by this process or by the one that it was forked from."""
        if not self._sessions:
            return self._first_known
        newest = list(self._sessions.values())[-1]
        return newest.controller

    @property
    def session(self) -> Session:
        """This process's session. A new one starts to connect in the background."""
        return self._existing_session() or self._start_session()

    def open(self, timeout: float | None, may_merge: bool = False) -> Op[tuple[Session, Deadline]]:
        """Begins a call: starts its deadline, and connects within that if this is the process's first call.

        `may_merge` is for a put that the async driver may merge with others.
        """
        session = self._existing_session()
        if timeout is None:
            deadline = Deadline(self._default_timeout(session))
        else:
            deadline = Deadline(as_seconds(timeout))

        # A put with a timeout of its own must not queue behind other puts.
        if may_merge and timeout is None:
            yield Begin(deadline, merges_on=self)
        else:
            yield Begin(deadline)

        if session is None or not session.has_connected:
            session = self.session
            yield from session.await_link(deadline)
            if timeout is None:  # Only now is the deployment's own timeout known.
                deadline.set_length(self._default_timeout(session))
        return session, deadline

    def call(self, request: m.Request, reply: "TypeForm[T]", timeout: float | None) -> Op[T]:
        """Makes a whole call that is only one request to the controller."""
        session, deadline = yield from self.open(timeout)
        return (yield from session.call(request, reply, deadline))

    def override(self, overrides: Mapping[str, Any]) -> None:
        """Changes some settings. If one of them is wrong, it raises ConfigError and changes none."""
        session, _ = run(self.open(None))
        session.change_settings({**self.overrides, **overrides})
        self.overrides.update(overrides)

    def close(self) -> None:
        session = self._sessions.get(os.getpid())
        if session is not None and not self.closed:
            session.close()
        self.closed = True

    def _existing_session(self) -> Session | None:
        if self.closed:
            raise NotInitialized(CLOSED_MESSAGE)
        return self._sessions.get(os.getpid())

    def _start_session(self) -> Session:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._sessions:
                self._sessions[pid] = Session(
                    self.controller, self.name, self.overrides, self.allow_pickle, self.is_operator
                )
                weakref.finalize(self, self._sessions[pid].close)
        return self._sessions[pid]

    def _default_timeout(self, session: Session | None) -> float:
        if "timeout" in self.overrides:
            return float(self.overrides["timeout"])
        if session is None or not session.has_connected:
            return CONNECT_TIMEOUT
        return float(session.config["client"]["timeout"])
