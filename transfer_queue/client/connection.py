"""A connection that is made on first use, and made anew in a forked child."""

import numbers
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from transfer_queue.client.session import Session
from transfer_queue.client.settings import CONNECT_TIMEOUT, ClientSettings
from transfer_queue.client.steps import Op
from transfer_queue.errors import InvalidRequest, NotInitialized, WrongType
from transfer_queue.wire import messages as m
from transfer_queue.wire.info import Endpoint
from transfer_queue.wire.limits import MAX_NAME_LENGTH
from transfer_queue.wire.values import is_text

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

    def open(self, timeout: float | None) -> tuple["Access", float]:
        """Also gives the timeout that applies."""
        here = self._here()
        if here.access is None:
            from transfer_queue.client.access import Access

            session = self._connected(timeout)
            with here.lock:
                here.access = here.access or Access(session, self.overrides)
        return here.access, here.access.settings.timeout if timeout is None else _seconds(timeout)

    def call(self, request: m.Request, reply: "TypeForm[T]", timeout: float | None) -> Op[T]:
        session = self._connected(timeout)
        if timeout is None:
            timeout = self.overrides.get("timeout") or session.config["client"]["timeout"]
        return session.call(request, reply, _seconds(timeout))

    def override(self, overrides: Mapping[str, Any]) -> None:
        access = self.open(None)[0]
        settings = ClientSettings.of(access.session.config, {**self.overrides, **overrides})
        self.overrides.update(overrides)
        access.adopt(settings)

    def close(self) -> None:
        if not self.closed and (session := self._here().session):
            session.close()
        self.closed = True

    def _connected(self, timeout: float | None) -> Session:
        session = self.session
        if not session.config:
            session.connect(
                self.overrides.get("timeout", CONNECT_TIMEOUT) if timeout is None else max(_seconds(timeout), 1)
            )
        return session


def _seconds(timeout: Any) -> float:
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise InvalidRequest(f"timeout must be a number of seconds, not {timeout!r}")
    return float(timeout)


def as_name(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise WrongType(f"{what} must be a string, not {value!r:.80}")
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidRequest(f"{what} {value[:40]!r}… is longer than {MAX_NAME_LENGTH:,} characters")
    if not (value.isascii() or is_text(value)):
        raise InvalidRequest(f"{what} {value!r:.80} is not valid Unicode")
    return value if type(value) is str else "".join(value)


def as_names(values: Any, what: str) -> list[str]:
    """One string stands for a list of one."""
    if isinstance(values, str):
        return [as_name(values, what)]
    if not isinstance(values, Iterable):
        raise WrongType(f"expected a list of {what}s, not {values!r:.80}")
    return [as_name(value, what) for value in values]
