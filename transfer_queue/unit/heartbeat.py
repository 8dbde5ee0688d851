"""A unit's heartbeat: its one stream to the controller, on a thread of its own.

The unit sends a `Heartbeat`, which says how full it is, and waits. The controller answers as soon as it has extents to
free or to copy, or new limits, and otherwise after half a second. The unit obeys the `HeartbeatReply` and sends the
next heartbeat at once, which also confirms that it has obeyed. The other end is `controller/handlers/membership.py`.
"""

import contextlib
import itertools
import math
import threading
import time

import msgspec

from transfer_queue.net.server import Server
from transfer_queue.net.stream import Check, Stream, dial, within
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit.copier import Copier
from transfer_queue.unit.extents import ExtentStore

_DIAL_SECONDS = 5.0
_REPLY_SECONDS = 30.0
_PAUSE_BEFORE_REDIAL = 0.1
_PAUSE_AFTER_ERROR = 1.0
_PAUSE_AFTER_STARTING_OVER = 0.2

# A busy unit sends many heartbeats a second, but lists its unconfirmed extents only about as often as an idle one.
_SECONDS_BETWEEN_LISTS = 0.4
_MOST_UNCONFIRMED_LISTED = 10_000
_FREED_AT_A_TIME = 128
_PAUSE_BETWEEN_FREES = 0.0001

_decode_reply = msgspec.msgpack.Decoder(m.HeartbeatReply).decode


class HeartbeatSender:
    """Keeps a unit joined to its controller, and dials again whenever the stream ends.

    `lock` guards `extents`.
    """

    def __init__(
        self,
        server: Server,
        info: m.UnitInfo,
        extents: ExtentStore,
        copier: Copier,
        lock: threading.Lock,
    ) -> None:
        self.controller: Endpoint | None = None
        self.crash: BaseException | None = None  # what ended the thread, for the server to raise
        self._server = server
        self._info = info
        self._extents = extents
        self._copier = copier
        self._lock = lock
        self._stopped = threading.Event()
        self._starting = threading.Lock()

    def start(self, controller: Endpoint) -> None:
        """Any thread may call this again, with a new address of the same controller. The old stream is abandoned."""
        with self._starting:
            if self.controller is not None and self.controller.stream_address == controller.stream_address:
                return
            self.controller = controller
            supervised("tq-heartbeat", lambda: self._stay_joined(controller), self._on_crash)

    def stop(self) -> None:
        """Does not wait for the thread, which obeys no reply after this."""
        self._stopped.set()

    def _on_crash(self, error: BaseException) -> None:
        self.crash = error

    def _is_wanted(self, controller: Endpoint) -> bool:
        """Each address has a thread of its own, which ends once its address is no longer wanted."""
        return self.controller is controller and not self._stopped.is_set()

    def _while_wanted(self, controller: Endpoint, seconds: float) -> Check:
        in_time = within(seconds)

        def check() -> None:
            if not self._is_wanted(controller):
                raise ConnectionAbortedError("this address is no longer wanted")
            in_time()

        return check

    def _stay_joined(self, controller: Endpoint) -> None:
        while self._is_wanted(controller):
            try:
                self._join_once(controller)
            except Exception:  # such as a MemoryError. To end would lose the extents, so it tries again.
                self._server.log.exception("the heartbeat failed")
                self._stopped.wait(_PAUSE_AFTER_ERROR)

    def _join_once(self, controller: Endpoint) -> None:
        try:
            with contextlib.closing(dial(controller, self._while_wanted(controller, _DIAL_SECONDS))) as stream:
                self._server.log.info("joined %r", controller)
                self._beat(controller, stream)
        except OSError:
            self._stopped.wait(_PAUSE_BEFORE_REDIAL)

    def _beat(self, controller: Endpoint, stream: Stream) -> None:
        """Sends heartbeats and obeys their replies, until the stream fails or is no longer wanted."""
        next_list_at = 0.0
        has_obeyed = False
        while True:
            with self._lock:
                if not self._is_wanted(controller):  # or it would take the reports that are meant for the next stream
                    return
                if not has_obeyed:  # The controller may not know of them, and would then never have them freed.
                    self._extents.drop_spares(idle_since=math.inf)
                heartbeat = self._describe_unit()
                heartbeat.has_obeyed = has_obeyed
                if time.monotonic() > next_list_at:
                    next_list_at = time.monotonic() + _SECONDS_BETWEEN_LISTS
                    heartbeat.unconfirmed = list(itertools.islice(self._extents.unconfirmed, _MOST_UNCONFIRMED_LISTED))

            reply = _decode_reply(stream.ask(encode(heartbeat), self._while_wanted(controller, _REPLY_SECONDS)))

            self._free(controller, reply.free)
            with self._lock:
                if not self._is_wanted(controller):  # the arena may be closed by now
                    return
                self._obey(reply)
            has_obeyed = True
            if reply.start_over:
                # The controller takes the unit back only once it is empty, and copies in progress keep their pins.
                self._stopped.wait(_PAUSE_AFTER_STARTING_OVER)

    def _describe_unit(self) -> m.Heartbeat:
        arena = self._extents.arena
        heartbeat = m.Heartbeat(self._info, resident=arena.resident, refused=self._server.refused, mapped=arena.mapped)
        heartbeat.used = arena.used - self._extents.spare_bytes  # Spares make way for any put.
        self._copier.report(heartbeat)
        spiller = self._extents.spiller
        if spiller:
            heartbeat.spilled = spiller.disk.used
            heartbeat.spill_room = spiller.room()
        return heartbeat

    def _free(self, controller: Endpoint, extent_keys: list[int]) -> None:
        """Frees a few at a time, so that requests are served in between."""
        for first in range(0, len(extent_keys), _FREED_AT_A_TIME):
            if first:
                time.sleep(_PAUSE_BETWEEN_FREES)  # A lock is not fair, so this thread would just take it again.
            with self._lock:
                if self._is_wanted(controller):
                    self._extents.free(extent_keys[first : first + _FREED_AT_A_TIME])

    def _obey(self, reply: m.HeartbeatReply) -> None:
        if reply.limits:
            self._extents.set_limits(reply.limits)
        self._extents.unconfirmed.difference_update(reply.confirmed)
        self._copier.begin(reply.orders)
        if reply.start_over:
            self._server.log.warning("the controller had given this unit up; it starts again empty")
            self._extents.free_all()
