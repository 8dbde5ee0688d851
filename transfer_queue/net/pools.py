"""Bounded pools of sockets, which any thread may borrow from. They also decide whose fault a socket's error is."""

import contextlib
import errno
import queue
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from transfer_queue.errors import OutOfResources, Refused, TransferQueueError
from transfer_queue.net.stream import SLICE, Check
from transfer_queue.runtime.fork import Closable

# These mean that the server, or the network on the way to it, has failed.
_PEER_ERRORS = {
    errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.ENOTCONN,
    errno.EADDRNOTAVAIL, errno.EACCES, errno.EPERM,
}  # fmt: skip
# These mean that this process has run out of something.
_SHORTAGES = {
    errno.EMFILE: "file descriptors; see `ulimit -n`",
    errno.ENFILE: "file descriptors, as has its whole host",
    errno.ENOMEM: "memory or address space; see `ulimit -v`",
    errno.ENOBUFS: "memory for sockets",
}


class Disconnected(Exception):
    """The server, or the way to it, has failed."""


class NotListening(Disconnected):
    """Nothing listens at the address, or something else does."""


def diagnosed(error: OSError, server: object) -> Exception:
    """Returns the error to raise in place of this one. Only the server's or the network's fault is `Disconnected`."""
    if isinstance(error, (ConnectionRefusedError, Refused)):
        return NotListening(error.strerror or str(error))
    if isinstance(error, TransferQueueError):
        return error
    if isinstance(error, ConnectionError) or error.errno in _PEER_ERRORS:
        return Disconnected(error.strerror or str(error))
    if error.errno in _SHORTAGES:
        shortage = _SHORTAGES[error.errno]
        return OutOfResources(f"this process can't reach {server}, as it is out of {shortage} ({error.strerror})")
    return error


C = TypeVar("C", bound=Closable)
R = TypeVar("R")


class _Permit(Generic[C]):
    """The right to make one request at a time. It keeps the socket that its last request went by."""

    connection: C | None = None


class Pool(Generic[C]):
    """Lends each of its sockets to one request at a time.

    A socket whose request fails is closed, so a late reply never reaches the next request. The pool counts its permits
    by weak reference, so if a KeyboardInterrupt makes a caller drop one, another takes its place.
    """

    def __init__(self, size: int, server: object, connect: Callable[[Check], C]) -> None:
        self._size = size
        self._server = server
        self._connect = connect
        self._issued: weakref.WeakSet[_Permit[C]] = weakref.WeakSet()
        self._permits: queue.SimpleQueue[_Permit[C]] = queue.SimpleQueue()  # The permits that are not in use.
        self._closed = False

    def use(self, action: Callable[[C], R], check: Check) -> R:
        """Runs the action on an idle socket or a new one. If all are busy, it waits until `check` raises."""
        permit = None
        try:
            permit = self._acquire(check)
            if permit.connection is None:
                permit.connection = self._connect(check)
            result = action(permit.connection)
        except BaseException as error:
            if permit is not None:
                self._retire(permit)
            if isinstance(error, OSError):
                diagnosis = diagnosed(error, self._server)
                if diagnosis is not error:
                    raise diagnosis from error
            raise
        self._permits.put(permit)
        if self._closed:
            self.close_idle()
        return result

    def close_idle(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._retire(self._permits.get_nowait())

    def close(self) -> None:
        """Closes the idle sockets now, and each of the others when its request ends."""
        self._closed = True
        self.close_idle()

    def _acquire(self, check: Check) -> _Permit[C]:
        try:
            return self._permits.get_nowait()
        except queue.Empty:
            pass
        while len(self._issued) >= self._size:
            check()
            with contextlib.suppress(queue.Empty):
                return self._permits.get(timeout=SLICE)
        permit: _Permit[C] = _Permit()
        self._issued.add(permit)
        return permit

    def _retire(self, permit: _Permit[C]) -> None:
        self._issued.discard(permit)
        if permit.connection is not None:
            permit.connection.close()
