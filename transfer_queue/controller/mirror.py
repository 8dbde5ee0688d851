"""Keeps a copy of the journal on another host, and holds back what the controller says until that copy has it.

Every unit volunteers, and the mirror makes one on another host its *standby*. It sends that unit the journal's files,
and then claims a term that names the copy. From then on it sends each change as it is written.

Nothing is said to anybody unless the standby has confirmed every change before it, and has confirmed something lately.
So a successor knows all that was ever answered, and a controller that is cut off falls silent, even for reads. If the
standby fails, the mirror replaces it. With no volunteer left, it claims a term that names no copy, and serves alone.
"""

import functools
import itertools
import math
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from transfer_queue.controller.journal import SNAPSHOT_FILE, Journal
from transfer_queue.controller.seat import Seat
from transfer_queue.net.server import Peer, Server
from transfer_queue.protocol import standby as s
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import Payload
from transfer_queue.protocol.values import encode

_RENEW_SECONDS = 0.5  # how often an idle controller renews its mandate
_GIVE_UP_SECONDS = 3.0  # for a standby to confirm an order, or for one to volunteer after a restart
_REDIAL_SECONDS = 0.3  # for a unit whose stream has ended to volunteer again
_STALL_SECONDS = 0.2
_POLL_SECONDS = 0.1
# Files are sent in pieces, a few at a time, so that a change never queues behind much.
_PIECE_BYTES = 256 << 10
_PIECES_IN_FLIGHT = 4

# An order that still lacks its number.
_Order = Callable[[int], s.StandbyOrder]


class _Standby:
    """The unit that is keeping a copy now."""

    def __init__(self, peer: Peer, unit: str) -> None:
        self.peer = peer
        self.unit = unit
        self.copy = secrets.token_hex(8)
        self.unconfirmed: deque[tuple[int, float]] = deque()  # each order's number, and when it was sent
        self.uploads: deque[Iterator[_Order]] = deque()
        self.pieces: deque[int] = deque()  # the numbers of the uploads' orders that it has yet to confirm
        self.complete_at = 0  # the order with which the copy has all its files, and every change that was answered
        self.mandate_ends = -math.inf
        self.unsent: s.WriteFile | None = None  # the changes of this pass of the server's loop


