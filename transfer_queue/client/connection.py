"""A connection that is made on first use, and made anew in a forked child."""

import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from transfer_queue.checks import as_seconds
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Session
from transfer_queue.client.settings import CONNECT_TIMEOUT, ClientSettings
from transfer_queue.client.steps import Begin, Op, run
from transfer_queue.errors import NotInitialized
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from transfer_queue.client.access import Access

T = TypeVar("T")


class _PerProcess:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.session: Session | None = None
        self.access: Access | None = None


class Connection:
    def __init__(
        self, controller: Endpoint, name: str, overrides: Mapping[str, Any], allow_pickle: bool = True
    ) -> None:
        self.controller, self.name, self.overrides, self.allow_pickle = controller, name, dict(overrides), allow_pickle
        self.closed = False
        self._by_pid: dict[int, _PerProcess] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.controller, self.name, self.overrides, self.allow_pickle)

    def _here(self) -> _PerProcess:
        if self.closed:
            raise NotInitialized("the client is closed; call tq.init() again")
        pid = os.getpid()
        return self._by_pid.get(pid) or self._by_pid.setdefault(pid, _PerProcess())

    @property
    def session(self) -> Session:
        here = self._here()
        if here.session is None:
            with here.lock:
                if here.session is None:
                    here.session = Session(self.controller, self.name, self.allow_pickle)
                    weakref.finalize(self, here.session.close)
        return here.session

    def open(self, timeout: float | None, may_merge: bool = False) -> Op[tuple["Access", Deadline]]:
        """Begins a call that moves rows. A put with a timeout of its own must not queue behind others."""
        here = self._here()
        deadline = yield from self._begin(here, timeout, may_merge and timeout is None)
        if here.access is None:
            from transfer_queue.client.access import Access

            with here.lock:
                here.access = here.access or Access(cast(Session, here.session), self.overrides)
        return here.access, deadline

    def call(self, request: m.Request, reply: "TypeForm[T]", timeout: float | None) -> Op[T]:
        """A call that is one request to the controller."""
        deadline = yield from self._begin(self._here(), timeout, may_merge=False)
        return (yield from self.session.call(request, reply, deadline))

    def override(self, overrides: Mapping[str, Any]) -> None:
        access, _ = run(self.open(None))
        settings = ClientSettings.of(access.session.config, {**self.overrides, **overrides})
        self.overrides.update(overrides)
        access.adopt(settings)

    def close(self) -> None:
        if not self.closed and (session := self._here().session):
            session.close()
        self.closed = True

    def _begin(self, here: _PerProcess, timeout: float | None, may_merge: bool) -> Op[Deadline]:
        """Starts the call's deadline, and connects within it if this is the first call."""
        deadline = Deadline(self._default_timeout(here) if timeout is None else as_seconds(timeout))
        yield Begin(deadline, self if may_merge else None)
        if here.session is None or not here.session.has_connected:
            yield from self.session.await_link(deadline)
            if timeout is None:
                deadline.set_length(self._default_timeout(here))
        return deadline

    def _default_timeout(self, here: _PerProcess) -> float:
        if "timeout" in self.overrides:
            return float(self.overrides["timeout"])
        if here.session is None or not here.session.has_connected:
            return CONNECT_TIMEOUT
        return float(here.session.config["client"]["timeout"])
