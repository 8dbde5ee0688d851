"""A unit's watch on the controller: it follows each move, keeps the journal if asked to, and takes over if it must.

The unit keeps one stream to the controller for this. A controller that is only slow or stopped is never replaced, since
its kernel keeps the stream open. The controller is absent when that stream has ended and no new one can be made.
"""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from transfer_queue.cluster.failover.standby import JournalCopies
from transfer_queue.net.stream import Stream, within
from transfer_queue.protocol import standby as s
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.values import encode

# With these, the kernel ends the stream 2 to 3 s after the controller's host has vanished.
_QUICK_KEEPALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 2000}
_DIAL_SECONDS = 0.4
# How long the controller may be absent. If its host answers, Ray is probably restarting it there, which loses less.
_PATIENCE_WITH_SILENT_HOST = s.MANDATE_SECONDS + 0.25
_PATIENCE_WITH_LIVING_HOST = 6.0
_PAUSE_AFTER_DISK_ERROR = 10.0

_decode_order = msgspec.msgpack.Decoder(s.AnyStandbyOrder).decode


class _DiskFailed(Exception):
    """The copy of the journal can't be written."""


class Follower:
    """`join` points the unit at a controller. `start_successor` is given a seat's name and the copy to serve from."""

    def __init__(
        self,
        unit: Endpoint,
        witness: s.Witness,
        folder: Path,
        log: logging.Logger,
        join: Callable[[Endpoint], None],
        start_successor: Callable[[str, Path], None],
    ) -> None:
        self._unit = unit
        self._witness = witness
        self._copies = JournalCopies(folder)
        self._log = log
        self._join = join
        self._start_successor = start_successor
        self._absent_since = time.monotonic()

    def follow_once(self) -> bool:
        """Stays with the latest term's controller for as long as it is there. Returns whether it was there at all."""
        term = self._witness.latest()
        if term is None:
            return False
        if term.endpoint is None:
            # The copy is there until the successor has taken it, so this also resumes a takeover after a restart.
            if self._copies.has(term.seat):
                self._start_successor(term.seat, self._copies.path_of(term.seat))
            return False

        self._join(term.endpoint)
        try:
            stream = Stream(term.endpoint.stream_address, within(_DIAL_SECONDS))
        except ConnectionRefusedError:
            self._take_over_after(_PATIENCE_WITH_LIVING_HOST, term)
            return False
        except OSError:
            self._take_over_after(_PATIENCE_WITH_SILENT_HOST, term)
            return False
        return self._attend(stream, term)

    def _attend(self, stream: Stream, term: s.Term) -> bool:
        assert term.endpoint is not None
        was_admitted = False
        try:
            with contextlib.closing(stream), contextlib.closing(self._copies), contextlib.suppress(OSError):
                _notice_silence_quickly(stream.socket)
                stream.greet(term.endpoint, _wait_on)
                was_admitted = True
                stream.send(encode(s.Volunteer(self._unit.name, self._unit.host)), _wait_on)
                self._obey_orders(stream)
        except _DiskFailed as error:
            self._log.warning("this unit can't keep a copy of the journal: %s", error)
            time.sleep(_PAUSE_AFTER_DISK_ERROR)

        if was_admitted:
            self._absent_since = time.monotonic()
        else:  # Another program has the controller's port.
            self._take_over_after(_PATIENCE_WITH_LIVING_HOST, term)
        return was_admitted

    def _obey_orders(self, stream: Stream) -> None:
        while True:
            order = _decode_order(stream.receive(_wait_on))
            try:
                self._copies.obey(order)
            except OSError as error:
                raise _DiskFailed(error) from error
            if order.number:
                stream.send(encode(s.Confirm(order.number)), _wait_on)

    def _take_over_after(self, patience: float, term: s.Term) -> None:
        if time.monotonic() < self._absent_since + patience or not self._copies.has(term.copy):
            return
        assert term.copy is not None
        if self._witness.claim(s.Term(term.number + 1, seat=term.copy, host=self._unit.host)):
            self._log.warning("%r is gone; this host takes over, in term %d", term.endpoint, term.number + 1)


def _wait_on() -> None:
    """A check that never gives up. The kernel ends the wait if the controller's host goes silent."""


def _notice_silence_quickly(connection: socket.socket) -> None:
    connection.settimeout(None)
    for option, value in _QUICK_KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