class Mirror:
    """All of it runs on the server's thread. Unless a copy `is_wanted`, no volunteer is chosen."""

    def __init__(self, server: Server, journal: Journal, seat: Seat, endpoint: Endpoint, is_wanted: bool) -> None:
        self._server = server
        self._journal = journal
        self._seat = seat
        self._other_files = {s.ENDPOINT_FILE: encode(endpoint), s.CONFIG_FILE: seat.pickled_config}
        self._is_wanted = is_wanted
        self._volunteers: dict[Peer, s.Volunteer] = {}  # only those on other hosts
        self._standby: _Standby | None = None
        self._numbers = itertools.count(1)
        self._last_change = 0  # the number of the order that has the latest change
        self._confirmed = 0
        self._held: deque[tuple[int, Peer, Payload]] = deque()  # each with the order that it waits for
        self._waited = 0.0  # for the standby, not counting the time that this thread was busy
        self._ticked_at = time.monotonic()
        journal.watcher = self

    @property
    def standby(self) -> str | None:
        """The name of the unit whose copy is complete."""
        if self._standby is None or self._standby.copy != self._seat.term.copy:
            return None
        return self._standby.unit

    @property
    def is_stalled(self) -> bool:
        """Whether the controller has been unable to speak for longer than a round trip should take."""
        if self._answers_alone:
            return False
        return self.standby is None or self._waited > _STALL_SECONDS

    @property
    def is_uploading(self) -> bool:
        return self._standby is not None and bool(self._standby.uploads)

    @property
    def _is_alone(self) -> bool:
        return self._standby is None and self._seat.term.copy is None

    @property
    def _answers_alone(self) -> bool:
        """While the term names no copy, nobody can take over. So calls need not wait for a first copy's files."""
        return self._seat.term.copy is None and (self._standby is None or self.is_uploading)

    # What the controller says

    def send(self, peer: Peer, payload: Payload) -> None:
        """Sends this once the standby has every change that the journal has now."""
        if not self._held and self._may_tell_of(self._last_change):
            self._server.send(peer, payload)
        else:
            self._held.append((self._last_change, peer, payload))

    def _may_tell_of(self, change: int) -> bool:
        standby = self._standby
        if standby is None or self._answers_alone:
            return self._answers_alone
        is_named = standby.copy == self._seat.term.copy
        return is_named and self._confirmed >= change and time.monotonic() < standby.mandate_ends

    def _release(self) -> None:
        while self._held and self._may_tell_of(self._held[0][0]):
            _, peer, payload = self._held.popleft()
            self._server.send(peer, payload)

    # What the journal writes. `journal.Watcher` says when these are called.

    def on_write(self, file: str, offset: int, data: bytes) -> None:
        standby = self._standby
        if standby is None:
            return
        if standby.unsent is not None and standby.unsent.file == file:
            standby.unsent.data += data
            return
        self._send_changes(standby)
        self._last_change = next(self._numbers)
        standby.unsent = s.WriteFile(self._last_change, file, offset, bytearray(data))  # type: ignore[arg-type]

    def on_snapshot(self, path: Path, needless: list[str]) -> None:
        if self._standby is None:
            return
        written_as = f"{SNAPSHOT_FILE}.partial"
        adopt = functools.partial(s.AdoptSnapshot, written_as=written_as, file=SNAPSHOT_FILE, needless=needless)
        self._standby.uploads.append(itertools.chain(_upload(path, written_as), [adopt]))

    # The volunteers

    def on_volunteer(self, peer: Peer, volunteer: s.Volunteer) -> None:
        if self._is_wanted and volunteer.host != self._seat.term.host:
            self._volunteers[peer] = volunteer
        self._server.send(peer, encode(s.KeepCopies(0, self._copies_in_use())))

    def on_confirm(self, peer: Peer, confirm: s.Confirm) -> None:
        standby = self._standby
        if standby is None or standby.peer is not peer:
            return
        while standby.unconfirmed and standby.unconfirmed[0][0] <= confirm.number:
            self._confirmed, sent_at = standby.unconfirmed.popleft()
            standby.mandate_ends = sent_at + s.MANDATE_SECONDS
        while standby.pieces and standby.pieces[0] <= confirm.number:
            standby.pieces.popleft()
        self._waited = 0.0
        is_complete = not standby.uploads and self._confirmed >= standby.complete_at
        if standby.copy != self._seat.term.copy and is_complete:
            self._seat.name_copy(standby.copy)
            self._server.log.info("%s keeps a copy of the journal, in term %d", standby.unit, self._seat.term.number)
        self._release()

    def on_close(self, peer: Peer) -> None:
        self._volunteers.pop(peer, None)
        if self._standby is not None and self._standby.peer is peer:
            self._server.log.warning("%s no longer keeps a copy of the journal", self._standby.unit)
            self._standby = None
            self._waited = _GIVE_UP_SECONDS - _REDIAL_SECONDS

    def _copies_in_use(self) -> list[str]:
        copies = []
        if self._seat.term.copy is not None:
            copies.append(self._seat.term.copy)
        if self._standby is not None:
            copies.append(self._standby.copy)
        return copies

    # Between the server's waits

    def on_tick(self) -> float:
        """Returns how many seconds the next wait may last."""
        now = time.monotonic()
        waited = min(now - self._ticked_at, 2 * _POLL_SECONDS)
        self._ticked_at = now
        standby = self._standby
        if standby is not None and standby.unconfirmed:
            self._waited += waited
            if self._waited > _GIVE_UP_SECONDS:
                self._drop_host_of(standby.peer)
        if self._standby is None:
            self._find_standby(waited)
        if self._standby is not None:
            self._send_orders(self._standby, now)
        return _POLL_SECONDS

    def _drop_host_of(self, silent: Peer) -> None:
        """The host's other units are probably gone too, and trying each would cost seconds. Living ones come back."""
        host = self._volunteers[silent].host
        for peer, volunteer in list(self._volunteers.items()):
            if volunteer.host == host:
                self._server.drop(peer)

    def _find_standby(self, waited: float) -> None:
        if self._volunteers and self._journal.is_on_disk:
            peer, volunteer = next(iter(self._volunteers.items()))
            self._begin_copy(_Standby(peer, volunteer.unit))
        elif not self._is_alone:
            self._waited += waited
            if self._waited > _GIVE_UP_SECONDS:
                self._seat.name_copy(None)
                self._server.log.warning("the journal has no copy on another host, in term %d", self._seat.term.number)
                self._waited = 0.0
                self._release()

    def _begin_copy(self, standby: _Standby) -> None:
        self._standby = standby
        self._waited = 0.0
        self._order(standby, s.BeginCopy(next(self._numbers), standby.copy))
        for name, data in self._other_files.items():
            self._order(standby, s.WriteFile(next(self._numbers), name, 0, data))
        for path in self._journal.files():
            standby.uploads.append(_upload(path, path.name))

    def _send_orders(self, standby: _Standby, now: float) -> None:
        self._send_changes(standby)
        while standby.uploads and len(standby.pieces) < _PIECES_IN_FLIGHT:
            order = next(standby.uploads[0], None)
            if order is None:
                standby.uploads.popleft()
                standby.complete_at = max(standby.complete_at, self._last_change)
            else:
                standby.complete_at = next(self._numbers)
                standby.pieces.append(standby.complete_at)
                self._order(standby, order(standby.complete_at))
        is_due = now > standby.mandate_ends - s.MANDATE_SECONDS + _RENEW_SECONDS
        if not standby.unconfirmed and (is_due or self.standby is None):
            self._order(standby, s.KeepCopies(next(self._numbers), self._copies_in_use()))

    def _send_changes(self, standby: _Standby) -> None:
        """All the calls that one pass of the server's loop has served share one round trip."""
        if standby.unsent is not None:
            self._order(standby, standby.unsent)
            standby.unsent = None

    def _order(self, standby: _Standby, order: s.StandbyOrder) -> None:
        standby.unconfirmed.append((order.number, time.monotonic()))
        self._server.send(standby.peer, encode(order))


def _upload(path: Path, name: str) -> Iterator[_Order]:
    """The orders that write the file as it is now, under this name. It is opened at once, since it may be replaced."""
    file = path.open("rb")
    return _pieces(file, os.fstat(file.fileno()).st_size, name)


def _pieces(file: BinaryIO, size: int, name: str) -> Iterator[_Order]:
    with file:
        for offset in range(0, max(size, 1), _PIECE_BYTES):  # An empty file must be made too.
            data = file.read(min(_PIECE_BYTES, size - offset))
            yield functools.partial(s.WriteFile, file=name, offset=offset, data=data)
